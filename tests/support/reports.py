"""Accessors and inputs shared by the report tests."""

import html.parser

from harness.report.experiments import group_experiments
from harness.report.reader import frame_to_records
from harness.report.tables.accuracy import build_accuracy_tables


def get_single_experiment(store):
    (experiment,) = group_experiments(frame_to_records(store.to_frame()))
    return experiment


def build_main_table(store):
    return build_accuracy_tables(get_single_experiment(store), with_published=True)[0]


def get_rows_by_label(table, group_index=0):
    return {row[0]: dict(zip(table.columns[1:], row[1:], strict=True)) for row in table.row_groups[group_index].rows}


SPECIAL_CHARACTER_NAMES = [
    "a_b & <c>",
    "$x^{$",
    "=SUM(1)",
    "a|b",
    "[/bold] *50%* #1 \\end ~",
    "_é 森 --x",
    "<script>alert(1)</script>",
]


class PageParser(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.links, self.texts = set(), [], []
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.links += [value for name, value in attrs if name in ("src", "href")]

    def handle_data(self, data):
        self.texts.append(data)
