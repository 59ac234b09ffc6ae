"""TSV-M: task singular vectors, made orthogonal across experts (arXiv 2412.00081)."""

from collections.abc import Sequence

import torch

from raymerge.on_demand import OnDemand

# Below this share of the largest singular value, a direction is rounding noise.
_NOISE = 1e-6


def tsv(deltas: Sequence[torch.Tensor]) -> torch.Tensor:
    rows, columns = deltas[0].shape
    if rows < columns:
        # LAPACK is several times faster on tall matrices.
        return tsv(OnDemand(torch.t, deltas)).T
    share = max(1, columns // len(deltas))
    lefts, values, rights = [], [], []
    for delta in deltas:
        left, singular, right = torch.linalg.svd(delta, full_matrices=False)
        # Arbitrary directions from an unchanged or low-rank expert would bend the others'.
        rank = min(share, int((singular > _NOISE * singular[0]).sum()))
        lefts.append(left[:, :rank].clone())
        values.append(singular[:rank])
        rights.append(right[:rank].clone())
    return _polar(torch.cat(lefts, dim=1)) * torch.cat(values) @ _polar(torch.cat(rights))


def _polar(matrix: torch.Tensor) -> torch.Tensor:
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    product: torch.Tensor = left @ right
    return product
