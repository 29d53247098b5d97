"""Reading of a class tree: one directory per class, optionally inside one directory per split.

Also detects top directories that are not classes: domains, splits, or groups as in `animals/cat` and `vehicles/bus`.
"""

import re
import shlex
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from commem.errors import InputError
from harness.data.file_scanner import (
    is_image_file,
    list_entries,
    list_subdirectories,
    make_natural_sort_key,
    partition_image_files,
    walk_files,
)
from harness.data.refs import make_image_file
from harness.data.split_names import SPLIT_NAMES, normalize_split_name
from harness.data.tables import ImageList, ListedImage, is_parquet
from harness.data.text import format_truncated_list, is_index_range, make_match_key

SPLIT_PATTERN = re.compile("|".join(sorted(SPLIT_NAMES, key=len, reverse=True)))
WRAPPER_PATTERN = re.compile(r"images?|imgs?|data", re.IGNORECASE)
BATCH_PATTERN = r"(19|20)\d\d([-_. ]?\d\d){0,2}|(batch|part|set|session|day|cam|camera|video|clip)[-_ ]*\d+"
# Matches the subdirectories that only subdivide the images of one class.
NON_CLASS_PATTERN = re.compile(f"{WRAPPER_PATTERN.pattern}|{BATCH_PATTERN}|{SPLIT_PATTERN.pattern}", re.IGNORECASE)
PARTITION_PATTERN = re.compile(r"(part|batch|shard|chunk|fold|images?)[-_ ]*[0-9]+", re.IGNORECASE)
# Other names with digits, such as patient_017 or IMG2041, identify a source of images within a class.
CLASS_NAME_PATTERN = re.compile(
    r"\D+|n[0-9]{8}.*|[0-9]{1,5}[-_. ]+\D+|(c|class|label|category)[-_ ]*[0-9]+", re.IGNORECASE
)
MAX_PRINTED_NAMES = 50


def find_split_directories(path: Path) -> dict[str, str]:
    """Returns the split name of each split directory in `path`, or an empty dict if the directories are classes."""
    directories = list_subdirectories(path)
    standard_names = [name for name in directories if name.lower() in SPLIT_NAMES]
    nested_names = [name for name in standard_names if list_subdirectories(path / name)]
    if not nested_names or (
        len(standard_names) < len(directories) and all(normalize_split_name(name) == "train" for name in nested_names)
    ):
        return {}  # "train" may be a class name
    return {
        name: normalize_split_name(name) for name in directories if name in standard_names or _has_classes(path / name)
    }


def read_class_tree(path: Path, splits: dict[str, str]) -> ImageList:
    """Reads the directories in `splits`, which maps each to its split name. The key "" denotes `path` itself."""
    tree = ImageList(is_class_tree=True)
    for split_directory, split in splits.items():
        prefix = f"{split_directory}/" if split_directory else ""
        split_path = path / split_directory
        entries = list_entries(split_path)
        unlabeled_names, other_files = partition_image_files(
            path, (prefix + entry.name for entry in entries if not entry.is_dir())
        )
        class_directories = [entry.name for entry in entries if entry.is_dir()]
        if unlabeled_names and (class_directories or not split_directory):
            raise InputError(
                f"{split_path} has images outside any class directory "
                f"({format_truncated_list(unlabeled_names, max_items=3)}). Move them into one, "
                "pass a CSV file of paths and labels, or use `python -m harness.predict` for unlabeled images."
            )
        tree.samples += [ListedImage(make_image_file(path, name), "", split) for name in unlabeled_names]
        tree.non_image_files += filter(is_parquet, other_files)  # a README or class file needs no warning
        image_counts: dict[str, Counter[str]] = {}
        for label in class_directories:
            image_names, other_files = partition_image_files(path, walk_files(split_path / label, f"{prefix}{label}/"))
            is_wrapper = len(class_directories) == 1 and _is_wrapper_name(label, split_directory)
            tree.samples += [
                ListedImage(make_image_file(path, name), "" if is_wrapper else label, split) for name in image_names
            ]
            tree.non_image_files += other_files
            if image_names:
                image_counts[label] = Counter(name[len(prefix) :].rpartition("/")[0] for name in image_names)
            else:
                tree.empty_directories[label] = split_path / label
        tree.layout_warning = tree.layout_warning or _describe_wrong_level(split_path, image_counts)
    used_labels = {sample.label for sample in tree.samples}
    tree.empty_directories = {
        label: directory for label, directory in tree.empty_directories.items() if label not in used_labels
    }
    return tree


def _is_wrapper_name(name: str, split_directory: str) -> bool:
    """Returns True if `name` only wraps the images of `split_directory`, as in `test/images` or `test/test`."""
    repeats_split = normalize_split_name(name) == normalize_split_name(split_directory)
    return bool(split_directory and (repeats_split or WRAPPER_PATTERN.fullmatch(name)))


def _has_classes(directory: Path) -> bool:
    try:
        return any(
            is_image_file(directory / name, file)
            for name in list_subdirectories(directory)
            for file in walk_files(directory / name)
        )
    except InputError:  # an unreadable directory must not prevent reading its sibling splits
        return False


def _describe_wrong_level(path: Path, image_counts: dict[str, Counter[str]]) -> str:
    """Returns an error message if the directories in `path` look like domains or splits, and otherwise "".

    `image_counts` maps each label to the number of images in each of its subdirectories.
    """
    parent_counts = Counter(
        name for directories in image_counts.values() for name in set().union(*map(_extract_class_names, directories))
    )
    shared_names = {name for name, count in parent_counts.items() if count > 1 or len(image_counts) == 1}
    suspect_labels = [
        label for label, directories in image_counts.items() if _is_mostly_under(directories, shared_names)
    ]
    problem = "look like domains or splits" if len(image_counts) > 1 else "contains the entire dataset"
    if 2 * len(suspect_labels) < len(image_counts):
        suspect_labels, problem = _find_split_like_names(list(image_counts)), "look like splits"
    if not suspect_labels:
        return ""
    example_label = next((label for label in suspect_labels if "test" in label.lower()), suspect_labels[0])
    class_parents = [
        _get_shared_parent(directory, shared_names)
        for directory in image_counts[example_label]
        if _extract_class_names(directory) & shared_names
    ]
    return (
        f"{path}: {format_truncated_list(suspect_labels)} {problem}, and would be scored as classes. "
        f"Pass the parent of the class directories, such as {path / min(class_parents, default=example_label)}, "
        "or use `python -m harness.predict` for unlabeled images. If they are the classes, list them in --classes FILE."
    )


def _extract_class_names(directory: str) -> set[str]:
    return {name for name in directory.split("/")[1:] if not NON_CLASS_PATTERN.fullmatch(name)}


def _is_mostly_under(image_counts: Counter[str], shared_names: set[str]) -> bool:
    """Returns True if most images in `image_counts` are under `shared_names`, and under more than one of them."""
    matches = {
        directory: names for directory in image_counts if (names := _extract_class_names(directory) & shared_names)
    }
    return (
        len(set().union(*matches.values())) > 1
        and 2 * sum(image_counts[directory] for directory in matches) > image_counts.total()
    )


def _get_shared_parent(directory: str, shared_names: set[str]) -> str:
    """Returns the prefix of `directory` before the first of `shared_names`, without a trailing split directory."""
    components = directory.split("/")
    depth = next(depth for depth in range(1, len(components)) if components[depth] in shared_names)
    return "/".join(components[: depth - (depth > 1 and components[depth - 1].lower() in SPLIT_NAMES)])


def _find_split_like_names(directories: Sequence[str]) -> list[str]:
    """Returns the `directories` that differ only in a split name (seg_train, seg_test), if at least half do."""
    patterns = {name: SPLIT_PATTERN.sub("/", name.lower()) for name in directories}
    counts = Counter(patterns.values())
    matches = [name for name, pattern in patterns.items() if "/" in pattern and counts[pattern] > 1]
    return matches if 2 * len(matches) >= len(directories) else []


def check_class_level(path: Path, tree: ImageList, has_splits: bool) -> ImageList:
    """Returns `tree`, with `layout_warning` and one alternative per deeper level if its labels may be class groups."""
    labels = {sample.label for sample in tree.samples if sample.label}
    is_partitioned = len(labels) > 1 and all(map(PARTITION_PATTERN.fullmatch, labels))
    if tree.layout_warning and not is_partitioned:
        return tree
    directories = [
        tuple(sample.image.name.split("/")[has_splits:-1]) if sample.label else () for sample in tree.samples
    ]
    lineages = {directory: _get_lineage(directory) for directory in set(directories)}
    sample_counts = Counter(lineages[directory] for directory in directories if directory)
    if not is_partitioned and not _has_groups(sample_counts):
        return tree
    # Pooling `part0/train/cat` with `part0/test/cat` would put training images in the test split.
    has_nested_splits = any(name.lower() in SPLIT_NAMES for directory in lineages for name in directory[1:-1])
    labelings = [
        [
            replace(sample, label="".join(lineages[directory][:depth][-1:]))
            for sample, directory in zip(tree.samples, directories, strict=True)
        ]
        for depth in range(2, max(map(len, sample_counts)) + 1)
        if not has_nested_splits
    ]
    if tree.layout_warning and not labelings:
        return tree
    choices = "".join(
        _describe_labeling({sample.label for sample in samples if sample.label})
        for samples in (tree.samples, *labelings)
    )
    warning = (
        f"{path}: the directories {format_truncated_list(sorted(labels, key=make_natural_sort_key))} "
        f"may group the images instead of naming their classes.{choices}\n"
        "Otherwise pass a list with the columns 'path' and 'label', or use `python -m harness.predict`."
    )
    return replace(tree, layout_warning=warning, alternatives=labelings)


def _get_lineage(directory: Sequence[str]) -> tuple[str, ...]:
    """Returns the components of `directory` without wrappers, dates, batches and repeats of the top name."""
    nested = (name for name in directory[1:] if make_match_key(name) != make_match_key(directory[0]))
    return (*directory[:1], *(name for name in nested if not NON_CLASS_PATTERN.fullmatch(name)))


def _has_groups(sample_counts: Counter[tuple[str, ...]]) -> bool:
    """Returns True if most top directories have most of their images in subdirectories named like classes."""
    children = {lineage[:2] for lineage in sample_counts if len(lineage) > 1}
    is_numbered = is_index_range([name for _, name in children])
    margins: Counter[str] = Counter()  # per top directory, its images in subdirectories minus its other images
    for lineage, sample_count in sample_counts.items():
        margins[lineage[0]] += sample_count if len(lineage) > 1 else -sample_count
    groups = {name for name, margin in margins.items() if margin > 0}
    class_names = [name for _, name in children if is_numbered or CLASS_NAME_PATTERN.fullmatch(name)]
    return (
        2 * len(groups) > len(margins)
        and 2 * len(class_names) >= len(children)
        and len({name for group, name in children if group in groups}) > 1
        and sum(group in groups for group, _ in children) > len(groups)
    )


def _describe_labeling(labels: Collection[str]) -> str:
    """Returns the message line that explains how to select `labels` as the classes, in their default order."""
    names = sorted(labels, key=make_natural_sort_key)
    action = "write their names to classes.txt, one per line,"
    if len(names) <= MAX_PRINTED_NAMES:
        action = f"run `printf '%s\\n' {shlex.join(names)} > classes.txt`"
    return (
        f"\n  If the classes are the {len(names):,} directories {format_truncated_list(names)}: "
        f"{action} and add --classes classes.txt"
    )
