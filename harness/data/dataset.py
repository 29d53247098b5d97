"""Dataset types: ordered sequences of labeled images."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from harness.data.refs import ImageRef
from harness.data.text import format_truncated_list, make_match_key

SPLITS = ("train", "val", "test")


@dataclass(frozen=True, eq=False)
class Dataset:
    name: str
    split: str
    classes: tuple[str, ...]
    templates: tuple[str, ...]
    images: Sequence[ImageRef]
    labels: np.ndarray  # [N], indices into classes
    part_names: tuple[str, ...]  # one, unless the stream is continual
    part_indices: np.ndarray  # [N], indices into part_names
    class_labels: tuple[str, ...] = ()  # the source data's label for each class, if known
    base_names: tuple[str, ...] = ()  # per part, the dataset name without corruption or parent directories

    @property
    def base_name(self) -> str:
        """The name of the dataset whose published settings apply."""
        return (self.base_names or self.part_names)[0]

    def __len__(self) -> int:
        return len(self.images)

    def count_part_images(self) -> list[int]:
        return np.bincount(self.part_indices, minlength=len(self.part_names)).tolist()

    def select_samples(self, indices: Sequence[int] | np.ndarray) -> "Dataset":
        index_array = np.asarray(indices, dtype=np.int64)
        return replace(
            self,
            images=tuple(self.images[index] for index in index_array.tolist()),
            labels=self.labels[index_array],
            part_indices=self.part_indices[index_array],
        )


@dataclass(frozen=True)
class SplitSamples:
    """The class names, images and labels that a reader returns for one split."""

    classes: Sequence[str]
    images: Sequence[ImageRef]
    labels: Sequence[int]
    class_labels: Sequence[str] = ()  # defaults to the class indices


def describe_classes(dataset: Dataset) -> str:
    """Returns a one-line summary of the classes of `dataset`, such as "3 classes: 0 = cat, 1 = dog, 2 = ship"."""
    labels = dataset.class_labels if len(dataset.class_labels) == len(dataset.classes) else dataset.classes
    pairs = [
        name if make_match_key(label) == make_match_key(name) else f"{label} = {name}"
        for label, name in zip(labels, dataset.classes, strict=True)
    ]
    return f"{len(pairs):,} classes: {format_truncated_list(pairs)}"
