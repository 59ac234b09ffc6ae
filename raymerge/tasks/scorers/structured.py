"""Replies with a structure: JSON and tool calls, equal as values, and regular expressions."""

import json
import re
from collections import Counter
from typing import ClassVar, Self

from raymerge.config.scorers import ScorerSpec
from raymerge.config.tasks import Columns
from raymerge.errors import RaymergeError
from raymerge.models.checkpoints.checkpoint import Checkpoint
from raymerge.tasks.data.row import Row
from raymerge.tasks.example import Answer, Example, Prediction
from raymerge.tasks.prompts import Prompter
from raymerge.tasks.scorers.json_values import comparable, json_values
from raymerge.tasks.scorers.scorer import Scorer
from raymerge.tasks.scorers.tool_calls import ResponseTemplate, tool_calls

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
        return next(map(comparable, json_values(fenced[1] if fenced else text)), None)


class ToolCalls(JsonValue):
    """The same calls in any order and in any model's syntax. An answer with none wants none."""

    def __init__(self, response_template: ResponseTemplate | None = None) -> None:
        self._template = response_template

    def expected(self, row: Row, columns: Columns) -> Answer:
        return _as_text(row.without_padding(columns.answer), columns.answer)

    def exchange(self, row: Row, columns: Columns) -> tuple[str, str | None]:
        return super().exchange(row.without_padding(columns.answer), columns)

    def statistic(self, example: Example, prediction: Prediction) -> float:
        expected = tool_calls(str(example.answer), self._template)
        given = tool_calls(str(prediction.answer), self._template, expected)
        ours, theirs = (Counter(comparable([*call]) for call in x) for x in (given, expected))
        return int(ours == theirs)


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


def _as_text(row: Row, column: str) -> str:
    value = row.structure(column)
    is_typed = isinstance(row.cell(column), str) and any(
        True for _ in json_values(row.require(column))
    )
    if is_typed or isinstance(value, str):
        return row.require(column).strip()
    return json.dumps(value, ensure_ascii=False, default=str)
