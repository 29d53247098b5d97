"""Model names and config files, in open_clip and Transformers formats. This module does not import torch."""

import functools
import importlib.util
import json
import re
from pathlib import Path
from typing import Any

from commem.errors import InputError

CONFIG_FILENAME = "open_clip_config.json"
GELU, QUICK_GELU = "-gelu", "-quickgelu"  # model name suffixes; open_clip defines only the second
PREPROCESS_KEYS = ("mean", "std", "interpolation", "resize_mode")
MODEL_SIZES = {"base": "B", "large": "L", "so400m": "SO400M", "giant-opt": "gopt"}  # Transformers name: open_clip name


def normalize_model_name(name: str) -> str:
    return re.sub(r"[^a-z0-9@]", "", name.lower())


def list_open_clip_models() -> dict[str, str]:
    """Returns the names of open_clip's architectures, keyed by normalized name."""
    return {normalize_model_name(name): name for name in _read_named_configs()}


@functools.cache
def get_transformer_depth(architecture: str) -> int:
    """Returns the layer count of the image tower if it is an open_clip transformer, otherwise 0."""
    vision_config = read_model_config(architecture).get("vision_cfg", {})
    layers = vision_config.get("layers", 12)  # a list for a ResNet
    return layers if vision_config and isinstance(layers, int) and not vision_config.get("timm_model_name") else 0


def read_model_config(architecture: str) -> dict[str, Any]:
    """Returns open_clip's `model_cfg` for a model name or for `local-dir:DIRECTORY`."""
    if architecture.startswith("local-dir:"):
        return read_config(Path(architecture.removeprefix("local-dir:")) / CONFIG_FILENAME).get("model_cfg", {})
    return _read_named_configs().get(architecture, {})


@functools.cache
def _read_named_configs() -> dict[str, dict[str, Any]]:
    module_spec = importlib.util.find_spec("open_clip")  # an import would delay name validation by seconds
    paths = Path(str(module_spec and module_spec.origin)).parent.glob("model_configs/*.json")
    return {path.stem: read_config(path) for path in sorted(paths)}


def find_model_name(config: dict[str, Any]) -> str | None:
    """Returns the name of the open_clip architecture whose `model_cfg` equals `config`, if there is one."""
    defaults = {"quick_gelu": False}
    return next(
        (name for name, candidate in _read_named_configs().items() if defaults | candidate == defaults | config), None
    )


def has_quick_gelu_variant(architecture: str) -> bool:
    """Returns True if another architecture has the same tensor shapes and differs only in using QuickGELU."""
    return architecture + QUICK_GELU in _read_named_configs()


def describe_architecture(architecture: str) -> str:
    """Returns the name shown in plans and results, with an activation suffix unless timm defines the image tower."""
    config = read_model_config(architecture)
    name = (find_model_name(config) or "custom") if architecture.startswith("local-dir:") else architecture
    if config.get("quick_gelu"):
        return name.removesuffix(QUICK_GELU) + QUICK_GELU
    return name if config.get("vision_cfg", {}).get("timm_model_name") else name + GELU


def parse_model_name(name: str) -> tuple[str | None, bool]:
    """Returns open_clip's architecture for `name`, or None, and whether `name` determines its activation.

    `ViT-B-16` does not, since OpenAI's model of that name uses QuickGELU and open_clip's uses GELU.
    """
    models, normalized = list_open_clip_models(), normalize_model_name(name)
    if model := models.get(normalized):
        return model, not has_quick_gelu_variant(model)
    model = models.get(normalized.removesuffix("quickgelu").removesuffix("gelu"))
    is_match = model and normalize_model_name(describe_architecture(model)) == normalized
    return (model, True) if is_match else (None, False)


def read_config(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes())) if path.is_file() else {}
    except (ValueError, TypeError) as error:
        raise InputError(f"{path} is not a valid JSON model config ({error}).") from error


def read_text_config(architecture: str) -> dict[str, Any]:
    """Returns open_clip's `text_cfg` for a model name or for `local-dir:DIRECTORY`."""
    return read_model_config(architecture).get("text_cfg") or {}


def make_transformers_format_error(path: Path) -> InputError:
    """Returns the error for a Transformers-format directory or checkpoint, suggesting an equivalent backbone."""
    config = read_config((path if path.is_dir() else path.parent) / "config.json")
    model_type = config.get("model_type")
    defaults = {"hidden_size": 768, "patch_size": 32 if model_type == "clip" else 16, "image_size": 224}
    vision_config = defaults | (config.get("vision_config") or {})
    size = {768: "base", 1024: "large", 1152: "so400m"}.get(vision_config["hidden_size"])
    family = "openai/clip-vit" if model_type == "clip" else f"google/{model_type}"
    patch_size, image_size = vision_config["patch_size"], vision_config["image_size"]
    backbone_name = convert_transformers_name(f"{family}-{size}-patch{patch_size}-{image_size}")
    suggestion = f"{backbone_name} for the original pretrained weights" if backbone_name else "a name such as ViT-B/16"
    return InputError(
        f"{path} is in Transformers' format, but only open_clip's is supported; use {suggestion}, or a directory "
        f"that contains an {CONFIG_FILENAME}."
    )


def convert_transformers_name(repository: str) -> str | None:
    """Returns the backbone name for an official CLIP or SigLIP `repository` in Transformers' format, or None."""
    pattern = rf"(openai/clip-vit|google/siglip2?)-({'|'.join(MODEL_SIZES)})-patch(\d+)(?:-224)?(-\d+)?"
    if not (match := re.fullmatch(pattern, repository.lower())):
        return None
    family, size, patch_size, resolution_suffix = match.groups("")
    family_suffix = "" if family.startswith("openai") else family.replace("google/siglip", "-SigLIP")
    name = f"ViT-{MODEL_SIZES[size]}-{patch_size}{family_suffix}{resolution_suffix}"
    if normalize_model_name(name) not in list_open_clip_models():
        return None
    return f"hf-hub:timm/{name}" if family_suffix else name.replace(f"-{patch_size}", f"/{patch_size}", 1)
