"""Migrates a results directory from format 1 to format 2. Replaced files are retained, unmodified, in set-aside/.

In format 1, runs.parquet was the only record of a run, and the runs of a population shared one samples file. ComMem
also had the settings of commem_plus, so its run ids, and those of its subclasses, differed from the current ones. A row
does not contain every input of its id, so a run gets its new id when a command first requests it. Runs of version 1 of
commem_plus retain their ids, because no command can request them.
"""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from commem.clip import weights
from commem.format_1 import PLUS_SETTINGS
from commem.methods import METHODS
from commem.methods.commem import Config
from commem.methods.commem_plus import PlusConfig
from harness import methods
from harness.runs import PopulationOutcome, Run, hash_values
from harness.store import checksums, rows
from harness.store.directory import ResultsDirectory
from harness.store.schema import FORMAT_VERSION, MEMORY_DIRECTORY, SAMPLES_DIRECTORY, Row, get_run_paths

PART_FILE_PATTERN = re.compile(r"part-[0-9a-f]{32}\.parquet")
SEARCH_KEY_COLUMNS = ("experiment", "scope", "method", "sampler", "search_seed", "distributions")
UNKNOWN = "unknown"
LEGACY_SEARCH_PREFIX = "format-1-"
# The commem_plus settings that every format 1 id hashed. Its other settings were hashed only if nonzero.
ALWAYS_IN_ID = ("pull", "balance", "whiten", "persistence")
# The columns that cannot be recomputed from a run's samples.
UNRECOVERABLE_COLUMNS = ("top5", "seconds", "learnable_parameters", "device", "commit", "dirty", "code", "versions")
# The official values of these methods, which were their defaults up to commit 08e920d.
FORMER_DEFAULTS = {
    "tent": {"lr_n": 2.5e-4, "statistics": "batch"},
    "sar": {"lr_n": 2.5e-4, "statistics": "batch"},
    "roid": {"lr_n": 2.5e-4, "statistics": "batch", "prior_correction": True, "optimiser": "nesterov"},
}


def migrate_run_row(row: Row) -> Row:
    """Returns `row` in the current format, with the missing columns derived from the others where possible."""
    if row.get("format_version") != 1:
        return row
    is_deducible = row.get("precision") != "float32" or not row.get("lr_n")  # otherwise it depended on the CPU
    new_columns = {
        "arithmetic": row.get("precision", UNKNOWN).replace("strict", "float32") if is_deducible else UNKNOWN,
        "method_version": "1" if row["method"] in METHODS and not row.get("context") else UNKNOWN,
    }
    settings = json.loads(row.get("settings", "{}"))
    if row["method"] == "commem_plus":
        settings = {name: settings.get(name, 0.0) for name in (*Config.get_field_names(), *PLUS_SETTINGS)}
    elif settings.keys() >= {"lambda_hpc", *ALWAYS_IN_ID}:
        settings = {name: value for name, value in settings.items() if value or name not in PLUS_SETTINGS}
    if row["method"] in METHODS:
        architecture, _ = weights.PAPER_BACKBONES.get(row["backbone"].removesuffix(":random"), ("", ""))
        tau = 0.01 if architecture else settings.get("tau")
        defaults = methods.resolve_method(row["method"]).resolve_defaults(
            row["dataset"].partition("+")[0], architecture, tau
        )
        if row["method"] == "commem_plus":
            defaults |= PLUS_SETTINGS
        new_columns["changed"] = json.dumps(
            {name: value for name, value in settings.items() if value != defaults.get(name)}
        )
    return new_columns | row | {"format_version": FORMAT_VERSION, "settings": json.dumps(settings)}


def find_former_defaults(row: Row) -> dict[str, Any]:
    """Returns the settings of `row` that its `changed` omits because they were defaults, but that no longer are."""
    if row["method"] not in FORMER_DEFAULTS:
        return {}
    settings, changed = (json.loads(row.get(column) or "{}") for column in ("settings", "changed"))
    architecture = row.get("backbone_architecture") or row["backbone"]  # older rows have only the backbone's name
    defaults = methods.resolve_method(row["method"]).resolve_defaults(row["dataset"], architecture, settings.get("tau"))
    return {
        name: value
        for name, value in FORMER_DEFAULTS[row["method"]].items()
        if name not in changed and settings.get(name) == value != defaults[name]
    }


def relabel_former_defaults(runs: Sequence[Row], memberships: Sequence[Row]) -> tuple[list[Row], list[Row]]:
    """Returns the rows of runs.parquet and experiments.parquet, with former defaults shown as manual settings."""
    former_defaults = {row["run_id"]: settings for row in runs if (settings := find_former_defaults(row))}

    def relabel_row(row: Row) -> Row:
        if not (settings := former_defaults.get(row["run_id"])):
            return row
        if "settings" in row:
            row = row | {"changed": json.dumps(json.loads(row.get("changed") or "{}") | settings)}
        return row | {"selection": "manual"} if row.get("selection") == "default" else row

    return list(map(relabel_row, runs)), list(map(relabel_row, memberships))


def migrate_trial_rows(trials: list[Row], runs: dict[str, Row]) -> Iterator[Row]:
    """Yields `trials` with a search id and the fixed settings, which are read from the search's last run in `runs`."""
    search_runs = sorted(
        (run for run in runs.values() if run.get("stage") == "search"), key=lambda run: run["finished"]
    )
    last_changed_settings = {
        (run["experiment"], run["method"]): json.loads(run.get("changed", "{}")) for run in search_runs
    }
    for row in trials:
        searched_names = "=".join(json.loads(row["distributions"])).split("=")
        changed_settings = last_changed_settings.get((row["experiment"], row["method"]), {})
        fixed_settings = {name: value for name, value in changed_settings.items() if name not in searched_names}
        search_id = LEGACY_SEARCH_PREFIX + hash_values([row.get(name) for name in SEARCH_KEY_COLUMNS])[:8]
        yield {"search": search_id, "changed": json.dumps(fixed_settings)} | row


def compute_legacy_ids(run: Run) -> list[str]:
    """Returns the ids that `run` may have had in format 1, excluding its current id."""
    if not isinstance(run.config, Config) or isinstance(run.config, PlusConfig):
        return []
    legacy_id = run.compute_id(run.method.name, dict.fromkeys(ALWAYS_IN_ID, 0.0) | vars(run.config))
    return [legacy_id] if legacy_id != run.id else []


def migrate_runs(store: Any, runs: Sequence[Run]) -> None:
    """Assigns current ids to the format 1 results of `runs` in `store`, and adds the columns that they lack."""

    def find_unmigrated_ids(run: Run) -> list[str]:
        legacy_ids = [
            run_id
            for run_id in compute_legacy_ids(run)
            if store.has_samples(run_id) or store.checkpoints.get_position(run_id) or run_id in store.runs
            if run_id not in store.renamed_ids or (store.has_samples(run_id) and not store.is_finished(run.id))
        ]
        has_unknown_version = (
            store.has_samples(run.id) and store.runs.get(run.id, {}).get("method_version", UNKNOWN) == UNKNOWN
        )
        return [*legacy_ids, run.id] if has_unknown_version else legacy_ids

    if pending_runs := list(filter(find_unmigrated_ids, runs)):
        with store.leases.hold_lock("summaries"):  # another command may be migrating concurrently
            store.read_new_files()
            for run in pending_runs:
                for stored_id in find_unmigrated_ids(run):
                    _migrate_run(store, run, stored_id)


def _migrate_run(store: Any, run: Run, stored_id: str) -> None:
    row, renamed_ids = store.runs.get(stored_id), {stored_id: run.id} if stored_id != run.id else {}
    if row:
        current_row = rows.build_run_row(run, row["status"]) | {"former_id": stored_id if renamed_ids else None}
        row = row | {
            key: current_row[key] for key in ("run_id", "former_id", "method", "method_version", "settings", "changed")
        }
    if states := store.checkpoints.load_states([stored_id]) if renamed_ids else None:
        store.checkpoints.save_states([run.id], store.checkpoints.get_position(stored_id), states)
        store.checkpoints.delete_runs([stored_id])
    if store.has_samples(stored_id) and not (renamed_ids and store.is_finished(run.id)):
        store.save_run(run.id, *_load_legacy_run(store.directory, stored_id, run, row), renamed=renamed_ids)
    else:
        store.append_record(runs=[row] if row else [], renamed=renamed_ids)


def _load_legacy_run(
    directory: ResultsDirectory, stored_id: str, run: Run, row: Row | None
) -> tuple[Row, pa.Table, pa.Table | None]:
    """Returns the row, samples and memory stored as `stored_id`. If `row` has no score, rescores the samples."""
    tables = (checksums.read_verified_table(directory.read_file(path)) for path in get_run_paths(stored_id))
    memory, samples = (table and table.set_column(0, "run_id", pa.repeat(run.id, len(table))) for table in tables)
    assert samples is not None
    if not row or row["status"] != "ok":
        predictions, confidence, zero_shot = (
            samples[name].to_numpy() for name in ("prediction", "confidence", "zero_shot")
        )
        outcome = PopulationOutcome(predictions[None, :, None], confidence[None], np.zeros(1), 0, "", [UNKNOWN])
        former_id = stored_id if stored_id != run.id else None
        row = (
            rows.score_run(run, outcome, 0, zero_shot) | dict.fromkeys(UNRECOVERABLE_COLUMNS) | {"former_id": former_id}
        )
    return row, samples, memory


def deduplicate_searches(searches: dict[str, list[Row]]) -> list[list[Row]]:
    """Returns the trials of `searches`, excluding format 1 searches that were rerun under their current id."""

    def get_history(trials: list[Row]) -> list[Any]:
        return [[trial.get(name) for name in (*SEARCH_KEY_COLUMNS, "params", "value")] for trial in trials]

    current_searches = [
        trials for search_id, trials in searches.items() if not search_id.startswith(LEGACY_SEARCH_PREFIX)
    ]
    return [
        trials
        for search_id, trials in searches.items()
        if not (
            search_id.startswith(LEGACY_SEARCH_PREFIX)
            and any(
                get_history(current_trials[: len(trials)]) == get_history(trials) for current_trials in current_searches
            )
        )
    ]


def split_legacy_parts(
    directory: ResultsDirectory, runs: dict[str, Row]
) -> Iterator[tuple[str, pa.Table, pa.Table | None]]:
    """Yields the id, samples and memory of each run in the intact part files, then quarantines each part file."""
    part_files = {name.rpartition("/")[2] for name in directory.list_files(SAMPLES_DIRECTORY, PART_FILE_PATTERN)}
    for part_file in sorted(part_files):
        names = [
            name
            for subdirectory in (MEMORY_DIRECTORY, SAMPLES_DIRECTORY)
            if directory.has_file(name := f"{subdirectory}/{part_file}")
        ]
        tables = [table for name in names if (table := checksums.read_verified_table(directory.read_file(name)))]
        if any("run_id" not in table.column_names for table in tables):
            continue  # not written by this project
        if len(tables) == len(names):
            *memory, samples = map(_split_by_run, tables)
            for run_id in samples:
                recorded_part = runs.get(run_id, {}).get("samples_file")
                # In merged directories, a run may be in two part files.
                if recorded_part == part_file or recorded_part not in part_files:
                    yield run_id, samples[run_id], memory[0].get(run_id) if memory else None
        for name in reversed(names):
            directory.quarantine_file(name)


def _split_by_run(table: pa.Table) -> dict[str, pa.Table]:
    """Returns the slices of `table` by run id. The rows of each run must be contiguous."""
    encoded_ids = pc.run_end_encode(table["run_id"].combine_chunks())
    ends = encoded_ids.run_ends.to_pylist()
    return {
        run_id: table[start:stop]
        for run_id, start, stop in zip(encoded_ids.values.to_pylist(), [0, *ends], ends, strict=False)
    }


def back_up_artifacts(directory: ResultsDirectory) -> dict[str, str]:
    """Copies the report and YAML files to set-aside/, as the user may have edited them, and returns their hashes."""
    page = (directory.read_file("report.html") or b"").decode(errors="replace")
    listed_files = re.findall(r"<code>((?:figures|tables)/[\w-]+)\.\{([a-z,]+)\}</code>", page)
    names = [f"{stem}.{extension}" for stem, extensions in listed_files for extension in extensions.split(",")]
    names += ["report.html"] * ("<h1>Test-time adaptation results</h1>" in page)
    names += ["resolved_space.yaml", *["best.yaml"] * directory.has_file("trials.parquet")]
    files = {name: content for name in names if (content := directory.read_file(name)) is not None}
    for name in files:
        directory.quarantine_file(name, copy=True)
    if best_yaml := files.get("best.yaml"):
        directory.write_file(
            f"searches/{LEGACY_SEARCH_PREFIX}{checksums.compute_checksum(best_yaml)[:8]}.yaml", best_yaml
        )
    return {name: checksums.compute_checksum(content) for name, content in files.items()}
