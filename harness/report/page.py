"""Renders `report.html`, a self-contained page without JavaScript."""

import base64
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jinja2

from harness.report import labels, revisions
from harness.report.figures.canvas import ReportFigure
from harness.report.options import ReportOptions
from harness.report.reader import Record, group_by
from harness.report.tables.model import Table, format_cell

PIXELS_PER_INCH = 115
PROVENANCE_TITLES = {"commit": "Commit", "device": "Device", "precision": "Precision", "versions": "Packages"}


class Section(NamedTuple):
    title: str
    subtitle: str
    items: list[dict[str, Any]]


def format_run_counts(runs: Sequence[Record]) -> str:
    status_counts = Counter(run["status"] for run in runs)
    return "Runs: " + (
        ", ".join(f"{count:,} {status}" for status, count in sorted(status_counts.items())) or "none yet"
    )


def build_page_item(stem: str, content: ReportFigure | Table, files: Mapping[str, bytes]) -> dict[str, Any]:
    common_fields = {"caption": content.caption, "files": f"{stem}.{{{','.join(files)}}}"}
    if isinstance(content, Table):
        return {**common_fields, "table": content}
    width = round(PIXELS_PER_INCH * content.figure.get_figwidth())
    return {**common_fields, "png": base64.b64encode(files["png"]).decode(), "width": width}


def render_page(sections: Sequence[Section], runs: Sequence[Record], options: ReportOptions | None = None) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("harness", "report"), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["text"] = format_cell
    return environment.get_template("page.html").render(
        sections=sections, provenance=_collect_provenance(runs, options or ReportOptions())
    )


def _collect_provenance(runs: Sequence[Record], options: ReportOptions) -> dict[str, list[str]]:
    def format_column(run: Record, column: str) -> str:
        return str(run[column]) + " (with uncommitted changes)" * bool(column == "commit" and run.get("dirty"))

    versions = group_by(
        runs,
        lambda run: (
            labels.format_method_name(run["method"]),
            revisions.shorten_hashes(revisions.get_method_version(run)),
        ),
    )
    locations = list(dict.fromkeys(run["results directory"].location for run in runs))
    provenance = {
        **{
            title: sorted({format_column(run, name) for run in runs if name in run})
            for name, title in PROVENANCE_TITLES.items()
        },
        "Arithmetic": sorted({run.get("arithmetic", revisions.UNKNOWN) for run in runs if run["status"] == "ok"}),
        "Methods": [
            labels.join_labels([method, f"version {version}", _format_last_run_time(method_runs)])
            for (method, version), method_runs in versions.items()
        ],
        "Directories": locations if len(locations) > 1 else [],
        "Options of the report": options.to_command_line(),
    }
    return {title: values for title, values in provenance.items() if values}


def _format_last_run_time(runs: Sequence[Record]) -> str:
    times = [run["finished"] for run in runs if "finished" in run]
    return f"last run {str(max(times))[:16]} UTC" if times else ""
