"""The exception for invalid user input, as opposed to a bug."""

import difflib
from collections.abc import Iterable

MAX_LISTED_NAMES = 40


class InputError(ValueError):
    """Invalid input. The message names the cause and the fix; commands print it without a traceback and exit with 2."""


def make_unknown_name_error(category: str, name: object, known_names: Iterable[str]) -> InputError:
    """Returns the error for a `name` that is not in `known_names`, suggesting the closest match if there is one."""
    names = {known_name.lower(): known_name for known_name in known_names}
    matches = difflib.get_close_matches(str(name).lower(), names, n=1)
    choices = ", ".join(list(names.values())[:MAX_LISTED_NAMES]) + ", ..." * (len(names) > MAX_LISTED_NAMES)
    hint = f"closest is '{names[matches[0]]}'" if matches else f"choose from {choices}"
    return InputError(f"no {category} '{name}'; {hint}.")
