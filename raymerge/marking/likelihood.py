"""Tasks that a model reads and doesn't write: multiple choice, and perplexity."""

import math
import string
from typing import ClassVar

from raymerge.errors import RaymergeError, choices_hint
from raymerge.job_tasks import Columns
from raymerge.tasks.data_files import Row, whole_number
from raymerge.tasks.example import Answer, Example, Reply
from raymerge.tasks.marker import Marker
from raymerge.tasks.metrics import token_probability
from raymerge.tasks.prompts import Prompter, following


class MultipleChoice(Marker):
    def __init__(self, by_character: bool) -> None:
        self._by_character = by_character

    def example(self, row: Row, columns: Columns, prompter: Prompter, labelled: bool) -> Example:
        text, choices = prompter.text(row.require(columns.prompt)), _choices(row, columns)
        return Example(
            prompter.tokens(text),
            self.expected(row, columns) if labelled else None,
            [prompter.reading(text, following(text, choice)) for choice in choices],
            [len(choice) if self._by_character else 1 for choice in choices],
        )

    def expected(self, row: Row, columns: Columns) -> int:
        """The answer is a choice's text, its letter, or its index from 0."""
        answer, choices = row.require(columns.answer).strip(), _choices(row, columns)
        if answer in choices:
            return choices.index(answer)
        spellings = [list(map(str.casefold, choices)), list(string.ascii_lowercase[: len(choices)])]
        for names in spellings:
            if answer.casefold() in names:
                return names.index(answer.casefold())
        if (number := whole_number(answer)) is not None:
            if str(number) in choices:
                return choices.index(str(number))
            # Where the choices are themselves numbers, an index would shift the answers in silence.
            if number < len(choices) and not all(map(str.isdecimal, choices)):
                return number
        raise RaymergeError(
            f"{row.place}: the answer '{answer:.60}' isn't a choice, a choice's letter or its "
            f"index from 0. {choices_hint(answer, choices)}"
        )

    def exchange(self, row: Row, columns: Columns) -> tuple[str, str | None]:
        prompt, answer = super().exchange(row, columns)
        if answer and row.has(columns.choices):
            answer = _choices(row, columns)[self.expected(row, columns)]
        return prompt, answer

    def stand_in(self, example: Example, reply: Reply) -> Answer:
        pairs = zip(reply.readings, example.details, strict=True)
        scores = [likelihood / length for (likelihood, _), length in pairs]
        return -1 if any(map(math.isnan, scores)) else scores.index(max(scores))

    def mark(self, example: Example, reply: Reply) -> float:
        return int(self.stand_in(example, reply) == example.answer)


class Perplexity(Marker):
    """Of the answer after its prompt or, in a row with no answer, of the prompt itself."""

    compares: ClassVar[bool] = False

    def example(self, row: Row, columns: Columns, prompter: Prompter, labelled: bool) -> Example:
        prompt = row.require(columns.prompt)
        if prompter.is_plain and row.get(columns.answer) is None:
            reading = prompter.reading("", prompt)
        else:
            text = prompter.text(prompt)
            reading = prompter.reading(text, following(text, row.require(columns.answer).strip()))
        return Example({"input_ids": reading.ids[: -reading.scored]}, None, [reading])

    def exchange(self, row: Row, columns: Columns) -> tuple[str, str | None]:
        prompt, answer = super().exchange(row, columns)
        if answer:
            return prompt, answer
        first_word, *rest = prompt.split(maxsplit=1)
        return first_word, "".join(rest)

    def mark(self, example: Example, reply: Reply) -> float:
        return token_probability(reply.readings[0][0], example.readings[0].scored)


def _choices(row: Row, columns: Columns) -> list[str]:
    choices = [choice.strip() for choice in row.texts(columns.choices)]
    if len(choices) < 2 or not all(choices):
        raise RaymergeError(
            f"{row.place}: '{columns.choices}' needs two or more choices, none of them empty. "
            'Write a list, such as ["red", "blue"].'
        )
    return choices
