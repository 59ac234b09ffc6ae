"""Iso-C: the sum of the task vectors with a flat spectrum (arXiv 2502.04959)."""

from collections.abc import Sequence

import torch

from raymerge.methods.linalg.spectra import leading
from raymerge.methods.rules.rule import MergeRule
from raymerge.methods.rules.task_arithmetic import task_arithmetic


def iso_c(deltas: Sequence[torch.Tensor]) -> torch.Tensor:
    total = task_arithmetic(deltas)
    left, singular, right = leading(total, min(total.shape))
    return singular.mean().nan_to_num() * (left @ right)


ISO_SCALES = (0.6, 0.8, 1.0, 1.3, 1.6, 1.9, 2.2, 2.6)
RULE = MergeRule(iso_c, 1.3, ISO_SCALES)
