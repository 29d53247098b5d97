"""Helpers that build a baseline, or run its reference implementation."""

from commem import Task
from commem.methods import load
from harness.bench.reference_baselines import REFERENCE_FACTORIES


def build_method(name, text, configs):
    return load(name).build(Task(text, [], None), configs)


def run_reference(name, text, config, features):
    return REFERENCE_FACTORIES[name](Task(text, [], None), config).run(features)
