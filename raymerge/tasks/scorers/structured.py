"""Replies with a structure: JSON and tool calls, equal as values, and regular expressions."""

import json
import re
from collections import Counter
from collections.abc import Hashable, Iterator
from typing import Any, ClassVar, Self

from raymerge.config.scorers import ScorerSpec
from raymerge.config.tasks import Columns
from raymerge.errors import RaymergeError
from raymerge.models.checkpoint import Checkpoint
from raymerge.tasks.data.row import Row
from raymerge.tasks.example import Answer, Example, Prediction
from raymerge.tasks.prompts import Prompter
from raymerge.tasks.scorers.scorer import Scorer

_OPENING = re.compile(r"[{\[]")
_FENCED = re.compile(r"```(?:json)?\s*\n(.*?)```", re.DOTALL)


class JsonValue(Scorer):
    """The first object or list in a reply, or in its fenced block, equals the row's."""

    def expected(self, row: Row, columns: Columns) -> Answer:
        text = _as_text(row, columns.answer)
        if self._value(text) is None:
            raise RaymergeError(f"{row.place}: the answer has no JSON object or list. Correct it.")
        return text

    def exchange(self, row: Row, columns: Columns) -> tuple[str, str | None]:
        answer = _as_text(row, columns.answer) if row.has(columns.answer) else None
        return row.require(columns.prompt), answer

    def statistic(self, example: Example, prediction: Prediction) -> float:
        given = self._value(str(prediction.answer))
        return int(given is not None and given == self._value(str(example.answer)))

    def _value(self, text: str) -> object:
        fenced = _FENCED.search(text)
        return next(map(_comparable, json_values(fenced[1] if fenced else text)), None)


class ToolCalls(JsonValue):
    """The same calls in any order, however they are wrapped. An answer with none wants none."""

    def _value(self, text: str) -> object:
        found = (x for value in json_values(text) for x in _calls_in(value))
        return Counter(map(_comparable, found))


class Pattern(Scorer):
    """With an answer, the last match's first group equals it. With none, any match will do."""

    compares: ClassVar[bool] = False

    @classmethod
    def of(cls, spec: ScorerSpec, judge: Checkpoint | None) -> Self:
        return cls(spec.pattern or "")

    def __init__(self, pattern: str) -> None:
        self._pattern = re.compile(pattern)

    def example(self, row: Row, columns: Columns, prompter: Prompter, labelled: bool) -> Example:
        answer = row.get(columns.answer) if labelled else None
        tokens = prompter.tokens(prompter.text(row.require(columns.prompt)))
        return Example(tokens, answer and (self._extracted(answer) or answer.strip()))

    def exchange(self, row: Row, columns: Columns) -> tuple[str, str | None]:
        """Return the prompt, with no response where the row has only what is to be extracted."""
        prompt, answer = super().exchange(row, columns)
        return prompt, answer if answer and self._pattern.search(answer) else None

    def statistic(self, example: Example, prediction: Prediction) -> float:
        found = self._extracted(str(prediction.answer).strip())
        return int(found is not None and example.answer in (None, found))

    def _extracted(self, text: str) -> str | None:
        if not (matches := list(self._pattern.finditer(text))):
            return None
        groups = (group for group in matches[-1].groups() if group is not None)
        return next(groups, matches[-1][0]).strip()


def json_values(text: str) -> Iterator[Any]:
    """Yield the outermost objects and lists in a text, passing over the parts of a broken one."""
    decoder, start = json.JSONDecoder(), 0
    while opening := _OPENING.search(text, start):
        try:
            value, start = decoder.raw_decode(text, opening.start())
        except json.JSONDecodeError as error:
            start = max(error.pos, opening.end())
        except (RecursionError, ValueError):
            return
        else:
            yield value


def _as_text(row: Row, column: str) -> str:
    value = row.structure(column)
    is_typed = isinstance(row.cell(column), str) and any(
        True for _ in json_values(row.require(column))
    )
    if is_typed or isinstance(value, str):
        return row.require(column).strip()
    return json.dumps(value, ensure_ascii=False, default=str)


def _calls_in(value: Any) -> Iterator[Any]:
    if isinstance(value, list):
        yield from (call for item in value for call in _calls_in(item))
    elif isinstance(value, dict) and isinstance(value.get("name"), str):
        arguments = value.get("arguments", value.get("parameters")) or {}
        yield [
            value["name"],
            next(json_values(arguments), arguments) if isinstance(arguments, str) else arguments,
        ]
    elif isinstance(value, dict):
        yield from _calls_in(value.get("tool_calls") or value.get("function"))


def _comparable(value: Any) -> Hashable:
    """Return a form in which keys have no order, 1.0 is 1, and true is not."""
    if isinstance(value, dict):
        return frozenset((key, _comparable(item)) for key, item in value.items())
    if isinstance(value, list):
        return tuple(map(_comparable, value))
    return (bool, value) if isinstance(value, bool) else value
