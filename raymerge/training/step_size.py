"""The size of the polish's steps, which follows its loss (Polyak's rule)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch.optim import Optimizer

from raymerge.training.group import Group
from raymerge.training.parallel import whole
from raymerge.training.whitened_descent import WhitenedDescent

# A parabola whose least value is 0 has it at twice `loss / slope`. Adam's longer momentum
# carries each gradient further, so its steps go half as far.
_WHITENED_REACH, _ADAM_REACH = 2.0, 1.0
# The least loss is above 0, so the rule asks for too much, and a longer polish has more noise to
# average out. Past this many steps, the whitened reach falls with the root of their number.
_STEPS_AT_FULL_REACH = 16
_DECAY = 0.7
# Steps that are too long raise the loss and flatten its slope, which would lengthen them further.
_MOST_GROWTH = 1.5


@dataclass(frozen=True)
class StepSize:
    """Decaying sums of the steps' losses, and of their slopes at the full learning rates.

    The loss is 0 at the teachers, so these two say how far it is worth going.
    """

    loss: float = 0.0
    slope: float = 0.0
    #: `loss / slope` at the first step that had both.
    first: float = 0.0

    def after(self, loss: float, slope: float) -> Self:
        loss, slope = _DECAY * self.loss + max(loss, 0), _DECAY * self.slope + max(slope, 0)
        return type(self)(loss, slope, self.first or (loss / slope if slope else 0))

    def factor(self, is_whitened: bool, steps: int) -> float:
        """Return the next step's share of the full rates, in a polish of this many steps."""
        ratio = min(self.loss / self.slope, _MOST_GROWTH * self.first) if self.slope else 0
        whitened = _WHITENED_REACH * min(_STEPS_AT_FULL_REACH / steps, 1) ** 0.5
        return min(float(whitened if is_whitened else _ADAM_REACH) * ratio, 1)


def take_step(
    optimizers: Sequence[Optimizer],
    rate: float,
    steps: int,
    size: StepSize | None,
    loss: float,
    group: Group,
) -> StepSize | None:
    """Step at this share of the full rates, times any `size`, and return the next step's size."""
    if size and not size.slope:
        # A step of no length, which gives the first one its slope.
        _step_at(optimizers, 0)
        size = size.after(loss, slope_of_step(optimizers, group))
    is_whitened = not all(isinstance(each, torch.optim.Adam) for each in optimizers)
    _step_at(optimizers, rate * size.factor(is_whitened, steps) if size else rate)
    size = size and size.after(loss, slope_of_step(optimizers, group))
    for optimizer in optimizers:
        optimizer.zero_grad()
    return size


def _step_at(optimizers: Sequence[Optimizer], share: float) -> None:
    for optimizer in optimizers:
        for each in optimizer.param_groups:
            each["lr"] = each["rate"] * share
        optimizer.step()


def slope_of_step(optimizers: Sequence[Optimizer], group: Group) -> float:
    """Return how fast the loss falls along the step just taken, were that at the full rates."""
    own = common = 0.0
    for optimizer in optimizers:
        local = getattr(optimizer, "optim", optimizer)
        slopes = local.slopes if isinstance(local, WhitenedDescent) else _adam_slopes(local)
        slope = float(torch.stack([whole(x) for x in slopes]).sum()) if slopes else 0
        # Replicas share out the whitened steps, and each takes all of the others.
        own, common = (own, common + slope) if local is optimizer else (own + slope, common)
    parts = group.gather((own, common))
    return sum(each for each, _ in parts) + parts[0][1]


@torch.no_grad()
def _adam_slopes(adam: Optimizer) -> list[torch.Tensor]:
    slopes = []
    for each in adam.param_groups:
        (weight,), (first, second) = each["params"], each["betas"]
        if weight.grad is not None:
            state = adam.state[weight]
            count = float(state["step"])
            scale = (state["exp_avg_sq"] / (1 - second**count)).sqrt_().add_(each["eps"])
            along = (state["exp_avg"] * weight.grad).div_(scale).sum()
            slopes.append(along * (each["rate"] / (1 - first**count)))
    return slopes
