"""State that a plug-in omits from `state` is detected whenever a checkpoint is written."""

import collections
import functools
import itertools
import random
import types

import numpy as np
import pytest
import safetensors.torch
import torch

from commem import Classifier, InputError, Task
from commem.adaptation.optimisers import SGD
from commem.checking import SYNTHETIC_CLASSES, make_synthetic_samples
from commem.clip.backbone import Backbone
from commem.learner import Learner
from commem.methods import METHODS, load
from commem.state_monitor import StateMonitor
from harness.execution.loop import VERIFIED_KEY, StreamLoop
from harness.store.checkpoints import CheckpointStore
from tests.support.commands import assert_same_results
from tests.support.plugins import ValidMethod, make_subclass

FIRST_CHANGE_STEP = 40


@pytest.fixture(scope="module")
def task(tiny_backbones):
    backbone = Backbone(tiny_backbones["vit"], "cpu")
    text = backbone.text.prototypes([[f"a photo of a {name}."] for name in SYNTHETIC_CLASSES])
    return Task(text, SYNTHETIC_CLASSES, backbone)


class LateBias(ValidMethod):
    """`bias` is missing from `state`, and first changes after the steps that `check_method` takes."""

    state = ("mean", "steps")

    def __init__(self, text, configs):
        super().__init__(text, configs)
        self.steps, self.bias = torch.zeros(len(configs)), torch.zeros_like(self.mean)

    def adapt(self, views):
        logits = super().adapt(views)
        self.steps += 1
        if self.steps[0] > FIRST_CHANGE_STEP:
            self.bias -= 0.05 * logits.softmax(-1)
        return logits + self.bias


class SlottedObject:
    __slots__ = ("count",)


def make_counter():
    counts = []
    return lambda: counts.append(1)


def start_monitor(method, task):
    learner = Learner(method, task, [method.Config()], 0)
    return learner, StateMonitor(learner)


MUTATIONS = {
    "tensor": (lambda: torch.zeros(3), "method.value[1] = 1e-30", "value"),
    "bfloat16": (lambda: torch.zeros((), dtype=torch.bfloat16), "method.value += 1", "value"),
    "gradient": (lambda: torch.zeros(3, requires_grad=True), "method.value.sum().backward()", "value"),
    "array": (lambda: np.zeros(3), "method.value[1] = 1", "value"),
    "number": (lambda: 0, "method.value += 1", "value"),
    "string": (lambda: "warmup", "method.value = 'steady'", "value"),
    "none": (lambda: None, "method.value = torch.zeros(1)", "value"),
    "list": (lambda: [[], []], "method.value[1].append(0)", "value"),
    "dict": (lambda: {"a": 1}, "method.value['a'] = 2", "value"),
    "set": (set, "method.value.add(1)", "value"),
    "deque": (lambda: collections.deque([0], 1), "method.value.append(1)", "value"),
    "nested": (lambda: types.SimpleNamespace(count=0), "method.value.count += 1", "value.count"),
    "slots": (SlottedObject, "method.value.count = 1", "value"),
    "module": (lambda: torch.nn.Linear(2, 2), "method.value.bias.data += 1", "value.bias"),
    "created": (lambda: 0, "method.created = 0", "created"),
    "deleted": (lambda: 0, "del method.value", "value"),
    "class": (lambda: 0, "type(method).count = 1", "__class__.count"),
    "closure": (make_counter, "method.value()", "value"),
    "iterator": (itertools.count, "next(method.value)", "value"),
    "generator": (lambda: (index for index in range(3)), "next(method.value)", "value"),
    "torch_rng": (torch.Generator, "torch.rand(1, generator=method.value)", "value"),
    "numpy_rng": (lambda: np.random.default_rng(0), "method.value.random()", "value"),
    "python_rng": (lambda: random.Random(0), "method.value.random()", "value"),
}


@pytest.mark.parametrize("mutation", MUTATIONS)
def test_each_kind_of_undeclared_state_is_detected(task, mutation):
    make_value, statement, expected_path = MUTATIONS[mutation]

    def initialize(self, text, configs):
        ValidMethod.__init__(self, text, configs)
        self.value = make_value()

    learner, monitor = start_monitor(make_subclass(__init__=initialize), task)
    learner(make_synthetic_samples(task, ValidMethod.Config(), 2), 0)
    assert monitor.find_undeclared_state() == []
    exec(statement, {"method": learner.method, "torch": torch})
    assert monitor.find_undeclared_state() == [expected_path]


def test_undeclared_optimizer_state_is_detected(task):
    class StatelessSGD(SGD):
        state = ()

    method = make_subclass(load("tent"), optimiser=lambda self, parameters: StatelessSGD(parameters, 1e-3, 0.9))
    learner, monitor = start_monitor(method, task)
    learner(make_synthetic_samples(task, method.Config(), 2), 0)
    assert monitor.find_undeclared_state() == ["optimiser.velocity"]


def test_derived_cached_and_transient_values_are_not_reported(task):
    class DerivedStateMethod(ValidMethod):
        transient_attributes = ("last_logits",)

        @functools.cached_property
        def gram_matrix(self):
            return self.prototypes @ self.prototypes.T

        def adapt(self, views):
            logits = self.last_logits = super().adapt(views) @ self.gram_matrix
            self.total = self.mean.sum()
            return logits

        def load_state_dict(self, state):
            super().load_state_dict(state)
            self.total = self.mean.sum()

    learner, monitor = start_monitor(DerivedStateMethod, task)
    learner(make_synthetic_samples(task, ValidMethod.Config(), 2), 0)
    assert monitor.find_undeclared_state() == []


@pytest.mark.parametrize("name", sorted(set(METHODS) - {"coop"}))
def test_built_in_methods_declare_all_their_state(task, name):
    learner, monitor = start_monitor(make_subclass(load(name)), task)
    config = learner.method.configs[0]
    sample_count = 2 if hasattr(config, "lr_prompt") else 4 if learner.adapter else 96
    learner(make_synthetic_samples(task, config, sample_count), 0)
    assert monitor.is_enabled and monitor.find_undeclared_state() == []


def interrupt_run(run_harness, monkeypatch, method, position):
    """Runs `method` with a checkpoint after every window, and raises `KeyboardInterrupt` after `position` images."""
    process_window = StreamLoop.process_window

    def process_until_interrupt(loop):
        if loop.position >= position:
            raise KeyboardInterrupt
        process_window(loop)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("harness.execution.worker.STEP_SECONDS", 0)
        patch.setattr(StreamLoop, "process_window", process_until_interrupt)
        patch.setattr(
            StreamLoop, "_iterate_windows", lambda loop, size, split=StreamLoop._iterate_windows: split(loop, 16)
        )
        run_harness(methods=[method], limit=128, checkpoint_seconds=1e-9)


def record_resume_positions(monkeypatch):
    positions, restore = [], StreamLoop._restore_checkpoints
    monkeypatch.setattr(
        StreamLoop, "_restore_checkpoints", lambda loop, rows: restore(loop, rows) or positions.append(loop.position)
    )
    return positions


def test_a_run_resumes_from_the_last_checkpoint_before_the_undeclared_change(
    run_harness, tmp_path, monkeypatch, capsys
):
    interrupt_run(run_harness, monkeypatch, LateBias, 96)
    assert "'bias' of LateBias changes along the stream" in capsys.readouterr().out
    positions = record_resume_positions(monkeypatch)
    for name in ("out", "uninterrupted"):
        run_harness(methods=[LateBias], limit=128, out=name)
    assert positions == [32]
    assert_same_results(tmp_path / "out", tmp_path / "uninterrupted")


def test_an_unverified_checkpoint_of_an_earlier_release_is_not_resumed(run_harness, tmp_path, monkeypatch):
    def remove_verified_key(state):
        return safetensors.torch.save({k: v for k, v in safetensors.torch.load(state).items() if k != VERIFIED_KEY})

    def save_unverified(self, run_ids, position, states, stream, save=CheckpointStore.save_states):
        save(self, run_ids, position, list(map(remove_verified_key, states)))

    monkeypatch.setattr(CheckpointStore, "save_states", save_unverified)
    interrupt_run(run_harness, monkeypatch, ValidMethod, 32)
    positions = record_resume_positions(monkeypatch)
    assert list(tmp_path.glob("out/checkpoints/*"))
    assert set(run_harness(methods=[ValidMethod], limit=128).runs["status"]) == {"ok"} and positions == []


def test_a_classifier_is_saved_only_before_the_undeclared_change(task, tmp_path):
    classifier = Classifier(SYNTHETIC_CLASSES, task.backbone, method=LateBias)
    images = torch.rand(FIRST_CHANGE_STEP + 1, 3, 32, 32)
    list(classifier.predict_all(images[:-1]))
    classifier.save(tmp_path / "saved")
    classifier.predict(images[-1])
    assert not classifier.can_save
    with pytest.raises(InputError, match="does not list 'bias'"):
        classifier.save(tmp_path / "saved")
    assert Classifier.load(tmp_path / "saved", task.backbone, method=LateBias).seen == FIRST_CHANGE_STEP
