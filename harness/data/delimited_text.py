"""The parser of delimited text, for image lists and class files that are typed or exported from spreadsheets."""

import csv
import io
import re
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from commem.errors import InputError
from harness.data.text import normalize_text, read_text

DELIMITERS = ",;\t|"
MAX_HEADER_LINES = 50  # the number of leading lines that are searched for the header
COMMENT_PATTERN = re.compile(r"\s*(#+|//)(?![0-9#])(?P<space>\s?)|[-=*~|+ :]*[-=*~]{3}[-=*~|+ :]*$|```")

NumberedRows = list[tuple[int, list[str]]]  # line numbers and cells


@dataclass(frozen=True)
class DelimitedTable:
    path: Path
    header: list[str]  # empty when there is none
    rows: NumberedRows  # below the header, without blank rows and comments
    delimiter: str

    def iterate_padded_rows(self, column_count: int) -> Iterator[tuple[str, list[str]]]:
        """Yields the location of each row, for error messages, and its cells, padded to at least `column_count`."""
        prefix = f"{self.path}, line"
        for line_number, cells in self.rows:
            if any(cells[column_count:]):
                raise InputError(
                    f"{prefix} {line_number} has more cells than the header; "
                    f"quote cells that contain '{self.delimiter}'."
                )
            yield f"{prefix} {line_number}", cells + [""] * column_count


def normalize_heading(text: str) -> str:
    """Returns `text` in lower case, without spaces or punctuation."""
    return re.sub(r"[\W_]", "", text.lower())


def read_delimited_table(
    path: Path, is_header: Callable[[list[str]], bool], is_data: Callable[[str], bool], row_delimiters: str = DELIMITERS
) -> DelimitedTable:
    """Reads the table at `path`. The header is the first line that `is_header` accepts; earlier lines are dropped.

    `is_data` returns True for a cell that cannot be a comment. `row_delimiters` are the candidate delimiters of a file
    without a header; if it is empty, the lines of such a file are not split.
    """
    lines, delimiters = read_text(path).splitlines(), DELIMITERS
    if lines and (declaration := re.fullmatch(r'"?sep=(.)"?[,;\s]*', lines[0], re.IGNORECASE)):
        lines[0], delimiters, row_delimiters = "", declaration[1], declaration[1]
    header_line, header = 0, []
    for line_number, line in enumerate(lines[:MAX_HEADER_LINES], 1):
        cells = _split_cells(line, delimiter := _detect_delimiter([line], delimiters))
        if is_header(cells) and (len(cells) > 1 or not _is_comment(line, is_data)):  # NumPy's header is a comment
            header_line, header, row_delimiters = line_number, cells, delimiter
            break
    lines = ["" if _is_comment(line, is_data) else line for line in lines[header_line:]]
    if not row_delimiters:
        return DelimitedTable(
            path, [], [(line_number, [line]) for line_number, line in enumerate(lines, 1) if normalize_text(line)], ""
        )
    delimiter = _detect_delimiter([line for line in lines[:MAX_HEADER_LINES] if line.strip()], row_delimiters)
    text = re.sub(rf'" +(?={re.escape(delimiter)}|$)', '"', "\n".join(lines), flags=re.MULTILINE)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    rows = []
    try:
        for cells in reader:
            cells = [cell.strip() for cell in cells]
            if cells != header and normalize_text("".join(cells)):
                rows.append((header_line + reader.line_num, cells))
    except csv.Error as error:
        raise InputError(f"{path}, line {header_line + reader.line_num}: {error}; check its quotes.") from None
    return DelimitedTable(path, header, rows, delimiter)


def _split_cells(line: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True), [])
    return [cell.strip() for cell in cells] or [""]


def _detect_delimiter(lines: list[str], delimiters: str) -> str:
    """Returns the delimiter with the highest median cell count in `lines`. Commas lose ties, as names contain them."""

    def count_cells(delimiter: str) -> int:
        return statistics.median_low([len(_split_cells(line, delimiter)) for line in lines] or [1])

    best_delimiter = max(reversed(delimiters), key=count_cells)
    return best_delimiter if count_cells(best_delimiter) > 1 else delimiters[0]


def _is_comment(line: str, is_data: Callable[[str], bool]) -> bool:
    """Returns True if `line` is a comment or a horizontal rule: not '#1 pencil', nor '#sunset' if that `is_data`."""
    if not (match := COMMENT_PATTERN.match(line)):
        return False
    rows = [_split_cells(line, delimiter) for delimiter in DELIMITERS]
    return not any(is_data(cell) for cells in rows for cell in (cells[:1] if match["space"] else cells))
