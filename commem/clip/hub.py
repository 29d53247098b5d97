"""Downloads of weights and tokenizers from the Hugging Face hub. A cached file needs no network access."""

import importlib.util
from pathlib import Path
from typing import Any

from commem.clip.architectures import CONFIG_FILENAME, read_text_config
from commem.errors import InputError

CHECKPOINT_FILENAME = "open_clip_model.safetensors"
VOCABULARY_GLOBS = ("tokenizer.json", "vocab.*", "*.model")  # a Hugging Face tokenizer has one of these files


def get_snapshot_directory(repository: str) -> Path:
    """Returns the hub cache directory of `repository`. Files that are copied there manually are also used."""
    from huggingface_hub import constants

    cache_directory = Path(constants.HF_HUB_CACHE) / "--".join(["models", *repository.split("/")])
    ref_path = cache_directory / "refs" / "main"
    return cache_directory / "snapshots" / (ref_path.read_text(encoding="utf-8") if ref_path.is_file() else "main")


def resolve_tokenizer_directory(model_directory: Path, name: str, *repositories: str) -> Path | None:
    """Returns the directory of the Hugging Face tokenizer that the model's config names, if any.

    Searches `model_directory`, then `repositories`, then the repository in `hf_tokenizer_name`.
    """
    if not (tokenizer_repository := read_text_config(f"local-dir:{model_directory}").get("hf_tokenizer_name")):
        return None
    if not importlib.util.find_spec("transformers"):
        raise InputError(f"the tokenizer of {name} requires transformers; install it with `pip install transformers`.")
    repositories = tuple(dict.fromkeys([*repositories, tokenizer_repository]))
    for directory in (model_directory, *map(get_snapshot_directory, repositories)):
        if _has_tokenizer(directory):
            return directory
    from huggingface_hub import snapshot_download

    last_error: Exception = FileNotFoundError()
    for repository in repositories:
        try:
            directory = Path(snapshot_download(repository, allow_patterns=["*.json", "*.txt", "*.model"]))
            if _has_tokenizer(directory):
                return directory
        except Exception as error:
            last_error = error
    filenames = "tokenizer.json and tokenizer_config.json"
    raise _make_download_error(f"the tokenizer of {name}", last_error, filenames, tokenizer_repository, model_directory)


def _has_tokenizer(directory: Path) -> bool:
    """Returns True if `directory` has a config and a vocabulary. Transformers may silently load an empty vocabulary."""
    has_config = (directory / "tokenizer_config.json").is_file() or (directory / "config.json").is_file()
    return has_config and any(any(directory.glob(pattern)) for pattern in VOCABULARY_GLOBS)


def download_file(repository: str, name: str, filename: str = CHECKPOINT_FILENAME) -> Path:
    """Returns the local path of `filename` in `repository`. `name` is the backbone name for error messages."""
    from huggingface_hub import hf_hub_download

    try:
        cached_path = get_snapshot_directory(repository) / filename
        return cached_path if cached_path.is_file() else Path(hf_hub_download(repository, filename))
    except Exception as error:
        download_error = _make_download_error(f"the weights of {name}", error, filename, repository)
        hint = " A model without that file, as in Transformers' format, is not supported."
        raise InputError(f"{download_error}{hint if filename == CONFIG_FILENAME else ''}") from error


def download_pretrained(config: dict[str, Any], name: str) -> Path:
    """Returns the local path of the checkpoint for open_clip's pretrained `config`."""
    repository, _, filename = config["hf_hub"].rpartition("/")
    if (cached_path := get_snapshot_directory(repository) / (filename or CHECKPOINT_FILENAME)).is_file():
        return cached_path
    import open_clip

    try:
        return Path(open_clip.download_pretrained(config))
    except Exception as error:
        raise _make_download_error(f"the weights of {name}", error, cached_path.name, repository) from error


def _make_download_error(
    description: str, error: Exception, filenames: str, repository: str, directory: Path | None = None
) -> InputError:
    from huggingface_hub import constants

    return InputError(
        f"could not fetch {description} ({type(error).__name__}). Check the connection and that HF_HUB_OFFLINE is not "
        f"set, or copy {filenames} from {constants.ENDPOINT}/{repository} into "
        f"{directory or get_snapshot_directory(repository)}/."
    )
