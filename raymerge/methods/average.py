"""The mean of the task vectors."""

from collections.abc import Sequence

import torch

from raymerge.methods.rule import MEAN_SCALES, MergeRule
from raymerge.methods.task_arithmetic import task_arithmetic


def average(deltas: Sequence[torch.Tensor]) -> torch.Tensor:
    return task_arithmetic(deltas) / len(deltas)


RULE = MergeRule(average, 1.0, MEAN_SCALES, copies=(4, 0), is_quick=True)
