"""Unsupported operating systems get a one-line error."""

import re
import signal
import subprocess
import sys

import pytest

import harness
from commem import InputError
from tests.support.commands import PROJECT_ROOT

WITHOUT_POSIX_SCRIPT = """
import runpy, signal, sys
import psutil  # its Linux backend needs `resource`
for name in ("pthread_kill", "pthread_sigmask", "SIGUSR1", "SIGKILL"):
    delattr(signal, name)
sys.modules["fcntl"] = sys.modules["resource"] = None
for module in sys.argv[1:]:
    try:
        runpy.run_module(module, run_name="__main__")
    except SystemExit as error:
        print(error.code)
"""


def test_every_command_prints_one_line_without_posix_signals():
    paths = [
        path for path in (PROJECT_ROOT / "harness").rglob("*.py") if re.search(r"command\.run_main\(", path.read_text())
    ]
    modules = [".".join(path.relative_to(PROJECT_ROOT).with_suffix("").parts) for path in paths]
    assert {"harness.sweep", "harness.predict", "harness.doctor.__main__"} < set(modules)
    command = [sys.executable, "-W", "ignore", "-c", WITHOUT_POSIX_SCRIPT, *modules]
    result = subprocess.run(command, cwd=PROJECT_ROOT, capture_output=True, text=True)
    assert result.stdout.split() == ["2"] * len(modules), result.stderr
    expected = f"error: the harness requires Linux or macOS, got platform {sys.platform}; on Windows, use WSL 2."
    assert result.stderr.splitlines() == [expected] * len(modules)


@pytest.mark.parametrize("function_name", ["run", "trainable"])
@pytest.mark.parametrize("simulation", ["platform", "pthread_kill", "SIGUSR1"])
def test_the_python_api_raises_input_error(function_name, simulation, tmp_path):
    function = getattr(harness, function_name)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(InputError, match=r"^the harness requires Linux.*2\.$"):
        patch.setattr(sys, "platform", "win32") if simulation == "platform" else patch.delattr(signal, simulation)
        function(out=tmp_path / "out")
    assert not (tmp_path / "out").exists()
