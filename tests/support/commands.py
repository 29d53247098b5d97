"""Helpers that run the commands in subprocesses, and read their output files."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

PROJECT_ROOT = Path(__file__).parents[2]
RESULT_COLUMNS = ["run_id", "status", "n_samples", "top1", "top5", "zero_shot_top1", "ece", "top1_q1"]
WITHOUT_REPORT_SCRIPT = """
import runpy, harness.report
harness.report.build = lambda store: []
runpy.run_module("harness.{module}", run_name="__main__")
"""


def split_arguments(*arguments):
    """Returns an argument list. A `str` is split at whitespace; a path or any other object is one argument."""
    return [argument for item in arguments for argument in (item.split() if type(item) is str else [str(item)])]


def start_command(module, *arguments, env=None, cwd=PROJECT_ROOT, write_report=True, **options):
    """Starts `python -m harness.<module>`. `write_report=False` skips the report, which takes seconds to render."""
    entry_point = ["-m", f"harness.{module}"] if write_report else ["-c", WITHOUT_REPORT_SCRIPT.format(module=module)]
    command = [sys.executable, *entry_point, *split_arguments(*arguments)]
    pipe_options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, env=os.environ | (env or {}), cwd=cwd, **pipe_options, **options)


def hide_transformers(stub_directory):
    """Returns environment variables under which importing `transformers` fails.

    open_clip imports that optional package if it can, which adds a quarter to the startup time of every worker.
    """
    stub_directory.mkdir()
    (stub_directory / "transformers.py").write_text("raise ImportError")
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(stub_directory), os.environ.get("PYTHONPATH")]))}


def wait_for_exit(process, expected_status=0, timeout=300):
    """Asserts that `process` exits with `expected_status`, and returns (stdout, stderr)."""
    try:
        stdout, stderr = process.communicate(timeout=timeout)
    finally:
        process.kill()
    assert process.returncode == expected_status, stdout + stderr
    return stdout, stderr


def wait_until(condition, timeout_seconds=120):
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline, f"timed out after {timeout_seconds} s"
        time.sleep(0.02)


def read_runs(output_directory):
    return pd.read_parquet(Path(output_directory) / "runs.parquet")


def read_samples(output_directory):
    return pd.read_parquet(Path(output_directory) / "samples.parquet").sort_values(
        ["run_id", "step"], ignore_index=True
    )


def assert_same_results(first_directory, second_directory):
    """Asserts that two output directories have equal runs and predictions, with no missing or duplicate rows."""
    first_runs, second_runs = (
        read_runs(output_directory)[RESULT_COLUMNS].sort_values("run_id", ignore_index=True)
        for output_directory in (first_directory, second_directory)
    )
    assert first_runs["run_id"].is_unique
    pd.testing.assert_frame_equal(first_runs, second_runs, atol=1e-3)
    pd.testing.assert_frame_equal(read_samples(first_directory), read_samples(second_directory), atol=1e-4)


def read_probe_log(directory):
    """Returns the records, one per step, that `probe_methods.Probe` has logged in `directory`."""
    log_path = Path(directory) / "log"
    return [json.loads(line) for line in log_path.read_text().split("\n")[:-1]] if log_path.exists() else []


def create_image_dataset(directory, classes=("cat", "dog", "fox"), images_per_class=8, seed=0):
    rng = np.random.default_rng(seed)
    for name in classes:
        (directory / name).mkdir(parents=True)
        class_pattern = rng.integers(0, 256, (4, 4, 3))
        for index in range(images_per_class):
            pixels = (class_pattern + rng.normal(0, 50, class_pattern.shape)).clip(0, 255).astype(np.uint8)
            Image.fromarray(pixels).resize((40, 36)).save(directory / name / f"{index}.png")
    return directory
