"""The platform check, environment variables and the directories that they name, and escaping of CSV cells."""

import contextlib
import os
import signal
import sys
from collections.abc import Iterator
from pathlib import Path

import platformdirs

from commem.errors import InputError


def check_platform() -> None:
    """Raises InputError on a system without the POSIX signals that checkpointing on shutdown depends on."""
    if sys.platform == "win32" or not (hasattr(signal, "pthread_kill") and hasattr(signal, "SIGUSR1")):
        raise InputError(f"the harness requires Linux or macOS, got platform {sys.platform}; on Windows, use WSL 2.")


def get_cache_directory() -> Path:
    return Path(os.environ.get("COMMEM_CACHE") or platformdirs.user_cache_dir("commem")).expanduser().absolute()


def resolve_data_root(requested_root: str | os.PathLike[str] | None) -> Path | None:
    """Returns `requested_root`, or else $COMMEM_DATA, as an absolute path. Returns None if neither is set."""
    data_root = requested_root or os.environ.get("COMMEM_DATA")
    return Path(data_root).expanduser().absolute() if data_root else None


@contextlib.contextmanager
def preserve_environment() -> Iterator[None]:
    """Restores `os.environ` on exit, including variables that a library sets at import time."""
    saved_environment = dict(os.environ)
    try:
        yield
    finally:
        for name in os.environ.keys() - saved_environment.keys():
            del os.environ[name]
        os.environ.update(saved_environment)


def escape_csv_formula(text: str) -> str:
    """Prefixes `text` with an apostrophe if a spreadsheet would evaluate it as a formula."""
    return "'" + text if text.lstrip().startswith(("=", "+", "-", "@")) else text
