"""Extraction of the labels and the names in a class file.

`read_columns` selects two columns of a table that has a header. `parse_class_lines` parses a headerless file, with one
name or one label-name pair per line, optionally below a heading.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from harness.data.delimited_text import DelimitedTable, normalize_heading
from harness.data.text import (
    format_truncated_list,
    is_id,
    is_id_column,
    is_index_range,
    normalize_label,
    normalize_text,
)

# These patterns match headings after `normalize_heading`.
CLASS_PATTERN = "(class(es)?|cls|labels?|categor(y|ies)|species)"
KEY_PATTERN = "(ids?|index|idx|number|num|nr|no|wnid|synset|code|key|folder|directory|dir|file|unnamed[0-9]+)"
HEADING_WORDS_PATTERN = f"({CLASS_PATTERN}|{KEY_PATTERN}|names?|my|the|all|of|list|target|description|words)*"
HEADING_PATTERN = f"{HEADING_WORDS_PATTERN}({CLASS_PATTERN}|names?){HEADING_WORDS_PATTERN}"
ID_PATTERN = f"{HEADING_WORDS_PATTERN}{KEY_PATTERN}(names?)?"
# The first of these patterns that matches a heading selects the name column.
NAME_PATTERNS = (f"{HEADING_WORDS_PATTERN}names?", ".+names?", "(class|label)+", f"{HEADING_PATTERN}|words")
COMMENT_COLUMN_PATTERN = "(note|comment|remark|extra|source|colou?r)s?"

PAIR_PATTERN = re.compile(r"(?:(.+?)\s?(?:=>?|->|\t)|([0-9]+|n[0-9]{8}) ?[,;:|]|(n[0-9]{8}) )\s*(.+)")
# '0 cat', 'cat: 0' and 'cat 0'. Names can also match, so these are pairs only if one side contains the labels.
LEADING_NUMBER_PATTERN = r"([0-9]+)(?:[.)](?![0-9]) ?| [-\u2013] | )(.+)"
DELIMITED_PATTERN = r"(.+?) ?[:,;|] ?(.+)"
TRAILING_NUMBER_PATTERN = r"(.+) ([0-9]+)"
MAX_HEADING_LINES = 4  # the number of leading lines that are checked for titles and headings

NumberedLines = dict[int, str]  # line number to text, with a tab between cells
ClassColumns = tuple[list[str], list[str]]  # a class file's labels (possibly empty) and names


class AmbiguousClassFileError(Exception):
    """Raised if a class file has more than one interpretation."""


class KnownLabels:
    """The dataset's labels, in each of the `spellings` that a class file may use. Empty for unlabeled images."""

    def __init__(self, *spellings: Sequence[str]) -> None:
        self.spellings = [set(map(normalize_label, labels)) for labels in spellings if labels and all(labels)]

    def __bool__(self) -> bool:
        return bool(self.spellings)

    def __contains__(self, text: str) -> bool:
        return any(normalize_label(text) in labels for labels in self.spellings)

    def is_subset_of(self, column: Sequence[str]) -> bool:
        keys = set(map(normalize_label, column))
        return any(labels <= keys for labels in self.spellings)


class Column(NamedTuple):
    heading: str
    cells: list[str]


def count_headings(cells: list[str]) -> int:
    """Returns the number of known headings in `cells`. Words such as 'key' count only next to a definite heading."""
    headings = set(map(normalize_heading, cells))
    definite_headings = {
        heading for heading in headings if re.fullmatch(f"{HEADING_PATTERN}|.+names?|id|index|idx|wnid", heading)
    }
    weak_headings = {heading for heading in headings if re.fullmatch(f"{ID_PATTERN}|target|words", heading)}
    return len(definite_headings | weak_headings) if definite_headings else 0


def read_columns(table: DelimitedTable, labels: KnownLabels) -> ClassColumns:
    rows = [cells for _, cells in table.iterate_padded_rows(len(table.header))]
    columns = [
        Column(normalize_heading(heading), cells)
        for index, heading in enumerate(table.header)
        if any(cells := [normalize_text(row[index]) for row in rows])
        and not re.fullmatch(COMMENT_COLUMN_PATTERN, normalize_heading(heading))
    ]
    name_columns = _find_name_columns(columns, labels)
    label_columns = _find_label_columns(
        [column for column in columns if column not in name_columns], labels, name_columns
    )
    if len(name_columns) != 1 or len({tuple(map(normalize_label, column.cells)) for column in label_columns}) > 1:
        raise AmbiguousClassFileError(
            f"cannot determine which of the columns {format_truncated_list(table.header)} "
            "contain the labels and the names"
        )
    return label_columns[0].cells if label_columns else [], name_columns[0].cells


def _find_name_columns(columns: list[Column], labels: KnownLabels) -> list[Column]:
    """Returns the `columns` that most likely contain the class names."""
    text_columns = [
        column
        for column in columns
        if (column.heading.endswith("name") or not is_id_column(column.cells))
        and not re.fullmatch(ID_PATTERN, column.heading)
    ]
    if len(columns) == len(text_columns) == 2:
        if labels.is_subset_of(columns[0].cells) and re.fullmatch("|".join(NAME_PATTERNS[:3]), columns[1].heading):
            return columns[1:]
        if not any(column.heading.endswith("name") for column in text_columns):
            return text_columns  # 'class' and 'description' may be a name and a comment, or a label and a name
    matches = (
        [column for column in text_columns if re.fullmatch(pattern, column.heading)] for pattern in NAME_PATTERNS
    )
    return next(filter(None, matches), text_columns)


def _find_label_columns(candidates: list[Column], labels: KnownLabels, name_columns: list[Column]) -> list[Column]:
    """Returns the `candidates` that contain all `labels`, or else the first id column, which defines the order."""
    id_columns = [column for column in candidates if any(map(is_id, column.cells))]
    named_id_columns = [
        column for column in id_columns if re.fullmatch(f"{ID_PATTERN}|{HEADING_PATTERN}|target", column.heading)
    ]
    if named_id_columns:
        candidates = [column for column in candidates if column.heading]  # drop a spreadsheet's row number column
    if not labels or any(labels.is_subset_of(column.cells) for column in name_columns):
        # Exclude other numeric columns, such as an image count.
        id_columns = [column for column in id_columns if column in named_id_columns or not column.heading]
    matches = [column for column in candidates if labels.is_subset_of(column.cells)]
    return matches or [column for column in id_columns if column in candidates][:1]


def parse_class_lines(lines: NumberedLines, labels: KnownLabels, is_table: bool) -> ClassColumns:
    """Returns the labels and the names in `lines`. `is_table` is True for a CSV file, which often has a title."""
    first_line_number = min(lines, default=0)
    lines = {number: _strip_markup(line, labels) for number, line in _drop_headings(lines, labels, is_table).items()}
    if any(re.match(r"""[\[{] ?($|["'0-9])|\w+ ?[:=] ?[\[{]""", line) for line in lines.values()):
        raise AmbiguousClassFileError("it looks like JSON, YAML or Python, but only JSON in a .json file is supported")
    names = list(lines.values())
    pairs = [_split_pair(PAIR_PATTERN, line, labels) for line in names]
    if not any(pairs):
        pairs = _infer_pairs(names, labels)
    if not any(pairs):
        if not all(str(number) in labels for number in range(len(names))):  # otherwise every line has images
            _reject_ambiguous_headings(lines, labels, first_line_number)
        return [], names
    keys = [pair[0] for pair in pairs if pair]
    # The first line is a title, not a pair with a missing id.
    if not pairs[0] and is_id_column(keys) and (labels.is_subset_of(keys) or "0" in keys):
        del pairs[0], lines[min(lines)]
    for number, pair in zip(lines, pairs, strict=True):
        if not pair or "\t" in pair[1]:
            raise AmbiguousClassFileError(f"line {number}: expected a label and a name on every line, or only names")
    return keys, [pair[1] for pair in pairs]


def _drop_headings(lines: NumberedLines, labels: KnownLabels, is_table: bool) -> NumberedLines:
    """Returns `lines` without lines such as 'Animals:', a heading such as 'Class name', and any title above it."""
    lines = {number: line for number, line in lines.items() if not re.fullmatch(r"\D.*:", line) or line[:-1] in labels}
    headings, last_heading_number = [normalize_heading(line) for line in lines.values()], 0
    for index, (number, line) in enumerate(list(lines.items())[:MAX_HEADING_LINES]):
        if line.partition("=")[0] in labels and headings.count(headings[index]) == 1:
            break
        heading = headings[index]
        is_below_title = number - 1 not in lines or (is_table and heading != "label")  # "label" can be a class
        if re.fullmatch(HEADING_PATTERN, heading) and heading not in headings[:index] and (is_below_title or not index):
            last_heading_number = number
    return {number: line for number, line in lines.items() if number > last_heading_number}


def _strip_markup(text: str, labels: KnownLabels) -> str:
    """Returns `text` without a bullet, a trailing comment, a trailing list separator and enclosing quotes."""
    if text in labels and not text.startswith("- "):
        return text
    text = re.sub(r"^[-*\u2022] | #( \D.*)?$", "", text).rstrip(",; \t")
    return text[1:-1] if re.fullmatch(r""""[^"]*"|'[^=]*'|[\u201c\u2018][^=]*[\u201d\u2019]""", text) else text


def _split_pair(pattern: str | re.Pattern[str], line: str, labels: KnownLabels) -> list[str]:
    match = None if line in labels else re.fullmatch(pattern, line)
    return [_strip_markup(cell, labels) for cell in match.groups() if cell] if match else []


def _infer_pairs(lines: list[str], labels: KnownLabels) -> list[list[str]]:
    for pattern in (LEADING_NUMBER_PATTERN, DELIMITED_PATTERN, TRAILING_NUMBER_PATTERN):
        pairs = [_split_pair(pattern, line, labels) for line in lines]
        columns = list(zip(*filter(None, pairs), strict=True))
        if (
            pairs.count([]) > 2
            or not columns
            or any(len({cell.rstrip("s") for cell in column}) < 2 for column in columns)
        ):
            continue  # as in 'grade 0' and 'grade 1', or '1 star' and '2 stars'
        if any(labels.is_subset_of(column) or is_index_range(column) for column in columns):
            return pairs
        has_synonyms = (
            pattern == DELIMITED_PATTERN and all(", " in line for line in lines) and not is_id_column(columns[1])
        )
        if (
            pattern != TRAILING_NUMBER_PATTERN
            and not has_synonyms
            and all(len(set(column)) == len(lines) for column in columns)
        ):
            raise AmbiguousClassFileError(f"'{lines[0]}' may be a label and a name, or one name")
    return []


def _reject_ambiguous_headings(lines: NumberedLines, labels: KnownLabels, first_line_number: int) -> None:
    """Raises AmbiguousClassFileError if a leading line or the last of `lines` may be a title, heading or total."""
    line_numbers, names = list(lines), list(lines.values())
    # Uniform capitalization means that there is no title, so 'label' is a class name.
    has_uniform_case = len({name[:1].isupper() for name in names}) == 1
    for number in line_numbers[:MAX_HEADING_LINES] + line_numbers[-1:]:
        name = lines[number]
        is_label_class = has_uniform_case and name.lower() == "label"
        if name not in labels and (
            re.search(r"(?i)\b(classes|labels|categories)\b|^total\W*[0-9]*$", name)
            or (not is_label_class and re.fullmatch(HEADING_PATTERN, normalize_heading(name)))
            or (number == first_line_number and len(names) > 2 and _is_first_line_title(line_numbers, names))
        ):
            raise AmbiguousClassFileError(
                f"line {number}: '{name}' may be a heading or a class; start a heading with '# '"
            )


def _is_first_line_title(line_numbers: list[int], names: list[str]) -> bool:
    """Returns True if only the first of `names` ends like 'SignName', is a number, or is formatted as a title."""
    patterns = [f"(?i){word}$" for word in ("names?", "class", "label", "category", "species", "^id", "^idx", "^index")]
    patterns.append("^[0-9]+$")  # pandas' heading for an unnamed column
    # The only blank line follows the first name.
    if line_numbers[1] > line_numbers[0] + 1 and line_numbers[-1] - line_numbers[1] == len(line_numbers) - 2:
        patterns += ["^[A-Z]", " .+ "]
    return any(
        re.search(pattern, names[0]) and not any(re.search(pattern, name) for name in names[1:]) for pattern in patterns
    )
