"""CoOp checkpoints, in the official pickle format or as safetensors. Loading one never executes its code."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError, safe_open

from commem.atomic import is_missing_or_empty, write_atomically
from commem.errors import InputError
from commem.lazy import Tensor

TRAINING_HINT = "train one with `python -m harness.coop --dataset NAME --out FILE`, and pass it as `--set context=FILE`"


class CoOpContext(NamedTuple):
    vectors: Tensor  # [M, W]
    start_embedding: Tensor | None  # [W]: the start token's embedding, which identifies the training backbone
    image_hashes: Sequence[str]  # of the training images, if the file lists them


def write_context(context: CoOpContext, path: Path, metadata: dict[str, str]) -> None:
    """Writes `context` and `metadata` to `path` as safetensors, with the official tensor names."""
    from safetensors.torch import save_file  # deferred, because it imports torch

    tensors = {"ctx": context.vectors, "token_prefix": context.start_embedding}
    cpu_tensors = {name: tensor.detach().cpu().clone() for name, tensor in tensors.items() if tensor is not None}
    check_replaceable(path)
    with write_atomically(path) as partial_path:
        save_file(cpu_tensors, partial_path, {**metadata, "images": " ".join(context.image_hashes)})


def check_replaceable(path: Path) -> None:
    """Raises an `InputError` if `path` holds anything not written by `write_context`, such as an official file."""
    if is_missing_or_empty(path):
        return
    if path.is_file():
        with contextlib.suppress(OSError, SafetensorError), safe_open(path, "pt") as reader:
            if "images" in (reader.metadata() or {}) and set(reader.keys()) - {"token_prefix"} == {"ctx"}:
                return
    raise InputError(f"{path} exists and is not a context that harness.coop wrote; choose another --out.")


def read_context(path: str) -> CoOpContext:
    if not path:
        raise InputError(f"coop needs a learned context, but the setting `context` is empty; {TRAINING_HINT}.")
    try:
        tensors, metadata = _load_checkpoint(Path(path).expanduser())
        vectors, prefix = tensors["ctx"].detach().float(), tensors.get("token_prefix")
        start_embedding = None if prefix is None else prefix.float().reshape(-1, vectors.shape[-1])[0]
    except Exception as error:
        raise InputError(f"{path} is not a CoOp checkpoint ({type(error).__name__}); {TRAINING_HINT}.") from error
    if vectors.ndim != 2 or not vectors.numel() or not vectors.isfinite().all():
        raise InputError(
            f"{path} must contain one finite context [M, width] for all classes, got shape {list(vectors.shape)}."
        )
    return CoOpContext(vectors, start_embedding, metadata.get("images", "").split())


def _load_checkpoint(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    with path.open("rb") as file:
        is_safetensors = file.read(9)[8:] == b"{"
    if is_safetensors:
        with safe_open(path, "pt") as reader:
            return {name: reader.get_tensor(name) for name in reader.keys()}, reader.metadata() or {}  # noqa: SIM118
    from commem.clip.pickles import load_checkpoint  # deferred, because it imports torch

    return load_checkpoint(path, mmap=False)["state_dict"], {}  # the file may also pickle a scheduler and an optimizer


def check_no_overlap(path: str, image_hashes: Sequence[str]) -> None:
    """Raises an `InputError` if the checkpoint is missing, invalid, or was trained on any of `image_hashes`."""
    if overlap := set(read_context(path).image_hashes).intersection(image_hashes):
        raise InputError(
            f"{path} was trained on {len(overlap):,} of the images to be evaluated, labels included. "
            "Evaluate another split, or train it on other images with `python -m harness.coop`."
        )
