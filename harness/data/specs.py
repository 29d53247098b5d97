"""Stream specs: a dataset name, group or path, with an optional `@corruption:severity`, or several joined by +."""

import os
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from commem.errors import InputError, make_unknown_name_error
from harness.data.benchmarks import BENCHMARKS, GROUPS
from harness.data.corrupted_benchmarks import CORRUPTED_BENCHMARKS
from harness.data.corruptions import ALL_CORRUPTIONS, STANDARD_CORRUPTIONS, parse_corruption

DATASET_NAMES = (*BENCHMARKS, *CORRUPTED_BENCHMARKS, "digits")
ALIAS_SEPARATORS = str.maketrans("", "", "-_ ")
# Maps each dataset name and benchmark directory name, without case and separators, to the registered name.
NAME_BY_ALIAS = {
    alias.lower().translate(ALIAS_SEPARATORS): name
    for name in DATASET_NAMES
    for alias in (name, *(BENCHMARKS[name].directory_names if name in BENCHMARKS else ()))
}
MAX_FILENAME_LENGTH = 255


class StreamPart(NamedTuple):
    """One part of a stream spec, delimited by + signs."""

    source: str  # a registered name or an absolute path
    corruption: str = ""
    severity: int = 0

    def __str__(self) -> str:
        return self.source + self.suffix

    @property
    def suffix(self) -> str:
        return f"@{self.corruption}:{self.severity}" if self.corruption else ""

    def get_display_name(self) -> str:
        """Returns the last path component of `source`, with the corruption suffix."""
        return name_parts([self])[0]

    def expand_corruptions(self) -> list["StreamPart"]:
        """Expands `@all` into one part for each corruption."""
        names = STANDARD_CORRUPTIONS if self.corruption == ALL_CORRUPTIONS else [self.corruption]
        return [self._replace(corruption=name) for name in names]


def expand_specs(specs: Sequence[str]) -> list[str]:
    """Returns `specs` as canonical names and absolute paths, with groups expanded and duplicates removed."""
    expanded = []
    for spec in map(str, specs):
        group, separator, corruption = spec.partition("@")
        may_be_group = not separator or ("+" not in spec and not _resolve_source(spec))
        members = GROUPS.get(group.strip().lower(), ()) if may_be_group else ()
        expanded += [member + separator + corruption for member in members] or [spec]
    return list(dict.fromkeys("+".join(map(str, parse_spec(spec))) for spec in expanded))


def parse_spec(spec: str) -> list[StreamPart]:
    """Returns the parts of `spec`, splitting at + and @ except within an existing path."""
    tokens, parts, start = str(spec).split("+"), [], 0
    while start < len(tokens):
        for end in range(_find_max_end(tokens, start), start, -1):
            if part := _parse_part("+".join(tokens[start:end]).strip()):
                parts.append(part)
                start = end
                break
        else:
            raise _make_not_found_error(tokens[start].strip())
    return parts


def name_parts(parts: Sequence[StreamPart], other_parts: Collection[StreamPart] = ()) -> list[str]:
    """Returns for each of `parts` the shortest path suffix that no other source in `other_parts` has."""
    components = {part.source: Path(part.source).parts for part in (*parts, *other_parts)}
    suffixes = {source: [path[-depth:] for depth in range(1, len(path) + 1)] for source, path in components.items()}
    sources = {part.source for part in other_parts}
    counts = Counter(suffix for source in sources for suffix in suffixes[source])
    names = []
    for part in parts:
        unique_suffixes = (suffix for suffix in suffixes[part.source] if counts[suffix] == (part.source in sources))
        names.append(str(Path(*next(unique_suffixes, components[part.source]))) + part.suffix)
    return names


def get_stream_name(spec: str, other_parts: Collection[StreamPart] = ()) -> str:
    return "+".join(name_parts(parse_spec(spec), other_parts))


def make_unique_stream_names(specs: Sequence[str]) -> dict[str, str]:
    """Maps each of `specs` to a unique name. Only conflicting names are extended, because run ids hash the name."""
    short_names = {spec: get_stream_name(spec) for spec in specs}
    names = {}
    for spec, name in short_names.items():
        conflicts = [other for other in short_names if other != spec and short_names[other] == name]
        long_name = get_stream_name(spec, [part for other in conflicts for part in parse_spec(other)])
        names[spec] = spec if conflicts and long_name == name else long_name  # a directory a+b and the stream a+b
    return names


def to_absolute_path(text: str) -> Path:
    """Returns `text` as an absolute path. Symlinks are resolved only if it contains "..", to preserve their names."""
    path = Path(os.path.expanduser(text)).absolute()  # noqa: PTH111 (Path raises on an unknown ~user)
    return path.resolve() if ".." in path.parts else path


def find_registered_name(text: str) -> str | None:
    """Returns the dataset whose name or directory name is `text`, ignoring case, hyphens, underscores and spaces."""
    return NAME_BY_ALIAS.get(text.lower().translate(ALIAS_SEPARATORS))


def _find_max_end(tokens: Sequence[str], start: int) -> int:
    """Returns the largest `end` for which `tokens[start:end]`, joined by +, can be the start of an existing path."""
    prefix, end = tokens[start].lstrip(), start + 1
    while end < len(tokens):
        directory, filename = os.path.split(os.path.expanduser(prefix))  # noqa: PTH111 (see to_absolute_path)
        if len(filename) >= MAX_FILENAME_LENGTH or not os.path.isdir(directory or "."):  # noqa: PTH112
            break
        prefix, end = f"{prefix}+{tokens[end]}", end + 1
    return end


def _resolve_source(text: str) -> str | None:
    """Returns the registered name or else the existing path for `text`, or None. The prefix ./ forces a path."""
    return find_registered_name(text) or (
        str(to_absolute_path(text)) if text and os.path.exists(to_absolute_path(text)) else None  # noqa: PTH110
    )


def _parse_part(text: str) -> StreamPart | None:
    if source := _resolve_source(text):
        return StreamPart(source)
    source_text, _, corruption_text = text.rpartition("@")
    if "+" in corruption_text or os.sep in corruption_text or not (source := _resolve_source(source_text.strip())):
        return None
    return StreamPart(source, *parse_corruption(corruption_text))


def _make_not_found_error(text: str) -> InputError:
    source_text, _, corruption_text = text.rpartition("@")
    if source_text and ":" in corruption_text:
        if "@" in source_text and _parse_part(source_text):
            return InputError(f"{text} has two corruptions; specify one, or join two datasets with +.")
        text = source_text.strip()
    if text.lower() in GROUPS:
        return InputError(f"'{text}' is a group of datasets; specify a single dataset here.")
    if os.sep in text or Path(text).suffix:
        return InputError(f"{to_absolute_path(text)} does not exist.")
    return make_unknown_name_error("dataset or path", text, (*DATASET_NAMES, *GROUPS))
