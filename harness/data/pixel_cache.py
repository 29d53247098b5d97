"""A disk cache of corrupted images, so that later runs do not regenerate them. An invalid entry is a cache miss."""

import contextlib
import math
import time
import zlib
from pathlib import Path

from PIL import Image

from commem.atomic import write_atomically
from commem.errors import InputError
from harness import disk_cache
from harness.data.corruptions import CORRUPTION_SIZE
from harness.environment import get_cache_directory

MAX_BYTES = 5 * 10**9
SHARD_COUNT = 256  # keys are hashes, so shards fill uniformly, and each enforces its own quota without a lock
ENTRY_BYTES = 37 * disk_cache.BLOCK_BYTES  # the pixels of one image, rounded up to blocks
# Without a minimum age, a stream larger than the cache would evict its own first images.
MIN_EVICTION_AGE_SECONDS = 24 * 3600


def read_image(key: str) -> Image.Image | None:
    try:
        return Image.frombytes("RGB", CORRUPTION_SIZE, zlib.decompress(_get_entry_path(key).read_bytes()))
    except (OSError, ValueError, zlib.error):
        return None


def write_image(key: str, image: Image.Image) -> None:
    """Stores `image` under `key`, unless the shard or the disk is full."""
    path = _get_entry_path(key)
    with contextlib.suppress(OSError):
        if _reserve_entry(path) and disk_cache.measure_free_bytes(path.parent) > 0:
            with write_atomically(path, durable=False) as partial_path:
                partial_path.write_bytes(zlib.compress(image.tobytes(), level=0))  # zlib adds a checksum


def _reserve_entry(path: Path) -> bool:
    """Evicts the excess entries of the shard of `path`. Returns True if the shard then has capacity for `path`."""
    capacity = _read_size_limit() // (SHARD_COUNT * ENTRY_BYTES)
    shard_paths = set(path.parent.glob("[0-9a-f]" * len(path.stem) + path.suffix))
    entries = sorted(disk_cache.stat_entries(shard_paths - {path}))
    is_full = 0 < capacity <= len(entries) and time.time() - entries[-capacity].mtime < MIN_EVICTION_AGE_SECONDS
    excess_count = max(0, len(entries) - capacity + (not is_full))
    disk_cache.evict_oldest(entries[:excess_count], math.inf, lambda entry_path: read_image(entry_path.stem))
    return capacity > 0 and not is_full


def _read_size_limit() -> int:
    """Returns a tenth of COMMEM_CACHE_GB in bytes, capped at MAX_BYTES."""
    try:
        return min(MAX_BYTES, disk_cache.read_size_limit() // 10)
    except InputError:  # the feature cache reports an invalid value
        return MAX_BYTES


def _get_entry_path(key: str) -> Path:
    return get_cache_directory() / "corrupted" / key[:2] / f"{key}.pixels"
