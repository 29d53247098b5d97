"""Resolves a backbone name to an architecture and a checkpoint. `PAPER_BACKBONES` resolve without importing torch."""

import contextlib
import hashlib
import json
import math
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from commem.clip import hub
from commem.clip.architectures import (
    CONFIG_FILENAME,
    GELU,
    PREPROCESS_KEYS,
    QUICK_GELU,
    convert_transformers_name,
    find_model_name,
    has_quick_gelu_variant,
    list_open_clip_models,
    make_transformers_format_error,
    normalize_model_name,
    parse_model_name,
    read_config,
    read_model_config,
)
from commem.errors import InputError, make_unknown_name_error

PAPER_BACKBONES = {
    "RN50": ("RN50-quickgelu", "timm/resnet50_clip.openai"),
    "ViT-B/16": ("ViT-B-16-quickgelu", "timm/vit_base_patch16_clip_224.openai"),
}
PAPER_BACKBONE_NAMES = {normalize_model_name(name): name for name in PAPER_BACKBONES}
CHECKPOINT_PATTERNS = (
    hub.CHECKPOINT_FILENAME,
    "*.safetensors",
    "open_clip_pytorch_model.bin",
    "*.bin",
    "*.pt",
    "*.pth",
    "*.ckpt",
)
NON_MODEL_PREFIXES = (".", "optimizer", "scheduler", "training_args")  # auxiliary files written by trainers


@dataclass(frozen=True)
class Weights:
    """A resolved backbone. `resolve_weights(weights.spec)` resolves it again on another machine."""

    name: str  # the display name in results
    spec: str
    architecture: str  # the open_clip model name, or `local-dir:DIRECTORY`
    path: Path | None  # None for seeded random weights
    preprocess: str = "{}"  # JSON: overrides of OpenAI's preprocessing
    tokenizer_directory: Path | None = None  # None unless the model has a Hugging Face tokenizer
    key: str = ""  # selects one of several models in a checkpoint; empty for the default

    def compute_hash(self, hash_file: Callable[[Path], str] | None = None) -> str:
        """Returns a hash of the model that is independent of its path. `hash_file` may be a cached SHA-256 function."""
        directory = self.architecture.removeprefix("local-dir:")
        is_local = directory != self.architecture
        config = (Path(directory) / CONFIG_FILENAME).read_text(encoding="utf-8") if is_local else self.architecture
        file_hash = (hash_file or _hash_file)(self.path) if self.path else "random"
        return hashlib.sha256(f"{config}{self.preprocess}{self.key} {file_hash}".encode()).hexdigest()[:20]

    def read_temperature(self) -> float:
        """Returns the checkpoint's temperature tau to four significant digits; 0.01 for OpenAI's weights."""
        if self.path is None or self.spec in PAPER_BACKBONES:
            return 0.01
        from commem.clip.checkpoints import read_state_dict

        return float(f"{math.exp(-float(read_state_dict(self.path, self.key).state['logit_scale'])):.4g}")


def resolve_weights(spec: str) -> Weights:
    """Resolves `spec` to an architecture and a checkpoint, downloading the checkpoint if necessary.

    `spec` is `RN50`, `ViT-B/16`, `MODEL:TAG`, `MODEL:FILE`, `MODEL:random`, `hf-hub:REPO`, a checkpoint file or a model
    directory. `FILE#KEY` selects one model in a checkpoint that contains several.
    """
    spec = spec.strip()
    model, _, source = spec.partition(":")
    paper_name = PAPER_BACKBONE_NAMES.get(normalize_model_name(model).removesuffix("quickgelu"))
    if paper_name and source.lower() in ("", "openai"):
        architecture, repository = PAPER_BACKBONES[paper_name]
        return Weights(paper_name, paper_name, architecture, hub.download_file(repository, paper_name))
    if paper_name and source == "random":
        return Weights(f"{paper_name}:random", f"{paper_name}:random", PAPER_BACKBONES[paper_name][0], None)
    path = Path(spec.removeprefix("local-dir:")).expanduser().absolute()
    if not path.exists() and (backbone_name := convert_transformers_name(source if model == "hf-hub" else spec)):
        raise InputError(f"{spec} is in Transformers' format, but only open_clip's is supported; use {backbone_name}.")
    if model == "hf-hub":
        directory = hub.download_file(source, spec, CONFIG_FILENAME).parent
        tokenizer_directory = hub.resolve_tokenizer_directory(directory, spec, source)
        checkpoint_path = hub.download_pretrained({"hf_hub": f"{source}/"}, spec)
        return _build_directory_weights(spec, spec, directory, checkpoint_path, tokenizer_directory)
    if path.is_dir() and (path / CONFIG_FILENAME).is_file():
        checkpoint_path = _find_checkpoint(path)
        tokenizer_directory = hub.resolve_tokenizer_directory(path, path.name)
        return _build_directory_weights(path.name, str(path), path, checkpoint_path, tokenizer_directory)
    if path_and_key := _parse_file(str(path)):
        return _resolve_checkpoint_file(None, False, *path_and_key)
    if path.is_dir():
        if "model_type" in read_config(path / "config.json"):
            raise make_transformers_format_error(path)
        raise InputError(f"{path} has no {CONFIG_FILENAME}; specify the checkpoint file as MODEL:FILE.")
    if not source and re.search(r"\.(pt|pth|bin|ckpt|safetensors)(#.*)?$", spec):
        raise InputError(f"no checkpoint at {path}.")
    if re.fullmatch(r"[\w.-]+/[A-Za-z][\w.-]*", spec) and normalize_model_name(spec) not in list_open_clip_models():
        raise InputError(
            f"no backbone or directory '{spec}'. For a hub model in open_clip's format, specify hf-hub:{spec}; "
            "Transformers' format is not supported."
        )
    return _resolve_open_clip_weights(model, source)


def resolve_saved_weights(saved_spec: str, expected_digest: str, spec: str | None = None) -> Weights:
    """Resolves a saved classifier's backbone, or `spec` if its checkpoint has moved, with the saved architecture.

    Earlier releases saved `MODEL:FILE` with open_clip's exact name, even where they had guessed its activation.
    """
    model, _, source = saved_spec.partition(":")
    if spec:
        spec = spec.strip()
        source = spec if _parse_file(spec) else spec.partition(":")[2]
    architecture, is_explicit = parse_model_name(model)
    if architecture and (path_and_key := _parse_file(source)):
        path, key = path_and_key
        saved_weights = Weights(path.stem, f"{model}:{path}" + f"#{key}" * bool(key), architecture, path, key=key)
        is_overridden = spec and spec != source and parse_model_name(spec.partition(":")[0])[1]
        if not is_overridden and saved_weights.compute_hash() == expected_digest:
            if not is_explicit:
                warnings.warn(
                    f"the classifier was saved with GELU, which an earlier release may have guessed for {path}. If "
                    f"those weights derive from OpenAI's, create it again with {model}{QUICK_GELU}:{path}.",
                    stacklevel=2,
                )
            return saved_weights
    directory = Path(spec or saved_spec).expanduser().absolute()
    if (directory / CONFIG_FILENAME).is_file() and (paths := _list_checkpoints(directory)):
        # Earlier releases loaded the first checkpoint without the validation that `resolve_weights` now applies.
        tokenizer_directory = hub.resolve_tokenizer_directory(directory, directory.name)
        return Weights(
            directory.name, str(directory), f"local-dir:{directory}", paths[0], tokenizer_directory=tokenizer_directory
        )
    return resolve_weights(spec or saved_spec)


def resolve_architecture(spec: str) -> str:
    """Returns the architecture of `MODEL[:SOURCE]` without downloading weights. A missing file counts as `MODEL`."""
    name, _, source = spec.strip().partition(":")
    if source == "random" or _parse_file(source):
        return resolve_weights(spec).architecture
    model, tag = _resolve_model(name)[0], source.lower() or "openai"
    if tag == "openai":  # known without importing open_clip
        return model + QUICK_GELU * has_quick_gelu_variant(model)
    with contextlib.suppress(InputError):
        return _resolve_tag(model, tag)[0]
    return model


def _parse_file(source: str) -> tuple[Path, str] | None:
    """Returns the path and the key of `FILE` or `FILE#KEY`, or None if there is no such file."""
    for name, _, key in ((source, "", ""), source.rpartition("#")):
        if (path := Path(name).expanduser().absolute()).is_file():
            return path, key
    return None


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _list_checkpoints(directory: Path) -> list[Path]:
    """Returns the files in `directory` for the first pattern of `CHECKPOINT_PATTERNS` that has a match."""
    for pattern in CHECKPOINT_PATTERNS:
        if paths := sorted(path for path in directory.glob(pattern) if not path.name.startswith(NON_MODEL_PREFIXES)):
            return paths
    return []


def _find_checkpoint(directory: Path) -> Path:
    if not (paths := _list_checkpoints(directory)):
        raise InputError(f"{directory} has no checkpoint; expected {hub.CHECKPOINT_FILENAME}.")
    if len(paths) > 1:
        raise InputError(f"{directory} has {len(paths)} checkpoints; specify one, such as {paths[-1]}.")
    return paths[0]


def _resolve_model(name: str) -> tuple[str, bool]:
    model, is_explicit = parse_model_name(name)
    if model is None:
        raise make_unknown_name_error("backbone", name, [*PAPER_BACKBONES, *list_open_clip_models().values()])
    return model, is_explicit


def _resolve_tag(model: str, tag: str) -> tuple[str, dict[str, Any]]:
    """Returns the architecture that the pretrained weights `tag` need, and open_clip's configuration of them."""
    import open_clip

    if tag not in (tags := open_clip.list_pretrained_tags_by_model(model)):
        raise InputError(f"{model} has no weights '{tag}'; specify {model}:FILE or one of: {', '.join(tags)}.")
    config = open_clip.get_pretrained_cfg(model, tag)
    return model + QUICK_GELU * bool(config.get("quick_gelu") and has_quick_gelu_variant(model)), config


def _resolve_open_clip_weights(name: str, source: str) -> Weights:
    model, is_explicit = _resolve_model(name)
    if source == "random":  # RN50:random resolves to QuickGELU, so the spec must retain an explicit -gelu
        spec = f"{model}{GELU * (is_explicit and has_quick_gelu_variant(model))}:random"
        return Weights(spec, spec, model, None)
    if path_and_key := _parse_file(source):
        return _resolve_checkpoint_file(model, is_explicit, *path_and_key)
    tag = source.lower() or "openai"
    architecture, config = _resolve_tag(model, tag)
    if is_explicit and architecture != model:
        raise InputError(f"{model}:{tag} was trained with QuickGELU, not GELU; specify {model}:{tag}.")
    preprocess = {key: config[key] for key in PREPROCESS_KEYS if key in config}
    spec = f"{model}:{tag}"
    return Weights(spec, spec, architecture, hub.download_pretrained(config, spec), json.dumps(preprocess))


def _build_directory_weights(
    name: str, spec: str, directory: Path, path: Path, tokenizer_directory: Path | None
) -> Weights:
    architecture = f"local-dir:{directory}"
    if has_quick_gelu_variant(find_model_name(read_model_config(architecture)) or ""):  # GELU is also the default
        from commem.clip import checkpoints, identification

        identification.check_configured_activation(checkpoints.read_state_dict(path), path, architecture)
    return Weights(name, spec, architecture, path, tokenizer_directory=tokenizer_directory)


def _resolve_checkpoint_file(model: str | None, is_explicit: bool, path: Path, key: str) -> Weights:
    from commem.clip import checkpoints, identification

    checkpoint = checkpoints.read_state_dict(path, key)
    suffix = f"#{checkpoint.key}" * bool(checkpoint.key)
    name, source = path.stem + suffix, f"{path}{suffix}"
    architecture = identification.identify_architecture(checkpoint, path, model, is_explicit)
    if architecture.startswith("local-dir:"):
        tokenizer_directory = hub.resolve_tokenizer_directory(path.parent, name)
        return Weights(name, source, architecture, path, tokenizer_directory=tokenizer_directory, key=checkpoint.key)
    spec = f"{architecture}{GELU * has_quick_gelu_variant(architecture)}:{source}"
    preprocess = json.dumps(identification.get_required_preprocess(architecture))
    return Weights(name, spec, architecture, path, preprocess, key=checkpoint.key)
