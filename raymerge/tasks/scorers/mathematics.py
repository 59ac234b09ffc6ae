"""Answers to mathematical problems: the final number, or any equivalent expression."""

import logging
import re
import threading
from decimal import Decimal
from typing import Any

from raymerge.config.tasks import Columns
from raymerge.errors import RaymergeError
from raymerge.tasks.data.row import Row
from raymerge.tasks.example import Answer, Example, Prediction
from raymerge.tasks.scorers.libraries import library
from raymerge.tasks.scorers.scorer import Scorer

# A dash after a digit or a bracket subtracts, or joins a range. Commas group thousands.
_NUMBER = re.compile(
    r"(?P<minus>(?<![\w)])[-−]\$?)?"
    r"(?P<digits>(?:[0-9]{1,3}(?:,[0-9]{3})+(?![0-9])|[0-9]+)(?:\.[0-9]+)?|(?<![\w.])\.[0-9]+)"
)
_ANNOUNCEMENT = re.compile(r"(?<!#)####(?=\s*[-−$]*[0-9.])|\\boxed\{")
_SECONDS_A_COMPARISON = 5


def final_number(text: str) -> Decimal | None:
    """Return the first number after the last `####` or `\boxed{`, or else the last number."""
    announced = list(_ANNOUNCEMENT.finditer(text))
    after = text[announced[-1].end() :] if announced else ""
    # LaTeX writes a grouping comma in braces, or with a negative space.
    found = _NUMBER.search(re.sub(r"\{,\}|,\\!", ",", after))
    found = found or next(reversed(list(_NUMBER.finditer(text))), None)
    if found is None:
        return None
    return Decimal(("-" if found["minus"] else "") + found["digits"].replace(",", ""))


class _WorkedAnswer(Scorer):
    def exchange(self, row: Row, columns: Columns) -> tuple[str, str | None]:
        """Return the prompt, with no response where the row has only a bare result."""
        prompt, answer = super().exchange(row, columns)
        return prompt, answer if answer and len(answer.split()) > 1 else None


class FinalNumber(_WorkedAnswer):
    def expected(self, row: Row, columns: Columns) -> Answer:
        if (number := final_number(row.require(columns.answer))) is None:
            raise RaymergeError(
                f"{row.place}: '{columns.answer}' has no number. Add it, or use `scorer: math`."
            )
        return f"{number:f}"

    def statistic(self, example: Example, prediction: Prediction) -> float:
        return int(final_number(str(prediction.answer)) == final_number(str(example.answer)))


class Equivalence(_WorkedAnswer):
    """By Math-Verify."""

    def __init__(self) -> None:
        library("math_verify")

    def expected(self, row: Row, columns: Columns) -> Answer:
        answer = row.require(columns.answer).strip()
        # It finds LaTeX only between delimiters, which a bare answer comes without.
        is_delimited = re.search(r"(?<!\\)\$|\\boxed|\\[(\[]", answer)
        has_working = re.search(r"(?<![\\{a-zA-Z])[a-zA-Z]{3,} ", answer)
        return answer if is_delimited or has_working else f"${answer}$"

    def statistic(self, example: Example, prediction: Prediction) -> float:
        if str(prediction.answer).strip() == str(example.answer).strip("$"):
            return 1
        verifier: Any = library("math_verify")
        logging.getLogger("math_verify").setLevel(logging.CRITICAL)
        # Its time limit is a signal, which only the main thread can receive.
        is_main = threading.current_thread() is threading.main_thread()
        limit = _SECONDS_A_COMPARISON if is_main else None
        expected, given = (
            verifier.parse(str(text), parsing_timeout=limit)
            for text in (example.answer, prediction.answer)
        )
        return int(verifier.verify(expected, given, timeout_seconds=limit))
