"""One row as a model is given it, and the model's prediction."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

#: A model's inputs for one row: a `picture`, or `input_ids` and any other lists of ids it takes.
Tokens = dict[str, Any]
#: A class index, a regressor's number, or generated text.
Answer = int | float | str


class LoglikelihoodRequest(NamedTuple):
    """Text that a generator reads, to give the likelihood of its last `scored` tokens."""

    ids: list[int]
    scored: int


@dataclass(frozen=True)
class Example:
    tokens: Tokens
    #: None where the expert's answer takes its place, or the scorer needs none.
    answer: Answer | None
    #: A row that has any is read, and nothing is generated for it.
    loglikelihood_requests: Sequence[LoglikelihoodRequest] = ()
    #: Whatever else the task's scorer needs.
    details: Any = None

    def identity(self) -> dict[str, Any]:
        """Return what stored hashes rest on, which leaves out the fields that a row doesn't use."""
        extras = {"readings": self.loglikelihood_requests, "details": self.details}
        used = {name: value for name, value in extras.items() if value}
        return {"tokens": self.tokens, "answer": self.answer, **used}


@dataclass(frozen=True)
class Prediction:
    answer: Answer
    #: Of each class or, from a generator, of each token of the answer that it was shown.
    log_probabilities: Sequence[float] = ()
    #: For each request, its log-likelihood, and whether greedy decoding would have written it.
    loglikelihoods: Sequence[tuple[float, bool]] = ()
    #: The verdict of the task's judge, if it has one.
    refused: bool | None = None
