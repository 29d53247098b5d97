"""The temporary directories of killed drivers are removed, and no others."""

import subprocess
import sys
from pathlib import Path

from harness.distributed.scratch import create_scratch_directory
from tests.support.commands import PROJECT_ROOT

DRIVER = """
import pathlib, sys
from harness.distributed.scratch import create_scratch_directory
with create_scratch_directory(pathlib.Path(sys.argv[1])) as directory:
    print(directory, flush=True)
    input()
"""


def test_a_scratch_directory_is_removed_once_no_process_uses_it(tmp_path):
    def list_directories_after_next_command():
        with create_scratch_directory(tmp_path):
            pass
        return set(tmp_path.iterdir())

    (user_directory := tmp_path / "commem-harness1").mkdir()
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "cwd": PROJECT_ROOT}
    with subprocess.Popen([sys.executable, "-c", DRIVER, tmp_path], **options) as driver:
        scratch = Path(driver.stdout.readline().strip())
        assert list_directories_after_next_command() == {user_directory, scratch}
        driver.kill()
    with subprocess.Popen(
        [sys.executable, "-c", "print(flush=True); input()", f"--temp-dir={scratch}"], **options
    ) as orphan:
        orphan.stdout.readline()
        assert list_directories_after_next_command() == {user_directory, scratch}
        orphan.kill()
    assert list_directories_after_next_command() == {user_directory}
