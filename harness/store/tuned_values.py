"""The provenance of tuned settings: the images and the stream length that a search selected them on.

The values of `Results.best` are numbers and strings that keep a reference to their provenance. The reference is on each
value, not on the dict, so it survives `dict(best)`, `{**best}`, `best["k"]` and pickling.
"""

import contextlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from harness.runs import expand_tied_axes
from harness.store.reader import StoreReader
from harness.store.schema import Row

TRAINABLE = "trainable"  # the experiment name of the runs that `harness.trainable` stores

Provenance = dict[str, Any]  # in the format of an entry of `best` in best.yaml


class TunedValue:
    provenance: Provenance


class TunedInt(int, TunedValue): ...


class TunedFloat(float, TunedValue): ...


class TunedStr(str, TunedValue): ...


TUNED_TYPES: dict[type, type] = {int: TunedInt, float: TunedFloat, str: TunedStr}


def _represent_value(dumper: Any, value: TunedValue) -> yaml.Node:
    return dumper.represent_data(type(value).__bases__[0](value))


for _dumper in (yaml.SafeDumper, yaml.Dumper, *((yaml.CSafeDumper, yaml.CDumper) if yaml.__with_libyaml__ else ())):
    for _tuned_type in TUNED_TYPES.values():
        yaml.add_representer(_tuned_type, _represent_value, _dumper)


def attach_provenance(provenance: Provenance) -> dict[str, Any]:
    """Returns `provenance["settings"]` with tuned values. `bool` has no subclasses, so a bool gets a tuned key."""

    def wrap_value(value: Any) -> Any:
        tuned_value = TUNED_TYPES[type(value)](value)
        tuned_value.provenance = provenance
        return tuned_value

    return dict(
        (name, wrap_value(value)) if type(value) in TUNED_TYPES else (wrap_value(name), value)
        for name, value in provenance["settings"].items()
    )


def collect_provenance(options: Any) -> list[Provenance]:
    """Returns the provenance of the tuned values at any depth of `options`, once for each search.

    A value that is assigned to a different setting is also added to the entry's `settings` under that setting's name.
    """
    entries: dict[int, Provenance] = {}
    for name, value, provenance in _iterate_tuned_values(options, ""):
        entry = entries.setdefault(id(provenance), dict(provenance))
        entry["settings"] = expand_tied_axes({name.lower().rpartition(".")[2]: value}) | entry["settings"]
    return list(entries.values())


def _iterate_tuned_values(node: Any, name: str) -> Iterator[tuple[str, Any, Provenance]]:
    if isinstance(node, TunedValue):
        yield name, type(node).__bases__[0](node), node.provenance
    elif isinstance(node, Mapping):
        for key, value in node.items():
            if isinstance(key, TunedValue):
                yield str(key), value, key.provenance
            yield from _iterate_tuned_values(value, name if key == "grid_search" else str(key))
    elif isinstance(node := getattr(node, "categories", node), list | tuple | set):  # `tune.choice` has `categories`
        for value in node:
            yield from _iterate_tuned_values(value, name)


def read_provenance(reader: StoreReader, winner: Row) -> Provenance:
    """Returns the provenance of the trial `winner`; its `settings` include the fixed settings of the search."""
    params = expand_tied_axes(json.loads(winner["params"]))
    entry = winner.get("provenance") or _reconstruct_provenance(reader, winner, params)
    settings = json.loads(winner.get("changed") or "{}") | params
    return {key: value for key, value in entry.items() if key != "method"} | {"settings": settings}


def find_stream_lengths(reader: StoreReader, method: str, settings: dict[str, Any]) -> dict[str, int]:
    """Returns, by dataset name, the shortest stream on which a stored search confirmed `settings`."""
    confirm_rows = [
        row
        for row in reader.runs.values()
        if (row.get("stage"), row["status"], row["method"]) == ("confirm", "ok", method)
        and settings.items() <= json.loads(row["settings"]).items()
    ]
    return {row["dataset"]: row["n_samples"] for row in sorted(confirm_rows, key=lambda row: -row["n_samples"])}


def list_sampled_settings(reader: StoreReader) -> Iterator[tuple[dict[str, Any], Provenance]]:
    """Yields the sampled values and the provenance of each stored search winner and `harness.trainable` trial.

    Only trials with a float from a continuous range are yielded, because other values may match by coincidence.
    """

    def has_sampled_float(settings: dict[str, Any]) -> bool:
        return any(isinstance(value, float) and value != float(f"{value:.6g}") for value in settings.values())

    for trial in (trial for trials in reader.searches.values() for trial in trials if trial["winner"]):
        if has_sampled_float(params := expand_tied_axes(json.loads(trial["params"]))):
            yield params, read_provenance(reader, trial)
    for row in reader.runs.values():
        if row.get("experiment") == TRAINABLE and has_sampled_float(settings := json.loads(row.get("changed", "{}"))):
            dataset = str(row.get("dataset_spec") or row["dataset"])
            selection = "oracle" if row["split"].startswith("test") else row["split"]
            lengths = {"stream_lengths": {dataset: row["n_samples"]}} if row["status"] == "ok" else {}
            yield settings, _build_provenance([dataset], selection) | lengths | {"settings": settings}


def _build_provenance(datasets: list[str], selection: str) -> Provenance:
    holdout_fields = {"selection": "val", "held_out": datasets} if selection == "holdout" else {}
    return {"datasets": datasets, "selection": selection} | holdout_fields


def _reconstruct_provenance(reader: StoreReader, winner: Row, params: dict[str, Any]) -> Provenance:
    """Returns the provenance of a `winner` stored without one, from its search's YAML file or its dataset names."""
    dataset_names = winner["scope"].rpartition(" / ")[0].split(",")
    paths = [*reader.directory.list_files("searches", re.compile(r".*\.yaml")), "best.yaml"]
    matches: list[Provenance] = []
    for path in sorted(paths, key=lambda path: winner["search"] not in path):
        with contextlib.suppress(yaml.YAMLError, TypeError, KeyError, AttributeError):  # the user may have edited it
            matches += [
                entry
                for entry in yaml.safe_load(reader.directory.read_file(path) or b"")["best"]
                if entry["method"] == winner["method"]
                and params.items() <= entry.get("settings", {}).items()
                and _list_base_names(entry["datasets"]) == _list_base_names(dataset_names)
            ]
    entry = matches[0] if matches else _build_provenance(dataset_names, winner["selection"])
    lengths = find_stream_lengths(reader, winner["method"], params)
    return {"stream_lengths": {name: lengths[name] for name in dataset_names if name in lengths}} | entry


def _list_base_names(specs: Sequence[str]) -> list[str]:
    return [Path(spec.rpartition("+")[2]).name for spec in specs]
