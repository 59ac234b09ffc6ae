"""A regression task's rows and marks."""

import math
import re
import unicodedata
from collections.abc import Sequence

import numpy as np
from scipy.stats import rankdata

from raymerge.errors import RaymergeError
from raymerge.tasks.data_files import Row
from raymerge.tasks.example import Example, Reply
from raymerge.tasks.marker import Marker


class Correlation(Marker):
    """The marks' mean is the correlation, over the rows that are marked together."""

    def __init__(self, by_rank: bool) -> None:
        self._by_rank = by_rank

    def marks(self, examples: Sequence[Example], replies: Sequence[Reply]) -> list[float]:
        expected, given = (
            self._standard([row.answer for row in own]) for own in (examples, replies)
        )
        marks: list[float] = (expected * given).tolist()
        return marks

    def identity(self) -> object:
        return self._by_rank

    def _standard(self, given: Sequence[object]) -> np.ndarray:
        values = np.array(given, dtype=float)
        if not np.isfinite(values).all() or not np.ptp(values):
            return np.zeros(len(values))
        values = rankdata(values) if self._by_rank else values
        standard: np.ndarray = (values - values.mean()) / values.std()
        return standard


def target(row: Row, column: str) -> float:
    text = unicodedata.normalize("NFKC", row.require(column)).strip().replace("\N{MINUS SIGN}", "-")
    # A decimal comma, unless it could as well part thousands.
    has_comma = re.fullmatch(r"[-+]?(0,\d+|\d+,(\d{1,2}|\d{4,}))", text)
    try:
        value = float(text.replace(",", ".") if has_comma else text)
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise RaymergeError(f"{row.place}: '{text:.60}' isn't a number. Write one, such as 3.5.")
    return value
