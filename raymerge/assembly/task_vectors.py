"""The experts' changes to the base, a tensor at a time."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from raymerge.checkpoints.layout import Layer, Layout
from raymerge.checkpoints.reading import Checkpoint
from raymerge.on_demand import OnDemand


@dataclass(frozen=True)
class TaskVectors:
    base: Checkpoint
    experts: list[Checkpoint]
    layout: Layout
    #: What the tensors outside the job's `only` take: `average` or `base`.
    rest: str = "average"

    def weight(self, layer: Layer, name: str, checkpoint: Checkpoint) -> torch.Tensor:
        """In float32, and a matrix as (out, in)."""
        return layer.orient(name, self.layout.read(checkpoint, name, self.base).float())

    def deltas(self, layer: Layer, name: str, device: torch.device) -> Sequence[torch.Tensor]:
        base = self.weight(layer, name, self.base).to(device)
        return OnDemand(lambda own: self.weight(layer, name, own).to(device) - base, self.experts)

    def unmerged(self, layer: Layer, name: str, device: torch.device) -> torch.Tensor:
        """The task vector of a tensor that the method doesn't serve."""
        base = self.weight(layer, name, self.base).to(device)
        total = torch.zeros_like(base)
        if name in layer.left_out and self.rest == "base":
            return total
        for expert in self.experts:
            total += self.weight(layer, name, expert).to(device) - base
        return total.div_(len(self.experts))
