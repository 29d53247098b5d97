"""Tests for locating the CLIP weights in a checkpoint file and identifying their architecture."""

import argparse
import collections
import dataclasses
import json
import os
import re
import warnings

import numpy as np
import open_clip
import pytest
import safetensors.torch
import torch

from commem import Classifier, InputError, Method, Settings
from commem.classifier import read_metadata
from commem.clip import architectures, checkpoints, identification, weights
from commem.clip.backbone import Backbone, load_open_clip_model
from tests.support import tiny_models
from tests.support.commands import read_runs

CONFIG = {"embed_dim": 24, "vision_cfg": tiny_models.VISION_CONFIGS["vit"], "text_cfg": tiny_models.TEXT_CONFIG}
CONFIGS = {"Tiny": CONFIG, "Tiny-quickgelu": CONFIG | {"quick_gelu": True}}
IMAGE = np.random.default_rng(0).integers(256, size=(32, 32, 3), dtype=np.uint8)


@pytest.fixture(autouse=True)
def register_tiny_architectures(monkeypatch):
    """Adds `Tiny` and `Tiny-quickgelu` to open_clip's architectures, as a small counterpart of ViT-B-16."""
    for name, config in CONFIGS.items():
        monkeypatch.setitem(open_clip.factory._MODEL_CONFIGS, name, config)
        monkeypatch.setitem(architectures._read_named_configs(), name, config)
    monkeypatch.setattr(identification, "OPENAI_ARCHITECTURES", ("Tiny",))


def create_model(seed=0, **overrides):
    torch.manual_seed(seed)
    return open_clip.CLIP(**CONFIG | overrides)


def add_prefix(prefix, state):
    return {prefix + name: value for name, value in state.items()}


@pytest.fixture(scope="module")
def state():
    return create_model().state_dict()


@pytest.fixture
def path(tmp_path, state):
    torch.save(state, tmp_path / "tuned.pt")
    return tmp_path / "tuned.pt"


def get_error(spec):
    with pytest.raises(InputError) as exception_info:
        weights.resolve_weights(str(spec))
    return str(exception_info.value)


def assert_loads(spec, expected_state):
    resolved = weights.resolve_weights(str(spec))
    assert weights.resolve_weights(resolved.spec) == resolved  # as a worker resolves it
    torch.testing.assert_close(dict(load_open_clip_model(resolved).state_dict()), dict(expected_state), rtol=0, atol=0)
    return resolved


@pytest.mark.parametrize("model", ["", "Tiny:", "tiny:"])
@pytest.mark.parametrize("half_keys", ["none", "conv1", "."])
def test_unrecorded_activation_error_suggests_both_specs(path, state, model, half_keys):
    torch.save({name: value.half() if half_keys in name else value for name, value in state.items()}, path)
    specs = re.findall(r"\S+gelu:\S+", get_error(f"{model}{path}"))
    assert specs == [f"Tiny-quickgelu:{path}", f"Tiny-gelu:{path}"]
    models = [load_open_clip_model(weights.resolve_weights(spec)) for spec in specs]
    activations = [type(loaded.visual.transformer.resblocks[0].mlp.gelu).__name__ for loaded in models]
    assert activations == ["QuickGELU", "GELU"]


def test_fine_tuned_weights_do_not_match_openai_fingerprint(rn50, tmp_path, monkeypatch):
    monkeypatch.setattr(identification, "OPENAI_ARCHITECTURES", ("RN50",))
    checkpoint = checkpoints.read_state_dict(rn50.weights.path)
    checkpoint.state["visual.layer4.0.conv1.weight"] = checkpoint.state["visual.layer4.0.conv1.weight"] * 1.01
    with pytest.raises(InputError, match=r"RN50-quickgelu:.* RN50-gelu:"):
        identification.identify_architecture(checkpoint, tmp_path / "tuned.pt", None, False)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"model": "Tiny-quickgelu"}, "Tiny-quickgelu"),
        ({"model": "Tiny", "force_quick_gelu": True}, "Tiny-quickgelu"),
        ({"model": "Tiny", "force_quick_gelu": False, "pretrained": ""}, "Tiny"),
        ({"model": "Tiny", "force_quick_gelu": False, "pretrained": "openai"}, None),
        ({"model": "Tiny"}, None),
        ({"distill_model": "Tiny-quickgelu"}, None),
    ],
)
def test_saved_training_arguments_identify_the_activation(path, state, arguments, expected):
    torch.save({"model": state, "args": argparse.Namespace(**arguments)}, path)
    for spec in (path, f"Tiny:{path}"):
        if expected:
            assert assert_loads(spec, state).architecture == expected
        else:
            assert "does not record its activation" in get_error(spec)


@pytest.mark.parametrize("is_scripted", [False, True])
@pytest.mark.parametrize("name", CONFIGS)
def test_a_saved_module_identifies_its_activation(path, name, is_scripted):
    model = create_model(**CONFIGS[name]).eval()
    if is_scripted:
        inputs = {"encode_image": torch.zeros(1, 3, 32, 32)}
        with warnings.catch_warnings(action="ignore"):
            pytest.importorskip("torch.jit._trace").trace_module(model, inputs, check_trace=False).save(path)
    else:
        torch.save(model, path)
    assert assert_loads(path, model.state_dict()).architecture == name


def test_a_saved_module_with_another_head_count_is_rejected(path):
    torch.save(create_model(vision_cfg=tiny_models.VISION_CONFIGS["vit"] | {"head_width": 8}), path)
    assert "num_heads is 4, expected 2" in get_error(f"Tiny-gelu:{path}")


def test_an_adjacent_config_identifies_the_architecture(path, state):
    def write_config(**config):
        (path.parent / weights.CONFIG_FILENAME).write_text(json.dumps(config))

    expected_digest = weights.resolve_weights(f"Tiny-quickgelu:{path}").compute_hash()
    write_config(model_cfg=CONFIGS["Tiny-quickgelu"], preprocess_cfg={"mean": open_clip.OPENAI_DATASET_MEAN})
    assert assert_loads(path, state).compute_hash() == expected_digest
    assert assert_loads(f"Tiny:{path}", state).compute_hash() == expected_digest
    assert assert_loads(f"Tiny-gelu:{path}", state).architecture == "Tiny"

    vision_config = tiny_models.VISION_CONFIGS["vit"] | {"head_width": 8}
    write_config(model_cfg=CONFIG | {"vision_cfg": vision_config}, preprocess_cfg={"mean": [0.5] * 3})
    visual = load_open_clip_model(resolved := assert_loads(path, state)).visual
    assert (visual.transformer.resblocks[0].attn.num_heads, list(visual.preprocess_cfg["mean"])) == (4, [0.5] * 3)
    assert architectures.describe_architecture(resolved.architecture) == "custom-gelu"

    write_config(model_cfg=CONFIG | {"embed_dim": 8})  # the config of a different model
    assert "does not record its activation" in get_error(path)


def test_a_config_that_contradicts_the_checkpoint_is_an_error(path, state):
    torch.save({"state_dict": state, "args": {"model": "Tiny-quickgelu"}}, path)
    (path.parent / weights.CONFIG_FILENAME).write_text(json.dumps({"model_cfg": CONFIG}))
    for spec in (path, path.parent, f"Tiny:{path}"):
        assert f"Tiny-quickgelu:{path} or Tiny-gelu:{path}" in get_error(spec)
    assert [assert_loads(f"Tiny-{name}:{path}", state).architecture for name in ("gelu", "quickgelu")] == [*CONFIGS]


def test_a_directory_with_several_checkpoints_is_an_error(path, state):
    (path.parent / weights.CONFIG_FILENAME).write_text(json.dumps({"model_cfg": CONFIG}))
    resolved = assert_loads(path.parent, state)
    torch.save(state, path.with_name("tuned_again.pt"))
    assert weights.resolve_saved_weights(resolved.spec, resolved.compute_hash()) == resolved
    assert "has 2 checkpoints" in get_error(path.parent)


def test_a_name_resolves_to_the_activation_and_preprocessing_of_its_weights():
    expected = {"ViT-B/32": "ViT-B-32-quickgelu", "ViT-B-32:laion400m_e32": "ViT-B-32-quickgelu"}
    expected |= {"ViT-B-32:laion2b_e16": "ViT-B-32", "RN50:random": "RN50-quickgelu", "RN50-gelu:random": "RN50"}
    assert {spec: weights.resolve_architecture(spec) for spec in expected} == expected
    assert "was trained with QuickGELU" in get_error("ViT-B-32-gelu:openai")
    assert identification.get_required_preprocess("ViT-B-16-SigLIP")["mean"] == (0.5, 0.5, 0.5)
    assert identification.get_required_preprocess("ViT-B-16-quickgelu") == {}


class HyperParameters(dict):
    pass


class DirectoryCreator:
    def __reduce__(self):
        return os.mkdir, ("created",)


def compile_towers(state):
    return {re.sub(r"^(visual|transformer)\.", r"\1._orig_mod.", name): value for name, value in state.items()}


LAYOUTS = {
    "compiled": lambda state: add_prefix("_orig_mod.", state),
    "compiled towers": compile_towers,
    "combined prefixes": lambda state: {"model": add_prefix("module._orig_mod.clip.", state)},
    "nested": lambda state: {"checkpoint": [argparse.Namespace(net=state)]},
    "lightning": lambda state: {
        "state_dict": add_prefix("model.", state) | {"head.weight": torch.ones(2), "logit_scale": torch.ones(())},
        "hyper_parameters": HyperParameters(lr=0.1, tags={"a"}, counts=collections.defaultdict(list, a=[1])),
    },
    "numpy": lambda state: {"state_dict": state, "optimizer": {"lr": np.float64(0.1), "seed": np.arange(3)}},
    "equal copies": lambda state: {"model": state, "ema": add_prefix("module.", state)},
    "extra head": lambda state: state | {"classifier.weight": torch.ones(2)},
    "custom text": open_clip.model.convert_to_custom_text_state_dict,
    "parameters": lambda state: {name: torch.nn.Parameter(value) for name, value in state.items()},
    "code": lambda state: {"model": state, "callback": DirectoryCreator()},
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("options", [{}, {"pickle_protocol": 5}, {"_use_new_zipfile_serialization": False}])
def test_weights_load_from_any_wrapper_without_running_code(path, state, layout, options, monkeypatch):
    monkeypatch.chdir(path.parent)
    torch.save(LAYOUTS[layout](state), path, **options)
    assert assert_loads(f"Tiny-gelu:{path}", state).read_temperature() == 0.07
    assert list(path.parent.iterdir()) == [path]


def test_float8_optimizer_state_does_not_block_the_weights(path, state):
    torch.save({"model": state, "moments": torch.ones(2).to(torch.float8_e4m3fn)}, path)
    assert_loads(f"Tiny-gelu:{path}", state)


def test_a_safetensors_file_loads_under_any_name_with_its_metadata(path, state):
    safetensors.torch.save_file(add_prefix("_orig_mod.", state), path, {"architecture": "Tiny-quickgelu"})
    assert assert_loads(path, state).architecture == "Tiny-quickgelu"


def test_different_models_in_one_file_are_selected_by_key(path, state):
    ema = create_model(seed=1).state_dict()
    torch.save({"model": state, "model_ema": add_prefix("module.", ema)}, path)
    assert get_error(path).endswith(f"different weights; specify {path}#model or {path}#model_ema.module.")
    assert f"Tiny-gelu:{path}#model " in get_error(f"{path}#model")
    assert "no CLIP model under the key 'other'" in get_error(f"{path}#other")
    first = assert_loads(f"Tiny-gelu:{path}#model", state)
    second = assert_loads(f"Tiny-gelu:{path}#model_ema.module", ema)
    assert first.compute_hash() != second.compute_hash() and first.name != second.name

    torch.save({"state_dict_ema": ema, "state_dict": state}, path)  # open_clip's default layout
    assert assert_loads(f"Tiny-gelu:{path}", state) == assert_loads(f"Tiny-gelu:{path}#state_dict", state)
    assert_loads(f"Tiny-gelu:{path}#state_dict_ema", ema)


def test_an_unusable_checkpoint_is_reported_with_its_cause(path, state):
    path.write_bytes(path.read_bytes()[:1000])
    assert "truncated" in get_error(path)
    path.write_text("version https://git-lfs.github.com/spec/v1")
    assert "starts with b'version https://git-lfs" in get_error(path)
    for content, expected in [
        ({"fc.weight": torch.ones(1)}, "contains no CLIP model.* such as fc.weight"),
        (state | {"visual.lora_A": torch.ones(1)}, "visual.lora_A is unexpected"),
        ({name: value for name, value in state.items() if name != "ln_final.bias"}, "ln_final.bias is missing"),
        (state | {"positional_embedding": torch.ones(248, 16)}, r"has shape \[248, 16\], expected \[77, 16\]"),
    ]:
        torch.save(content, path)
        assert re.search(expected, get_error(path)) and re.search(expected, get_error(f"Tiny-gelu:{path}"))


def test_architectures_of_one_file_are_separate_runs(run_in_process, disable_report, path, capsys):
    options = "--methods zeroshot --datasets digits --limit 8 --backbones"
    run_in_process("evaluate", options, f"Tiny-gelu:{path}")
    output_directory = run_in_process("evaluate", options, f"Tiny-quickgelu:{path},Tiny-gelu:{path}")
    output = capsys.readouterr().out
    assert "tuned (Tiny-quickgelu), tuned (Tiny-gelu)" in output and "1 already done" in output
    hashes = read_runs(output_directory).set_index("backbone_architecture")["weights_hash"].to_dict()
    # The hashes that release 08e920d computed.
    released = {name: weights.Weights("tuned", "", name, path).compute_hash() for name in CONFIGS}
    assert hashes == {"Tiny-gelu": released["Tiny"], "Tiny-quickgelu": released["Tiny-quickgelu"]}
    table = output.partition("already done")[2]
    assert "Tiny-gelu" in table and "Tiny-quickgelu" in table


def test_classifier_saved_with_guessed_architecture_loads(path):
    released = weights.Weights("tuned", f"Tiny:{path}", "Tiny", path)  # as 08e920d resolved the file
    classifier = Classifier(["cat", "dog"], Backbone(released, "cpu"))
    classifier.save(classifier_path := path.with_name("classifier.safetensors"))
    expected = classifier.predict(IMAGE).probabilities
    with pytest.warns(UserWarning, match="may have guessed"):
        assert torch.equal(Classifier.load(classifier_path, device="cpu").predict(IMAGE).probabilities, expected)
    moved_path = path.rename(path.with_name("moved.pt"))
    with pytest.warns(UserWarning, match="may have guessed"):
        assert torch.equal(
            Classifier.load(classifier_path, str(moved_path), "cpu").predict(IMAGE).probabilities, expected
        )
    with pytest.raises(InputError, match="another architecture"):
        Classifier.load(classifier_path, f"Tiny-quickgelu:{moved_path}", "cpu")

    with warnings.catch_warnings(action="error"):
        Classifier.load(classifier_path, f"Tiny-gelu:{moved_path}", "cpu").save(classifier_path)
        assert (
            Classifier.load(classifier_path, device="cpu").backbone.weights.spec
            == read_metadata(classifier_path)["backbone"]
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class GeneratedConfig(Settings):
    generated: int = 3


class GeneratedMethod(Method):
    Config = GeneratedConfig
    state = ()

    def adapt(self, views):
        assert len(views) == 1
        return self.column("generated") * (views[0] @ self.prototypes.T)


def test_only_difftpt_requires_generated_variations(tiny_backbones):
    backbone = Backbone(tiny_backbones["vit"], "cpu")
    assert Classifier(["cat", "dog"], backbone, method=GeneratedMethod).predict(IMAGE).label in ("cat", "dog")
    with pytest.raises(InputError, match="generated beforehand"):
        Classifier(["cat", "dog"], backbone, method="difftpt")
