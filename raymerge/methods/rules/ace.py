"""ACE-Merging: regression with covariances estimated from the weights (arXiv 2603.02945)."""

import math
from collections.abc import Sequence
from statistics import fmean, pvariance
from typing import Any

import torch

from raymerge.methods.linalg.spectra import leading
from raymerge.methods.rules.rule import MergeRule

#: The paper's, by model type.
_EPSILONS = {"gpt2": 4e-2, "roberta": 2e-4}


def ace(
    deltas: Sequence[torch.Tensor], epsilon: float = 1e-5, threshold: float = 0.3, rank: float = 0.3
) -> torch.Tensor:
    first = deltas[0]
    # An expert that left this matrix alone has no covariance, and so no say.
    energies = [energy for delta in deltas if (energy := float(delta.double().square().sum()))]
    if not energies:
        return torch.zeros_like(first)
    logs = list(map(math.log, energies))
    is_mixed = pvariance(logs) > threshold * fmean(logs) ** 2
    covariances = first.new_zeros(first.shape[1], first.shape[1], dtype=torch.float64)
    cross, plain, refined = first.new_zeros(3, *first.shape, dtype=torch.float64)
    ridge = 0.0
    for delta in (delta.double() for delta in deltas if delta.any()):
        centred = delta - delta.mean(dim=0)
        covariance = centred.T @ centred
        size = (float(covariance.trace()) or 1.0) if is_mixed else 1.0
        covariances += covariance.div_(size)
        cross.addmm_(centred, covariance).add_(centred, alpha=epsilon / size)
        ridge += epsilon / size
        if is_mixed:
            plain += delta
            refined.addmm_(delta, covariance)
    prior = covariances.mean(dim=0) / (fmean(energies) if is_mixed else 1)
    covariances.diagonal().add_(ridge)
    merged: torch.Tensor = torch.linalg.solve(covariances + prior, cross, left=False)
    if is_mixed:
        refined.addmm_(plain, covariances, alpha=-1 / len(energies)).add_(merged)
        left, singular, right = leading(refined, max(1, int(rank * min(first.shape))))
        merged += singular.mean().nan_to_num() * (left @ right)
    return merged.to(first.dtype)


class _Ace(MergeRule):
    def options_for(self, model_type: str) -> dict[str, Any]:
        return {"epsilon": _EPSILONS[model_type]} if model_type in _EPSILONS else {}


RULE = _Ace(ace, searched={"epsilon": (1e-5, 2e-4, 4e-2)}, copies=(16, 6))
