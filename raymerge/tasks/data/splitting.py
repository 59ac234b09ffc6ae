"""One labelled file as calibration, validation and test rows."""

import hashlib
import random
from collections.abc import Sequence
from typing import TypeVar

from raymerge.config.values import DataPart
from raymerge.errors import RaymergeError

_Row = TypeVar("_Row")


def rows_in(part: DataPart, rows: Sequence[_Row], keys: Sequence[str]) -> list[_Row]:
    """Return a part's rows, keeping those with one key together so that none has a twin.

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


def sample(rows: list[_Row], limit: int | None) -> list[_Row]:
    """Draw up to `limit` rows from all over a file, which is often sorted by label.

    The seed is fixed, so that searches with different seeds share their statistics.
    """
    if limit is None or len(rows) <= limit:
        return rows
    return [rows[index] for index in sorted(random.Random(0).sample(range(len(rows)), limit))]
