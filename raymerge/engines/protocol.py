"""What the scorer asks of an engine."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch

from raymerge.tasks.example import Reading, Reply, Tokens
from raymerge.tasks.task import Task

Questions = Sequence[tuple[Task, Sequence[Tokens]]]


@dataclass(frozen=True)
class EngineSettings:
    name: str
    precision: str
    on_gpu: bool
    #: The devices that one engine's weights are split over.
    shards: int = 1

    @property
    def dtype(self) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, self.precision)
        return dtype

    @property
    def is_reduced(self) -> bool:
        return self.precision != "float32"

    @property
    def device(self) -> torch.device:
        return torch.device("cuda" if self.on_gpu else "cpu")

    @property
    def token_budget(self) -> int:
        """Tokens in a batch. On a CPU, padding and cache misses outweigh a larger one's gain."""
        return 16384 if self.on_gpu else 512

    @property
    def training_tokens(self) -> int:
        """Less than scoring takes on a GPU, since a backward pass keeps every activation."""
        return 2048 if self.on_gpu else 768


class Likelihood(NamedTuple):
    #: The log-probability of each of a reading's scored tokens.
    by_token: list[float]
    #: Whether each of them was the likeliest.
    is_greedy: bool


class Answers(NamedTuple):
    #: For each task, the reply to each of its rows.
    replies: list[list[Reply]]
    likelihoods: list[Likelihood]


class Engine(Protocol):
    """One live model, whose weights are replaced in place."""

    #: If false, `load` must be given every tensor, changed or not.
    takes_partial_loads: bool

    def load(self, weights: Iterable[tuple[str, torch.Tensor]]) -> None: ...

    def answer(self, questions: Questions, readings: Sequence[Reading] = ()) -> Answers:
        """Only generators are given readings."""
        ...


def decode(tokenizer: Any, ids: Sequence[int], ends: Sequence[int]) -> str:
    length = next((index for index, token in enumerate(ids) if token in ends), len(ids))
    return str(tokenizer.decode(ids[:length], skip_special_tokens=True))
