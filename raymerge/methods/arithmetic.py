"""The mean and the sum of task vectors."""

from collections.abc import Sequence

import torch


def task_arithmetic(deltas: Sequence[torch.Tensor]) -> torch.Tensor:
    total = deltas[0].clone()
    for delta in deltas[1:]:
        total += delta
    return total


def average(deltas: Sequence[torch.Tensor]) -> torch.Tensor:
    return task_arithmetic(deltas) / len(deltas)
