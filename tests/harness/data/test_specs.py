"""Parts of a continual stream: per-part limits, and unique names for directories with the same basename."""

import cProfile
import json

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from commem import InputError
from harness import data
from harness.experiment.builder import build_experiment
from tests.support.commands import create_image_dataset, read_runs


@pytest.fixture
def domain_directories(tmp_path):
    return [
        create_image_dataset(tmp_path / f"pacs_{name}", images_per_class=2, seed=seed)
        for seed, name in enumerate(["sketch", "cartoon"])
    ]


@pytest.fixture
def plan_experiment(tiny_backbones):
    return lambda space=None, **options: build_experiment(
        space, methods="tda", backbones=tiny_backbones["vit"], **options
    )


@pytest.fixture(scope="module")
def three_part_dataset():
    return data.load_dataset("digits+digits+digits", "val")


@given(st.lists(st.none() | st.integers(1, 700), min_size=3, max_size=3), st.sampled_from(["shuffled", "by_class"]))
def test_part_limits_select_a_prefix_of_each_part(three_part_dataset, part_limits, order):
    full_stream, limited_stream = (
        data.order_stream(three_part_dataset, order, 1),
        data.order_stream(three_part_dataset, order, 1, part_limits=part_limits),
    )
    assert list(limited_stream.images) == [
        image for i in range(3) for image in full_stream.images[599 * i : 599 * (i + 1)][: part_limits[i]]
    ]


def test_limit_and_limit_each_determine_part_sizes(plan_experiment, domain_directories):
    sketch, cartoon = domain_directories

    def get_part_sizes(**options):
        experiment = plan_experiment(**{"datasets": f"{sketch}+{cartoon}"} | options)
        reloaded = build_experiment(yaml.safe_load(experiment.space.to_yaml()))
        assert reloaded.runs[0].id == experiment.runs[0].id
        return experiment.runs[0].stream.dataset.count_part_images()

    assert get_part_sizes(limit=8) == get_part_sizes(limit={"pacs_sketch+pacs_cartoon": 8}) == [6, 2]
    assert get_part_sizes(limit_each=4) == [4, 4]
    assert get_part_sizes(limit_each=4, limit=5) == [4, 1]
    assert get_part_sizes(limit_each=99) == get_part_sizes(space={"limit_each": 1}, limit_each="all") == [6, 6]
    assert get_part_sizes(limit_each={"pacs_cartoon": 2}) == [6, 2]
    assert get_part_sizes(limit_each={str(sketch): 1, "pacs_sketch+pacs_cartoon": 3}) == [1, 3]
    assert get_part_sizes(datasets=sketch, limit_each=2) == [2]
    part_limits = {"pacs_sketch@all:1": 1, "pacs_sketch@shot_noise:1": 2}
    assert get_part_sizes(datasets=f"{sketch}@all:1", limit_each=part_limits) == [1, 2, *[1] * 13]
    for options, message in [
        ({"limit": {"pacs_cartoon": 2}}, "only a part of .* limit_each"),
        ({"limit_each": {"pacs_photo": 2}}, "pacs_photo is no dataset or part"),
        ({"limit_each": 0}, "1 or more"),
    ]:
        with pytest.raises(InputError, match=message):
            get_part_sizes(**options)


def test_limit_and_limit_each_have_distinct_hashes_and_notes(plan_experiment, domain_directories):
    option_sets = [{"limit": 4}, {"limit_each": 2}, {"limit_each": 6}, {}]
    total_limited, part_limited, above_size, unlimited = (
        plan_experiment(datasets="+".join(map(str, domain_directories)), **options) for options in option_sets
    )
    assert "--limit-each" in total_limited.notes[0] and not part_limited.notes
    assert (
        total_limited.runs[0].stream.data_hash
        == unlimited.runs[0].stream.data_hash
        != part_limited.runs[0].stream.data_hash
    )
    assert above_size.runs[0].id == unlimited.runs[0].id


def test_evaluate_runs_two_domains_and_writes_a_report(run_in_process, disable_rendering, domain_directories, tmp_path):
    output_directory = run_in_process(
        "evaluate",
        "--methods zeroshot,tda --limit-each 4 --datasets",
        tmp_path / f"pacs_sketch+{domain_directories[1]}",
    )
    runs = read_runs(output_directory)
    assert runs[["dataset", "status", "n_samples"]].values.tolist() == [["pacs_sketch+pacs_cartoon", "ok", 8]] * 2
    assert list(json.loads(runs["part_top1"][0])) == ["pacs_sketch", "pacs_cartoon"]
    assert "pacs_sketch+pacs_cartoon" in (output_directory / "report.html").read_text()


def test_directories_with_the_same_basename_get_unique_names(
    plan_experiment, run_in_process, tmp_path, monkeypatch, disable_report
):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(["a/photo", "b/photo", "c/b/photo", "digits", "art", "art+digits"]):
        create_image_dataset(tmp_path / name, images_per_class=1, seed=seed)

    def get_stream_names(*specs):
        return list(data.make_unique_stream_names(data.expand_specs(specs)).values())

    assert get_stream_names("a/photo", "b/photo", "art") == ["a/photo", "b/photo", "art"]
    assert get_stream_names("b/photo", "c/b/photo") == [f"{tmp_path.name}/b/photo", "c/b/photo"]
    assert get_stream_names("digits", "./digits") == ["digits", f"{tmp_path.name}/digits"]
    assert get_stream_names("a/photo+art", "b/photo+art") == ["a/photo+art", "b/photo+art"]
    assert get_stream_names("a/photo@fog:1", "b/photo@fog:1") == ["a/photo@fog:1", "b/photo@fog:1"]
    assert len(set(get_stream_names("art+digits", "art+./digits"))) == 2

    single_part, continual = (
        run.stream.dataset for run in plan_experiment(datasets="a/photo,a/photo+b/photo+a/photo").runs
    )
    assert (single_part.name, continual.name) == ("photo", "photo+photo+photo")  # as in the ids of stored runs
    assert continual.part_names == ("a/photo", "b/photo", "a/photo#2")
    output_directory = run_in_process("evaluate", "--methods tda --datasets a/photo,b/photo")
    assert sorted(read_runs(output_directory)["dataset"]) == ["a/photo", "b/photo"]


@pytest.mark.parametrize("template", ["day{}", "day{}/photos", "c++/a+{}"])
def test_planning_call_count_is_linear_in_part_count(plan_experiment, tmp_path, template):
    directories = [
        str(create_image_dataset(tmp_path / template.format(index), images_per_class=1)) for index in range(40)
    ]

    def count_calls(part_count):
        with cProfile.Profile() as profile:
            experiment = plan_experiment(
                datasets="+".join(directories[:part_count]), limit_each=dict.fromkeys(directories[:part_count], 2)
            )
            assert experiment.runs[0].stream.dataset.count_part_images() == [2] * part_count
        return sum(entry.callcount for entry in profile.getstats())

    count_calls(2)  # imports modules and fills caches
    assert count_calls(40) < 4.4 * count_calls(10)
