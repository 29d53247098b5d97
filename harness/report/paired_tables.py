"""Implements `--against`: pairs each run with a run of the baseline row, and tabulates the differences."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from commem.errors import InputError
from harness.report import flags, labels, row_filter, samples
from harness.report.experiments import ExperimentResults
from harness.report.layout import (
    Comparison,
    MethodSeries,
    collect_changes,
    collect_results,
    collect_series,
    list_dataset_names,
)
from harness.report.results import AggregateResult, describe_results
from harness.report.statistics import (
    SIGNIFICANCE_LEVEL,
    PairedDifference,
    PairedSample,
    apply_holm_correction,
    build_paired_sample,
    estimate_difference,
)
from harness.report.tables.model import Cell, NumberCell, RowGroup, Table

PAIRED_TABLE_SUFFIX, CONTROL_NAME = "against", "control"
MIN_DISPLAYED_P, MAX_LISTED_UNPAIRED = 1e-4, 8


class RunPredictions(NamedTuple):
    """The predictions of one run, in stream order."""

    stream_hash: str | None  # hash of the stream's image contents
    image_name_hashes: np.ndarray  # one hash per sample
    labels: np.ndarray
    correct: np.ndarray


class DifferenceRow(NamedTuple):
    """One row of the paired difference table."""

    title: str
    label: str
    seeds: str
    flags: str
    is_single_order: bool
    difference: PairedDifference


def check_baseline_row(experiments: Sequence[ExperimentResults], name: str | None) -> None:
    """Raises InputError if `name` matches no row, or only rows without stored predictions."""
    if name is None:
        return
    all_series = [series for experiment in experiments for series in collect_series(experiment.all_comparisons)]
    matches = row_filter.find_matching_series(name, all_series) or all_series * (name.lower() == CONTROL_NAME)
    if not matches:
        raise row_filter.make_unknown_row_error(name, all_series)
    if not any(result.get_column_values("samples_file") for series in matches for result in series.results.values()):
        raise InputError(f"--against compares predictions image by image, and samples.parquet has none of '{name}'.")


def build_paired_tables(experiment: ExperimentResults) -> list[Table]:
    """Returns a list of one table if `experiment` has the row `options.against`, otherwise an empty list."""
    if (name := experiment.options.against) is None:
        return []
    baselines = {comparison.label: _find_baseline_series(name, comparison) for comparison in experiment.all_comparisons}
    if not any(baselines.values()) and name.lower() != CONTROL_NAME:
        return []
    rows: list[DifferenceRow] = []
    unpaired_by_reason: dict[str, list[str]] = {}
    for comparison in experiment.comparisons:
        if (baseline := baselines[comparison.label]) or not any(baselines.values()):
            rows += _build_difference_rows(comparison, baseline, unpaired_by_reason)
        else:
            unpaired_by_reason.setdefault(f"{name} was not run on these streams", []).append(comparison.label)
    baseline_series = list(filter(None, baselines.values()))
    baseline_label = labels.join_labels(series.label for series in baseline_series) or "the zero-shot control"
    description = describe_results(collect_results(experiment.comparisons), ("dataset", "backbone")) or "all results"
    return [
        Table(
            suffix=PAIRED_TABLE_SUFFIX,
            caption=f"Difference in top-1 from {baseline_label}, in points, paired by image and seed: {description}.",
            columns=["Method", "Seeds", "Difference", "p (Holm)", "At 5%", "p"],
            row_groups=_build_row_groups(rows),
            notes=_build_notes(rows, unpaired_by_reason),
            csv_only_columns=1,
            changes=collect_changes(experiment.comparisons) + [series.changes for series in baseline_series],
        )
    ]


def _find_baseline_series(name: str, comparison: Comparison) -> MethodSeries | None:
    matches = row_filter.find_matching_series(name, comparison.series)
    if len(matches) > 1:
        raise InputError(
            f"--against '{name}' matches several rows; choose one of {row_filter.format_row_labels(matches)}."
        )
    return matches[0] if matches else None


def _build_difference_rows(
    comparison: Comparison,
    baseline: MethodSeries | None,
    unpaired_by_reason: dict[str, list[str]],
) -> list[DifferenceRow]:
    """Returns the rows of each dataset and of their mean, and records unpaired results in `unpaired_by_reason`.

    If `baseline` is None, each result is compared with its zero-shot control.
    """

    def build_row(title: str, series: MethodSeries, paired_samples: dict[str, PairedSample]) -> DifferenceRow:
        return DifferenceRow(
            title=title,
            label=series.label,
            seeds=" or ".join(map(str, sorted({len(sample.by_seed) for sample in paired_samples.values()}))),
            flags=flags.merge_flags(
                member.results[name].flags for name in paired_samples for member in (series, baseline or series)
            ),
            is_single_order=any(sample.is_single_order for sample in paired_samples.values()),
            difference=estimate_difference(list(paired_samples.values())),
        )

    datasets, rows = list_dataset_names(comparison.results), []
    titles = [
        *map(comparison.format_stream_label, datasets),
        f"Mean over the {len(datasets)} datasets, {comparison.label}",
    ]
    baseline_predictions = (
        {name: _read_predictions(result) for name, result in baseline.results.items() if name in datasets}
        if baseline
        else {}
    )
    for series in comparison.series:
        if series is baseline or (not baseline and all(result.is_control for result in series.results.values())):
            continue
        paired_samples = {}
        for name, result in series.results.items():
            baseline_runs = baseline_predictions.get(name) if baseline else _read_predictions(result, "zero_shot")
            title = comparison.format_stream_label(name)
            sample_or_reason = _pair_predictions(_read_predictions(result), baseline_runs)
            if isinstance(sample_or_reason, str):
                unpaired_by_reason.setdefault(sample_or_reason, []).append(f"{series.label} on {title}")
            else:
                paired_samples[name] = sample_or_reason
                rows.append(build_row(title, series, {name: sample_or_reason}))
        if len(paired_samples) == len(datasets) > 1:
            rows.append(build_row(titles[-1], series, paired_samples))
    return sorted(rows, key=lambda row: titles.index(row.title))


def _read_predictions(result: AggregateResult, column: str = "prediction") -> dict[int, RunPredictions]:
    """Returns the predictions in `column` of each run of `result` that has samples, by seed."""
    return {
        run["seed"]: RunPredictions(
            stream_hash=run.get("stream_hash"),
            image_name_hashes=samples.hash_image_names(table),
            labels=table["label"].to_numpy(),
            correct=table[column].to_numpy() == table["label"].to_numpy(),
        )
        for run, table in samples.iterate_run_samples(result.runs, ["image", "label", column])
    }


def _pair_predictions(
    candidate: dict[int, RunPredictions], baseline: dict[int, RunPredictions] | None
) -> PairedSample | str:
    """Returns the paired sample over the common seeds, or the reason that the runs cannot be paired."""
    if baseline is None:
        return "the other row has no result there"
    if not candidate or not baseline:
        return "the predictions are not stored"
    if not (seeds := sorted(candidate.keys() & baseline.keys())):
        return "the two share no seed"
    if not all(_is_same_stream(candidate[seed], baseline[seed]) for seed in seeds):
        return "the two saw different images"
    return build_paired_sample(
        {
            seed: (candidate[seed].image_name_hashes, candidate[seed].correct.astype(np.int8) - baseline[seed].correct)
            for seed in seeds
        }
    )


def _is_same_stream(first: RunPredictions, second: RunPredictions) -> bool:
    """Compares the labels and the stream hashes, or the image names if either run has no `stream_hash`."""
    has_same_images = (
        first.stream_hash == second.stream_hash
        if first.stream_hash and second.stream_hash
        else np.array_equal(first.image_name_hashes, second.image_name_hashes)
    )
    return has_same_images and np.array_equal(first.labels, second.labels)


def _build_row_groups(rows: Sequence[DifferenceRow]) -> list[RowGroup]:
    p_values = [row.difference.p_value for row in rows]
    cells_by_title: dict[str, list[list[Cell]]] = {}
    for row, raw_p, corrected_p in zip(rows, p_values, apply_holm_correction(p_values) if rows else [], strict=True):
        verdict = ("better" if row.difference.mean > 0 else "worse") + " in this order" * row.is_single_order
        cells: list[Cell] = [
            row.label,
            row.seeds,
            NumberCell(row.difference.mean, flags=row.flags, format_spec="+.2f", interval=row.difference.interval),
            NumberCell(corrected_p, format_spec=".4f", min_displayed=MIN_DISPLAYED_P),
            verdict if corrected_p < SIGNIFICANCE_LEVEL else "not significant",
            NumberCell(raw_p),
        ]
        cells_by_title.setdefault(row.title, []).append(cells)
    return [RowGroup(title, group) for title, group in cells_by_title.items()]


def _build_notes(rows: Sequence[DifferenceRow], unpaired_by_reason: dict[str, list[str]]) -> list[str]:
    notes = [
        "Each difference is over the seeds that both rows have, and has the marks of both. Its 95% interval is "
        f"for that comparison alone, whereas p is corrected for the {len(rows):,} in this table."
    ] * bool(rows)
    if any(row.is_single_order for row in rows):
        notes.append(
            "Where the images came in only one order, the test says nothing about another order, which can move an "
            "adapting method by more. Run three or more seeds of a shuffled stream to cover that."
        )
    for reason, names in unpaired_by_reason.items():
        overflow = f" and {len(names) - MAX_LISTED_UNPAIRED:,} more" * (len(names) > MAX_LISTED_UNPAIRED)
        notes.append(f"Not compared, as {reason}: {'; '.join(names[:MAX_LISTED_UNPAIRED])}{overflow}.")
    return notes or ["There is no other row to compare."]
