"""A method's `custom_prompts` determine its stored prompts and its zero-shot control."""

import json

import pytest
import torch

from commem import Classifier, InputError
from commem.clip.backbone import Backbone
from commem.method import build_custom_sentences
from commem.methods.zeroshot import ZeroShot
from tests.support.commands import create_image_dataset
from tests.support.plugins import make_subclass

CLASSES = ["cat", "dog", "fox"]
SENTENCES = {name: [f"a sketch of a {name}", f"{name} art"] for name in CLASSES}
DECLARATIONS = {
    "templates": ("a sketch of a {}", "{} art"),
    "classmethod": classmethod(lambda cls, classes: [SENTENCES[name] for name in classes]),
}


@pytest.mark.parametrize("form", DECLARATIONS)
def test_declared_prompts_are_stored_and_define_the_control(run_harness, tmp_path, form):
    method = make_subclass(ZeroShot, custom_prompts=DECLARATIONS[form])
    dataset = str(create_image_dataset(tmp_path / "images"))
    (tmp_path / "sentences.json").write_text(json.dumps(SENTENCES))
    actual = run_harness(methods=[method], datasets=dataset, prompts="ensemble")
    expected = run_harness(
        methods="zeroshot", datasets=dataset, prompts=str(tmp_path / "sentences.json"), out="expected"
    )
    assert actual.runs["prompts"].tolist() == [f"custom:{method.__module__}:{method.__name__}"]
    assert actual.runs["prompts_hash"].equals(expected.runs["prompts_hash"])
    assert actual.samples["zero_shot"].equals(expected.samples["prediction"])
    assert actual.samples["confidence"].equals(expected.samples["confidence"])


def test_tpt_ignores_the_requested_prompts(run_harness):
    for prompts in ("templates", "photo"):
        table = run_harness(methods="tpt", set={"views": 2}, limit=2, prompts=prompts).runs
    assert table["prompts"].tolist() == ["photo"]


def test_a_search_uses_declared_prompts(run_harness):
    space = {"method": make_subclass(custom_prompts="a photo of a {}."), "search": {"rate": {"uniform": [0, 1]}}}
    assert set(run_harness(space, trials=2, limit=8).runs["prompts"]) == {"photo"}


def test_a_classifier_uses_declared_prompts(tiny_backbones):
    backbone = Backbone(tiny_backbones["vit"], "cpu")
    classifier = Classifier(CLASSES, backbone, method=make_subclass(custom_prompts=DECLARATIONS["templates"]))
    assert torch.equal(classifier.prototypes, backbone.text.prototypes(list(SENTENCES.values())))


@pytest.mark.parametrize("prompts", ["photo", (), 3, staticmethod(lambda classes: [["one class only"]])])
def test_an_invalid_declaration_is_rejected(prompts):
    with pytest.raises(InputError, match=r"Mine\.custom_prompts must be templates"):
        build_custom_sentences(make_subclass(custom_prompts=prompts), CLASSES)
