"""The one error that users are meant to see."""

import difflib
import os
import re
from collections.abc import Iterable

_SECRET_NAME = re.compile(r"TOKEN$|SECRET|PASSWORD|(ACCOUNT|ACCESS|MASTER|SAS)_KEY$|API_KEY")
_HUB_TOKEN = re.compile(r"\bhf_[A-Za-z0-9]{30,}")
# A shorter value is a setting, such as 1 or false.
_SHORTEST_SECRET = 8


class RaymergeError(Exception):
    """A problem that the user can fix. Its message names the file, the place and the fix."""


def choices_hint(word: str, choices: Iterable[str], maximum: int = 12) -> str:
    """Name the choice that `word` was probably meant to be, or else list the choices."""
    names = list(choices)
    if close := difflib.get_close_matches(word, names, n=1):
        return f"Did you mean '{close[0]}'?"
    rest = f" and {len(names) - maximum} more" if len(names) > maximum else ""
    return f"Use one of: {', '.join(names[:maximum])}{rest}."


def without_secrets(text: str) -> str:
    """Remove tokens and passwords from a text, since an error may quote anything."""
    for name, value in os.environ.items():
        if _SECRET_NAME.search(name) and len(value) >= _SHORTEST_SECRET:
            text = text.replace(value, f"${name}")
    return _HUB_TOKEN.sub("hf_…", text)
