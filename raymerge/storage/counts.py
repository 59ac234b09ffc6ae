"""Counts of the bytes that this process moves, and of its costly calls."""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

#: Bytes of tensors read from disk, written to it and copied to a device, and Grams factored.
Counted = Literal["read", "written", "uploaded", "factorisations"]

_totals: Counter[Counted] = Counter()
_lock = threading.Lock()


def count(what: Counted, amount: int = 1) -> None:
    with _lock:
        _totals[what] += amount


@contextmanager
def counting(into: Counter[Counted]) -> Iterator[Counter[Counted]]:
    """Add the bytes and the calls that are counted during the block to `into`."""
    before = _totals.copy()
    yield into
    into += _totals - before
