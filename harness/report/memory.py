"""Reads snapshots of the detailed memory from `memory.parquet`, and computes their silhouette scores."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from harness.report.layout import Comparison, group_by_stream
from harness.report.reader import Record
from harness.report.results import AggregateResult, format_caption
from harness.report.tables.model import Cell, RowGroup, Table, make_mean_std_cell
from harness.store import checksums, schema

MAX_ENTRIES = 5000  # a larger snapshot is subsampled with a fixed seed


@dataclass
class MemorySnapshot:
    features: np.ndarray  # [entries, D]
    classes: np.ndarray  # [entries]: pseudo-class indices
    class_names: dict[int, str]
    silhouette: float | None


@dataclass
class MemoryHistory:
    """The memory snapshots of one result along its stream."""

    label: str
    result: AggregateResult
    first_seed_snapshots: dict[int, MemorySnapshot]  # by step
    silhouettes: dict[int, list[float]]  # by step, over seeds


def read_memory_histories(comparisons: Sequence[Comparison]) -> dict[str, list[MemoryHistory]]:
    """Returns the memory history of each result that has snapshots, grouped by stream title."""
    histories: dict[str, list[MemoryHistory]] = {}
    for title, label_by_result in group_by_stream(comparisons):
        for result, label in label_by_result.items():
            history = MemoryHistory(label, result, {}, {})
            tables = (_read_entries(run) for run in result.runs)
            for snapshots in map(_build_snapshots, filter(None, tables)):
                history.first_seed_snapshots = history.first_seed_snapshots or snapshots
                for step, snapshot in snapshots.items():
                    if snapshot.silhouette is not None:
                        history.silhouettes.setdefault(step, []).append(snapshot.silhouette)
            if history.first_seed_snapshots:
                histories.setdefault(title, []).append(history)
    return histories


def _read_entries(run: Record) -> pa.Table | None:
    """Returns the memory entries of `run`, filtered by run id because runs share a file in format 1."""
    filename = run.get("samples_file", schema.get_run_filename(run["run_id"]))
    table = checksums.read_verified_table(
        run["results directory"].read_file(f"{schema.MEMORY_DIRECTORY}/{filename}") or b""
    )
    return table and table.filter(pc.field("run_id") == run["run_id"])


def _build_snapshots(table: pa.Table) -> dict[int, MemorySnapshot]:
    from sklearn.metrics import silhouette_score

    steps, snapshots = table["step"].to_numpy(), {}
    for step in np.unique(steps):
        indices = np.flatnonzero(steps == step)
        if len(indices) > MAX_ENTRIES:
            indices = np.random.default_rng(0).choice(indices, MAX_ENTRIES, replace=False)
        rows = table.take(indices)
        features, classes = pc.list_flatten(rows["feature"]).to_numpy().reshape(len(rows), -1), rows["label"].to_numpy()
        class_names = dict(zip(classes.tolist(), map(str, rows["class_name"].to_pylist()), strict=True))
        score = (
            float(silhouette_score(features, classes, metric="cosine")) if 1 < len(class_names) < len(rows) else None
        )
        snapshots[int(step)] = MemorySnapshot(features, classes, class_names, score)
    return snapshots


def build_silhouette_table(histories_by_stream: dict[str, list[MemoryHistory]]) -> Table:
    all_histories = [history for histories in histories_by_stream.values() for history in histories]
    steps = sorted({step for history in all_histories for step in history.first_seed_snapshots})

    def build_row(history: MemoryHistory) -> list[Cell]:
        scores = (history.silhouettes.get(step, []) for step in steps)
        return [history.label, *(make_mean_std_cell(values, ".3f", history.result.flags) for values in scores)]

    subject = "Silhouette of the detailed memory (cosine, by pseudo-class; higher is better separated)"
    return Table(
        suffix="silhouette",
        caption=format_caption(subject, [history.result for history in all_histories]),
        columns=["Method", *(f"Step {step:,}" for step in steps)],
        row_groups=[
            RowGroup(title, list(map(build_row, histories))) for title, histories in histories_by_stream.items()
        ],
    )
