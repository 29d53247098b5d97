"""Synthetic images, for timing without a dataset."""

import io

import numpy as np
from PIL import Image

from harness.data.refs import EmbeddedImage, ImageRef


def make_synthetic_images(count: int) -> list[ImageRef]:
    """Returns `count` JPEG images of a typical ImageNet size."""
    images: list[ImageRef] = []
    for index in range(count):
        coarse = np.random.default_rng(index).integers(0, 256, (24, 32, 3), dtype=np.uint8)
        Image.fromarray(coarse).resize((500, 375)).save(content := io.BytesIO(), "JPEG", quality=90)
        images.append(EmbeddedImage(str(index), content.getvalue()))
    return images
