"""The experts' changes to the base, a tensor at a time."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from raymerge.methods.assembly.weighing import Weighing, position_of
from raymerge.methods.linalg.combining import mean_by_change, signed_mean
from raymerge.models.checkpoints.checkpoint import Checkpoint
from raymerge.models.layout.layers import Layer, Layout
from raymerge.storage.lazy import LazySequence


@dataclass(frozen=True)
class TaskVectors:
    base: Checkpoint
    experts: list[Checkpoint]
    layout: Layout
    weighing: Weighing = field(default_factory=Weighing)
    #: The rows of token tables that follow the experts which changed them.
    control_ids: tuple[int, ...] = ()
    #: Whether every tensor that the rule doesn't serve follows them so.
    by_change: bool = False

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

    def weights(self, layer: Layer, name: str) -> list[float]:
        if not self.weighing.weights or name in layer.left_out:
            return [1.0] * len(self.experts)
        return self.weighing.of_experts(position_of(self.layout, layer, name))

    def weighted(self, layer: Layer, name: str, device: torch.device) -> Sequence[torch.Tensor]:
        deltas, weights = self.deltas(layer, name, device), self.weights(layer, name)
        if not self.weighing.weights:
            return deltas
        return LazySequence(lambda at: deltas[at].mul_(weights[at]), range(len(deltas)))

    def unmerged(self, layer: Layer, name: str, device: torch.device) -> torch.Tensor:
        """Return the task vector of a tensor that the merge rule doesn't serve."""
        if name in layer.frozen:
            return torch.zeros_like(self.weight(layer, name, self.base), device=device)
        deltas, weights = self.deltas(layer, name, device), self.weights(layer, name)
        if self.by_change and name not in layer.left_out:
            return mean_by_change(deltas, weights, by_row=name in self.layout.token_tables)
        if name not in self.layout.token_tables or not self.control_ids:
            return signed_mean(deltas, weights)
        # A base often has an untrained row for the token that ends a chat's turn. Diluted by the
        # experts that never saw that token, it would no longer end a reply.
        rows, own = list(self.control_ids), dict[int, torch.Tensor]()

        def noting_rows(expert: int) -> torch.Tensor:
            own[expert] = (delta := deltas[expert])[rows]
            return delta

        mean = signed_mean(LazySequence(noting_rows, range(len(deltas))), weights)
        mean[rows] = mean_by_change(map(own.__getitem__, range(len(deltas))), weights, by_row=True)
        return mean
