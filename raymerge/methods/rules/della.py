"""DELLA: DARE that drops a row's smaller entries more often (Deep et al., arXiv 2406.11617)."""

from collections.abc import Sequence

import torch

from raymerge.methods.assembly.weighing import ByExpert, of_expert
from raymerge.methods.linalg.combining import Weights, combined
from raymerge.methods.rules.dare import dropped
from raymerge.methods.rules.rule import MergeRule
from raymerge.storage.lazy import LazySequence


def della(
    deltas: Sequence[torch.Tensor],
    seeds: Sequence[int],
    drop: ByExpert = 0.5,
    spread: ByExpert = 0.15,
    weights: Weights = None,
    elect: bool = True,
    combine: str = "mean",
    rescale: str = "entries",
) -> torch.Tensor:
    """Merge by DELLA. An entry's chance of being dropped is within `spread` of `drop`."""

    def thin(expert: int) -> torch.Tensor:
        delta, mean = deltas[expert], of_expert(drop, expert)
        # Narrowed where it must be, so that every entry has some chance of staying.
        reach = min(of_expert(spread, expert), mean, 0.99 * (1 - mean))
        rows = torch.atleast_1d(delta)
        ranks = rows.abs().argsort(stable=True).argsort().to(delta.dtype)
        # From 1 for a row's smallest entry to -1 for its largest.
        lateness = (rows.shape[-1] - 1 - 2 * ranks) / max(rows.shape[-1] - 1, 1)
        return dropped(delta, seeds[expert], (mean + reach * lateness).view_as(delta), rescale)

    return combined(LazySequence(thin, range(len(deltas))), weights, combine, elect)


RULE = MergeRule(
    della, 1.0, searched={"drop": (0.3, 0.5, 0.7)}, copies=(14, 0), by_expert=("drop", "spread")
)
