"""Benchmark integrity checks: missing files, counts and checksums, and labels that give chance-level accuracy."""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from commem.errors import InputError
from harness.data.benchmarks import BENCHMARKS, Benchmark
from harness.data.dataset import Dataset
from harness.data.layouts import read_benchmark
from harness.data.refs import ImageFile
from harness.data.text import format_truncated_list

MIN_SAMPLES = 500
MIN_CLASSES = 50
CHANCE_MARGIN = 0.03  # CLIP's published accuracy is at least 13 points above chance on every benchmark


def find_integrity_errors(benchmark: Benchmark, data_root: Path) -> list[str]:
    """Returns a message per missing file or wrong count in the evaluation splits of `benchmark`, ignoring `train`."""
    errors = []
    for split, expected_size in benchmark.split_sizes.items():
        try:
            samples = read_benchmark(benchmark, split, data_root)
        except InputError as error:
            errors.append(str(error))
            continue
        counts = [
            ("classes", len(samples.classes), benchmark.class_count),
            ("images", len(samples.images), expected_size),
        ]
        errors += [
            f"{benchmark.name}: the {split} split has {actual:,} {unit}, expected {expected:,}."
            for unit, actual, expected in counts
            if actual != expected
        ]
        paths = [image.path for image in samples.images if isinstance(image, ImageFile)]
        if missing_paths := [path for path in paths if not os.path.isfile(path)]:  # noqa: PTH113
            details = format_truncated_list(missing_paths, "\n  ")
            errors.append(
                f"{benchmark.name}: {len(missing_paths):,} of {len(paths):,} {split} images are missing:\n  {details}"
            )
    return list(dict.fromkeys(errors))


def find_integrity_warnings(benchmark: Benchmark, data_root: Path) -> list[str]:
    """Returns a message per problem that does not prevent a run, but may change its results or available prompts."""
    cupl_path = benchmark.get_cupl_path(data_root)
    downloads = {cupl_path: benchmark.cupl}
    if benchmark.split_file:
        downloads[benchmark.find_directory(data_root) / benchmark.split_file.name] = benchmark.split_file
    warnings = [
        f"{path} differs from the published file; remove it and fetch again to restore it."
        for path, download in downloads.items()
        if path.is_file() and not has_checksum(path, download.checksum)
    ]
    if not cupl_path.is_file():
        warnings.append(f"{cupl_path} is missing; only --prompts cupl requires it, and fetch downloads it.")
    return warnings


def has_checksum(path: Path, checksum: str | None) -> bool:
    if checksum is None:
        return True
    algorithm, _, expected = checksum.partition(":")
    header = b"blob %d\0" % path.stat().st_size if algorithm == "git" else b""
    digest = hashlib.new("sha1" if algorithm == "git" else algorithm, header, usedforsecurity=False)
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: digest).hexdigest() == expected


def check_labels(dataset: Dataset, predictions: Sequence[int] | np.ndarray) -> None:
    """Raises InputError if the zero-shot `predictions` for a prefix of `dataset` are near chance on a benchmark.

    The predictions must come from a pretrained model. Accuracy is averaged over classes, and is checked only after
    `MIN_CLASSES` (or all) classes have appeared, because a stream may start with one hard class.
    """
    predicted = np.asarray(predictions)
    labels, part_indices = dataset.labels[: len(predicted)], dataset.part_indices[: len(predicted)]
    class_count = len(dataset.classes)
    for part_index, name in enumerate(dataset.part_names):
        mask = part_indices == part_index
        class_sizes = np.bincount(labels[mask], minlength=class_count)
        if (
            name not in BENCHMARKS
            or mask.sum() < MIN_SAMPLES
            or np.count_nonzero(class_sizes) < min(class_count, MIN_CLASSES)
        ):
            continue
        correct_counts = np.bincount(labels[mask & (predicted == labels)], minlength=class_count)
        accuracy = np.mean(correct_counts[class_sizes > 0] / class_sizes[class_sizes > 0])
        if accuracy < 1 / class_count + CHANCE_MARGIN:
            raise InputError(
                f"{name}: the labels look wrong. Zero-shot accuracy over {mask.sum():,} images is {accuracy:.1%}, "
                f"and chance is {1 / class_count:.1%}. Run `python -m harness.data check {name}`, "
                "and verify that your copy has the original file and directory names."
            )
