"""Size accounting and eviction for the feature cache and the pixel cache. Processes share them without locks."""

import contextlib
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from commem.errors import InputError

DEFAULT_LIMIT_GB = 50
BLOCK_BYTES = 4096  # a file occupies an integer number of blocks
RESERVED_BYTES = 5 * 10**9  # disk space that the caches leave free


class CacheEntry(NamedTuple):
    """A file in a cache. Entries sort oldest first."""

    mtime: float
    size_bytes: int
    path: Path


def read_size_limit() -> int:
    """Returns COMMEM_CACHE_GB in bytes. Raises InputError unless it is a finite, non-negative number."""
    text = os.environ.get("COMMEM_CACHE_GB", "").strip() or str(DEFAULT_LIMIT_GB)
    with contextlib.suppress(ValueError, OverflowError):
        if (limit_bytes := round(float(text) * 10**9)) >= 0:
            return limit_bytes
    raise InputError(f"COMMEM_CACHE_GB must be a number of gigabytes, such as 200 or 0.5, got '{text}'.")


def round_up_to_blocks(size_bytes: int) -> int:
    return -(-size_bytes // BLOCK_BYTES) * BLOCK_BYTES


def measure_free_bytes(directory: Path, max_reserved_fraction: float = 1.0) -> int:
    """Returns the free bytes, minus the reserve, on the disk of `directory` or of its nearest existing ancestor.

    The reserve is RESERVED_BYTES, capped at `max_reserved_fraction` of the disk.
    """
    for ancestor in (directory, *directory.parents):
        with contextlib.suppress(OSError):
            usage = shutil.disk_usage(ancestor)
            return usage.free - min(RESERVED_BYTES, int(max_reserved_fraction * usage.total))
    return 0


def stat_entries(paths: Iterable[Path]) -> Iterator[CacheEntry]:
    """Yields the entry for each of `paths`, skipping files that another process has deleted."""
    for path in paths:
        with contextlib.suppress(OSError):
            stat = path.stat()
            yield CacheEntry(stat.st_mtime, round_up_to_blocks(stat.st_size), path)


def evict_oldest(entries: Iterable[CacheEntry], required_bytes: float, read_entry: Callable[[Path], object]) -> int:
    """Deletes `entries`, oldest first, until `required_bytes` are freed. Returns the number of bytes freed.

    Only a valid checksum proves that the cache wrote a file, so one for which `read_entry` returns None is retained.
    """
    freed_bytes = 0
    for _, size_bytes, path in sorted(entries):
        if freed_bytes >= required_bytes:
            break
        with contextlib.suppress(OSError):
            if not path.is_symlink() and read_entry(path) is not None:
                path.unlink(missing_ok=True)
            freed_bytes += size_bytes * (not path.exists())  # includes concurrent evictions by other processes
    return freed_bytes
