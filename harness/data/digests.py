"""Content hashes of images and files, cached until the file changes."""

import contextlib
import functools
import gzip
import hashlib
import json
import os
import time
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from PIL import Image, UnidentifiedImageError

from commem.atomic import write_atomically
from commem.errors import InputError
from commem.images.conversion import MAX_PIXELS
from harness.data.refs import CorruptedImage, ImageRef, decode_image
from harness.data.text import format_truncated_list
from harness.environment import get_cache_directory

# A newer file could change again within the file system's timestamp resolution, so its digest is not cached.
MIN_FILE_AGE_NS = 2_000_000_000
MAX_THREADS = 8
CHUNK_SIZE = 1024
VALIDATION_VERSION = 2  # increment when `decode_image` becomes stricter, so that images are validated again


class DigestCache:
    """Digests by path and key, with one cache file per directory. Concurrent writes lose only cached entries."""

    def __init__(self, namespace: str) -> None:
        self.namespace = namespace
        self.get_table = functools.cache(self._read_table)
        self.get_stat_signature = functools.cache(_read_stat_signature)
        self.dirty_directories: set[str] = set()

    def get_digest(self, path: str, key: str = "") -> str | None:
        directory, _, name = path.rpartition(os.sep)
        signature, digest = self.get_table(directory).get(f"{name}/{key}", ("", ""))
        return digest if signature == self.get_stat_signature(path) else None

    def put_digest(self, path: str, key: str, digest: str) -> None:
        """Stores `digest` under the stat signature that `get_digest` read before the file was hashed."""
        directory, _, name = path.rpartition(os.sep)
        if signature := self.get_stat_signature(path):
            self.get_table(directory)[f"{name}/{key}"] = [signature, digest]
            self.dirty_directories.add(directory)

    def save_tables(self) -> None:
        for directory in self.dirty_directories:
            with (
                contextlib.suppress(OSError),
                write_atomically(self._get_cache_path(directory), durable=False) as partial_path,
            ):
                partial_path.write_bytes(gzip.compress(json.dumps(self.get_table(directory)).encode(), compresslevel=1))

    def _read_table(self, directory: str) -> dict[str, list[str]]:
        try:
            # gzip's checksum detects corruption.
            return json.loads(gzip.decompress(self._get_cache_path(directory).read_bytes()))
        except (OSError, EOFError, ValueError, zlib.error):
            return {}

    def _get_cache_path(self, directory: str) -> Path:
        directory_hash = hashlib.sha256(os.fsencode(directory)).hexdigest()[:32]
        return get_cache_directory() / "digests" / f"{self.namespace}-{directory_hash}.gz"


def _read_stat_signature(path: str) -> str | None:
    try:
        file_stat = os.stat(path)  # noqa: PTH116
    except OSError:
        return None
    if time.time_ns() - file_stat.st_ctime_ns < MIN_FILE_AGE_NS:
        return None
    return f"{file_stat.st_size} {file_stat.st_mtime_ns} {file_stat.st_ctime_ns}"


def hash_file(path: Path | str) -> str:
    """Returns the SHA-256 hex digest of the file at `path`."""
    path = Path(path).resolve()
    cache = DigestCache("file")
    if (digest := cache.get_digest(str(path))) is None:
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        cache.put_digest(str(path), "", digest)
        cache.save_tables()
    return digest


def hash_images(images: Sequence[ImageRef]) -> list[str]:
    """Returns the SHA-256 of each of `images`. One InputError lists those that are missing, invalid or too large."""
    if corruption_specs := {image.corruption for image in images if isinstance(image, CorruptedImage)}:
        for corruption_spec in corruption_specs:
            corruption_spec.require_library()
        # A corrupted image decodes if its clean image does, so validate that and avoid computing the corruption.
        hash_images(list({image.clean if isinstance(image, CorruptedImage) else image: None for image in images}))
        return hash_image_bytes(images)
    digests, errors = _hash_with_cache(images, DigestCache(f"opened-{VALIDATION_VERSION}"), _hash_and_validate)
    if errors:
        details = format_truncated_list(errors, "\n  ")
        raise InputError(f"{len(errors):,} of {len(images):,} images cannot be used; fix or remove them:\n  {details}")
    return digests


def hash_image_bytes(images: Sequence[ImageRef]) -> list[str]:
    """Returns the hashes of `hash_images` without decoding `images`. An unreadable image has the hash ""."""
    return _hash_with_cache(images, DigestCache("read"), functools.partial(_hash_and_validate, should_decode=False))[0]


def hash_original_images(images: Sequence[ImageRef]) -> list[str]:
    """Returns the hashes of the uncorrupted `images`, so that a corrupted test image is identified as a test image."""
    originals = [image.original for image in images]
    unique_originals = list(dict.fromkeys(originals))
    hashes = dict(zip(unique_originals, hash_image_bytes(unique_originals), strict=True))
    return [hashes[original] for original in originals]


def _hash_with_cache(
    images: Sequence[ImageRef], cache: DigestCache, hash_image: Callable[[ImageRef], tuple[str, str]]
) -> tuple[list[str], list[str]]:
    """Returns the digest of each of `images`, and an error message for each image that `hash_image` rejects."""
    cache_keys = [image.get_cache_key() for image in images]
    digests = [(cache_key and cache.get_digest(*cache_key)) or "" for cache_key in cache_keys]
    uncached_indices = [index for index, digest in enumerate(digests) if not digest]
    errors = []
    try:
        with ThreadPoolExecutor(min(MAX_THREADS, os.cpu_count() or 1)) as pool:
            for start in range(0, len(uncached_indices), CHUNK_SIZE):
                chunk = uncached_indices[start : start + CHUNK_SIZE]
                results = pool.map(hash_image, [images[index] for index in chunk])
                for index, (digest, error_message) in zip(chunk, results, strict=True):
                    digests[index], cache_key = digest, cache_keys[index]
                    if error_message:
                        name = cache_key[0] if cache_key and not cache_key[1] else images[index].name
                        errors.append(f"{name}: {error_message}")
                    elif cache_key:
                        cache.put_digest(*cache_key, digest)
    finally:
        cache.save_tables()
    return digests, errors


def _hash_and_validate(image: ImageRef, should_decode: bool = True) -> tuple[str, str]:
    """Returns (digest, "") for a valid `image`, and otherwise ("", error message)."""
    try:
        content = image.read_bytes()
        if should_decode:
            decode_image(content)
    except FileNotFoundError:
        return "", "missing"
    except UnidentifiedImageError:
        return "", "not an image in a format that Pillow reads"
    except Image.DecompressionBombError:
        return "", f"over the limit of {MAX_PIXELS:,} pixels; scale it down"
    except Exception as error:  # Pillow's decoders raise many exception types
        return "", str(error) or type(error).__name__
    return hashlib.sha256(content).hexdigest(), ""
