"""The store is append-only: no crash, corruption or merge loses a finished run or modifies a user's file."""

import itertools
import json
import random
import shutil

import pandas as pd
import pytest
import torch

from commem import InputError, ops
from harness import report
from harness.execution.loop import StreamLoop
from harness.store import ResultsDirectory, checksums
from harness.store.checkpoints import CheckpointStore
from tests.support.commands import (
    assert_same_results,
    create_image_dataset,
    read_probe_log,
    read_runs,
    read_samples,
    start_command,
    wait_for_exit,
    wait_until,
)
from tests.support.searches import read_trials

EVALUATE_ARGUMENTS = "--methods zeroshot,tda --limit 6"
USER_FILES = [
    "checkpoints/epoch_10.pt",
    "checkpoints/0123456789abcdef0123456789abcdef.parquet",
    "records/notes.json.gz",
    "samples.parquet/_mine.txt",
    "searches/mine.yaml",
    "figures/evaluate.png",
    "tables/evaluate.tex",
    "report.html",
    "best.yaml",
    "resolved_space.yaml",
]


def create_user_files(directory):
    """Writes `USER_FILES` in `directory`, and returns a function that asserts that they are unchanged."""
    for name in USER_FILES:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(f"my {name}")

    def assert_unchanged():
        assert {name: (directory / name).read_text() for name in USER_FILES} == {
            name: f"my {name}" for name in USER_FILES
        }

    return assert_unchanged


@pytest.fixture
def executed_configs(monkeypatch):
    """The configs of the runs that are executed, rather than read from the store."""
    configs, original_init = [], StreamLoop.__init__

    def record_configs(self, job, task):
        configs.extend(job.configs)
        original_init(self, job, task)

    monkeypatch.setattr(StreamLoop, "__init__", record_configs)
    return configs


@pytest.fixture
def run_reference(run_in_process, tmp_path_factory, disable_report):
    """Returns a function that runs `commands` once per session into the directory `name`, and returns its path."""

    def run_once(name, *commands):
        directory = tmp_path_factory.getbasetemp() / f"store_reference_{name}"
        if not directory.exists():
            for command in commands:
                output_directory = run_in_process(*command, out="reference")
            output_directory.rename(directory)
        return directory

    return run_once


def flip_bit(path, position_fraction=0.5):
    content = bytearray(path.read_bytes())
    content[int(position_fraction * len(content))] ^= 0x01
    path.write_bytes(content)


CORRUPTIONS = {
    "truncated": lambda path: path.write_bytes(path.read_bytes()[: path.stat().st_size // 2]),
    "emptied": lambda path: path.write_bytes(b""),
    "bit_flipped": flip_bit,
    "deleted": lambda path: path.unlink(),
}


def test_user_files_are_not_overwritten_and_artifacts_get_numbered_names(run_in_process, tmp_path, caplog):
    assert_unchanged = create_user_files(tmp_path / "out")
    for seed in (0, 1):
        output_directory = run_in_process("evaluate", EVALUATE_ARGUMENTS, f"--checkpoint-seconds 0.001 --seeds {seed}")
        assert_unchanged()
    assert (output_directory / "figures/evaluate.2.png").read_bytes().startswith(b"\x89PNG") and not list(
        output_directory.rglob("*.3.*")
    )
    assert (
        "2 seeds" in (output_directory / "report.2.html").read_text() and "the new one is report.2.html" in caplog.text
    )


def test_an_edited_table_is_retained_and_a_truncated_table_is_rewritten(run_in_process, disable_rendering):
    output_directory = run_in_process("evaluate", EVALUATE_ARGUMENTS)
    expected = (output_directory / "tables/evaluate.md").read_bytes()
    CORRUPTIONS["truncated"](output_directory / "tables/evaluate.md")
    (output_directory / "tables/evaluate.tex").write_text("% edited by the user")
    report.build(output_directory)
    assert (output_directory / "tables/evaluate.md").read_bytes() == expected and (
        output_directory / "tables/evaluate.2.tex"
    ).exists()
    assert (output_directory / "tables/evaluate.tex").read_text() == "% edited by the user"


@pytest.mark.parametrize("name", ["runs.parquet", "classes.parquet", "trials.parquet", "samples.parquet"])
def test_a_foreign_table_with_a_reserved_name_is_rejected(run_in_process, tmp_path, name):
    (output_directory := tmp_path / "out").mkdir()
    pd.DataFrame({"loss": [0.5]}).to_parquet(output_directory / name)
    with pytest.raises(InputError, match=rf"{name}.*choose another --out"):
        run_in_process("evaluate", EVALUATE_ARGUMENTS)
    assert [path.name for path in output_directory.iterdir()] == [name]


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_corrupt_summary_tables_are_rebuilt(run_in_process, disable_report, executed_configs, corruption):
    run_in_process("sweep", "capacity_ablation --limit 4 --set lr_n=0")
    output_directory = run_in_process("evaluate", EVALUATE_ARGUMENTS)
    expected_tables = {
        name: pd.read_parquet(output_directory / name)
        for name in ("runs.parquet", "experiments.parquet", "classes.parquet")
    }
    executed_configs.clear()
    for name in expected_tables:
        CORRUPTIONS[corruption](output_directory / name)
    run_in_process("evaluate", EVALUATE_ARGUMENTS)
    for name, table in expected_tables.items():
        pd.testing.assert_frame_equal(pd.read_parquet(output_directory / name), table)
    assert not executed_configs and len(read_samples(output_directory)) == 8 * 4 + 2 * 6


def test_finished_runs_are_recovered_from_their_samples_files(run_in_process, tmp_path, disable_rendering):
    output_directory = run_in_process("evaluate", EVALUATE_ARGUMENTS)
    shutil.copytree(output_directory / "samples.parquet", tmp_path / "saved/samples.parquet")
    report.build(tmp_path / "saved")
    for name in ("runs.parquet", "classes.parquet", "tables/evaluate.md"):
        assert (tmp_path / "saved" / name).read_bytes() == (output_directory / name).read_bytes()


@pytest.mark.parametrize("corruption", CORRUPTIONS)
@pytest.mark.parametrize("subdirectory", ["samples.parquet", "memory.parquet"])
def test_a_corrupt_run_file_repeats_only_its_run(
    run_in_process, run_reference, tmp_path, executed_configs, corruption, subdirectory
):
    command = "sweep", "memory_tsne --limit 8 --set lr_n=0"
    reference_directory = run_reference("memory", command)
    output_directory = shutil.copytree(reference_directory, tmp_path / "out")
    executed_configs.clear()
    CORRUPTIONS[corruption](output_directory / subdirectory / read_runs(output_directory)["samples_file"][0])
    assert_same_results(run_in_process(*command), reference_directory)
    assert len(executed_configs) == 1 and pd.read_parquet(output_directory / "memory.parquet")["run_id"].nunique() == 2


def test_a_run_retains_its_row_after_its_samples_are_deleted(run_in_process, tmp_path, disable_report):
    output_directory = run_in_process("evaluate", EVALUATE_ARGUMENTS)
    original_runs = read_runs(output_directory)
    shutil.rmtree(output_directory / "samples.parquet")
    run_in_process("evaluate", EVALUATE_ARGUMENTS, "--seeds 1")
    shutil.copytree(
        run_in_process("evaluate", EVALUATE_ARGUMENTS, "--seeds 2", out="other"), output_directory, dirs_exist_ok=True
    )
    runs = read_runs(run_in_process("evaluate", EVALUATE_ARGUMENTS, "--seeds 1"))
    assert runs["top1"][:2].tolist() == original_runs["top1"].tolist()
    assert runs["samples_file"].isna().tolist() == [True] * 2 + [False] * 4


def test_copying_one_directory_over_another_merges_their_runs(run_in_process, disable_report, executed_configs):
    target_directory, source_directory = (
        run_in_process("evaluate", EVALUATE_ARGUMENTS, f"--seeds {seeds}", out=name)
        for seeds, name in (("0,2", "a"), ("1,2", "b"))
    )
    shutil.copytree(source_directory, target_directory, dirs_exist_ok=True)
    executed_configs.clear()
    run_in_process("evaluate", EVALUATE_ARGUMENTS, "--seeds 1", out="a")
    assert not executed_configs and len(pd.read_parquet(target_directory / "experiments.parquet")) == 6
    assert_same_results(
        target_directory, run_in_process("evaluate", EVALUATE_ARGUMENTS, "--seeds 0,1,2", out="reference")
    )


def test_concurrent_commands_share_one_directory_without_repeating_runs(
    run_in_process, probe_space, tiny_backbones, tmp_path, disable_report
):
    (tmp_path / "slow").touch()
    arguments = (
        probe_space,
        "--no-ray --cpus 1 --population 3 --backbones",
        tiny_backbones["vit"],
        "--out",
        tmp_path / "array",
    )
    processes = [start_command("sweep", *arguments, f"--seeds {seeds}") for seeds in ("0,1", "0,1", "2")]
    wait_until(lambda: len({step["pid"] for step in read_probe_log(tmp_path)}) > 1)
    assert all(process.poll() is None for process in processes)
    (tmp_path / "slow").unlink()
    for process in processes:
        wait_for_exit(process)
    assert sum(step["rows"] for step in read_probe_log(tmp_path)) == 3 * 6 * 64  # no run was repeated
    assert "3 seeds" in (tmp_path / "array/report.html").read_text() and not list(tmp_path.glob("array/.claims/*"))
    assert_same_results(tmp_path / "array", run_in_process("sweep", probe_space, "--seeds 0,1,2"))


def test_results_include_class_names_and_changed_settings(run_in_process, tmp_path, disable_report):
    dataset_directory = create_image_dataset(tmp_path / "dataset", ("sea_lion", "=dog"), images_per_class=2)
    output_directory = run_in_process(
        "evaluate", "--methods tda,commem --set commem.lr_n=0 --datasets", dataset_directory
    )
    samples = (
        read_samples(output_directory)
        .merge(read_runs(output_directory), on="run_id")
        .merge(pd.read_parquet(output_directory / "classes.parquet"))
    )
    assert (
        len(samples) == 8
        and (samples["image"].str.replace("_", " ").str.split("/").str[0] == samples["class_name"]).all()
    )
    assert read_runs(output_directory).set_index("method")["changed"].map(json.loads).to_dict() == {
        "tda": {},
        "commem": {"lr_n": 0},
    }


@pytest.mark.parametrize(
    ("has_bfloat16", "options", "expected"),
    [
        (True, "", "float32, bfloat16 backward"),
        (False, "", "float32"),
        (True, "--precision strict", "float32"),
        (True, "--set lr_n=0", "float32"),
        (True, "--precision float16", "float16"),
    ],
)
def test_the_arithmetic_column_records_the_floating_point_formats(
    run_in_process, disable_report, monkeypatch, has_bfloat16, options, expected
):
    if has_bfloat16 and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        pytest.skip("this CPU does not support bfloat16")
    monkeypatch.setattr(ops.CPU, "has_bfloat16", has_bfloat16)
    runs = read_runs(run_in_process("evaluate", "--methods commem --limit 2", options))
    assert runs["arithmetic"].tolist() == [expected]


def test_the_checksum_detects_a_bit_flip_or_truncation_at_every_offset():
    content = checksums.serialize_table(
        checksums.pa.table({"step": [0, 1], "note": [checksums.CHECKSUM_MARKER, "b"]}),
        {"text": checksums.CHECKSUM_MARKER},
    )
    assert checksums.read_footer_metadata(content) == {"text": checksums.CHECKSUM_MARKER}
    for offset in range(len(content)):
        assert (
            checksums.read_footer_metadata(content[:offset] + bytes([content[offset] ^ 4]) + content[offset + 1 :])
            is None
        )
        assert checksums.read_footer_metadata(content[:offset]) is None


class SimulatedKill(BaseException):
    pass


@pytest.mark.parametrize("seed", range(6))
def test_random_faults_lose_no_finished_run_and_modify_no_user_file(
    run_in_process, run_reference, tmp_path, monkeypatch, seed
):
    """Compares the store with a model: the set of run files that were fully written and not corrupted since."""
    rng, names = random.Random(seed), ("a", "b")
    (tmp_path / "search.yaml").write_text("method: tda\norders: 1\nconfirm_orders: 1\nsearch: {alpha: {log: [1, 9]}}")
    commands = [("evaluate", EVALUATE_ARGUMENTS, f"--seeds {seeds}") for seeds in ("0", "0,1", "2")]
    commands += [("sweep", tmp_path / "search.yaml", "--limit 4 --trials 3"), ("sweep", "memory_tsne --limit 40")]
    reference_directory = run_reference("faults", *commands)
    assertions = [create_user_files(tmp_path / name) for name in names]
    intact_files = {name: set() for name in names}

    def list_run_files(name):
        return {path.relative_to(tmp_path / name) for path in (tmp_path / name).glob("*.parquet/run-*.parquet")}

    def list_finished_runs(name):
        required_names = {path.name for path in (reference_directory / "memory.parquet").iterdir()}
        missing_names = required_names - {
            path.name for path in intact_files[name] if path.parent.name == "memory.parquet"
        }
        return {path.name for path in intact_files[name] if path.parent.name == "samples.parquet"} - missing_names

    def run_command(name, command, max_writes=None):
        """Runs `command`. After `max_writes` writes it simulates a kill: every later write or delete fails."""
        write_counter = itertools.count()
        original_contents = {path: (tmp_path / name / path).read_bytes() for path in intact_files[name]}
        finished_names, write_file = list_finished_runs(name), ResultsDirectory.write_file

        def inject_kill(original):
            def call_or_kill(directory, file, *arguments, **options):
                if max_writes is not None and not file.startswith(".claims") and next(write_counter) >= max_writes:
                    raise SimulatedKill
                original(directory, file, *arguments, **options)
                if original is write_file and "/run-" in file:
                    intact_files[name].add((tmp_path / name / file).relative_to(tmp_path / name))

            return call_or_kill

        with monkeypatch.context() as patch:
            for method in ("write_file", "delete_file", "quarantine_file"):
                patch.setattr(ResultsDirectory, method, inject_kill(getattr(ResultsDirectory, method)))
            try:
                run_in_process(*command, "--checkpoint-seconds 0.001", out=name)
            except SimulatedKill:
                return
        assert all(
            (tmp_path / name / path).read_bytes() == original_contents[path]
            for path in original_contents
            if path.name in finished_names
        )
        runs, samples = read_runs(tmp_path / name), read_samples(tmp_path / name)
        assert runs["run_id"].is_unique and set(runs["samples_file"].dropna()) == list_finished_runs(name)
        expected = read_samples(reference_directory).merge(samples[["run_id"]].drop_duplicates())
        pd.testing.assert_frame_equal(samples, expected, atol=1e-4)

    for _ in range(16):
        name, other_name = rng.sample(names, 2)
        action = rng.choice(["run", "run", "kill", "kill", "corrupt", "corrupt", "copy"])
        project_files = [
            path for path in sorted((tmp_path / name).rglob("*.*")) if path.is_file() and path.stat().st_size > 60
        ]
        if action in ("run", "kill"):
            run_command(name, rng.choice(commands), rng.randrange(14) if action == "kill" else None)
        elif action == "corrupt" and project_files:
            CORRUPTIONS[rng.choice(list(CORRUPTIONS))](path := rng.choice(project_files))
            intact_files[name].discard(path.relative_to(tmp_path / name))
        elif action == "copy":
            shutil.copytree(tmp_path / other_name, tmp_path / name, dirs_exist_ok=True)
            intact_files[name] = (intact_files[name] - list_run_files(other_name)) | intact_files[other_name]
        for assert_unchanged in assertions:
            assert_unchanged()
    for command in commands:
        run_command("a", command)
    assert_same_results(tmp_path / "a", reference_directory)
    pd.testing.assert_frame_equal(read_trials(tmp_path / "a"), read_trials(reference_directory))
    assertions[0]()


def test_a_state_larger_than_max_chunk_bytes_is_stored_in_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr("harness.store.checkpoints.MAX_CHUNK_BYTES", 4)
    states = [b"0123456789", b"abcd", b"x"]
    CheckpointStore(ResultsDirectory(str(tmp_path))).save_states(["a", "b", "c"], 7, states)
    checkpoints = CheckpointStore(ResultsDirectory(str(tmp_path)))
    assert checkpoints.get_position("b") == 7 and checkpoints.load_states(["c", "a", "b"]) == [states[2], *states[:2]]
