"""What the scorer asks of an engine."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch

from raymerge.config.tasks import Sampling
from raymerge.models.checkpoints.checkpoint import Checkpoint
from raymerge.storage.store.artifacts import digest
from raymerge.tasks.example import DRAW, Limits, LoglikelihoodRequest, Prediction, Tokens
from raymerge.tasks.outputs import Outputs
from raymerge.tasks.reasoning import is_marker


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

    @property
    def sampling(self) -> Sampling | None: ...

    @property
    def limits(self) -> Limits: ...


@dataclass(frozen=True)
class Written(Prediction):
    """A generator's text as it came, with its tokens before any end token."""

    ids: Sequence[int] = ()
    has_end: bool = False


Batches = Sequence[tuple[Decoding, Sequence[Tokens]]]


class Loglikelihood(NamedTuple):
    #: The log-probability of each of a request's scored tokens.
    by_token: list[float]
    #: Whether each of them was the likeliest, or tied for that, as is common in half precision.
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


class Detokenizer:
    """Leaves special tokens out of a text, but for those that mark reasoning."""

    def __init__(self, tokenizer: Any, ends: Sequence[int]) -> None:
        self._tokenizer, self._ends = tokenizer, ends
        added = tokenizer.added_tokens_decoder.items()
        special = {*tokenizer.all_special_ids, *(at for at, token in added if token.special)}
        self._hidden = special - {at for at, token in added if is_marker(token.content)}

    def written(self, ids: Sequence[int]) -> Written:
        length = next((index for index, token in enumerate(ids) if token in self._ends), len(ids))
        return Written(self.text(ids[:length]), ids=list(ids[:length]), has_end=length < len(ids))

    def text(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode([token for token in ids if token not in self._hidden]))


def row_seed(sampling: Sampling, row: Tokens) -> int:
    """Return a seed that no batch changes, so that all models meet the same luck on a row."""
    return int(
        digest(sampling.seed, row["input_ids"], *[row[DRAW]] if DRAW in row else [])[:15], 16
    )
