"""The one error that users are meant to see."""

import difflib
from collections.abc import Iterable


class RaymergeError(Exception):
    """A problem that the user can fix. Its message names the file, the place and the fix."""


def choices_hint(word: str, choices: Iterable[str], most: int = 12) -> str:
    """Name the choice that `word` was probably meant to be, or else list the choices."""
    names = list(choices)
    if close := difflib.get_close_matches(word, names, n=1):
        return f"Did you mean '{close[0]}'?"
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return f"Use one of: {', '.join(names[:most])}{rest}."
