"""Checkpoint reader: locates the CLIP weights under any wrapper or key prefix, and loads them."""

import contextlib
import logging
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import open_clip
import safetensors
import torch
from torch import Tensor

from commem.clip import pickles
from commem.clip.architectures import make_transformers_format_error
from commem.errors import InputError

# The key components that DataParallel, torch.compile, FSDP and activation checkpointing insert, at any depth.
WRAPPER_KEYS = frozenset({"module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"})
IMAGE_TOWER_PREFIXES = ("visual.", "image_encoder.", "vision_model.")  # in open_clip, MobileCLIP and Transformers
DERIVED_BUFFERS = ("attn_mask", "position_ids", "num_batches_tracked")  # optional in a checkpoint


class Checkpoint(NamedTuple):
    state: dict[str, Tensor]  # the CLIP model's tensors, under open_clip's keys
    attributes: dict[str, Any]  # the scalars and class names of its modules, if the file stores modules
    metadata: dict[str, Any]  # every scalar in the file, under its dotted key
    key: str  # selects `state` in the file; empty for the default


def read_state_dict(path: Path, key: str = "") -> Checkpoint:
    """Returns the CLIP model in `path`. `key` selects one in a file that contains several, such as an EMA copy."""
    values = _read_values(path)
    tensors = {name: value for name, value in values.items() if isinstance(value, Tensor)}
    prefixes = [name.removesuffix("logit_scale") for name in tensors if name.endswith("logit_scale")]
    states = {prefix: _select_prefix(tensors, prefix) for prefix in prefixes}
    states = {
        prefix: state
        for prefix, state in states.items()
        if any(name.startswith(IMAGE_TOWER_PREFIXES) for name in state)
    }
    if not states:
        examples = f", such as {', '.join(list(tensors)[:3])}" if tensors else ""
        raise InputError(
            f"{path} contains no CLIP model: expected logit_scale and visual.* under one key prefix, but it has "
            f"{len(tensors)} tensors{examples}."
        )
    default_prefix = _find_default_prefix(states)
    prefix = next((prefix for prefix in states if prefix.removesuffix(".") == key), None) if key else default_prefix
    if prefix is None:
        problem = f"no CLIP model under the key '{key}'" if key else f"{len(states)} CLIP models with different weights"
        choices = " or ".join(format_source(path, prefix.removesuffix(".")) for prefix in states)
        raise InputError(f"{path} contains {problem}; specify {choices}.")
    if any(name.startswith("vision_model.") for name in states[prefix]):
        raise make_transformers_format_error(path)
    metadata = {name: value for name, value in values.items() if name not in tensors}
    selected_key = "" if prefix == default_prefix else key
    return Checkpoint(states[prefix], _select_prefix(metadata, prefix), metadata, selected_key)


def format_source(path: Path, key: str) -> str:
    """Returns `FILE#KEY`, or `FILE` if `key` is empty."""
    return f"{path}#{key}" if key else str(path)


def _read_values(path: Path) -> dict[str, Any]:
    """Returns every tensor and scalar in the file, under its dotted key. The format is detected from the contents."""
    try:
        with path.open("rb") as file:
            header = file.read(24)
        if header[8:9] == b"{":
            with safetensors.safe_open(path, "pt") as reader:
                return (reader.metadata() or {}) | {name: reader.get_tensor(name) for name in reader.keys()}  # noqa: SIM118
        if pickles.is_torchscript(path):
            return dict(pickles.flatten_object(pickles.load_torchscript(path)))
        if header.startswith(b"PK") and not zipfile.is_zipfile(path):
            raise ValueError("the zip archive is truncated; copy or download it again")
        if not header.startswith((b"PK", b"\x80")):
            raise ValueError(f"expected a torch.save, TorchScript or safetensors file, but it starts with {header!r}")
        return dict(pickles.flatten_object(pickles.load_checkpoint(path, mmap=header.startswith(b"PK"))))
    except Exception as error:
        reason = str(error).partition("\n")[0].rstrip(".") or type(error).__name__
        raise InputError(f"cannot read the checkpoint {path}: {reason}.") from error


def _remove_wrappers(name: str) -> str:
    return ".".join(component for component in name.split(".") if component and component not in WRAPPER_KEYS)


def _select_prefix[Value](values: Mapping[str, Value], prefix: str) -> dict[str, Value]:
    return {_remove_wrappers(name[len(prefix) :]): value for name, value in values.items() if name.startswith(prefix)}


def _find_default_prefix(states: Mapping[str, dict[str, Tensor]]) -> str | None:
    """Returns the prefix that open_clip loads, otherwise the first prefix if all `states` are equal, or None."""
    for name in ("state_dict", ""):
        if len(matches := [prefix for prefix in states if _remove_wrappers(prefix) == name]) == 1:
            return matches[0]
    first, *others = states.values()
    if all(state.keys() == first.keys() and all(torch.equal(state[n], first[n]) for n in first) for state in others):
        return next(iter(states))
    return None


def convert_state(state: Mapping[str, Tensor], model: Any) -> dict[str, Tensor]:
    """Returns `state` in the layout of `model`, without the tensors that are outside its submodules, such as a head's.

    These are the conversions of `open_clip.load_checkpoint`, which accepts only a path.
    """
    factory, expected = open_clip.factory, model.state_dict()
    converted = factory.convert_naflex_state_dict(model, factory.convert_state_dict(model, dict(state)))
    if "positional_embedding" in expected:
        converted = {name.removeprefix("text."): value for name, value in converted.items()}
    else:
        converted = factory.convert_to_custom_text_state_dict(converted)
    converted.setdefault("logit_bias", torch.zeros(()))
    for name in expected.keys() & {"logit_scale", "logit_bias"}:
        if converted[name].numel() == 1:
            converted[name] = converted[name].reshape(expected[name].shape)
    top_level_names = {name.partition(".")[0] for name in expected}
    return {name: value for name, value in expected.items() if name.endswith(DERIVED_BUFFERS)} | {
        name: value
        for name, value in converted.items()
        if name in expected or (name.partition(".")[0] in top_level_names and not name.endswith(DERIVED_BUFFERS))
    }


def describe_mismatch(state: Mapping[str, Tensor], model: Any) -> str | None:
    """Returns the first difference between the keys and shapes of a converted `state` and those of `model`."""
    expected = model.state_dict()
    for name, value in expected.items():
        if name not in state:
            return f"{name} is missing"
        if state[name].shape != value.shape:
            return f"{name} has shape {list(state[name].shape)}, expected {list(value.shape)}"
    return next((f"{name} is unexpected" for name in state if name not in expected), None)


def load_weights(model: Any, path: Path, key: str) -> None:
    """Copies the weights in `path` into `model`. Position embeddings are resized to it, as open_clip resizes them."""
    state = convert_state(read_state_dict(path, key).state, model)
    with contextlib.suppress(AssertionError, RuntimeError):  # the widths differ, which is reported below
        open_clip.factory.resize_pos_embed(state, model)
        open_clip.factory.resize_text_pos_embed(state, model)
    if mismatch := describe_mismatch(state, model):
        raise InputError(f"{path} does not match the model's configuration: {mismatch}.")
    model.load_state_dict(state)


@contextlib.contextmanager
def silence_open_clip() -> Iterator[None]:
    """Suppresses the warning about random weights that open_clip logs when it builds only the architecture."""
    logger = logging.getLogger("open_clip")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
