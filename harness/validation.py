"""Pydantic validation of user input. YAML scalars are read as strings, and converted to the type of their field."""

import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

import pydantic
import yaml
from pydantic import BeforeValidator, Field, StringConstraints

from commem.errors import InputError, make_unknown_name_error
from harness.data.text import read_text

EXPECTED_BY_ERROR_TYPE = {  # keyed by a prefix of pydantic's error type
    "int": "be an integer",
    "float": "be a number",
    "finite": "be a number",
    "bool": "be true or false",
    "greater_than_equal": "be {ge} or more",
    "greater_than": "be greater than {gt}",
    "less_than_equal": "be at most {le:,}",
    "literal": "be one of {expected}",
    "string": "be a single value",
    "too_short": "list at least one value",
    "list": "be a list",
    "dict": "be a mapping of the form `key: value`",
    "model": "be a mapping of the form `key: value`",
}


class InputModel(pydantic.BaseModel, frozen=True):
    """A model whose input keys are case-insensitive. A key whose value is None is treated as absent."""

    aliases: ClassVar[dict[str, str]] = {}

    @classmethod
    def parse_input(cls, values: Any) -> Self:
        """Validates `values`, and raises InputError with the first validation error."""
        try:
            return cls.model_validate(values)
        except pydantic.ValidationError as errors:
            error, context = errors.errors()[0], errors.errors()[0].get("ctx", {})
            if "error" in context:
                raise InputError(str(context["error"])) from None
            expected = next(
                (text for prefix, text in EXPECTED_BY_ERROR_TYPE.items() if error["type"].startswith(prefix)),
                "be given",
            )
            name = next((part for part in reversed(error["loc"]) if isinstance(part, str)), "the file")
            raise InputError(f"{name} must {expected.format(**context)}, got '{error['input']}'.") from None

    @pydantic.model_validator(mode="before")
    @classmethod
    def _validate_keys(cls, values: Any) -> Any:
        if not isinstance(values, Mapping):
            return values
        values = make_key_normalizer(lambda key: cls.aliases.get(key.lower(), key.lower()))(values)
        for key in values.keys() - cls.model_fields.keys():
            raise make_unknown_name_error("key", key, cls.model_fields)
        return {key: value for key, value in values.items() if value is not None}


def make_key_normalizer(normalize_key: Callable[[str], str]) -> Callable[[Any], Any]:
    """Returns a validator that applies `normalize_key` to a mapping's keys, and rejects keys that then collide."""

    def normalize_keys(mapping: Any) -> Any:
        if not isinstance(mapping, Mapping):
            return mapping or {}
        original_keys: dict[str, Any] = {}
        for key in mapping:
            if original_keys.setdefault(name := normalize_key(str(key)), key) != key:
                raise InputError(f"'{original_keys[name]}' and '{key}' are one key, given twice; remove one of them.")
        return {name: mapping[key] for name, key in original_keys.items()}

    return normalize_keys


def to_list(value: Any) -> list[Any]:
    """Converts an iterable, a scalar or a comma-separated string to a list. An existing path is never split."""
    # Unlike os.path, the pathlib equivalents raise on some strings.
    if isinstance(value, str) and not os.path.exists(os.path.expanduser(value)):  # noqa: PTH110, PTH111
        return [item.strip() for item in value.split(",") if item.strip()]
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str | Mapping) else [value]


Text = Annotated[
    str,
    StringConstraints(strip_whitespace=True, min_length=1),
    BeforeValidator(lambda value: value if isinstance(value, list | dict) else str(value)),
]
Lowercase = BeforeValidator(lambda value: str(value).strip().lower())
NonEmptyList = Field(min_length=1), BeforeValidator(to_list)
Texts = Annotated[list[Text], *NonEmptyList]


class _UniqueKeyLoader(yaml.BaseLoader):
    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        mapping: dict[str, Any] = {}
        for key_node, value_node in node.value:
            key = str(self.construct_object(key_node, deep)).strip()
            if key in mapping:
                raise yaml.MarkedYAMLError(problem=f"'{key}' is given twice", problem_mark=key_node.start_mark)
            mapping[key] = self.construct_object(value_node, deep)
        return mapping


def read_yaml(path: Path) -> dict[str, Any]:
    """Returns the mapping in the YAML file `path`, with scalars as strings. Raises InputError on a duplicate key."""
    try:
        document = yaml.load(read_text(path).replace("\xa0", " "), _UniqueKeyLoader)  # pasted text has no-break spaces
    except yaml.MarkedYAMLError as error:
        line_suffix = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        tab_hint = "; indent with spaces" if "'\\t'" in str(error.problem) else ""
        raise InputError(f"{path}{line_suffix}: not valid YAML ({error.problem}{tab_hint}).") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{path}: not valid YAML ({error}).") from None
    if not isinstance(document, dict):
        raise InputError(f"{path} must contain a mapping of the form `key: value`.")
    return document
