"""Tests for backbones in the formats of the Hugging Face hub and of OpenAI. A local directory fakes the hub."""

import json
import re
import shutil
import sys
import warnings
import zipfile
from pathlib import Path

import huggingface_hub
import open_clip
import pytest
import torch
from safetensors.torch import load_file, save_file

from commem import InputError
from commem.clip import hub, identification, weights
from commem.clip.backbone import Backbone, load_open_clip_model
from tests.support import tiny_models


@pytest.fixture(autouse=True)
def offline_hub(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)


def get_error(name):
    with pytest.raises(InputError) as exception_info:
        weights.resolve_weights(str(name))
    assert "\n" not in str(exception_info.value)
    return str(exception_info.value)


@pytest.mark.parametrize(
    ("name", "suggestion"),
    [
        ("openai/clip-vit-base-patch16", "use ViT-B/16."),
        ("hf-hub:openai/clip-vit-base-patch32", "use ViT-B/32."),
        ("openai/clip-vit-large-patch14-336", "use ViT-L/14-336."),
        ("google/siglip-base-patch16-224", "use hf-hub:timm/ViT-B-16-SigLIP."),
        ("google/siglip2-so400m-patch16-384", "use hf-hub:timm/ViT-SO400M-16-SigLIP2-384."),
        ("someone/their-clip", "specify hf-hub:someone/their-clip"),
        ("hf-hub:someone/their-clip", "open_clip_config.json"),
    ],
)
def test_transformers_model_name_is_rejected_with_suggestion(name, suggestion):
    assert "Transformers' format" in get_error(name) and suggestion in get_error(name)


def test_transformers_directory_or_file_is_rejected(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "clip", "vision_config": {"patch_size": 16}}')
    save_file({"logit_scale": torch.ones(()), "vision_model.a": torch.ones(1)}, path := tmp_path / "model.safetensors")
    for name in (tmp_path, path, f"ViT-B-16:{path}"):
        assert re.search("Transformers' format.* use ViT-B/16", get_error(name))


@pytest.mark.parametrize("name", ["RN50", "ViT-B/32", "ViT-L-14:laion2b_s32b_b82k", "hf-hub:someone/model"])
def test_offline_error_names_file_and_destination(name, tiny_backbones):
    for _ in range(1 + name.startswith("hf-hub")):
        filename, directory = re.fullmatch(
            r"could not fetch .* copy (\S+) from \S+ into (.+?)/\..*", get_error(name)
        ).groups()
        Path(directory).mkdir(parents=True, exist_ok=True)
        shutil.copy(Path(tiny_backbones["vit"], filename), directory)
    assert weights.resolve_weights(name).path == Path(directory, hub.CHECKPOINT_FILENAME)


def write_model_with_tokenizer(directory, tokenizer_name, tokenizer_directory):
    """Writes a tiny CLIP, and a Hugging Face tokenizer with a three-word vocabulary."""
    tokenizers, transformers = pytest.importorskip("tokenizers"), pytest.importorskip("transformers")
    text_config = tiny_models.TEXT_CONFIG | {
        "hf_tokenizer_name": tokenizer_name,
        "context_length": 8,
        "vocab_size": 5,
        "pool_type": "last",
    }
    text_config["tokenizer_kwargs"] = {"clean": "canonicalize"}
    config = {"embed_dim": 24, "vision_cfg": tiny_models.VISION_CONFIGS["vit"], "text_cfg": text_config}
    directory.mkdir(parents=True)
    (directory / weights.CONFIG_FILENAME).write_text(json.dumps({"model_cfg": config}))
    save_file(open_clip.CLIP(**config).state_dict(), directory / hub.CHECKPOINT_FILENAME)
    word_tokenizer = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({"<p>": 0, "<u>": 1, "a": 2, "cat": 3, "dog": 4}, "<u>")
    )
    word_tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=word_tokenizer, pad_token="<p>").save_pretrained(
        tokenizer_directory
    )


@pytest.mark.parametrize("tokenizer_repository", ["someone/model", "someone/words"])
def test_hugging_face_tokenizer_is_downloaded(tmp_path, monkeypatch, tokenizer_repository):
    hub_directory, name = tmp_path / "remote", "hf-hub:someone/model"
    write_model_with_tokenizer(
        hub_directory / "someone/model", tokenizer_repository, hub_directory / tokenizer_repository
    )

    def download_snapshot(repository, allow_patterns):
        hub.get_snapshot_directory(repository).mkdir(parents=True, exist_ok=True)
        for pattern in allow_patterns:
            for path in (hub_directory / repository).glob(pattern):
                shutil.copy(path, hub.get_snapshot_directory(repository))
        return hub.get_snapshot_directory(repository)

    directory = download_snapshot("someone/model", ["open_clip_*"])
    assert (
        f"tokenizer_config.json from {huggingface_hub.constants.ENDPOINT}/{tokenizer_repository} into {directory}"
        in get_error(name)
    )
    with monkeypatch.context() as patch:
        patch.setattr(huggingface_hub, "snapshot_download", download_snapshot)
        weights.resolve_weights(name)
    backbone = Backbone(name, "cpu")  # offline again
    assert backbone.text.tokenize(["A dog.", "cat"]).tolist() == [[2, 4, *[0] * 6], [3, *[0] * 7]]
    expected = weights.Weights(name, name, f"local-dir:{directory}", directory / hub.CHECKPOINT_FILENAME)
    assert backbone.weights_hash == expected.compute_hash()

    monkeypatch.setitem(sys.modules, "transformers", None)
    assert "pip install transformers" in get_error(name)


@pytest.mark.parametrize(("mode", "max_word_count"), [("clips", 5), (None, 8)])
def test_only_a_truncated_prompt_is_too_long_in_each_tokenizer_mode(tmp_path, mode, max_word_count):
    write_model_with_tokenizer(directory := tmp_path / "model", "someone/model", directory)
    tokenizer = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(directory)
    tokenizer.add_special_tokens({"bos_token": "<u>", "eos_token": "a", "cls_token": "cat"})
    tokenizer.save_pretrained(directory)
    config = json.loads((directory / weights.CONFIG_FILENAME).read_text())
    config["model_cfg"]["text_cfg"]["tokenizer_mode"] = mode
    (directory / weights.CONFIG_FILENAME).write_text(json.dumps(config))
    backbone, prompts = Backbone(str(directory), "cpu"), ["dog", "dog " * max_word_count]
    tokens = backbone.text.tokenize(prompts)
    assert tokens[0].tolist() == ([1, 4, 2, 0, 0, 0, 0, 3] if mode else [4, *[0] * 7])
    torch.testing.assert_close(backbone.text.features(prompts), backbone.model.encode_text(tokens, True))
    with pytest.raises(InputError, match="longer than the backbone's 8 tokens"):
        backbone.text.features(["dog " * (max_word_count + 1)])


def test_openai_torchscript_file_loads_without_warning(tiny_backbones, tmp_path, monkeypatch, caplog):
    state, root = load_file(Path(tiny_backbones["resnet"], hub.CHECKPOINT_FILENAME)), torch.nn.Module()
    for key, value in (state | {"input_resolution": torch.tensor(32)}).items():
        *parents, leaf = key.split(".")
        module = root
        for parent in parents:
            if not hasattr(module, parent):
                module.add_module(parent, torch.nn.Module())
            module = getattr(module, parent)
        module.register_buffer(leaf, value)
    root.transformer.attn_mask, root.sizes = torch.ones(3, 3).T[1:], [1, 2]  # neither is a weight
    for module in root.modules():
        module.__annotations__ = {}  # torch 2.9 cannot script a module without them
    with warnings.catch_warnings(action="ignore"):
        pytest.importorskip("torch.jit._script").script(root).save(tmp_path / "RN50.pt")
    monkeypatch.setattr(identification, "OPENAI_ARCHITECTURES", ("RN50", f"local-dir:{tiny_backbones['resnet']}"))
    with warnings.catch_warnings(action="error"):
        model = load_open_clip_model(weights.resolve_weights(str(tmp_path / "RN50.pt")))
    torch.testing.assert_close(dict(model.state_dict()), state)
    assert not caplog.records


def test_a_torchscript_file_cannot_run_code(tmp_path):
    with zipfile.ZipFile(tmp_path / "RN50.pt", "w") as archive:
        archive.writestr("RN50/constants.pkl", "")
        archive.writestr("RN50/data.pkl", f"cos\nmkdir\n(V{tmp_path / 'created'}\ntR.")
    assert "contains no CLIP model" in get_error(str(tmp_path / "RN50.pt"))
    assert not (tmp_path / "created").exists()
