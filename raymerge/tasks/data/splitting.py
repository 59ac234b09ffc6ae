"""One labelled file as calibration, validation and test rows."""

import hashlib
import random
from array import array
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

import numpy as np

from raymerge.config.values import DataPart
from raymerge.errors import RaymergeError
from raymerge.tasks.data.row import Row
from raymerge.tasks.data.rows import Rows

_Row = TypeVar("_Row")
# A class with more rows is in every part by chance, and so many labels aren't classes.
_RARE_ROWS, _MAX_CLASSES = 1024, 10_000
# Each row's part in the streams that were split, which a job's three uses each ask for.
_PLACED: dict[Hashable, tuple[np.ndarray, int]] = {}


def rows_in(
    part: DataPart,
    rows: Rows,
    key: Callable[[Row], str] | None,
    classes: Callable[[Row], Iterable[str]] = lambda _: (),
    reading: Hashable = None,
) -> Rows:
    """Return a part's rows, keeping those with one key together so that none has a twin.

    Keys are ordered by a hash, so neither the file's order nor its format changes the parts. With
    no `key`, a row's is its index. `reading` names the two functions.
    """
    name = rows.stream, reading, part.seed, part.cuts, part.keeps_classes
    parts, distinct = _PLACED.get(name) or _place(part, rows, key, classes)
    if rows.stream:
        _PLACED[name] = parts, distinct
    if not (flags := parts == part.index).any():
        raise RaymergeError(
            f"{part.whole} has only {distinct} different rows, which leaves none for "
            f"{part.use}. Add rows, or change the task's `split`."
        )
    return rows.where(flags.tobytes())


def sample(rows: Sequence[_Row], limit: int | None) -> list[_Row]:
    """Draw up to `limit` rows from all over a file, which is often sorted by label.

    The seed is fixed, so that searches with different seeds share their statistics.
    """
    if limit is None or len(rows) <= limit:
        return list(rows)
    return [rows[index] for index in sorted(random.Random(0).sample(range(len(rows)), limit))]


def _place(
    part: DataPart,
    rows: Rows,
    key: Callable[[Row], str] | None,
    classes: Callable[[Row], Iterable[str]],
) -> tuple[np.ndarray, int]:
    """Return each row's part, and the number of different keys."""
    hashed, members = array("Q"), defaultdict[str, list[int]](list)
    for index, row in enumerate(rows):
        text = f"{part.seed} {key(row) if key else index}"
        hashed.append(int.from_bytes(hashlib.blake2b(text.encode(), digest_size=16).digest()[:8]))
        for name in classes(row) if part.keeps_classes and len(members) < _MAX_CLASSES else ():
            if len(members[name]) < _RARE_ROWS:
                members[name].append(index)
    hashes = np.frombuffer(hashed, np.uint64)
    ordered = np.sort(hashes)
    ordered = ordered[np.append(True, ordered[1:] != ordered[:-1])]
    parts = np.zeros(len(hashes), np.int8)
    for start in (round(cut * len(ordered)) for cut in part.cuts):
        if start < len(ordered):
            parts += hashes >= ordered[start]
    rare = {name: np.array(x, int) for name, x in members.items() if len(x) < _RARE_ROWS}
    if len(members) < _MAX_CLASSES:
        for name in sorted(rare, key=lambda name: (len(rare[name]), name)):
            _spread(rare[name], hashes, parts, len(part.cuts) + 1)
    return parts, len(ordered)


def _spread(members: np.ndarray, hashes: np.ndarray, parts: np.ndarray, count: int) -> None:
    """Give each part that lacks a class one of its rows, from the part that has the most."""
    keys, first = np.unique(hashes[members], return_index=True)
    for lacking in reversed(range(count)):
        held = np.bincount(places := parts[members[first]], minlength=count)
        if not held[lacking] and held.max() > 1 and len(keys) >= count:
            parts[hashes == keys[places == held.argmax()][0]] = lacking
