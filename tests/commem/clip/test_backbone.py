import json

import open_clip
import pytest
import torch
from safetensors.torch import load_file, save_file

from commem import ComMem, Config, InputError
from commem.adaptation.adapter import Adapter
from commem.clip import hub, weights
from commem.clip.backbone import Backbone
from harness import data
from tests.support import tiny_models
from tests.support.commands import read_runs
from tests.support.reference_commem import LiteralComMem


@pytest.mark.parametrize(
    ("name", "expected"),
    [("rn50", "RN50"), ("RN50-quickgelu:openai", "RN50"), ("vit-b/16", "ViT-B/16"), ("ViT-B-16:openai", "ViT-B/16")],
)
def test_paper_backbone_names_are_normalized(monkeypatch, name, expected):
    monkeypatch.setattr(hub, "download_file", lambda repository, name: repository)
    resolved = weights.resolve_weights(name)
    assert resolved.name == expected and resolved.architecture.endswith("-quickgelu")
    assert open_clip.get_pretrained_cfg(resolved.architecture, "openai")["hf_hub"] == f"{resolved.path}/"


def test_pretrained_tag_determines_activation_and_preprocessing(monkeypatch):
    monkeypatch.setattr(hub, "download_pretrained", lambda config, name: None)
    assert weights.resolve_weights("vit-l/14").architecture == "ViT-L-14-quickgelu"
    laion_weights = weights.resolve_weights("ViT-L-14:laion2b_s32b_b82k")
    assert laion_weights.architecture == "ViT-L-14" and json.loads(laion_weights.preprocess)["mean"] == [0.5, 0.5, 0.5]
    with pytest.raises(InputError, match="one of: openai"):
        weights.resolve_weights("ViT-L-14:unknown_tag")


def test_local_openai_checkpoint_resolves_to_quick_gelu(rn50, tmp_path):
    (tmp_path / "local.safetensors").symlink_to(rn50.weights.path)
    for spec in (f"{tmp_path}/local.safetensors", f"RN50:{tmp_path}/local.safetensors"):
        assert weights.resolve_weights(spec).architecture == "RN50-quickgelu"
    assert weights.resolve_weights(spec).read_temperature() == 0.01
    with pytest.raises(InputError, match="does not contain the weights of RN101"):
        weights.resolve_weights(f"RN101:{tmp_path}/local.safetensors")


def test_timm_tower_with_custom_preprocessing_matches_reference(tmp_path):
    vision_config = {"timm_model_name": "test_convnext", "timm_pool": "", "timm_proj": "linear", "image_size": 64}
    config = {
        "embed_dim": 24,
        "vision_cfg": vision_config,
        "text_cfg": tiny_models.TEXT_CONFIG | {"no_causal_mask": True},
    }
    torch.manual_seed(0)
    model = open_clip.CLIP(**config).eval().requires_grad_(False)
    save_file(model.state_dict(), tmp_path / hub.CHECKPOINT_FILENAME)
    (tmp_path / weights.CONFIG_FILENAME).write_text(
        json.dumps({"model_cfg": config, "preprocess_cfg": {"mean": [0.5] * 3}})
    )
    backbone = Backbone(str(tmp_path), "cpu")
    prototypes = backbone.text.prototypes([["a cat"], ["a dog"]])
    torch.testing.assert_close(prototypes, model.encode_text(open_clip.tokenize(["a cat", "a dog"]), True))
    assert backbone.preprocess.mean.flatten().tolist() == [0.5] * 3

    settings = Config(lr_n=1e-3, tau=0.2)
    adapter = Adapter(backbone.image_encoder, ComMem(prototypes, [settings]))
    reference = LiteralComMem(prototypes, settings, model.visual)
    for views in torch.randn(4, 1, 3, 64, 64):
        torch.testing.assert_close(adapter.step(views)[0], reference.step(views), rtol=0, atol=1e-2)
    assert adapter.offsets.abs().max() > 1e-3


def test_truncated_text_context_matches_open_clip(tiny_backbones):
    backbone, sentences = Backbone(tiny_backbones["vit"], "cpu"), ["a", "word " * 75, "a photo of a dog."] * 20
    expected = backbone.model.encode_text(open_clip.tokenize(sentences), True)
    torch.testing.assert_close(backbone.text.features(sentences), expected)
    with pytest.raises(InputError, match="77 tokens"):
        backbone.text.features(["word " * 76])


@pytest.mark.parametrize("name", ["eurosat", "caltech101"])
def test_real_features_match_the_reference(rn50, data_root, reference_directory, name):
    expected = load_file(reference_directory / f"{name}_rn50.safetensors")
    dataset = data.load_dataset(name, "test", data_root)
    stride = len(dataset) // 4
    prepared = [rn50.preprocess.prepare_image(image.open_image(), Config()) for image in dataset.images[::stride]]
    features = rn50.encode_images(rn50.preprocess.make_views(prepared, Config(), 0, rn50.device)[:, 0])
    torch.testing.assert_close(features, expected["features"][::stride].float(), rtol=0, atol=1e-3)
    for prompts in ("photo", "templates", "cupl"):
        prototypes = rn50.text.prototypes(data.build_class_prompts(dataset, prompts, data_root)[:2])
        torch.testing.assert_close(prototypes, expected[f"text_{prompts}"][:2].float(), rtol=0, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "published", "tolerance"), [("eurosat", 23.69, 0.1), ("caltech101", 85.88, 0.3)])
def test_zero_shot_accuracy_matches_published_value(run_in_process, rn50, data_root, name, published, tolerance):
    output_directory = run_in_process(
        "evaluate", f"--methods zeroshot --backbones RN50 --prompts photo --datasets {name}"
    )
    assert read_runs(output_directory)["top1"].item() == pytest.approx(published, abs=tolerance)


@pytest.mark.slow
def test_norm_adaptation_gains_ten_points_on_eurosat(run_in_process, rn50, data_root):
    for lr_n in (0, 1e-5):
        output_directory = run_in_process(
            "evaluate",
            "--methods commem --backbones RN50 --prompts cupl --datasets eurosat",
            f"--limit 1200 --seeds 0,1,2 --set lr_n={lr_n}",
        )
    frozen_top1, adapted_top1 = read_runs(output_directory).groupby("lr_n")["top1"].mean()
    assert adapted_top1 >= frozen_top1 + 10
