"""The experts' changes to the base, a tensor at a time."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from raymerge.models.checkpoint import Checkpoint
from raymerge.models.layout import Layer, Layout
from raymerge.storage.lazy import LazySequence


@dataclass(frozen=True)
class TaskVectors:
    base: Checkpoint
    experts: list[Checkpoint]
    layout: Layout
    #: What the tensors outside the job's `only` take: `average` or `base`.
    rest: str = "average"

    def weight(self, layer: Layer, name: str, checkpoint: Checkpoint) -> torch.Tensor:
        """Read a checkpoint's tensor in float32, and a matrix as (out, in)."""
        return layer.orient(name, self.layout.read(checkpoint, name, self.base).float())

    def deltas(self, layer: Layer, name: str, device: torch.device) -> Sequence[torch.Tensor]:
        base = self.weight(layer, name, self.base).to(device)

        def delta(expert: Checkpoint) -> torch.Tensor:
            stored = layer.orient(name, self.layout.read(expert, name, self.base)).to(device)
            # In place, since new pages cost more than the arithmetic does.
            return stored.to(torch.float32, copy=True).sub_(base)

        return LazySequence(delta, self.experts)

    def unmerged(self, layer: Layer, name: str, device: torch.device) -> torch.Tensor:
        """Return the task vector of a tensor that the merge rule doesn't serve."""
        base = self.weight(layer, name, self.base).to(device)
        total = torch.zeros_like(base)
        if name in layer.left_out and self.rest == "base":
            return total
        for expert in self.experts:
            total += self.weight(layer, name, expert).to(device) - base
        return total.div_(len(self.experts))
