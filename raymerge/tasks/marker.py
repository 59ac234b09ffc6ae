"""What a job calls a task's `scorer`: how its rows are read, and the replies to them marked."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from raymerge.checkpoints.reading import Checkpoint
from raymerge.job_tasks import Columns, Judge
from raymerge.tasks.data_files import Row
from raymerge.tasks.example import Answer, Example, Reply
from raymerge.tasks.metrics import exact_match
from raymerge.tasks.prompts import BETWEEN_SHOTS, Prompter


@dataclass(frozen=True)
class Judging:
    """A second model, which the worker asks about each reply before it is marked."""

    model: Checkpoint
    spec: Judge
    question: str

    @property
    def settings(self) -> object:
        return self.question, self.spec.refused, self.spec.complied, self.spec.chat


class Marker:
    """Exact match, which classifiers use too. The others, in `marking/`, change what differs."""

    #: Whether a mark is a comparison with the row's answer, which an expert's can stand in for.
    compares: ClassVar[bool] = True
    judging: Judging | None = None

    def example(self, row: Row, columns: Columns, prompter: Prompter, labelled: bool) -> Example:
        tokens = prompter.tokens(prompter.text(row.require(columns.prompt)))
        return Example(tokens, self.expected(row, columns) if labelled and self.compares else None)

    def expected(self, row: Row, columns: Columns) -> Answer:
        return row.require(columns.answer).strip()

    def exchange(self, row: Row, columns: Columns) -> tuple[str, str | None]:
        """A calibration row or a shot: its prompt, and a good response if it has one."""
        answer = row.get(columns.answer)
        return row.require(columns.prompt), answer and answer.strip()

    def usual_stop(self, examples: Sequence[Example], prompter: Prompter) -> list[str]:
        if self.is_exact:
            return [] if any("\n" in str(row.answer) for row in examples) else ["\n"]
        return [BETWEEN_SHOTS] if prompter.shots and not prompter.chat else []

    def stand_in(self, example: Example, reply: Reply) -> Answer:
        """The answer that an expert's reply amounts to."""
        return reply.answer.strip() if isinstance(reply.answer, str) else reply.answer

    def marks(self, examples: Sequence[Example], replies: Sequence[Reply]) -> list[float]:
        """Higher is better. The replies end before their first stop string."""
        return list(map(self.mark, examples, replies))

    def mark(self, example: Example, reply: Reply) -> float:
        return exact_match(reply.answer, example.answer, ())

    def identity(self) -> object:
        """What marks depend on, besides the rows and the job's keys."""
        return None

    @property
    def is_exact(self) -> bool:
        return type(self) is Marker
