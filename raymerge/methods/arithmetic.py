"""The mean and the sum of task vectors."""

import torch


def task_arithmetic(deltas: list[torch.Tensor]) -> torch.Tensor:
    return sum(deltas[1:], start=deltas[0])


def average(deltas: list[torch.Tensor]) -> torch.Tensor:
    return task_arithmetic(deltas) / len(deltas)
