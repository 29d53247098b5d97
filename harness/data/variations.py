"""DiffTPT's generated variations, stored by image hash so that streams and datasets share them."""

import os
from collections.abc import Sequence
from pathlib import Path

from commem.errors import InputError
from harness.data.dataset import Dataset
from harness.data.refs import ImageRef, make_image_file


def get_variation_path(digest: str, index: int) -> str:
    """Returns the relative path of variation `index` of the image whose hash is `digest`."""
    return f"{digest[:2]}/{digest}/{index:03}.jpg"


def find_missing_variations(directory: Path, digest: str, count: int) -> list[int]:
    """Returns the indices below `count` of the variations of `digest` that are missing from `directory`."""
    try:
        image_directory = (directory / get_variation_path(digest, 0)).parent
        filenames = set(os.listdir(image_directory))  # noqa: PTH208 (creating millions of Path objects is slow)
    except (FileNotFoundError, NotADirectoryError):
        filenames = set()
    return [index for index in range(count) if get_variation_path(digest, index).rpartition("/")[2] not in filenames]


def find_variations(directory: str, dataset: Dataset, digests: Sequence[str], count: int) -> list[list[ImageRef]]:
    """Returns the first `count` variations of each image of `dataset`. `digests` are the image hashes."""
    command = (
        f"`python -m harness.generate --out {directory or 'DIR'} --count {count}` "
        "with the --datasets, --split, --seeds, --order and limits of this run"
    )
    if not directory:
        raise InputError(f"difftpt needs generated variations. Run {command}, then add `--set variations=DIR`.")
    variations_root = Path(directory).expanduser().absolute()
    if incomplete_indices := [
        index for index, digest in enumerate(digests) if find_missing_variations(variations_root, digest, count)
    ]:
        raise InputError(
            f"{variations_root} lacks variations of {len(incomplete_indices):,} of the {len(digests):,} "
            f"{dataset.name} images, such as {dataset.images[incomplete_indices[0]].name}. Run {command}."
        )
    return [
        [make_image_file(variations_root, get_variation_path(digest, index)) for index in range(count)]
        for digest in digests
    ]
