"""The entities that a sentence's tags mark, by the rules of the CoNLL evaluation script."""

from collections.abc import Sequence
from typing import NamedTuple

OUTSIDE = "O"
# BILOU's last and unit tags are IOBES's end and single ones.
_PREFIXES = {"B": "B", "I": "I", "E": "E", "L": "E", "S": "S", "U": "S"}


class Entity(NamedTuple):
    type: str
    start: int
    end: int


def entities(tags: Sequence[str]) -> list[Entity]:
    """List the entities. A tag with no prefix, such as a part of speech, marks one word."""
    found: list[Entity] = []
    is_open = False
    for at, tag in enumerate(tags):
        if tag == OUTSIDE:
            is_open = False
            continue
        prefix, name = "S", tag
        if tag[:1] in _PREFIXES and tag[1:2] in ("-", ""):
            prefix, name = _PREFIXES[tag[0]], tag[2:]
        if is_open and prefix in "IE" and found[-1].type == name:
            found[-1] = found[-1]._replace(end=at + 1)
        else:
            found.append(Entity(name, at, at + 1))
        is_open = prefix in "BI"
    return found
