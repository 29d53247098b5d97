"""Tuned settings retain their provenance: the images and the stream length that they were selected on."""

import copy
import json
import pickle
import re
import shutil

import pandas as pd
import pytest
import yaml

import harness
from harness import api
from harness.experiment import search_driver
from harness.experiment.builder import build_experiment
from harness.experiment.study import rank_trials
from harness.report import flags
from tests.support.commands import PROJECT_ROOT, create_image_dataset

SPACE = {
    "fixed": {"lr_n": 0},
    "search": {"alpha": {"uniform": [20, 60]}, "k": {"int": [1, 5]}},
    **{"trials": 4, "orders": 1, "finalists": 2, "confirm_orders": 1},
}
TUNED_LENGTH = 12


@pytest.fixture(scope="module")
def options(tiny_backbones, tmp_path_factory):
    """Run options for a dataset of 30 images with no val split."""
    dataset = create_image_dataset(tmp_path_factory.mktemp("data") / "flat", images_per_class=10)
    return {"datasets": dataset, "backbones": tiny_backbones["vit"], "methods": "commem"}


@pytest.fixture(scope="module")
def search_directory(options, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("search")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("harness.report.build", lambda store: [])
        results = harness.run(SPACE, **options, limit=TUNED_LENGTH, no_ray=True, cpus=1, out=output_directory)
    assert results.best == harness.load(output_directory).best
    return output_directory


@pytest.fixture(scope="module")
def best_settings(search_directory):
    return harness.load(search_directory).best


def get_labels(space=None, **options):
    """Returns the split, `selection` and tuned stream length of each planned run."""
    runs = [run for run, _ in build_experiment(space, **options).estimate_runs()]
    return [(run.stream.dataset.split, run.membership.selection, run.membership.tuned_stream_length) for run in runs]


@pytest.mark.parametrize(
    "copy_settings",
    [
        dict,
        copy.deepcopy,
        lambda best_settings: {} | best_settings,
        lambda best_settings: {name.upper(): value for name, value in best_settings.items()},
        lambda best_settings: {f"commem.{name}": value for name, value in best_settings.items()},
        lambda best_settings: pickle.loads(pickle.dumps(best_settings)),
    ],
)
def test_a_copy_of_best_has_the_same_provenance_as_best_yaml(best_settings, options, search_directory, copy_settings):
    expected = [("test_rest", "holdout", TUNED_LENGTH)]
    assert get_labels(set=copy_settings(best_settings), **options) == expected
    assert get_labels(config=search_directory / "best.yaml", **options) == expected
    assert get_labels(set=copy_settings(best_settings), split="test", **options) == [("test", "oracle", TUNED_LENGTH)]


def test_best_serializes_as_a_dict_of_numbers(best_settings):
    assert (
        type(best_settings) is dict
        and isinstance(best_settings["k"], int)
        and isinstance(best_settings["alpha"], float)
    )
    assert yaml.safe_load(yaml.safe_dump(best_settings)) == yaml.safe_load(yaml.dump(best_settings)) == best_settings
    assert json.loads(json.dumps(best_settings)) == best_settings and repr(best_settings) == repr(
        json.loads(json.dumps(best_settings))
    )


def test_edited_and_partial_copies_retain_the_images_and_the_length(best_settings, options):
    for settings in (
        {**best_settings, "k": 7},
        best_settings | {"beta": 2},
        {"alpha": best_settings["alpha"]},
        {"beta": best_settings["alpha"]},
    ):
        assert get_labels(set=settings, **options) == [("test_rest", "manual", TUNED_LENGTH)]
        assert get_labels(set=settings, split="test", **options) == [("test", "oracle", TUNED_LENGTH)]
    assert get_labels(set={"lr_n": 0, "k": 2}, **options) == [("test", "manual", None)]


def test_every_key_of_a_space_retains_the_provenance(best_settings, options, tmp_path):
    tuned_labels = ("test_rest", "holdout", TUNED_LENGTH)
    assert get_labels({"fixed": best_settings}, **options) == [tuned_labels]
    assert get_labels({"variants": [{}, {"set": best_settings}]}, **options) == [
        ("test_rest", "default", None),
        tuned_labels,
    ]
    grid = {"grid": {"alpha": [best_settings["alpha"], 1]}}
    assert get_labels(grid, **options) == [("test_rest", "grid", TUNED_LENGTH), ("test_rest", "grid", None)]
    (tmp_path / "resolved_space.yaml").write_text(build_experiment(None, set=best_settings, **options).space.to_yaml())
    assert get_labels(tmp_path / "resolved_space.yaml") == [tuned_labels]


def test_a_second_search_inherits_the_images_of_its_fixed_settings(best_settings, options):
    space = {"search": {"beta": {"uniform": [1, 9]}}, "trials": 2, "tune_on": "digits", "limit": 4}
    assert {label[1] for label in get_labels(space, set=best_settings, **options) if label[0] == "test"} == {"oracle"}


def test_a_longer_stream_is_flagged_in_parquet_the_console_and_the_tables(
    best_settings, options, tmp_path, capsys, disable_rendering
):
    for limit in (TUNED_LENGTH, "all"):
        capsys.readouterr()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("harness.report.build", lambda store: [])
            results = harness.run(set=best_settings, **options, limit=limit, no_ray=True, cpus=1, out=tmp_path)
        assert (flags.LONGER_STREAM in capsys.readouterr().out) == (limit == "all")
    columns = ["n_samples", "tuned_stream_length", "exceeds_tuned_length"]
    assert results.runs[columns].values.tolist() == [[12, 12, False], [24, 12, True]]
    harness.report.build(tmp_path)
    assert flags.FLAG_DESCRIPTIONS[flags.LONGER_STREAM] in (tmp_path / "tables/evaluate.md").read_text()
    assert (tmp_path / "tables/evaluate.csv").read_text().count("longer_stream") == 1


@pytest.fixture
def sampled_winner(monkeypatch):
    """Ranks trial 0, the defaults, last; on a random model it would win every tie."""
    monkeypatch.setattr(
        search_driver, "rank_trials", lambda trials: sorted(rank_trials(trials), key=lambda trial: trial.number == 0)
    )


def test_values_copied_as_text_are_recognized_in_their_directory(options, tmp_path, disable_report, sampled_winner):
    run_options = options | {"no_ray": True, "cpus": 1, "out": tmp_path, "limit": TUNED_LENGTH}
    alpha = harness.run(SPACE | {"search": {"alpha": {"uniform": [20, 60]}}}, **run_options).best["alpha"]
    assert alpha > 20
    for value, expected in [(f"{alpha:.3g}", ["test_rest", "holdout"]), (2, ["test", "manual"])]:
        runs = harness.run(set={"lr_n": 0, "alpha": value}, seed=5, **run_options).runs
        assert runs[["split", "selection"]].values.tolist()[-1] == expected


@pytest.mark.parametrize("has_yaml", [True, False])
def test_provenance_is_reconstructed_for_a_search_stored_without_it(options, search_directory, tmp_path, has_yaml):
    directory = shutil.copytree(search_directory, tmp_path / "legacy", ignore=shutil.ignore_patterns("records"))
    for path in directory.rglob("*.yaml"):
        path.write_text(re.sub(r"  stream_lengths:\n.*", "", path.read_text(), flags=re.S))
    expected = [("test_rest", "holdout", TUNED_LENGTH)]
    if has_yaml:
        assert get_labels(config=directory / "best.yaml", **options) == expected
        moved_path = shutil.copy(directory / "best.yaml", tmp_path)
        assert "is not recorded" in build_experiment(None, config=moved_path, **options).notes[-1]
    else:
        for path in list(directory.rglob("*.yaml")):
            path.unlink()
    assert get_labels(set=harness.load(directory).best, **options) == expected


def test_provenance_is_reconstructed_for_a_format_1_search(tiny_backbones):
    directory = PROJECT_ROOT / "tests/format_1/results"
    confirmed_length = pd.read_parquet(directory / "runs.parquet").query("stage == 'confirm'")["n_samples"].max()
    run_options = {"backbones": tiny_backbones["vit"], "methods": "commem", "limit": 4}
    for settings_source in ({"set": harness.load(directory).best}, {"config": directory / "best.yaml"}):
        assert get_labels(**settings_source, **run_options) == [("test", "val", confirmed_length)]
        assert get_labels(**settings_source, **run_options, split="val") == [("val", "oracle", confirmed_length)]


def test_a_trainable_runs_on_val_or_on_holdout_images(best_settings, options):
    def plan_trial(config, **overrides):
        return api._build_single_run(options | {"limit": 4} | overrides, config, lambda with_model_names: "cpu")

    assert plan_trial({}).stream.dataset.split == "holdout"
    assert plan_trial({"dataset": "digits"}).stream.dataset.split == "val"
    assert plan_trial({}, split="test").stream.dataset.split == "test"
    assert (
        plan_trial({"beta": 2}, set=best_settings).membership.selection
        == plan_trial(best_settings).membership.selection
        == "oracle"
    )
