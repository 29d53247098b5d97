"""Builds figures, tables and an HTML page from a results directory. Heavy dependencies are imported lazily."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness.report.options import ReportFiles, ReportOptions

if TYPE_CHECKING:
    import pandas as pd

    from harness.store.writer import StoreWriter


def build(
    folder: "Path | str | StoreWriter", *more: Path | str, out: Path | str | None = None, **options: Any
) -> ReportFiles:
    """Writes `figures/`, `tables/` and `report.html` from the Parquet files of the directories `folder` and `more`.

    The output directory is `out`, or `folder` if `out` is None; no other directory is modified. `options` are the
    fields of `ReportOptions`.
    """
    from harness.report.writer import write_report
    from harness.store import ResultsDirectory, StoreReader
    from harness.store.writer import StoreWriter

    if isinstance(folder, StoreWriter):  # the calling command has already opened it for writing
        return write_report(folder, [folder], ReportOptions(**options))
    writer = StoreWriter(ResultsDirectory(out or folder))
    sources = [
        writer
        if (directory.fs, directory.root) == (writer.directory.fs, writer.directory.root)
        else StoreReader(directory)
        for directory in map(ResultsDirectory, (folder, *more))
    ]
    # A pattern such as results/* also matches the output directory of an earlier report, which contains no runs.
    sources = [source for source in sources if source is not writer or source.runs or not out] or [writer]
    for source in sources:
        source.require_runs()
    with writer.open_for_writing():
        return write_report(writer, sources, ReportOptions(**options))


def print_results(runs: "pd.DataFrame") -> None:
    """Prints the result tables of `runs`, which are rows of `runs.parquet`, followed by the failed runs."""
    from harness.report.console import print_runs

    print_runs(runs)
