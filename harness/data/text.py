"""Text file reading, normalization of names and labels, and message formatting."""

import functools
import json
import logging
import re
import unicodedata
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from commem.errors import InputError


def read_text(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8.") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.") from None
    if "\0" in text:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8.")
    return text


def read_lines(path: Path) -> list[str]:
    """Returns the normalized nonblank lines of the file at `path`."""
    return [line for line in map(normalize_text, read_text(path).splitlines()) if line]


def read_json(path: Path, object_pairs_hook: Callable[[list[tuple[str, Any]]], Any] = dict) -> Any:
    try:
        return json.loads(read_text(path), object_pairs_hook=object_pairs_hook)
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: not valid JSON ({error.msg}).") from None


def normalize_text(text: str) -> str:
    """Returns `text` with single spaces, no invisible characters, and composed accents, which macOS decomposes."""
    deletions = dict.fromkeys(map(ord, "\ufeff\u200b\x1a"))
    return " ".join(unicodedata.normalize("NFC", text).translate(deletions).split())


def normalize_class_name(name: str) -> str:
    return normalize_text(name.replace("_", " "))


def make_match_key(name: str) -> str:
    """Returns the comparison key of the class `name`, which ignores case, spacing and underscores."""
    return normalize_class_name(name).casefold()


def normalize_integer(text: str) -> str:
    """Returns `text` as an integer literal if it is an integral float: "7" for pandas' 7.0 and NumPy's 7.000e+00."""
    if re.fullmatch(r"-?[0-9](\.[0-9]+)?[eE]\+[0-9]{1,2}", text):
        text = str(float(text))
    return re.sub(r"^(-?[0-9]+)\.0+$", r"\1", text)


def normalize_label(label: str) -> str:
    """Returns the comparison key of `label`, which is equal for 00007, 7 and 7.0."""
    return re.sub(r"^0+(?=[0-9]+$)", "", normalize_integer(make_match_key(label)))


def is_id(text: str) -> bool:
    """Returns True if `text` is an integer, a WordNet id or an Open Images id."""
    return bool(re.fullmatch(r"-?[0-9]+|n[0-9]{8}|/[mg]/\S+", normalize_label(text)))


def is_id_column(column: Sequence[str]) -> bool:
    return all(map(is_id, column))


def is_index_range(column: Sequence[str]) -> bool:
    """Returns True if `column` is a permutation of consecutive integers that start at 0 or 1."""
    keys = set(map(normalize_label, column))
    return any(keys == set(map(str, range(start, start + len(column)))) for start in (0, 1))


@functools.cache
def warn_once(message: str) -> None:
    """Logs `message` once per process, because a command reads the same data several times."""
    logging.getLogger("harness.data").warning(message)


def format_truncated_list(items: Sequence[object], separator: str = ", ", max_items: int = 5) -> str:
    suffix = [f"and {len(items) - max_items:,} more"] if len(items) > max_items else []
    return separator.join([*map(str, items[:max_items]), *suffix])
