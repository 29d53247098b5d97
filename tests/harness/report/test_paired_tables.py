"""Tests `--against`: agreement with a reference implementation, the false positive rate, and unpaired runs."""

import io
import math
import statistics
from collections import defaultdict

import numpy as np
import pandas as pd
import pytest
import scipy.stats

from commem.errors import InputError
from harness.report import paired_tables
from harness.report.console import print_table
from harness.report.experiments import group_experiments
from harness.report.options import ReportOptions
from harness.report.reader import frame_to_records
from harness.report.statistics import build_paired_sample, estimate_difference
from harness.report.tables.formats import RENDERERS
from tests.support.result_stores import SyntheticStore


def build_paired_table(store, directory, baseline="dpe", **options):
    experiments = group_experiments(
        frame_to_records(store.write_and_link_runs(directory).to_frame()),
        options=ReportOptions(against=baseline, **options),
    )
    paired_tables.check_baseline_row(experiments, baseline)
    (table,) = paired_tables.build_paired_tables(experiments[0])
    return table


def table_to_frame(table):
    return pd.read_csv(io.StringIO(RENDERERS["csv"](table)))


def compute_reference_margin(store, method, datasets, seeds, level):
    """Returns the mean difference of `method` from DPE and the interval's half-width, computed by explicit loops."""
    by_image, by_seed, block_variance = defaultdict(float), dict.fromkeys(seeds, 0.0), 0.0
    for dataset in datasets:
        for seed in seeds:
            candidate, baseline = (
                store.samples[run["samples_file"]].to_pylist()
                for name in (method, "dpe")
                for run in store.runs
                if (run["method"], run["dataset"], run["seed"]) == (name, dataset, seed)
            )
            differences = [
                100 * ((first["prediction"] == first["label"]) - (second["prediction"] == second["label"]))
                for first, second in zip(candidate, baseline, strict=True)
            ]
            by_seed[seed] += statistics.mean(differences) / len(datasets)
            for sample, difference in zip(candidate, differences, strict=True):
                by_image[sample["image"]] += difference / len(differences) / len(seeds) / len(datasets)
        if len(seeds) == 1:
            sample_count = len(differences)
            block_means = [
                statistics.mean(differences[i : i + sample_count // 10])
                for i in range(0, sample_count, sample_count // 10)
            ]
            block_variance += statistics.variance(block_means) / 10 / len(datasets) ** 2
    image_variance = sum(contribution**2 for contribution in by_image.values()) + (100 / len(by_image)) ** 2
    squared_margin = max(
        scipy.stats.norm.isf(level / 2) ** 2 * image_variance, scipy.stats.t.isf(level / 2, 9) ** 2 * block_variance
    )
    if len(seeds) > 1:
        low, high = scipy.stats.ttest_1samp(list(by_seed.values()), 0).confidence_interval(1 - level)
        squared_margin += ((high - low) / 2) ** 2
    return statistics.mean(by_seed.values()), math.sqrt(squared_margin)


@pytest.mark.parametrize("seeds", [(0,), (0, 1, 2)])
def test_table_matches_reference_implementation(tmp_path, seeds):
    store = SyntheticStore()
    for dataset in ("left", "right"):
        store.add_runs(2, method="dpe", dataset=dataset, seeds=(*seeds, 7), n=200)  # seed 7 is unpaired
        store.add_runs(25 if len(seeds) == 1 else 50, decay=30, dataset=dataset, seeds=seeds, n=200)
        store.add_runs(1, method="tda", dataset=dataset, seeds=seeds, n=200)
    frame = table_to_frame(build_paired_table(store, tmp_path))
    assert list(frame["Method"]) == ["ComMem", "TDA"] * 3 and set(frame["Seeds"]) == {len(seeds)}
    for index, row in frame.iterrows():
        arguments = (store, row["Method"].lower(), [["left"], ["right"], ["left", "right"]][index // 2], seeds)
        mean, margin = compute_reference_margin(*arguments, 0.05)
        assert list(row[["Difference low", "Difference", "Difference high"]]) == pytest.approx(
            [mean - margin, mean, mean + margin]
        )
        assert compute_reference_margin(*arguments, row["p"])[1] == pytest.approx(abs(mean), rel=1e-4, abs=1e-9)
        smaller_p_values = [p for p in frame["p"] if p <= row["p"]]
        holm = min(1, max(p * sum(other_p >= p for other_p in frame["p"]) for p in smaller_p_values))
        assert row["p (Holm)"] == pytest.approx(holm)
        verdict = "better" + " in this order" * (len(seeds) == 1) if holm < 0.05 else "not significant"
        assert row["At 5%"] == verdict
    assert frame["At 5%"].nunique() == 2


def estimate_false_positive_rate(
    seed_count, *, image_std=0.0, segment_std=0.0, order_std=0.0, repeat_count=1, trial_count=300, image_count=400
):
    """Returns how often the 5% test rejects for two simulated methods with equal expected top-1.

    The `*_std` parameters set the random effects of the image, the stream segment and the order on which is correct.
    """
    rng, rejection_count = np.random.default_rng(0), 0
    for _ in range(trial_count):
        image_effects = rng.normal(0, image_std, image_count)
        is_discordant = rng.random(image_count) < 0.25
        streams = {}
        for seed in range(seed_count):
            order = np.concatenate([rng.permutation(image_count) for _ in range(repeat_count)])
            segment_effects = rng.normal(0, segment_std, 20).repeat(len(order) // 20)
            effects = image_effects[order] + segment_effects + rng.normal(0, order_std)
            streams[seed] = order, is_discordant[order] * np.sign(effects + rng.normal(0, 0.3, len(order)))
        rejection_count += estimate_difference([build_paired_sample(streams)]).p_value < 0.05
    return rejection_count / trial_count


@pytest.mark.parametrize(
    ("seed_count", "effects"),
    [
        (1, {}),
        (1, {"segment_std": 0.3}),
        (1, {"image_std": 3, "repeat_count": 5}),
        (5, {"image_std": 3}),
        (2, {"order_std": 0.3}),
        (3, {"image_std": 0.3, "segment_std": 0.3, "order_std": 0.3}),
    ],
    ids=str,
)
def test_false_positive_rate_is_near_the_significance_level(seed_count, effects):
    assert estimate_false_positive_rate(seed_count, **effects) <= 0.09  # 5% plus three standard errors


def test_single_seed_table_warns_about_order_effects(tmp_path):
    assert estimate_false_positive_rate(1, order_std=0.3, trial_count=50) > 0.3
    table = build_paired_table(SyntheticStore().add_runs(30, seeds=[0]).add_runs(method="dpe", seeds=[0]), tmp_path)
    assert "says nothing about another order" in " ".join(table.notes)
    assert "$<$0.0001 & better in this order" in RENDERERS["tex"](table)


def test_seeds_with_identical_order_count_as_one_order():
    image_ids, differences = np.arange(200), np.repeat([1, 0, -1, 1], 50)
    one_seed, three_seeds = (
        build_paired_sample(dict.fromkeys(range(count), (image_ids, differences))) for count in (1, 3)
    )
    assert three_seeds.is_single_order and three_seeds.block_variance == pytest.approx(one_seed.block_variance)
    assert estimate_difference([three_seeds]).p_value == pytest.approx(estimate_difference([one_seed]).p_value)


@pytest.mark.parametrize(("differences", "min_p", "max_p"), [([0] * 50, 1, 1), ([1], 0.3, 1), ([1] * 4, 0.05, 0.2)])
def test_few_discordant_pairs_are_not_significant(differences, min_p, max_p):
    difference = estimate_difference([build_paired_sample({0: (np.arange(len(differences)), np.array(differences))})])
    assert min_p <= difference.p_value <= max_p and difference.interval[0] < 0 < difference.interval[1]


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        ({"seeds": [5]}, "the two share no seed"),
        ({"stream_hash": "other"}, "the two saw different images"),
        ({"dataset": "dtd"}, "the other row has no result there"),
        ({"n": 20, "n_total": 40}, "dpe was not run on these streams"),
        ({"order": "by_class"}, "dpe was not run on these streams"),
        ({"backbone": "ViT-B/16"}, "dpe was not run on these streams"),
    ],
)
def test_only_identical_streams_are_paired(tmp_path, overrides, reason):
    columns = {"n": 40, "seeds": [0], "stream_hash": "one"}
    store = SyntheticStore().add_runs(method="dpe", **columns).add_runs(**columns)
    table = build_paired_table(store.add_runs(method="tda", **columns | overrides), tmp_path)
    assert [row[0].partition(",")[0] for row in table.iterate_rows()] == ["ComMem"]
    assert f"Not compared, as {reason}" in " ".join(table.notes)


def test_terminal_prints_the_reason_for_unpaired_runs(tmp_path, capsys):
    store = SyntheticStore().add_runs(method="dpe", n=20).add_runs(seeds=[9], n=20)
    print_table(build_paired_table(store, tmp_path), with_notes=True)
    assert "share no seed: ComMem on eurosat" in " ".join(capsys.readouterr().out.split())


def test_difference_has_flags_of_both_rows_and_baseline_may_be_filtered_out(tmp_path):
    store = (
        SyntheticStore()
        .add_runs(method="dpe", selection="oracle", n=40)
        .add_runs(images_per_step=8, n=40)
        .add_runs(method="tda", n=40)
    )
    frame = table_to_frame(build_paired_table(store, tmp_path, rows=["commem"]))
    assert frame[["Method", "Difference marks"]].to_numpy().tolist() == [["ComMem", "oracle batched"]]


def test_control_baseline_equals_zero_shot_baseline(tmp_path):
    store = SyntheticStore().add_runs(method="zeroshot", n=50).add_runs(n=50)
    against_control, against_zero_shot = (
        table_to_frame(build_paired_table(store, tmp_path, name)) for name in ("control", "zeroshot")
    )
    assert len(against_control) == 1 and against_control.equals(against_zero_shot)


def test_unknown_ambiguous_or_sampleless_baseline_is_rejected(tmp_path):
    store = (
        SyntheticStore()
        .add_runs(n=20, settings={"k": 1})
        .add_runs(n=20, settings={"k": 2})
        .add_runs(n=20, method="tda")
    )
    with pytest.raises(InputError, match="no row 'dpe'; choose from 'ComMem, k=1', 'ComMem, k=2', 'TDA'"):
        build_paired_table(store, tmp_path)
    with pytest.raises(InputError, match="matches several rows"):
        build_paired_table(store, tmp_path, "commem")
    assert [row[0] for row in build_paired_table(store, tmp_path, "ComMem, k=2").iterate_rows()] == [
        "ComMem, k=1",
        "TDA",
    ]
    experiments_without_samples = group_experiments(frame_to_records(store.to_frame().drop(columns="samples_file")))
    with pytest.raises(InputError, match="has none of 'tda'"):
        paired_tables.check_baseline_row(experiments_without_samples, "tda")
