"""Gradient steps in the coordinates where given moments are nearly white, as in Shampoo."""

from typing import Any

import torch

#: The matrices to the left and the right of a weight's gradient.
Sides = tuple[torch.Tensor, torch.Tensor]

_MOMENTUM = 0.7


class WhitenedDescent(torch.optim.Optimizer):
    """Each group is one matrix, whose `sides` are called for at its first step.

    A step's root mean square is the group's `lr`.
    """

    def __init__(self, groups: list[dict[str, Any]]) -> None:
        super().__init__(groups, {})
        self._sides: dict[torch.Tensor, Sides] = {}
        #: For each matrix, the gradient's product with the latest step at the group's `rate`.
        self.slopes: list[torch.Tensor] = []

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        self.slopes = []
        # Where the optimiser is shared out, the groups of other workers are empty.
        for group, weight in ((x, weight) for x in self.param_groups for weight in x["params"]):
            if weight.grad is None:
                continue
            if weight not in self._sides:
                self._sides[weight] = group["sides"]()
            (left, right), state = self._sides[weight], self.state[weight]
            if not state:
                state["momentum"] = torch.zeros_like(weight)
            momentum = state["momentum"].lerp_(weight.grad, 1 - _MOMENTUM)
            direction = (left @ momentum.to(left.dtype) @ right).float()
            size = (direction.norm() / direction.numel() ** 0.5).clamp(min=1e-20)
            weight.addcdiv_(direction, size, value=-group["lr"])
            self.slopes.append(direction.mul_(weight.grad).sum() / size * group["rate"])
