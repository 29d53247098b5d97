"""Architecture identification for checkpoint files. Tensor shapes do not determine the activation."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import open_clip
import torch
from torch import Tensor

from commem.clip import checkpoints
from commem.clip.architectures import (
    CONFIG_FILENAME,
    GELU,
    PREPROCESS_KEYS,
    QUICK_GELU,
    find_model_name,
    has_quick_gelu_variant,
    parse_model_name,
    read_config,
    read_model_config,
)
from commem.clip.checkpoints import Checkpoint
from commem.errors import InputError

# The candidates for a checkpoint whose architecture is not specified.
OPENAI_ARCHITECTURES = (
    "RN50",
    "RN101",
    "RN50x4",
    "RN50x16",
    "RN50x64",
    "ViT-B-32",
    "ViT-B-16",
    "ViT-L-14",
    "ViT-L-14-336",
)
OPENAI_FINGERPRINTS = {  # `compute_fingerprint` of the weights that OpenAI published, all trained with QuickGELU
    "e3ae540825d43c75",  # RN50
    "e2074ea74676f48a",  # ViT-B-16
    "e21841b1cb242ac3",  # ViT-B-32
    "a8316a679413367f",  # ViT-L-14
}
MODEL_ARGUMENTS = ("model", "model_name", "arch", "architecture")  # keys under which trainers save the model name


def identify_architecture(checkpoint: Checkpoint, path: Path, model: str | None, is_explicit: bool) -> str:
    """Returns open_clip's architecture for the `checkpoint` in `path`, or raises `InputError` if it is ambiguous.

    `model` is the architecture that the user named, if any, and `is_explicit` is True if that name determines its
    activation. Otherwise the activation comes from the file's contents or from the config file in its directory.
    """
    source = checkpoints.format_source(path, checkpoint.key)
    if configured_architecture := _match_adjacent_config(checkpoint, path.parent, model, is_explicit):
        if not is_explicit:
            check_configured_activation(checkpoint, path, configured_architecture)
        return configured_architecture
    candidates = [model] if model else [_get_training_arguments(checkpoint).get("model"), *OPENAI_ARCHITECTURES]
    architecture = next((name for name in candidates if name and not _describe_mismatch(checkpoint, name)), None)
    if architecture is None and model:
        raise InputError(f"{source} does not contain the weights of {model}: {_describe_mismatch(checkpoint, model)}.")
    if architecture is None:
        raise InputError(
            f"{source} does not contain the weights of a standard CLIP model{_describe_nearest(checkpoint)}; prefix it "
            f"with its open_clip architecture, as in ViT-H-14{GELU}:{source}, or put its {CONFIG_FILENAME} in "
            f"{path.parent}."
        )
    if is_explicit or not has_quick_gelu_variant(architecture):
        return architecture
    uses_quick_gelu = _detect_quick_gelu(checkpoint, architecture)
    if uses_quick_gelu is None:
        raise InputError(
            f"{source} does not record its activation, and the wrong one lowers accuracy. Specify "
            f"{architecture}{QUICK_GELU}:{source} if it was trained with QuickGELU, as OpenAI's models and most of "
            f"their fine-tunes were, or {architecture}{GELU}:{source} if with GELU, as the LAION-2B and DataComp "
            "models were."
        )
    return architecture + QUICK_GELU if uses_quick_gelu else architecture


def check_configured_activation(checkpoint: Checkpoint, path: Path, architecture: str) -> None:
    """Raises an `InputError` if `architecture`, from a config file, has GELU but `checkpoint` shows QuickGELU."""
    name = find_model_name(read_model_config(architecture))
    if name and has_quick_gelu_variant(name) and _detect_quick_gelu(checkpoint, name):
        source = checkpoints.format_source(path, checkpoint.key)
        raise InputError(
            f'{source} was trained with QuickGELU, but its {CONFIG_FILENAME} lacks "quick_gelu": true. Add that key, '
            f"or specify {name}{QUICK_GELU}:{source} or {name}{GELU}:{source}."
        )


def get_required_preprocess(architecture: str) -> dict[str, Any]:
    """Returns the preprocessing that all pretrained weights of `architecture` share, unless it is OpenAI's."""
    tags = open_clip.list_pretrained_tags_by_model(architecture)
    configs = [_select_preprocess(open_clip.get_pretrained_cfg(architecture, tag)) for tag in tags]
    return configs[0] if configs and all(config == configs[0] for config in configs) else {}


def compute_fingerprint(state: Mapping[str, Tensor]) -> str:
    """Hashes about 256 values of each weight and bias in float16, so the file's format and dtype do not change it."""
    digest = hashlib.sha256()
    for name in sorted(state):
        if name.startswith(("visual.", "transformer.")) and name.endswith(("weight", "bias")):
            values = state[name].detach().flatten()
            digest.update(values[:: len(values) // 256 | 1].half().numpy().tobytes())
    return digest.hexdigest()[:16]


def _select_preprocess(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the entries of `config` that differ from OpenAI's preprocessing."""
    defaults = vars(open_clip.transform.PreprocessCfg())
    keys = [key for key in (*PREPROCESS_KEYS, "fill_color") if config.get(key) is not None]
    return {key: config[key] for key in keys if json.dumps(config[key]) != json.dumps(defaults[key])}


def _match_adjacent_config(checkpoint: Checkpoint, directory: Path, model: str | None, is_explicit: bool) -> str | None:
    """Returns the architecture in the config file of `directory`, if it agrees with `checkpoint` and with `model`."""
    config = read_config(directory / CONFIG_FILENAME)
    if "model_cfg" not in config:
        return None
    name, local_architecture = find_model_name(config["model_cfg"]), f"local-dir:{directory}"
    is_other_model = model and name != model and (is_explicit or name != model + QUICK_GELU)
    if is_other_model or _describe_mismatch(checkpoint, local_architecture):
        return None
    preprocess = _select_preprocess(config.get("preprocess_cfg") or {})
    return name if name and preprocess == get_required_preprocess(name) else local_architecture


def _get_training_arguments(checkpoint: Checkpoint) -> dict[str, Any]:
    """Returns the only group of saved arguments that names an open_clip architecture, with that name at "model"."""
    prefixes_by_model = {}
    for name, value in checkpoint.metadata.items():
        argument = name.rpartition(".")[2]
        if argument in MODEL_ARGUMENTS and isinstance(value, str) and (model := parse_model_name(value)[0]):
            prefixes_by_model[model] = name.removesuffix(argument)
    if len(prefixes_by_model) != 1:
        return {}
    ((model, prefix),) = prefixes_by_model.items()
    metadata = checkpoint.metadata.items()
    return {name.removeprefix(prefix): value for name, value in metadata if name.startswith(prefix)} | {"model": model}


def _detect_quick_gelu(checkpoint: Checkpoint, architecture: str) -> bool | None:
    """Returns whether the model uses QuickGELU, or None if the checkpoint has no evidence of its activation."""
    class_names = {value for name, value in checkpoint.attributes.items() if name.endswith("mlp.gelu.__class__")}
    if class_names in ({"QuickGELU"}, {"GELU"}):
        return class_names == {"QuickGELU"}
    arguments = _get_training_arguments(checkpoint)
    if (
        arguments.get("model") == architecture + QUICK_GELU
        or compute_fingerprint(checkpoint.state) in OPENAI_FINGERPRINTS
    ):
        return True
    if arguments.get("model") != architecture:
        return None
    if arguments.get("force_quick_gelu") is True or arguments.get("quick_gelu") is True:
        return True
    # open_clip releases differ in the activation of pretrained weights, so only training from scratch is conclusive.
    return False if arguments.get("force_quick_gelu") is False and arguments.get("pretrained") == "" else None


def _describe_mismatch(checkpoint: Checkpoint, architecture: str) -> str | None:
    """Returns the first mismatch between `checkpoint` and `architecture`, or None if they are compatible."""
    with checkpoints.silence_open_clip(), torch.device("meta"):
        model = open_clip.create_model(architecture, load_weights=False, pretrained_text=False, device="meta")
    for name, module in model.named_modules():
        expected = getattr(module, "num_heads", None)
        if expected and (actual := checkpoint.attributes.get(f"{name}.num_heads", expected)) != expected:
            return f"{name}.num_heads is {actual}, expected {expected}"
    return checkpoints.describe_mismatch(checkpoints.convert_state(checkpoint.state, model), model)


def _describe_nearest(checkpoint: Checkpoint) -> str:
    """Returns a clause describing how `checkpoint` differs from the OpenAI ViT with the same patch embedding."""
    shape = getattr(checkpoint.state.get("visual.conv1.weight"), "shape", None)
    for name in OPENAI_ARCHITECTURES:
        vision_config = open_clip.get_model_config(name)["vision_cfg"]
        if shape == (vision_config["width"], 3, vision_config["patch_size"], vision_config["patch_size"]):
            return f" (for {name}, {_describe_mismatch(checkpoint, name)})"
    return ""
