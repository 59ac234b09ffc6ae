"""One row as a model is given it, and the model's prediction."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

#: A model's inputs for one row: a `picture`, or `input_ids` and any other lists of ids it takes.
Tokens = dict[str, Any]
#: The key of a number that tells apart copies of one prompt, so that each is sampled anew.
DRAW = "draw"
#: A class index, a regressor's number, generated text, or a list of classes, tags or documents.
Answer = int | float | str | list[Any]
#: Why a reply has no end of its own.
Ending = Literal["cut", "loop"]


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
    #: What the report shows of the row.
    text: str = field(default="", compare=False)
    #: The same row for each checkpoint whose chat template isn't the export's.
    own: Mapping[Hashable, "Example"] = field(default_factory=dict, compare=False)

    @property
    def forms(self) -> list["Example"]:
        return [self, *self.own.values()]

    @property
    def longest_prompt(self) -> int:
        return max(len(form.tokens["input_ids"]) for form in self.forms)

    def with_form(self, checkpoint: Hashable, own: "Example") -> "Example":
        """Return the row with that checkpoint's form of it, if the two differ."""
        return (
            self if own.tokens == self.tokens else replace(self, own={**self.own, checkpoint: own})
        )

    def prompted_as(self, checkpoint: Hashable) -> "Example":
        return self.own.get(checkpoint, self)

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
    #: That of the task's judge model, from 0 to 1.
    verdict: float | None = None
    #: A query's mean similarity to its relevant documents.
    similarity: float | None = None
    #: What a generator wrote before `answer`, and the tokens of both.
    reasoning: str = ""
    length: int = 0
    ending: Ending | None = None
    #: The row's other samples.
    others: Sequence["Prediction"] = ()

    @property
    def samples(self) -> list["Prediction"]:
        return [self, *self.others]


class Limits(NamedTuple):
    """The most tokens to which a reply goes on past a `max_new_tokens` that the job didn't set."""

    answer: int = 0
    reasoning: int = 0


def as_list(answer: Answer | None) -> list[Any]:
    assert isinstance(answer, list), "The task's kind has lists for answers."
    return answer


def as_number(answer: Answer) -> float:
    assert not isinstance(answer, list), "The task's kind has numbers for answers."
    return float(answer)
