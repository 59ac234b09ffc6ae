"""The interface of a task's `scorer`: how its rows are read, and its predictions judged."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch

from raymerge.config.scorers import Judge, ScorerSpec
from raymerge.config.tasks import Columns, Split
from raymerge.errors import RaymergeError
from raymerge.models.checkpoints.checkpoint import Checkpoint
from raymerge.tasks.data.row import Row
from raymerge.tasks.example import Answer, Example, Prediction, Tokens
from raymerge.tasks.metrics.metric import Metric
from raymerge.tasks.prompts import BETWEEN_SHOTS, Prompter

#: Gives the rows' embeddings. Those with a key are kept for as long as the model is.
Embed = Callable[[Sequence[Tokens], str | None], torch.Tensor]


class JudgeError(RaymergeError):
    """A judge's failure, which says nothing of the model that it was asked about."""


@dataclass(frozen=True)
class Judging:
    """A second model, which the worker asks about each prediction before it is scored."""

    model: Checkpoint
    spec: Judge
    question: str
    #: The judge's possible answers, from the one that counts as 1 to the one that counts as 0.
    verdicts: tuple[str, ...]

    @property
    def settings(self) -> object:
        return self.question, *self.verdicts, self.spec.chat


class Predictor(ABC):
    """Makes a row's prediction from the embeddings of several texts."""

    @abstractmethod
    def predict(
        self, embed: Embed, split: Split, rows: Sequence[Example], is_screening: bool
    ) -> list[Prediction]:
        """Predict these rows. While screening, a cheaper prediction will do."""

    @abstractmethod
    def other_tokens(self, rows: Sequence[Example]) -> int:
        """Count the tokens that these rows take besides their own."""


class Scorer:
    """Exact match, which classifiers use too. The other scorers change what differs."""

    #: Whether it compares with the row's answer, which an expert's can stand in for.
    compares: ClassVar[bool] = True
    #: The column that tells apart rows with one prompt, if the scorer reads one.
    detail_column: ClassVar[str | None] = None
    metric: Metric = Metric()
    judging: Judging | None = None
    predictor: Predictor | None = None

    @classmethod
    def of(cls, spec: ScorerSpec, judge: Checkpoint | None) -> Self:
        return cls()

    @classmethod
    def columns_read(cls, columns: Columns) -> tuple[str, ...] | None:
        """Name the columns that it reads, or give None if it may read any."""
        return columns.prompt, columns.answer

    def example(self, row: Row, columns: Columns, prompter: Prompter, labelled: bool) -> Example:
        tokens = prompter.tokens(prompter.text(row.require(columns.prompt)))
        return Example(tokens, self.expected(row, columns) if labelled and self.compares else None)

    def expected(self, row: Row, columns: Columns) -> Answer:
        return row.require(columns.answer).strip()

    def exchange(self, row: Row, columns: Columns) -> tuple[str, str | None]:
        """Return the prompt of a calibration row or a shot, and a good response if it has one."""
        answer = row.get(columns.answer)
        return row.require(columns.prompt), answer and answer.strip()

    def default_stop(self, examples: Sequence[Example], prompter: Prompter) -> list[str]:
        if self.is_exact:
            return [] if any("\n" in str(row.answer) for row in examples) else ["\n"]
        return [BETWEEN_SHOTS] if prompter.shots and not prompter.chat else []

    def stand_in(self, example: Example, prediction: Prediction) -> Answer:
        """Return the answer that an expert's prediction amounts to."""
        return (
            prediction.answer.strip() if isinstance(prediction.answer, str) else prediction.answer
        )

    def prepare(self) -> None:
        """Load what marking needs in this process, so that no candidate is timed or blamed."""

    def statistics(
        self, examples: Sequence[Example], predictions: Sequence[Prediction]
    ) -> list[Any]:
        """Return what the metric needs of each row. Text ends before its first stop string."""
        return list(map(self.statistic, examples, predictions))

    def statistic(self, example: Example, prediction: Prediction) -> Any:
        return exact_match(prediction.answer, example.answer, ())

    def identity(self) -> object:
        """Return what row scores depend on, besides the rows and the job's keys."""
        return None

    @property
    def reads_whole_reply(self) -> bool:
        """Whether a reply's score can turn on what lies past a limit of our choosing."""
        return not self.is_exact

    @property
    def is_exact(self) -> bool:
        return type(self) is Scorer


def before_stop(given: Answer, stop: Sequence[str]) -> Answer:
    if not isinstance(given, str):
        return given
    ends = [given.index(text) for text in stop if text in given]
    return given[: min(ends, default=len(given))]


def exact_match(given: Answer, expected: Answer | None, stop: Sequence[str]) -> float:
    given = before_stop(given, stop)
    return int((given.strip() if isinstance(given, str) else given) == expected)
