"""The change that a pair of LoRA factors makes to a matrix, or to a stack of routed experts."""

from dataclasses import dataclass
from typing import Any

import torch

from raymerge.models.checkpoints.weight_files import Shape, StoredTensor


@dataclass(frozen=True)
class LoraChange:
    down: StoredTensor
    up: StoredTensor
    alpha: float
    is_rank_stabilised: bool
    #: Whether the weight has its inputs first.
    transposed: bool
    #: How many matrices the weight stacks, or None if it is one.
    experts: int | None = None
    dtype: torch.dtype = torch.float32

    @property
    def shape(self) -> Shape:
        matrix = (self.up.shape[0], *self.down.shape[1:])[:: -1 if self.transposed else 1]
        return (self.experts, *matrix) if self.experts else matrix

    def read(self, index: Any = ...) -> torch.Tensor:
        if self.experts and index is ...:
            return torch.stack([self.read(number) for number in range(self.experts)])
        rank = self.down.shape[0] // (self.experts or 1)
        # PEFT keeps each expert's rows of `A` together, and interleaves their columns of `B`.
        rows = slice(index * rank, (index + 1) * rank) if self.experts else ...
        columns = (slice(None), slice(index, None, self.experts)) if self.experts else ...
        down, up = self.down.read(rows).float(), self.up.read(columns).float()
        change = up.flatten(1) @ down.flatten(1)
        change *= self.alpha / (rank**0.5 if self.is_rank_stabilised else rank)
        return change.T.contiguous() if self.transposed else change.view(len(up), *down.shape[1:])
