"""The temporary directory of a Ray session. A driver holds a lock in it, so a killed driver's can be identified."""

import contextlib
import os
import shutil
import socket
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import psutil

DIRECTORY_PREFIX = "commem-"


@contextlib.contextmanager
def create_scratch_directory(parent: Path) -> Iterator[Path]:
    """Yields a new directory in `parent`, and removes it on exit. First removes those of killed drivers."""
    remove_stale_directories(parent)
    directory = Path(tempfile.mkdtemp(prefix=DIRECTORY_PREFIX, dir=parent))
    with (directory / "pending.lock").open("w") as lock_file:
        try:
            with contextlib.suppress(OSError):  # on a file system without locks, it is never treated as stale
                _acquire_lock(lock_file)
                (directory / "pending.lock").rename(directory / get_lock_name())
            yield directory
        finally:
            shutil.rmtree(directory, ignore_errors=True)


def remove_stale_directories(parent: str | Path) -> None:
    """Removes this user's scratch directories in `parent` that are unlocked and in no process's arguments."""
    for lock_path in Path(parent).glob(f"{DIRECTORY_PREFIX}*/{get_lock_name()}"):
        directory = lock_path.parent
        with contextlib.suppress(OSError):
            if directory.lstat().st_uid == os.getuid():
                with lock_path.open("r+") as lock_file:
                    _acquire_lock(lock_file)
                    if not _is_in_use(directory):
                        shutil.rmtree(directory)


def get_lock_name() -> str:
    """Returns a per-host file name, since a lock on a network file system may be invisible to other hosts."""
    return f"owner-{socket.gethostname()}.lock"


def _acquire_lock(lock_file: IO[str]) -> None:
    """Raises OSError if the lock is held. The kernel releases it when its holder exits, even on SIGKILL."""
    import fcntl  # not at module level, so that Windows reaches `check_platform`

    fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _is_in_use(directory: Path) -> bool:
    """Returns True if `directory` is in a process's arguments. Ray's processes can outlive their driver."""
    return any(
        str(directory) in " ".join(process.info["cmdline"] or ()) for process in psutil.process_iter(["cmdline"])
    )
