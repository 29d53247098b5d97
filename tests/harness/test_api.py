"""`harness.run`, `load` and `trainable`, called from Python."""

import json
import os
import re
import subprocess
import sys
import warnings
from dataclasses import dataclass
from pathlib import Path

import nbclient
import nbformat
import numpy as np
import optuna
import pandas as pd
import pytest
import torch
import yaml
from tensorboardX.proto import event_pb2, plugin_hparams_pb2
from torchvision import transforms
from torchvision.datasets import ImageFolder

import harness
from commem import ComMem, InputError, Method, Settings
from harness import methods
from tests.support.commands import PROJECT_ROOT, create_image_dataset, hide_transformers, read_runs, read_samples
from tests.support.ray_cluster import requires_loopback_only

CUSTOM_METHOD_SOURCE = re.search(r"```python\n(.*?)```", (PROJECT_ROOT / "docs/own-method.md").read_text(), re.S)[1]


def test_run_matches_command_and_load(run_harness, run_in_process):
    results = run_harness("lr_ablation", limit=4, seeds=range(2), set={"lr_n": 0}, order="by_class")
    command_output = run_in_process(
        "sweep", "lr_ablation --limit 4 --seeds 0,1 --set lr_n=0 --order by_class", out="command"
    )
    assert set(results.runs["run_id"]) == set(read_runs(command_output)["run_id"]) and len(results.runs) == 8
    loaded = harness.load(results.directory)
    for table in (loaded.runs, read_runs(results.directory)):
        pd.testing.assert_frame_equal(results.runs, table)
    pd.testing.assert_frame_equal(
        loaded.samples.sort_values(["run_id", "step"], ignore_index=True), read_samples(command_output)
    )
    assert (loaded.best, loaded.study, results.failed) == (None, None, [])


def test_search_returns_best_settings_and_plottable_study(run_harness):
    space = {"search": {"k": {"int": (4, 6)}, "lr_t=lr_v": {"log": np.array([1e-5, 0.1])}}, "batch": 4, "orders": 1}
    results = run_harness(space, trials=14, limit=24, set={"lr_n": 0}, confirm_orders=1)
    with Path(results.directory, "best.yaml").open() as file:
        assert results.best == harness.load(results.directory).best == yaml.safe_load(file)["best"][0]["settings"]
    study, trials = results.study, results.trials
    assert [trial.state.name.lower() for trial in study.trials] == trials["state"].tolist()
    assert study.best_value == trials["value"].max() and study.trials[5].params == json.loads(trials["params"][5])
    assert study.trials[0].params == {"lr_t=lr_v": 1e-4}  # the default k lies outside its range
    with warnings.catch_warnings(action="ignore"):
        for plot in ("optimization_history", "slice", "parallel_coordinate", "param_importances"):
            assert getattr(optuna.visualization.matplotlib, f"plot_{plot}")(study) is not None

    two_searches = run_harness(space, trials=2, limit=4, methods="commem,dpe", set={"lr_n": 0}, confirm_orders=1)
    with pytest.raises(InputError, match="several searches"):
        _ = two_searches.best
    assert two_searches.search(trials["search"][0]).best == results.best


@pytest.mark.parametrize("transform", [None, transforms.ToTensor(), transforms.PILToTensor(), np.asarray])
def test_torch_dataset_matches_its_directory(run_harness, tmp_path, transform):
    directory = create_image_dataset(tmp_path / "custom", images_per_class=3)
    torch_results = run_harness(datasets={"mine": ImageFolder(directory, transform)})
    expected_results = run_harness(datasets=directory, out="expected")
    assert set(torch_results.runs["dataset"]) == {"mine"} and torch_results.runs["stream_hash"].nunique() == 1
    assert torch_results.runs["ece"].tolist() == expected_results.runs["ece"].tolist()
    assert torch_results.classes["class_name"].tolist() == ["cat", "dog", "fox"]
    assert len(run_harness(datasets={"mine": ImageFolder(directory, transform)}).runs) == 2


def test_torch_dataset_splits_preserve_class_order_and_accept_named_limit(run_harness, tmp_path):
    splits = {
        name: ImageFolder(create_image_dataset(tmp_path / name, seed=seed)) for seed, name in enumerate(["val", "test"])
    }
    for dataset in splits.values():
        dataset.classes = ["zebra", "ant", "moth"]
    space = {"search": {"k": {"int": [1, 3]}}, "limit": {"mine": 5}, "trials": 2, "orders": 1, "confirm_orders": 1}
    results = run_harness(space, datasets={"mine": splits}, limit=None, set={"lr_n": 0})
    assert set(results.runs["split"]) == {"val", "test"} and set(results.runs["n_samples"]) == {5}
    assert results.classes["class_name"].tolist()[:3] == ["zebra", "ant", "moth"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"limt": 3}, "no option 'limt'; closest is 'limit'"),
        ({"trials": 3}, "is for a search"),
        ({"workers": 0}, "workers must be 1 or more"),
        ({"methods": [int]}, "subclass of commem.Method"),
        ({"datasets": {"mine": [1, 2]}}, "with `.classes`"),
        ({"callbacks": [object()]}, "cannot be combined with no_ray"),
    ],
)
def test_invalid_options_raise_input_error(run_harness, options, message):
    with pytest.raises(InputError, match=message):
        run_harness(**options)


def test_normalized_dataset_is_rejected(run_harness, tmp_path):
    normalize_transform = transforms.Compose([transforms.ToTensor(), transforms.Normalize([0.5] * 3, [0.2] * 3)])
    with pytest.raises(InputError, match="Leave out the transform"):
        run_harness(datasets={"mine": ImageFolder(create_image_dataset(tmp_path / "custom"), normalize_transform)})


def test_run_is_isolated_from_callers_global_state(run_harness):
    def get_global_state():
        torch_state = torch.get_num_threads(), torch.get_rng_state().tolist()
        return dict(os.environ), torch_state, optuna.logging.get_verbosity()

    expected_results = run_harness(methods=ComMem, limit=6, set={"lr_n": 1e-3})
    initial_state = get_global_state()
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        autocast_results = run_harness(methods="commem", limit=6, set={"lr_n": 1e-3}, out="autocast")
    assert autocast_results.samples.equals(expected_results.samples)
    assert get_global_state() == initial_state


def make_method_class(weight, helper=lambda x: x):
    @dataclass(frozen=True, kw_only=True)
    class VariantConfig(Settings):
        rate: float = 0.5

    class Variant(Method):
        Config = VariantConfig

        @torch.no_grad()
        def adapt(self, views):
            return helper(weight * self.prototypes @ views[0])[None]

    return Variant


def test_local_class_is_versioned_by_code_and_closure(run_harness):
    equal_classes = [make_method_class(1.0), make_method_class(1.0)]
    distinct_classes = [
        make_method_class(2.0),
        make_method_class(1.0, lambda x: -x),
        make_method_class(torch.ones(1)),
        make_method_class(torch.zeros(1)),
    ]
    assert len({methods.register_method(cls).version for cls in equal_classes + distinct_classes}) == 5
    for cls in (*equal_classes, distinct_classes[1]):
        table = run_harness(methods=cls, limit=8).runs
    assert table["method_version"].nunique() == table["ece"].nunique() == len(table) == 2
    with pytest.raises(InputError, match="both called"):
        run_harness(methods=distinct_classes)


def test_notebook_method_version_is_stable_across_processes():
    code = CUSTOM_METHOD_SOURCE + "\nfrom harness import methods\nprint(methods.register_method(MyMethod).version)"
    sources = (code, "\n\n# a note\n" + code, code.replace("5.0", "5.5"))
    original_version, moved_version, edited_version = (
        subprocess.check_output([sys.executable, "-c", source.replace("import torch", "")]) for source in sources
    )
    assert original_version == moved_version != edited_version


def read_tensorboard_logs(directory):
    """Yields (hyperparameters, scalars by tag) for each TensorBoard log directory under `directory`."""
    for path in sorted({path.parent for path in directory.rglob("events.out.tfevents.*")}):
        settings, scalars = {}, {}
        for content in (file.read_bytes() for file in path.glob("events.*")):
            while content:
                size = int.from_bytes(content[:8], "little")
                event, content = event_pb2.Event.FromString(content[12 : 12 + size]), content[16 + size :]
                for value in event.summary.value:
                    scalars.setdefault(value.tag, []).append(value.simple_value)
                    if value.tag.endswith("session_start_info"):
                        data = plugin_hparams_pb2.HParamsPluginData.FromString(value.metadata.plugin_data.content)
                        hparams = data.session_start_info.hparams
                        settings = {
                            name: getattr(hparam, hparam.WhichOneof("kind")) for name, hparam in hparams.items()
                        }
        yield settings, scalars


@requires_loopback_only
def test_run_and_trainable_in_jupyter_kernel(tiny_backbones, tmp_path, run_in_process, disable_report):
    """Runs twice on a private Ray, then in the user's session, where OptunaSearch and ASHA also drive the trainable."""
    create_image_dataset(tmp_path / "custom")
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    cells = [
        CUSTOM_METHOD_SOURCE,
        f"""
import json, os, signal, ray, harness.report
from ray import tune
from torchvision.datasets import ImageFolder
from ray.tune.logger import TBXLoggerCallback
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search.optuna import OptunaSearch

harness.report.build = lambda store: []
options = {{"backbones": {tiny_backbones["vit"]!r}, "device": "cpu"}}
def get_state():
    return dict(os.environ), ray.is_initialized(), signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGUSR1)
initial_state = get_state()
""",
        """
datasets = {"mine": ImageFolder("custom")}
callbacks = [TBXLoggerCallback()]
space = {"grid": {"k": [1, 3]}}
harness.run(space, datasets=datasets, population=1, workers=1, callbacks=callbacks, out="grid", **options)
assert get_state() == initial_state
""",
        """
assert len(harness.run(methods=["tda", MyMethod], limit=8, workers=1, out="cell", **options).runs) == 2
assert get_state() == initial_state
""",
        """
ray.init(num_cpus=2, include_dashboard=False, object_store_memory=2**27)
initial_state, object_ref = get_state(), ray.put("user object")
assert len(harness.run(methods=[MyMethod], seeds=[0, 1], limit=8, out="cell", **options).runs) == 3
assert get_state() == initial_state and ray.get(object_ref) == "user object"
""",
        """
grid = tune.Tuner(
    harness.trainable(method="commem", dataset="digits", split="val", limit=64, out="tuned", **options),
    param_space={"k": tune.randint(1, 6), "lr_t": tune.loguniform(1e-5, 1), "lr_n": 0, "seed": tune.randint(0, 99)},
    tune_config=tune.TuneConfig(
        metric="top1",
        mode="max",
        search_alg=OptunaSearch(seed=0),
        scheduler=ASHAScheduler(time_attr="seen", max_t=64, grace_period=8, reduction_factor=2),
        num_samples=12,
        reuse_actors=True,
    ),
).fit()
assert not grid.errors
curves = [
    {**result.config, "seen": list(result.metrics_dataframe["seen"]), "top1": result.metrics["top1"]} for result in grid
]
json.dump(curves, open("curves.json", "w"))
ray.shutdown()
""",
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    environment = os.environ | {
        "HOME": str(tmp_path),
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "RAY_worker_niceness": "0",  # at the default of 15, other tests starve the workers of the user's session
        **hide_transformers(tmp_path / "stubs"),
    }
    nbclient.NotebookClient(notebook, timeout=240).execute(cwd=tmp_path, env=environment)

    table = read_runs(tmp_path / "grid").set_index("k")
    logs_by_k = {
        settings["k"]: (settings, scalars) for settings, scalars in read_tensorboard_logs(tmp_path / "grid/tune")
    }
    assert logs_by_k.keys() == {1, 3} and len(table) == 2
    for k, (settings, scalars) in logs_by_k.items():
        assert (settings["dataset"], settings["lambda_hpc"]) == ("mine", 0.9) and len(scalars["ray/tune/seen"]) >= 8
        assert scalars["ray/tune/top1"][-1] == pytest.approx(table["top1"][k])
    assert set(read_runs(tmp_path / "cell")["status"]) == {"ok"}

    curves = json.loads((tmp_path / "curves.json").read_text())
    complete_curves = [curve for curve in curves if curve["seen"][-1] == 64]
    assert 0 < len(complete_curves) < len(curves) == 12
    assert all(set(curve["seen"]) >= set(range(8, 65, 8)) for curve in complete_curves)
    assert len(read_runs(tmp_path / "tuned")) == len(complete_curves)
    assert len({curve["top1"] for curve in complete_curves}) > 1
    for curve in complete_curves:
        settings = " ".join(f"--set {name}={curve[name]}" for name in ("k", "lr_t", "lr_n"))
        arguments = f"--methods commem --split val --limit 64 --seeds {curve['seed']} {settings}"
        expected_runs = read_runs(run_in_process("evaluate", arguments, out="expected"))
        assert expected_runs["top1"].iloc[-1] == pytest.approx(curve["top1"])


@requires_loopback_only
@pytest.mark.parametrize("backbone", ["tiny", pytest.param("RN50", marks=pytest.mark.slow)])
def test_documented_examples_run_unmodified(backbone, tiny_backbones, request, data_root, tmp_path):
    """`trainable` starts a private Ray for the user's `Tuner`. The `tiny` case only changes the default backbone."""
    page = (PROJECT_ROOT / "docs/python-sweeps.md").read_text()
    script = [CUSTOM_METHOD_SOURCE, f"path = {str(create_image_dataset(tmp_path / 'custom', images_per_class=1))!r}"]
    environment = os.environ | {"HOME": str(tmp_path)} | hide_transformers(tmp_path / "stubs")
    if backbone == "tiny":
        script += ["from harness.experiment.space import Space"]
        script += [f"Space.model_fields['backbones'].default[0] = {tiny_backbones['vit']!r}"]
        # Trials are planned in another process, which has the unpatched default.
        script += ["import functools, harness"]
        script += [f"harness.trainable = functools.partial(harness.trainable, backbone={tiny_backbones['vit']!r})"]
    else:
        environment["HF_HUB_CACHE"] = str(request.getfixturevalue("rn50").weights.path.parents[3])
    script += re.findall(r"```python\n(.*?)```", page, re.S)
    script += ["assert grid.get_best_result().metrics['seen'] == 64 and not grid.errors"]
    (tmp_path / "examples.py").write_text("\n".join(script))
    result = subprocess.run(
        [sys.executable, "examples.py"], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert len(read_runs(tmp_path / "results/mine")) == 4 and list(tmp_path.glob("results/sweep/tune/*/*/events.*"))
    assert read_runs(tmp_path / "results/evaluate").groupby("method").size().to_dict() == {
        "__main__:MyMethod": 3,
        "tda": 3,
    }
