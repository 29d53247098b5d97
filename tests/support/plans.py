"""Planned runs on placeholder data, for tests of the memory plan. This module does not import Ray."""

from harness.experiment.builder import build_experiment

BACKBONE, CLASSES = "RN50:random", ["cat", "dog"]


def plan_imagenet_run(method="commem", backbone="RN50", precision="float16", **settings):
    options = {"datasets": "imagenet", "limit": 64, "precision": precision, "set": settings}
    experiment = build_experiment({"name": "one"}, use_placeholders=True, methods=method, backbones=backbone, **options)
    return experiment.estimate_runs()[0][0]


def plan_run(method):
    return build_experiment({"name": "one"}, methods=method, backbones=BACKBONE, limit=4).estimate_runs()[0][0]
