"""Finds the top-k magnitude threshold of a whole model without holding the model in memory."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch

from raymerge.methods.rules.rule import RuleInputs, Survey
from raymerge.models.layout.layers import Layer
from raymerge.models.resident import ResidentModel
from raymerge.storage.lazy import LazySequence
from raymerge.storage.store.artifacts import Store

_HALF = 16
_CUTOFF = "cutoff"


class Cutoffs(Survey):
    """Each expert's magnitude threshold for keeping a given share of the whole model's entries."""

    def __init__(
        self, inputs: RuleInputs, store: Store, density: float, takes_weights: bool = False
    ) -> None:
        vectors = self._vectors = inputs.vectors
        layers, self._density = vectors.layout.layers, density
        self._served = [(x, name) for x in layers for name in x.shapes if name in inputs.served]
        model = vectors.layout.key, store.fingerprint(vectors.base)
        asked = density, [name for _, name in self._served]
        weights = map(store.fingerprint, vectors.experts)
        # A rule that takes no weights is given task vectors that have theirs already.
        self._is_weighted = bool(inputs.anchor.weights) and not takes_weights
        self.artifacts = [
            store.artifact(
                "cutoffs", model, expert, asked, *self._is_weighted * [inputs.anchor.schedules, at]
            )
            for at, expert in enumerate(weights)
        ]

    def is_done(self, expert: int) -> bool:
        return self.artifacts[expert].has(_CUTOFF)

    def run(self, model: ResidentModel, expert: int) -> None:
        read = self._vectors.weighted if self._is_weighted else self._vectors.deltas
        deltas = LazySequence(lambda at: read(at[0], at[1], model.device)[expert], self._served)
        cutoff = torch.tensor(least_of_largest(deltas, self._density))
        self.artifacts[expert].write(_CUTOFF, {_CUTOFF: cutoff})

    def arguments(self, layer: Layer, name: str, device: torch.device) -> dict[str, Any]:
        return {"cutoffs": self.values()}

    def values(self) -> list[float]:
        return [float(artifact.read(_CUTOFF, _CUTOFF)) for artifact in self.artifacts]


def least_of_largest(tensors: Sequence[torch.Tensor], density: float) -> float:
    """Return the least magnitude among the largest `density` of all entries.

    It takes two passes: positive floats sort as their bits do, so each pass settles half the bits.
    """
    counts = _counted(bits >> _HALF for bits in map(_bits, tensors))
    high, place = _bin_of(counts, max(1, round(density * int(counts.sum()))))
    counts = _counted(bits[bits >> _HALF == high] % (1 << _HALF) for bits in map(_bits, tensors))
    low, _ = _bin_of(counts, place)
    return float(np.int32(high << _HALF | low).view(np.float32))


def _bits(tensor: torch.Tensor) -> np.ndarray:
    return tensor.float().abs().flatten().view(torch.int32).cpu().numpy()


def _counted(parts: Iterable[np.ndarray]) -> np.ndarray:
    total = np.zeros(1 << _HALF, dtype=np.int64)
    for counts in map(np.bincount, parts):
        total[: len(counts)] += counts
    return total


def _bin_of(counts: np.ndarray, place: int) -> tuple[int, int]:
    """Return the histogram bin of the value of this rank from the top, and its rank in that bin."""
    at_least = counts[::-1].cumsum()[::-1]
    found = int((at_least >= place).sum()) - 1
    return found, place - int(at_least[found] - counts[found])
