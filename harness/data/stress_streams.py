"""Stress orders: deployment conditions under which an adapting method can score below zero-shot CLIP.

Some insert extra images, which have no label and are not scored. The number of scored images is independent of the
seed, so that results can be averaged over seeds.
"""

import io
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from PIL import ImageOps

from commem.errors import InputError
from harness.data.dataset import Dataset
from harness.data.refs import EmbeddedImage, ImageRef

STRESS_ORDERS = ("stuck", "blank", "unlisted", "few_classes", "dominant", "inverted", "brief")
STUCK_FRAMES, BRIEF_LENGTH = 300, 50
BLANK_IMAGE = EmbeddedImage("blank", b"P5 1 1 255\n\0")


@dataclass(frozen=True, slots=True)
class InvertedImage(ImageRef):
    """The grayscale negative of `clean`."""

    clean: ImageRef

    @property
    def original(self) -> ImageRef:
        return self.clean.original

    def read_bytes(self) -> bytes:
        ImageOps.invert(self.clean.open_image().convert("L")).save(content := io.BytesIO(), "PPM")
        return content.getvalue()


def select_stress_subset(dataset: Dataset, order: str) -> tuple[Dataset, Sequence[ImageRef]]:
    """Returns the subset of `dataset` that `order` may score, and the images of the classes that it hides."""
    class_count, labels = len(dataset.classes), dataset.labels
    classes_by_size = np.argsort(-np.bincount(labels, minlength=class_count), kind="stable")
    if order == "few_classes":
        selected_classes = classes_by_size[: max(1 + (class_count > 2), class_count // 10)]
        return dataset.select_samples(np.flatnonzero(np.isin(labels, selected_classes))), ()
    if order == "dominant":
        dominant_indices = np.flatnonzero(labels == classes_by_size[0])
        other_indices = np.random.default_rng(0).permutation(np.flatnonzero(labels != classes_by_size[0]))
        indices = np.concatenate([dominant_indices, other_indices[: len(dominant_indices) // 2]])
        return dataset.select_samples(np.sort(indices)), ()
    if order != "unlisted":
        return dataset, ()
    is_listed = np.arange(class_count) % 3 != 2
    if is_listed[labels].all() or not is_listed[labels].any():
        raise InputError(f"order 'unlisted' hides every third class, but {dataset.name} has too few classes.")
    subset = replace(
        dataset.select_samples(np.flatnonzero(is_listed[labels])),
        classes=tuple(itertools.compress(dataset.classes, is_listed)),
        class_labels=tuple(itertools.compress(dataset.class_labels, is_listed)),
        labels=(is_listed.cumsum() - 1)[labels[is_listed[labels]]],
    )
    return subset, dataset.select_samples(np.flatnonzero(~is_listed[labels])).images


def apply_stress_order(
    stream: Dataset, order: str, unlisted_images: Sequence[ImageRef], seed: int
) -> tuple[Dataset, Sequence[ImageRef], np.ndarray]:
    """Applies `order` to `stream`. Returns the scored samples, all input images, and the scored images' indices."""
    if order == "brief":
        stream = stream.select_samples(np.arange(min(BRIEF_LENGTH, len(stream))))
    if order == "inverted":
        midpoint = len(stream) // 2
        inverted_images = [InvertedImage(image.name, image) for image in stream.images[midpoint:]]
        stream = replace(stream, images=(*stream.images[:midpoint], *inverted_images))
    scored_indices, extra_images = np.arange(len(stream)), list[ImageRef]()
    if order == "stuck":
        extra_images = [stream.images[-1]] * min(STUCK_FRAMES, len(stream))
        scored_indices += len(extra_images)
    elif order in ("blank", "unlisted"):  # one extra image after every second scored image
        permutation = np.random.default_rng(seed).permutation(len(unlisted_images))
        pool = [unlisted_images[index] for index in permutation] or [BLANK_IMAGE]
        extra_images = [pool[index % len(pool)] for index in range((len(stream) - 1) // 2)]
        scored_indices += scored_indices // 2
    scored_images, extra_iterator = dict(zip(scored_indices.tolist(), stream.images, strict=True)), iter(extra_images)
    input_images = tuple(
        scored_images.get(index) or next(extra_iterator) for index in range(len(stream) + len(extra_images))
    )
    return stream, input_images, scored_indices
