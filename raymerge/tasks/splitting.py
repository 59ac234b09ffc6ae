"""One labelled file as calibration, validation and test rows."""

import hashlib
from collections.abc import Sequence
from typing import TypeVar

from raymerge.errors import RaymergeError
from raymerge.job_values import DataPart

_Row = TypeVar("_Row")


def rows_in(part: DataPart, rows: Sequence[_Row], keys: Sequence[str]) -> list[_Row]:
    """Rows with one key stay together, so that no test row has a twin among the others.

    Keys are ordered by a hash, so neither the file's order nor its format changes the parts.
    """

    def place(key: str) -> bytes:
        return hashlib.blake2b(f"{part.seed} {key}".encode(), digest_size=16).digest()

    ordered = sorted(set(keys), key=place)
    chosen = set(ordered[round(part.start * len(ordered)) : round(part.end * len(ordered))])
    if not chosen:
        raise RaymergeError(
            f"{part.whole} has only {len(ordered)} different rows, which leaves none for "
            f"{part.use}. Add rows, or change the task's `split`."
        )
    return [row for row, key in zip(rows, keys, strict=True) if key in chosen]
