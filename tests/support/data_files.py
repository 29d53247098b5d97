"""Small test images, class trees and shards. The gray level (`shade`) of an image identifies it."""

import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from harness import data


def encode_gray_image(shade, image_format="PNG"):
    buffer = io.BytesIO()
    Image.new("L", (4, 4), shade).save(buffer, image_format, lossless=True)
    return buffer.getvalue()


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def write_image_tree(directory, *names):
    for shade, name in enumerate(names):
        write_file(directory / name, encode_gray_image(shade))
    return directory


def write_shard(path, shades, labels, class_names=("sea_lion", "dog")):
    table = pa.table(
        {"image": [{"bytes": encode_gray_image(shade), "path": None} for shade in shades], "label": labels}
    )
    metadata = {"info": {"features": {"label": {"names": list(class_names), "_type": "ClassLabel"}}}}
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table.replace_schema_metadata({"huggingface": json.dumps(metadata)}), path, row_group_size=2)
    return path


def load_shades_and_classes(spec, split="test", classes=None):
    dataset = data.load_dataset(str(spec), split, None, classes)
    pairs = zip(dataset.images, dataset.labels, strict=True)
    return [(image.open_image().getpixel((0, 0))[0], dataset.classes[label]) for image, label in pairs]


def make_random_image(width=60, height=45, seed=0):
    coarse_pixels = np.random.default_rng(seed).integers(30, 256, (5, 5, 3), dtype=np.uint8)
    return Image.fromarray(coarse_pixels).resize((width, height))
