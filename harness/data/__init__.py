"""Datasets, their prompts and their streams. Importing this package imports neither torch nor pandas."""

from harness.data.class_names import read_classes
from harness.data.dataset import Dataset, describe_classes
from harness.data.digests import hash_file, hash_image_bytes, hash_images, hash_original_images
from harness.data.integrity import check_labels
from harness.data.loader import list_splits, load_dataset, load_unlabeled_images
from harness.data.prompts import build_class_prompts
from harness.data.refs import ImageRef
from harness.data.specs import expand_specs, get_stream_name, make_unique_stream_names
from harness.data.streams import order_stream, parse_order, split_holdout
from harness.data.torch_datasets import export_torch_dataset

__all__ = [
    "Dataset",
    "ImageRef",
    "build_class_prompts",
    "check_labels",
    "describe_classes",
    "expand_specs",
    "export_torch_dataset",
    "get_stream_name",
    "hash_file",
    "hash_image_bytes",
    "hash_images",
    "hash_original_images",
    "list_splits",
    "load_dataset",
    "load_unlabeled_images",
    "make_unique_stream_names",
    "order_stream",
    "parse_order",
    "read_classes",
    "split_holdout",
]
