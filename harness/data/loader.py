"""Loading of a `Dataset` from a stream spec."""

import functools
from dataclasses import replace
from pathlib import Path

import numpy as np

from commem.defaults import DEFAULT_TEMPLATES
from commem.errors import InputError
from harness.data import corruptions
from harness.data.benchmarks import BENCHMARKS
from harness.data.class_names import rename_benchmark_classes
from harness.data.corrupted_benchmarks import CORRUPTED_BENCHMARKS
from harness.data.custom_datasets import list_custom_images, list_custom_splits, read_custom_dataset
from harness.data.dataset import SPLITS, Dataset, SplitSamples
from harness.data.file_scanner import list_subdirectories
from harness.data.layouts import DIGITS_SPLITS, DIGITS_TEMPLATES, read_benchmark, read_digits, require_data_root
from harness.data.refs import CorruptedImage, ImageRef
from harness.data.specs import (
    DATASET_NAMES,
    StreamPart,
    find_registered_name,
    get_stream_name,
    name_parts,
    parse_spec,
    to_absolute_path,
)
from harness.data.split_names import make_missing_split_error, normalize_split_name
from harness.data.text import format_truncated_list, make_match_key


def list_splits(spec: str, data_root: Path | None = None) -> tuple[str, ...]:
    """Returns the splits that all parts of `spec` have, with train, val and test before any others."""
    part_splits = [_list_part_splits(part) for part in parse_spec(spec)]
    return tuple(split for split in part_splits[0] if all(split in splits for splits in part_splits))


def load_dataset(spec: str, split: str, data_root: Path | None = None, classes: Path | None = None) -> Dataset:
    """Returns `split` of `spec` in file order. `classes` is the path of an optional class file."""
    class_file = None if classes is None else Path(classes).expanduser()
    load_part = functools.cache(lambda part: _load_part(part, normalize_split_name(split), data_root, class_file))
    parsed_parts = parse_spec(spec)
    parts = [expanded for part in parsed_parts for expanded in part.expand_corruptions()]
    datasets = [
        _corrupt_dataset(load_part(StreamPart(part.source)), part)
        if part.corruption and not _get_corrupted_benchmark_name(part)
        else load_part(part)
        for part in parts
    ]
    if len(parts) == 1:
        return datasets[0]
    part_names = [part.corruption for part in parts] if len(parsed_parts) == 1 else name_parts(parts, parts)
    return _concatenate_parts(datasets, get_stream_name(spec), part_names)


def load_unlabeled_images(path: Path | str) -> list[ImageRef]:
    """Returns the images at `path`: a directory, an image list, Parquet shards or a single image."""
    path = to_absolute_path(str(path))
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    if not (images := list_custom_images(path)):
        raise InputError(f"{path} has no images.")
    return images


def find_corrupted_directory(name: str, data_root: Path) -> Path:
    """Returns the directory of the corrupted benchmark `name` in `data_root`, or its default path if there is none."""
    matches = (
        directory
        for directory in (list_subdirectories(data_root) if data_root.is_dir() else ())
        if find_registered_name(directory) == name
    )
    return data_root / next(matches, CORRUPTED_BENCHMARKS[name].default_directory)


def _get_corrupted_benchmark_name(part: StreamPart) -> str | None:
    """Returns the corrupted benchmark that `part` denotes by registered name or directory name, or None."""
    if part.source in CORRUPTED_BENCHMARKS and not part.corruption:
        raise InputError(f"{part} requires a corruption and a severity, as in {part}@gaussian_noise:5 or {part}@all:5.")
    name = find_registered_name(Path(part.source).name)
    return name if part.corruption and name in CORRUPTED_BENCHMARKS else None


def _list_part_splits(part: StreamPart) -> tuple[str, ...]:
    if _get_corrupted_benchmark_name(part):
        return ("test",)
    if part.source in BENCHMARKS:
        return ("test",) if BENCHMARKS[part.source].layout == "imagenet" else SPLITS
    return DIGITS_SPLITS if part.source == "digits" else list_custom_splits(Path(part.source))


def _load_part(part: StreamPart, split: str, data_root: Path | None, class_file: Path | None) -> Dataset:
    name, corrupted_name = part.get_display_name(), _get_corrupted_benchmark_name(part)
    if part.source in DATASET_NAMES or corrupted_name:
        if split not in _list_part_splits(part):
            raise make_missing_split_error(name, split, _list_part_splits(part))
        samples, templates = _read_registered_dataset(part, split, data_root)
        if class_file and samples.images:
            samples = replace(samples, classes=rename_benchmark_classes(samples, class_file, name))
    else:
        samples, templates = read_custom_dataset(Path(part.source), split, class_file), DEFAULT_TEMPLATES
    if not samples.images:
        raise InputError(f"{name} has no images in its {split} split; run `python -m harness.data check {name}`.")
    return Dataset(
        name=name,
        split=split,
        classes=tuple(samples.classes),
        templates=templates,
        images=tuple(samples.images),
        labels=np.array(samples.labels, dtype=np.int64),
        part_names=(name,),
        part_indices=np.zeros(len(samples.labels), dtype=np.int64),
        class_labels=tuple(samples.class_labels or map(str, range(len(samples.classes)))),
        base_names=(CORRUPTED_BENCHMARKS[corrupted_name].base if corrupted_name else name,),
    )


def _read_registered_dataset(
    part: StreamPart, split: str, data_root: Path | None
) -> tuple[SplitSamples, tuple[str, ...]]:
    """Returns the samples of `split` and the prompt templates for a `part` that has a registered name."""
    if name := _get_corrupted_benchmark_name(part):
        directory = (
            find_corrupted_directory(name, require_data_root(data_root, name))
            if part.source == name
            else Path(part.source)
        )
        corrupted = CORRUPTED_BENCHMARKS[name]
        return corrupted.read_samples(directory, part.corruption, part.severity, data_root), corrupted.templates
    if part.source == "digits":
        return read_digits(split), DIGITS_TEMPLATES
    benchmark = BENCHMARKS[part.source]
    return read_benchmark(benchmark, split, require_data_root(data_root, part.source)), benchmark.templates


def _corrupt_dataset(dataset: Dataset, part: StreamPart) -> Dataset:
    """Returns `dataset` with the corruption of `part`, which is applied lazily when an image is decoded."""
    corruption_spec = corruptions.CorruptionSpec(part.corruption, part.severity, corruptions.get_library_version())
    return replace(
        dataset,
        name=part.get_display_name(),
        images=tuple(CorruptedImage(image.name, image, corruption_spec) for image in dataset.images),
        part_names=(part.get_display_name(),),
    )


def _concatenate_parts(parts: list[Dataset], name: str, part_names: list[str]) -> Dataset:
    """Returns the continual stream of `parts`, with the classes and templates of the first part."""
    first_part = parts[0]
    occurrences = [part_names[: index + 1].count(part_name) for index, part_name in enumerate(part_names)]
    return Dataset(
        name=name,
        split=first_part.split,
        classes=first_part.classes,
        templates=first_part.templates,
        images=tuple(image for part in parts for image in part.images),
        labels=np.concatenate([_remap_labels(part, first_part) for part in parts]),
        part_names=tuple(
            part_name if occurrence == 1 else f"{part_name}#{occurrence}"
            for part_name, occurrence in zip(part_names, occurrences, strict=True)
        ),
        part_indices=np.repeat(np.arange(len(parts)), [len(part) for part in parts]),
        class_labels=first_part.class_labels,
        base_names=tuple(part.base_name for part in parts),
    )


def _remap_labels(part: Dataset, reference: Dataset) -> np.ndarray:
    part_keys, reference_keys = ([make_match_key(name) for name in dataset.classes] for dataset in (part, reference))
    if part_keys == reference_keys:
        return part.labels
    mismatches = set(part_keys) ^ set(reference_keys) or {key for key in part_keys if reference_keys.count(key) > 1}
    if mismatches:
        raise InputError(
            "all parts of a continual stream must have the same classes; "
            f"{reference.name} and {part.name} differ in {format_truncated_list(sorted(mismatches))}."
        )
    return np.array([reference_keys.index(key) for key in part_keys])[part.labels]
