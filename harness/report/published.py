"""Published top-1 scores from `published.toml`, and their correspondence to this harness's results."""

import functools
import tomllib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from importlib import resources
from typing import TYPE_CHECKING, Any, NamedTuple

from harness.report import flags

if TYPE_CHECKING:  # this module must not import pandas
    from harness.report.results import AggregateResult

PUBLISHED_SPLITS = ("test", "test_rest")


class Citation(NamedTuple):
    text: str
    is_primary: bool  # True if the source is by the method's authors


@dataclass(frozen=True)
class PublishedRow:
    """The published scores of one method on one backbone."""

    name: str
    method: str  # the corresponding method of this harness
    prompts: str | None = None  # the prompt set that it used; None if the method generates its prompts
    other_prompts: dict[str, str] = field(default_factory=dict)  # per-dataset overrides of `prompts`
    caveats: tuple[str, ...] = ()  # any of "subset", "supervised", "batched" and "oracle"
    top1: dict[str, float] = field(default_factory=dict)  # by dataset, or by the name of an average
    sources: dict[str, Citation] = field(default_factory=dict)  # with the same keys as `top1`

    @property
    def label(self) -> str:
        return f"{self.name} (published)"

    def get_flags(self, *, is_mismatched: bool) -> str:
        """Returns the flags of `caveats`, and `DIFFERENT_SETUP` if `is_mismatched`."""
        caveat_flags = "".join(flag for flag, name in flags.FLAG_NAMES.items() if name in self.caveats)
        return caveat_flags + flags.DIFFERENT_SETUP * is_mismatched

    def get_top1(self, name: str) -> float | None:
        """Returns the published top-1 of the dataset or average `name`, or else the mean of the average's datasets."""
        return self.compute_mean(self.get_score_keys(name))

    def compute_mean(self, names: Sequence[str]) -> float | None:
        """Returns the mean top-1 of `names`, or None if any is missing."""
        return sum(self.top1[name] for name in names) / len(names) if names and set(names) <= set(self.top1) else None

    def get_score_keys(self, name: str) -> list[str]:
        """Returns the keys of `top1` that determine the dataset or average `name`, or [] if any is missing."""
        keys = [name] if name in self.top1 else get_average_groups().get(name, [name])
        return keys if set(keys) <= set(self.top1) else []

    def is_comparable(self, method: str, prompts: str) -> bool:
        """Returns True if this row corresponds to `method`; a zero-shot row must also have the same `prompts`."""
        return method == self.method and (method != "zeroshot" or prompts == self.prompts)

    def describe_prompt_difference(self, prompts: str, dataset: str) -> str:
        """Describes the prompts that this row used on `dataset`, or returns "" if they are `prompts`."""
        if (published_prompts := self.other_prompts.get(dataset, self.prompts)) in (None, prompts):
            return ""
        description: str = _load_published_toml()["prompts"][published_prompts]
        return f"{description} on {dataset}" if dataset in self.other_prompts else description


@functools.cache
def _load_published_toml() -> dict[str, Any]:
    return tomllib.loads(resources.files("harness.report").joinpath("published.toml").read_text(encoding="utf-8"))


def list_suite_datasets(suite: str) -> list[str]:
    """Returns the datasets of the paper's Table 1 (`suite="ood"`) or Table 2 (`suite="cross"`), in table order."""
    return list(_load_published_toml()["suites"][suite])


def list_all_datasets() -> list[str]:
    return [*list_suite_datasets("ood"), *list_suite_datasets("cross")]


def get_average_groups() -> dict[str, list[str]]:
    """Returns the datasets of each of the paper's averages, by the average's name."""
    return {
        "ImageNet average": list_suite_datasets("ood"),
        "OOD average": list_suite_datasets("ood")[1:],
        "Cross average": list_suite_datasets("cross"),
    }


def load_published_rows(backbone: str) -> list[PublishedRow]:
    rows = []
    for name, entry in _load_published_toml()["methods"].items():
        row = PublishedRow(
            name=name,
            method=entry["method"],
            prompts=entry.get("prompts"),
            other_prompts=entry.get("other_prompts", {}),
            caveats=tuple(entry.get("caveats", ())),
        )
        for suite, scores in entry["top1"].get(backbone, {}).items():
            top1 = dict(zip(list_suite_datasets(suite), scores["each"], strict=True)) if "each" in scores else {}
            top1 |= scores.get("some", {}) | scores.get("averages", {})
            source = _load_published_toml()["sources"][scores["source"]]
            row.top1.update(top1)
            row.sources.update(dict.fromkeys(top1, Citation(source["text"], source.get("by") == row.method)))
        if row.top1:
            rows.append(row)
    return rows


def find_published_row(method: str, prompts: str, backbone: str, dataset: str) -> PublishedRow | None:
    """Returns the first comparable row with a score on `dataset`, preferring one that used `prompts`."""
    candidates = [
        row for row in load_published_rows(backbone) if row.is_comparable(method, prompts) and dataset in row.top1
    ]
    return min(candidates, key=lambda row: bool(row.describe_prompt_difference(prompts, dataset)), default=None)


def format_sources_note(rows: Iterable[PublishedRow], columns: Sequence[str]) -> str:
    """Returns a note that lists the source of the scores of `rows` in `columns`, and which scores are secondary."""
    names_by_citation: dict[Citation, dict[str, None]] = {}
    for row in rows:
        for key in (key for column in columns for key in row.get_score_keys(column)):
            names_by_citation.setdefault(row.sources[key], {})[row.name] = None
    texts = []
    for text in sorted({citation.text for citation in names_by_citation}):
        primary, quoted = (
            ", ".join(names_by_citation.get(Citation(text, is_primary), ())) for is_primary in (True, False)
        )
        texts.append(
            f"{text}, {' and '.join(filter(None, [primary and f'for {primary}', quoted and f'quoting {quoted}']))}"
        )
    return f"Sources: {'; '.join(texts)}."


def find_published_for_result(result: "AggregateResult") -> PublishedRow | None:
    if result["split"] not in PUBLISHED_SPLITS:
        return None
    return find_published_row(result["method"], result["prompts"], result["backbone"], result["dataset"])


def has_published_setup(result: "AggregateResult", row: PublishedRow) -> bool:
    """Returns True if `result` has the prompts of `row` and the method's default settings."""
    return result.changed_settings == {} and not row.describe_prompt_difference(result["prompts"], result["dataset"])


def format_prompts_note(pairs: Iterable[tuple["AggregateResult", PublishedRow]]) -> str:
    """Returns a caption suffix with a leading space that lists prompt differences in `pairs`, or "" if none."""
    differences: dict[tuple[str, str], dict[str, None]] = {}
    for result, row in pairs:
        if descriptions := row.describe_prompt_difference(result["prompts"], result["dataset"]):
            differences.setdefault((row.name, result["prompts"]), {})[descriptions] = None
    texts = [
        f"{name} was published with {' and '.join(description)} (ours: {prompts})"
        for (name, prompts), description in differences.items()
    ]
    return f" Prompts differ: {'; '.join(texts)}." if texts else ""
