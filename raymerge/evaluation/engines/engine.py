"""What the scorer asks of an engine."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from raymerge.models.checkpoint import Checkpoint
from raymerge.tasks.example import LoglikelihoodRequest, Prediction, Tokens
from raymerge.tasks.outputs import Outputs


class Decoding(Protocol):
    """How a model's outputs become predictions. Tasks and calibration sets both say."""

    @property
    def head(self) -> Checkpoint | None: ...

    @property
    def outputs(self) -> Outputs: ...

    @property
    def max_new_tokens(self) -> int: ...

    @property
    def stop(self) -> tuple[str, ...]: ...


Batches = Sequence[tuple[Decoding, Sequence[Tokens]]]


class Loglikelihood(NamedTuple):
    #: The log-probability of each of a request's scored tokens.
    by_token: list[float]
    #: Whether each of them was the likeliest.
    is_greedy: bool


class Answers(NamedTuple):
    #: For each task, the prediction for each of its rows.
    predictions: list[list[Prediction]]
    likelihoods: list[Loglikelihood]


class Engine(Protocol):
    """One live model, whose weights are replaced in place."""

    #: If false, `load` must be given every tensor, changed or not.
    takes_partial_loads: bool

    def load(self, weights: Iterable[tuple[str, torch.Tensor]]) -> None: ...

    def answer(self, batches: Batches, requests: Sequence[LoglikelihoodRequest] = ()) -> Answers:
        """Predict each batch's rows. Only a generator is given log-likelihood requests."""
        ...

    def sleep(self) -> None:
        """Free what memory it can for another stage. The next `load` must give every tensor."""
        ...

    def close(self) -> None: ...


def decode(tokenizer: Any, ids: Sequence[int], ends: Sequence[int]) -> str:
    length = next((index for index, token in enumerate(ids) if token in ends), len(ids))
    return str(tokenizer.decode(ids[:length], skip_special_tokens=True))
