"""Distinct datasets, variants and grid points are never merged into one report row or one run."""

import shutil
from dataclasses import dataclass

import pytest

import harness
from commem import InputError, Settings, setting
from commem.methods import load
from harness.experiment.builder import build_experiment
from harness.report.experiments import group_experiments
from harness.report.reader import read_stores
from harness.store import ResultsDirectory, StoreReader, rows
from tests.support.commands import create_image_dataset


@pytest.fixture
def evaluate_seed(tiny_backbones, tmp_path, disable_report):
    """Returns a function that runs zeroshot on a limited stream and returns the seeds of each report row."""
    create_image_dataset(tmp_path / "a/5")
    create_image_dataset(tmp_path / "b/5", seed=1)

    def run_seed(dataset, seed, **options):
        options |= {"methods": "zeroshot", "limit": 6, "backbones": tiny_backbones["vit"], "no_ray": True, "cpus": 1}
        harness.run(datasets=tmp_path / dataset, seed=seed, out=tmp_path / "out", **options)
        (experiment,) = group_experiments(read_stores([StoreReader(ResultsDirectory(str(tmp_path / "out")))])[0])
        all_series = [series for comparison in experiment.comparisons for series in comparison.series]
        return {
            series.label.rpartition(", ")[2]: series.results["5"].get_column_values("seed") for series in all_series
        }

    return run_seed


@pytest.mark.parametrize("order", ["shuffled", "inverted"])
def test_two_datasets_with_one_name_and_listing_get_two_rows(evaluate_seed, order):
    evaluate_seed("a/5", 0, order=order)
    assert list(evaluate_seed("a/5", 1, order=order).values()) == [[0, 1]]
    assert evaluate_seed("b/5", 2, order=order) == {"a/5": [0, 1], "b/5": [2]}


def test_a_copy_is_the_same_dataset_until_one_image_differs(evaluate_seed, tmp_path):
    copy_directory = shutil.copytree(tmp_path / "a/5", tmp_path / "copy/5")
    evaluate_seed("a/5", 0)
    assert list(evaluate_seed("copy/5", 1).values()) == [[0, 1]]
    shutil.copy(tmp_path / "b/5/cat/0.png", copy_directory / "cat/0.png")
    assert list(evaluate_seed("copy/5", 2).values()) == [[0, 1], [2]]


def test_rows_without_an_images_hash_are_grouped_only_with_matching_images(evaluate_seed):
    build_run_row = rows.build_run_row

    def build_legacy_row(*args, **values):
        row = build_run_row(*args, **values)
        return {name: value for name, value in row.items() if name not in ("images_hash", "dataset_spec")}

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rows, "build_run_row", build_legacy_row)
        evaluate_seed("a/5", 0)
    assert list(evaluate_seed("b/5", 1).values()) == [[0], [1]]
    assert evaluate_seed("a/5", 2) == {"a/5": [0, 2], "b/5": [1]}
    assert evaluate_seed("b/5", 3) == {"a/5": [0, 2], "b/5": [1, 3]}


@pytest.fixture
def plan_grid(tiny_backbones):
    return lambda space, **options: build_experiment(
        space, backbones=tiny_backbones["vit"], limit=4, seeds=0, **options
    )


ABLATION_SPACE = {"method": "commem_plus", "variants": [{"name": "off", "set": {"debias": 0}}, {"name": "on"}]}


@pytest.mark.parametrize("name", ["debias", "commem_plus.debias"])
def test_a_variant_overrides_a_fixed_setting(plan_grid, name):
    grid = plan_grid(ABLATION_SPACE, set={name: 0.84})
    assert {run.membership.variant: run.config.debias for run in grid.runs} == {"off": 0, "on": 0.84}
    assert "the variant 'off' keeps its debias=0." in grid.notes


@pytest.mark.parametrize(
    ("space", "settings", "message"),
    [
        (ABLATION_SPACE, {"debias": 0}, "'off' and 'on' resolve to the same run"),
        ({"variants": [{"set": {"k": 3}}, {}]}, {}, r"commem \(k=3\) and commem \(no settings\) resolve"),
        ({"variants": [{"set": {"k": 2}}, {"set": {"k": "2.0"}}]}, {}, "resolve to the same run"),
        ({"variants": [{"prompts": "photo"}, {}], "prompts": "photo"}, {}, "resolve to the same run"),
        ({"variants": [{"set": {"k": 1}}, {"set": {"k": 2}}]}, {"k": 4}, "the fixed k has no effect"),
    ],
)
def test_variants_that_resolve_to_one_run_are_rejected(plan_grid, space, settings, message):
    with pytest.raises(InputError, match=message):
        plan_grid(space, set=settings)


def test_a_built_in_space_drops_a_redundant_variant(plan_grid):
    grid = plan_grid("module_ablation", set={"lr_n": 0})
    assert [run.membership.variant for run in grid.runs] == ["memories and entropy", "+ consistency", "+ sparsity"]
    assert any("'+ normalisation layers' is skipped" in note for note in grid.notes)


def test_variants_that_set_different_defaults_share_a_run_with_a_note(plan_grid):
    grid = plan_grid("update_rules")
    assert len(grid.runs) == 10 and any("their results there are identical" in note for note in grid.notes)


def test_grid_points_that_name_equal_files_are_rejected(plan_grid, tmp_path):
    @dataclass(frozen=True, kw_only=True)
    class FileSettings(Settings):
        table: str = setting("", path=True)

    class FileMethod(load("zeroshot")):
        Config = FileSettings

    paths = [tmp_path / "a.txt", tmp_path / "b.txt"]
    for path in paths:
        path.write_text("equal")
    with pytest.raises(InputError, match=r"the grid points table=.*a\.txt and .*b\.txt are one run"):
        plan_grid({"method": FileMethod, "grid": {"table": paths}})


def test_an_out_of_range_value_names_the_method(plan_grid):
    space = {"methods": ["commem", "tda", "dpe", "adapt"], "search": {"alpha": {"uniform": [0.1, 10]}}}
    with pytest.raises(InputError, match="adapt: alpha must be at most 1"):
        plan_grid(space)


def test_a_grid_accepts_tune_lists_and_rejects_tune_ranges(plan_grid):
    from ray import tune

    grid = plan_grid({"grid": {"k": tune.grid_search([1, 2]), "alpha": tune.choice([3, 4])}})
    assert [(run.config.k, run.config.alpha) for run in grid.runs] == [(1, 3), (1, 4), (2, 3), (2, 4)]
    with pytest.raises(InputError, match="alpha is a grid axis, so give a list"):
        plan_grid({"each": {"alpha": tune.uniform(1, 2)}})
