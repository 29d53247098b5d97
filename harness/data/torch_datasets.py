"""Export of a torch `Dataset` to image files and lists in the cache directory, which any worker can read."""

import hashlib
import json
import operator
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from commem.atomic import write_atomically
from commem.errors import InputError
from commem.images.conversion import to_image, to_rgb
from harness.environment import get_cache_directory


def export_torch_dataset(name: str, dataset: Any) -> Path:
    """Exports `dataset` and returns the directory of its Parquet image lists.

    `dataset` yields (image, class index) and has `.classes`, or maps split names to such datasets.
    """
    from pyarrow import Table, parquet

    if not name.strip(". ") or "/" in name:
        raise InputError(f"invalid dataset name '{name}'; use a name without a slash.")
    export_root, tables = get_cache_directory() / "datasets", {}
    for split, split_dataset in (dataset if isinstance(dataset, Mapping) else {"test": dataset}).items():
        if not hasattr(split_dataset, "classes") or not str(split).isidentifier():
            raise InputError(
                f"{name} must be a torch Dataset with `.classes`, or a dict that maps split names to such datasets."
            )
        rows = [{"path": path, "label": label} for path, label in _export_images(name, split_dataset, export_root)]
        # The class names are stored in Hugging Face's metadata format.
        metadata = {"info": {"features": {"label": {"names": list(map(str, split_dataset.classes))}}}}
        tables[split] = rows, json.dumps(metadata)
    directory = export_root / hashlib.sha256(json.dumps(tables).encode()).hexdigest()[:20] / name
    for split, (rows, metadata_json) in tables.items():
        with write_atomically(directory / f"{split}.parquet", durable=False) as partial_path:
            parquet.write_table(Table.from_pylist(rows, metadata={"huggingface": metadata_json}), partial_path)
    return directory


def _export_images(name: str, dataset: Any, export_root: Path) -> list[tuple[str, int]]:
    from torchvision.datasets import ImageFolder

    if type(dataset) is ImageFolder and not (dataset.transform or dataset.target_transform):
        return [(str(Path(path).absolute()), label) for path, label in dataset.samples]
    samples = []
    for index, item in enumerate((dataset[i] for i in range(len(dataset))) if hasattr(dataset, "__len__") else dataset):
        try:
            image, label = to_rgb(to_image(item[0])), operator.index(item[1])
        except (TypeError, ValueError, LookupError) as error:
            raise InputError(f"item {index} of {name} must be an image and its class index: {error}") from error
        relative_path = (
            f"images/{index:06}-{hashlib.sha256(repr(image.size).encode() + image.tobytes()).hexdigest()[:20]}.png"
        )
        if not (export_root / relative_path).exists():
            with write_atomically(export_root / relative_path) as partial_path:
                image.save(partial_path, "PNG", compress_level=1)
        samples.append((f"../../{relative_path}", label))
    return samples
