import json
import subprocess
import sys

import numpy as np
import open_clip
import pytest
import safetensors.torch
import torch
from PIL import Image

from commem import Classifier, ComMem, Config, InputError, PlusConfig
from commem.adaptation.adapter import Adapter
from commem.classifier import read_metadata
from commem.defaults import PHOTO_TEMPLATES
from commem.format_1 import PLUS_SETTINGS
from harness import data
from tests.support import tiny_models
from tests.support.commands import PROJECT_ROOT
from tests.support.data_files import make_random_image
from tests.support.plugins import ValidMethod
from tests.support.reference_commem import LiteralComMem
from tests.support.saved_classifiers import convert_to_format_1

CLASSES = ["cat", "dog", "fox"]
IMAGES = [make_random_image(seed=seed) for seed in range(12)]


def predict_probabilities(classifier, images):
    return stack_probabilities(map(classifier.predict, images))


def stack_probabilities(predictions):
    return torch.stack([prediction.probabilities for prediction in predictions])


def test_classifier_matches_reference_algorithm_1(tiny_backbones):
    config = Config(lr_n=1e-3, tau=0.05)
    model, _, transform = open_clip.create_model_and_transforms(f"local-dir:{tiny_backbones['resnet']}")
    model.eval().requires_grad_(False)
    text = model.encode_text(open_clip.tokenize([f"a photo of a {name}." for name in CLASSES]))
    reference = LiteralComMem(text, config, model.visual)
    expected = torch.stack([reference.step(transform(image)[None]) for image in IMAGES]).softmax(-1)
    with torch.inference_mode():
        classifier = Classifier(CLASSES, tiny_backbones["resnet"], config, prompts=PHOTO_TEMPLATES, precision="strict")
        actual = list(classifier.predict_all(IMAGES))
    torch.testing.assert_close(stack_probabilities(actual), expected, rtol=0, atol=1e-3)
    assert [prediction.label for prediction in actual] == [CLASSES[index] for index in expected.argmax(-1)]


@pytest.mark.parametrize("settings", [{}, {"lr_n": 0}, {"lr_n": 1e-3, "views": 3, "tau": 0.1}])
def test_saved_classifier_resumes_exactly(tiny_backbones, tmp_path, settings):
    classifier = Classifier(CLASSES, tiny_backbones["vit"], settings, seed=5)
    predict_probabilities(classifier, IMAGES[:6])
    classifier.save(tmp_path / "saved")
    loaded = Classifier.load(tmp_path / "saved")
    assert (loaded.seen, loaded.classes) == (6, CLASSES)
    assert vars(loaded.config) == vars(PlusConfig(**{"lr_n": 3e-4} | settings))
    assert torch.equal(predict_probabilities(loaded, IMAGES[6:]), predict_probabilities(classifier, IMAGES[6:]))
    with safetensors.safe_open(tmp_path / "saved", "pt") as file:
        assert json.loads(file.metadata()["commem"])["format_version"] == 2


@pytest.mark.parametrize(
    ("plus_settings", "expected"),
    [
        ({}, Config()),
        (dict.fromkeys(PLUS_SETTINGS, 0), Config()),
        (PLUS_SETTINGS, PlusConfig(lr_n=1e-6)),
        ({"balance": 4}, PlusConfig(lr_n=1e-6, pull=0, ageing=0, persistence=0)),
    ],
)
def test_format_1_classifier_loads_with_its_state(tiny_backbones, tmp_path, plus_settings, expected):
    classifier = Classifier(CLASSES, tiny_backbones["vit"], Config())
    predict_probabilities(classifier, IMAGES[:6])
    (path := tmp_path / "saved").write_bytes(convert_to_format_1(classifier.to_bytes(), plus_settings))
    tensors = safetensors.torch.load(path.read_bytes())
    assert read_metadata(path)["format_version"] == 1
    loaded = Classifier.load(path)
    state = {name.removeprefix("state."): value for name, value in safetensors.torch.load(loaded.to_bytes()).items()}
    assert (loaded.config, loaded.seen) == (expected, 6)
    assert all(torch.equal(state[name], value) for name, value in tensors.items())
    assert predict_probabilities(loaded, IMAGES[6:]).isfinite().all()


def test_released_format_1_commem_is_saved_again_in_format_2(tmp_path):
    original_path, new_path = PROJECT_ROOT / "tests/format_2/classifier.safetensors", tmp_path / "saved"
    original = Classifier.load(original_path, device="cpu")
    original.save(new_path)
    assert [read_metadata(path)["format_version"] for path in (original_path, new_path)] == [1, 2]
    reloaded = Classifier.load(new_path, original.backbone)
    assert (reloaded.method, reloaded.config, reloaded.seen) == (ComMem, Config(lr_n=0), 2)
    actual_tensors = safetensors.torch.load(convert_to_format_1(reloaded.to_bytes()))
    torch.testing.assert_close(actual_tensors, safetensors.torch.load_file(original_path), rtol=0, atol=0)
    assert torch.equal(predict_probabilities(reloaded, IMAGES[:1]), predict_probabilities(original, IMAGES[:1]))


@pytest.mark.parametrize("settings", [{}, {"lr_n": 0}, {"views": 3}])
def test_review_matches_the_next_step_and_does_not_update_state(tiny_backbones, settings):
    settings = settings | {"lr_t": 0, "persistence": 0}
    classifier = Classifier(CLASSES, tiny_backbones["vit"], settings)
    online = predict_probabilities(classifier, IMAGES)  # enough images to trigger the first fit
    initial_bytes, reviewed = classifier.to_bytes(), stack_probabilities(classifier.review(IMAGES))
    assert classifier.to_bytes() == initial_bytes and not torch.allclose(reviewed[0], online[0], atol=1e-3)
    torch.testing.assert_close(reviewed[0], classifier.predict(IMAGES[0]).probabilities, rtol=0, atol=1e-4)
    with pytest.raises(InputError, match="without learning"):
        next(Classifier(CLASSES, tiny_backbones["vit"], method="tda").review(IMAGES))


def test_load_rejects_different_weights_and_a_truncated_file(tiny_backbones, tmp_path):
    Classifier(CLASSES, tiny_backbones["vit"]).save(path := tmp_path / "saved")
    with pytest.raises(InputError, match="weights mismatch"):
        Classifier.load(path, tiny_backbones["pooled"])
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(InputError, match="not a valid saved classifier"):
        Classifier.load(path)


def test_tau_defaults_to_the_backbone_temperature(tmp_path):
    assert Classifier(CLASSES, str(tiny_models.write_tiny_clip(tmp_path, "vit", tau=0.07))).config.tau == 0.07


@pytest.mark.parametrize(
    "arguments", [{"classes": "cat"}, {"classes": ["cat"]}, {"prompts": ["no placeholder"]}, {"device": "tpu"}]
)
def test_invalid_arguments_are_rejected(tiny_backbones, arguments):
    with pytest.raises(InputError):
        Classifier(**{"classes": CLASSES, "backbone": tiny_backbones["vit"]} | arguments)


def test_the_library_imports_neither_the_harness_nor_ray_nor_pandas():
    code = "import sys, commem.classifier, commem.methods.tpt; print({'harness', 'ray', 'pandas'} & {*sys.modules})"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"


@pytest.mark.parametrize("name", ["default", "paper"])
def test_classifier_saved_by_the_first_release_resumes(rn50, data_root, name):
    release_directory = data_root.parent / "released" / "28624f8"
    if not release_directory.is_dir():
        pytest.skip(f"{release_directory} is absent")
    expected = json.loads((release_directory / "next_predictions.json").read_text())[name]
    images = [Image.open(data_root / "eurosat/2750" / image) for image in expected]
    classifier = Classifier.load(release_directory / f"{name}.safetensors", rn50)
    stored = safetensors.torch.load_file(release_directory / f"{name}.safetensors")
    if name == "paper":
        actual = predict_probabilities(classifier, images)
        torch.testing.assert_close(actual, torch.tensor([*expected.values()]), rtol=0, atol=5e-3)
    else:  # it is converted to the current commem_plus, which gives different probabilities
        state = safetensors.torch.load(classifier.to_bytes())
        for key in ("norms.offsets", "slots.features", "bank"):
            assert torch.equal(state[f"state.{key}"], stored[key])
        confidence, expected_indices = torch.tensor([*expected.values()]).max(1)
        assert (predict_probabilities(classifier, images).argmax(1) == expected_indices)[
            confidence > 0.75
        ].tolist() == [True] * 4


def test_save_overwrites_only_a_saved_classifier(tiny_backbones, tmp_path):
    classifier = Classifier(CLASSES, tiny_backbones["vit"])
    (path := tmp_path / "saved").touch()
    classifier.save(path)
    classifier.predict(IMAGES[0])
    classifier.save(path)
    assert Classifier.load(path).seen == 1
    for content in (b"notes", classifier.backbone.weights.path.read_bytes(), path.read_bytes()[:-9]):
        path.write_bytes(content)
        with pytest.raises(InputError, match="not a saved classifier; save to a different path"):
            classifier.save(path)
        assert path.read_bytes() == content
    with pytest.raises(InputError, match="not a saved classifier"):
        classifier.save(tmp_path)


def test_interrupted_step_is_rolled_back(tiny_backbones, monkeypatch):
    def raise_interrupt(*arguments):
        raise KeyboardInterrupt

    uninterrupted, interrupted = (Classifier(CLASSES, tiny_backbones["vit"]) for _ in range(2))
    for step, image in enumerate(IMAGES[:4]):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Adapter, "descend", raise_interrupt)  # the caches are already updated at this point
            interrupted.predict(IMAGES[-1])
        if step % 2:
            assert interrupted.to_bytes() == uninterrupted.to_bytes()
        assert torch.equal(interrupted.predict(image).probabilities, uninterrupted.predict(image).probabilities)


def test_predict_all_yields_every_prediction_before_a_missing_image(tiny_backbones):
    def generate_images():
        yield from IMAGES[:3]
        raise FileNotFoundError

    classifier = Classifier(CLASSES, tiny_backbones["vit"])
    with pytest.raises(FileNotFoundError):
        list(classifier.predict_all(generate_images()))
    assert classifier.seen == 3


@pytest.mark.slow
def test_default_method_does_not_collapse_if_most_classes_are_absent(rn50, data_root):
    dataset = data.load_dataset("eurosat", "val", data_root)
    subset = dataset.select_samples(np.random.default_rng(0).permutation(np.flatnonzero(dataset.labels < 3))[:300])
    text = rn50.text.prototypes(data.build_class_prompts(dataset, "cupl", data_root))
    images = [Image.open(image.path).convert("RGB") for image in subset.images]

    def compute_late_top1(config, start):
        predictions = Classifier(dataset.classes, rn50, config, prototypes=text).predict_all(images[start:])
        return np.mean([prediction.index for prediction in predictions][-150:] == subset.labels[-150:])

    zero_shot = Config(lr_n=0, lr_t=0, lr_v=0, alpha=0)
    assert compute_late_top1(None, 0) > compute_late_top1(zero_shot, 150)


@pytest.mark.parametrize("method", ["tda", "tps", "tpt", "tent", "sar", "roid", ValidMethod])
def test_each_method_resumes_from_a_saved_file(tiny_backbones, tmp_path, method):
    load_options = {"method": method} if method is ValidMethod else {}
    settings = {"batch": 2, "lr_n": 0.1} if method in ("tent", "sar", "roid") else {"views": 3}
    uninterrupted, interrupted = (
        Classifier(CLASSES, tiny_backbones["resnet"], settings, method=method) for _ in range(2)
    )
    expected, actual = list(uninterrupted.predict_all(IMAGES[:7])), list(interrupted.predict_all(IMAGES[:4]))
    interrupted.save(tmp_path / "saved")
    resumed = Classifier.load(tmp_path / "saved", **load_options)
    actual += resumed.predict_all(IMAGES[4:7])
    assert resumed.seen == 7 and resumed.method is uninterrupted.method
    torch.testing.assert_close(stack_probabilities(actual), stack_probabilities(expected))
    with pytest.raises(InputError, match="was saved with the method"):
        Classifier.load(tmp_path / "saved", **{} if load_options else {"method": "dpe"})


def test_tensor_and_array_inputs_match_the_pil_image(tiny_backbones):
    classifier, image = Classifier(CLASSES, tiny_backbones["vit"], method="zeroshot"), IMAGES[0].convert("RGB")
    array = np.array(image)
    tensor, expected = torch.from_numpy(array).permute(2, 0, 1), classifier.predict(image).probabilities
    inputs = [array, array / 255, array.transpose(2, 0, 1)]
    inputs += [tensor, (tensor / 255).requires_grad_(), torch.tensor(array)]
    for prediction in [*map(classifier.predict, inputs), *classifier.predict_all(torch.stack([tensor, tensor]))]:
        assert torch.equal(prediction.probabilities, expected)
    invalid_inputs = [(tensor / 100 - 1, "from 0 to 1"), (tensor[None], "not of shape"), (array * 1.0, "uint8")]
    for invalid_input, message in invalid_inputs:
        with pytest.raises(InputError, match=message):
            classifier.predict(invalid_input)
