"""One row as a model is given it, and the model's reply."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

#: A model's inputs for one row: a `picture`, or `input_ids` and any other lists of ids it takes.
Tokens = dict[str, Any]
#: A class index, a regressor's number, or generated text.
Answer = int | float | str


class Reading(NamedTuple):
    """Text that a generator reads, to give the likelihood of its last `scored` tokens."""

    ids: list[int]
    scored: int


@dataclass(frozen=True)
class Example:
    tokens: Tokens
    #: None where the expert's answer takes its place, or the marker needs none.
    answer: Answer | None
    #: A row that has any is read, and nothing is generated for it.
    readings: Sequence[Reading] = ()
    #: Whatever else the task's marker needs.
    details: Any = None

    def identity(self) -> dict[str, Any]:
        """Stored hashes rest on this, so fields that a plain row doesn't use are left out."""
        extras = {"readings": self.readings, "details": self.details}
        used = {name: value for name, value in extras.items() if value}
        return {"tokens": self.tokens, "answer": self.answer, **used}


@dataclass(frozen=True)
class Reply:
    answer: Answer
    #: Of each class or, from a generator, of each token of the answer that it was shown.
    log_probabilities: Sequence[float] = ()
    #: For each reading, its log-likelihood, and whether greedy decoding would have written it.
    readings: Sequence[tuple[float, bool]] = ()
    #: The verdict of the task's judge, if it has one.
    refused: bool | None = None
