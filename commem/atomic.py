"""Atomic file writes."""

import contextlib
import os
import uuid
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def write_atomically(path: Path, *, durable: bool = True) -> Iterator[Path]:
    """Yields a temporary path to write, then renames it to `path`. With `durable`, calls fsync before the rename."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial_path = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        yield partial_path
        if durable:
            with partial_path.open("rb+") as file:
                os.fsync(file.fileno())
        partial_path.replace(path)
    finally:
        partial_path.unlink(missing_ok=True)


def is_missing_or_empty(path: Path) -> bool:
    """Returns True if `path` does not exist or is an empty file, such as `mktemp` creates."""
    return not path.exists() or (path.is_file() and not path.stat().st_size)
