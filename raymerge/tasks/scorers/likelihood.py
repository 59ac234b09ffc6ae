"""Tasks that a model reads and doesn't write: multiple choice, and perplexity."""

import math
import string
from typing import ClassVar, Self

from raymerge.config.scorers import ScorerSpec
from raymerge.config.tasks import Columns
from raymerge.errors import RaymergeError, choices_hint
from raymerge.models.checkpoints.checkpoint import Checkpoint
from raymerge.tasks.data.row import Row, whole_number
from raymerge.tasks.example import Answer, Example, Prediction
from raymerge.tasks.metrics.perplexity import TokenProbability
from raymerge.tasks.prompts import Prompter, following
from raymerge.tasks.proxy_scores import token_probability
from raymerge.tasks.scorers.scorer import Scorer


class MultipleChoice(Scorer):
    detail_column = "choices"

    @classmethod
    def of(cls, spec: ScorerSpec, judge: Checkpoint | None) -> Self:
        return cls(spec.normalise)

    def __init__(self, by_character: bool) -> None:
        self._by_character = by_character

    @classmethod
    def columns_read(cls, columns: Columns) -> tuple[str, ...]:
        return columns.prompt, columns.answer, columns.choices

    def example(self, row: Row, columns: Columns, prompter: Prompter, labelled: bool) -> Example:
        text, choices = prompter.text(row.require(columns.prompt)), _choices(row, columns)
        return Example(
            prompter.tokens(text),
            self.expected(row, columns) if labelled else None,
            [prompter.loglikelihood_request(text, following(text, choice)) for choice in choices],
            [len(choice) if self._by_character else 1 for choice in choices],
        )

    def expected(self, row: Row, columns: Columns) -> int:
        """Return the right choice's index, from its text, its letter or its index from 0."""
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

    def stand_in(self, example: Example, prediction: Prediction) -> Answer:
        pairs = zip(prediction.loglikelihoods, example.details, strict=True)
        scores = [likelihood / length for (likelihood, _), length in pairs]
        return -1 if any(map(math.isnan, scores)) else scores.index(max(scores))

    def statistic(self, example: Example, prediction: Prediction) -> float:
        return int(self.stand_in(example, prediction) == example.answer)


class Perplexity(Scorer):
    """Of the answer after its prompt or, in a row with no answer, of the prompt itself."""

    compares: ClassVar[bool] = False
    detail_column = "answer"
    metric = TokenProbability()

    def example(self, row: Row, columns: Columns, prompter: Prompter, labelled: bool) -> Example:
        prompt = row.require(columns.prompt)
        if prompter.is_plain and row.get(columns.answer) is None:
            request = prompter.loglikelihood_request("", prompt)
        else:
            text = prompter.text(prompt)
            request = prompter.loglikelihood_request(
                text, following(text, row.require(columns.answer).strip())
            )
        return Example({"input_ids": request.ids[: -request.scored]}, None, [request])

    def exchange(self, row: Row, columns: Columns) -> tuple[str, str | None]:
        prompt, answer = super().exchange(row, columns)
        if answer:
            return prompt, answer
        first_word, *rest = prompt.split(maxsplit=1)
        return first_word, "".join(rest)

    def statistic(self, example: Example, prediction: Prediction) -> float:
        return token_probability(
            prediction.loglikelihoods[0][0], example.loglikelihood_requests[0].scored
        )


def _choices(row: Row, columns: Columns) -> list[str]:
    choices = [choice.strip() for choice in row.texts(columns.choices)]
    if len(choices) < 2 or not all(choices):
        raise RaymergeError(
            f"{row.place}: '{columns.choices}' needs two or more choices, none of them empty. "
            'Write a list, such as ["red", "blue"].'
        )
    return choices
