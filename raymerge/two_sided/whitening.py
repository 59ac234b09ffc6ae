"""Gradient steps in the coordinates where the mean moments are nearly white, as in Shampoo."""

from collections.abc import Sequence
from typing import Any

import torch

from raymerge.two_sided.moments import Moment, weighted_mean
from raymerge.two_sided.rounds import Round

Sides = tuple[torch.Tensor, torch.Tensor]

_POWER, _DAMPING, _MOMENTUM = 0.5, 0.1, 0.7


def whiteners(measured: Round) -> dict[str, Sides]:
    """By weight, the matrices to the left and right of its gradient, as it is stored."""
    settings, sides = measured.course.settings, {}
    # A direction needs no more precision than the gradient that it is made from.
    dtype = torch.bfloat16 if settings.is_reduced else torch.float32
    for layer in measured.layers:
        moments = measured.read_moments(layer)
        roots: dict[str, torch.Tensor] = {}
        for name, matrix in layer.matrices.items():
            pair = f"out/{name}", f"in/{matrix.source}"
            if users := [own for own in moments if f"out/{name}/diagonal" in own]:
                for key in set(pair) - roots.keys():
                    parts = [Moment.from_parts(own, key) for own in users]
                    roots[key] = _inverse_root(parts, settings.device).to(dtype)
                left, right = pair[:: -1 if matrix.transposed else 1]
                sides[name] = roots[left], roots[right]
    return sides


class WhitenedDescent(torch.optim.Optimizer):
    """Each group is one matrix with its `sides`. A step's root mean square is the group's `lr`."""

    def __init__(self, groups: list[dict[str, Any]]) -> None:
        super().__init__(groups, {})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            (weight,), (left, right) = group["params"], group["sides"]
            if weight.grad is None:
                continue
            state = self.state[weight]
            if not state:
                state["momentum"] = torch.zeros_like(weight)
            momentum = state["momentum"].lerp_(weight.grad, 1 - _MOMENTUM)
            direction = (left @ momentum.to(left.dtype) @ right).float()
            size = direction.norm() / direction.numel() ** 0.5
            weight.addcdiv_(direction, size.clamp(min=1e-20), value=-group["lr"])


def _inverse_root(moments: Sequence[Moment], device: torch.device) -> torch.Tensor:
    mean = weighted_mean(moments, [1.0] * len(moments)).to(device)
    values, vectors = torch.linalg.eigh(mean)
    powers = (values.clamp(min=0) + _DAMPING / len(mean)) ** -_POWER
    root: torch.Tensor = vectors * powers @ vectors.T
    return root
