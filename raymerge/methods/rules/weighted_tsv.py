"""TSV in which each expert counts by the size of its change, so that a broad one stays whole."""

from collections.abc import Sequence

import torch

from raymerge.methods.linalg.spectra import leading, polar
from raymerge.methods.rules.rule import MergeRule
from raymerge.methods.rules.tsv import share_of_directions


def weighted_tsv(deltas: Sequence[torch.Tensor], rank: float | None = None) -> torch.Tensor:
    """Merge by TSV with weighted polar factors, and add the weighted mean of what it cuts off.

    An expert's weight is the square of its change's norm. An expert that alone changed the matrix
    keeps all of that change.
    """
    lefts, values, rights, squares, cut = [], [], [], [], torch.zeros(())
    for delta in deltas:
        left, singular, right = leading(delta, share_of_directions(delta, rank, len(deltas)))
        squares.append(square := delta.square().sum())
        cut = cut + square * delta.addmm(left * singular, right, alpha=-1)
        # Where two experts' directions overlap, those of the smaller change give way.
        lefts.append(left * square.sqrt())
        rights.append(right * square.sqrt())
        values.append(singular)
    if not (total := sum(squares)):
        return cut
    joined = polar(torch.cat(lefts, dim=1)) * torch.cat(values) @ polar(torch.cat(rights))
    return joined.add_(cut / total)


RULE = MergeRule(weighted_tsv, others_by_change=True, decompositions=lambda experts: experts + 2)
