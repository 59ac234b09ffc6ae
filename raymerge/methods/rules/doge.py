"""DOGE: a shared correction to the task vectors, trained without data (arXiv 2501.01230)."""

from collections.abc import Sequence

import torch

from raymerge.methods.linalg.spectra import leading, svd
from raymerge.methods.rules.magnitudes import Cutoffs
from raymerge.methods.rules.rule import MergeRule, RuleInputs, Survey
from raymerge.methods.rules.ties import is_among_largest
from raymerge.methods.sizes import Sizes
from raymerge.storage.store.artifacts import Store


def doge(
    deltas: Sequence[torch.Tensor],
    steps: int = 400,
    learning_rate: float = 1e-4,
    eta: float = 0.07,
    density: float = 0.3,
    shared: float = 1 / 6,
    cutoffs: Sequence[float] | None = None,
) -> torch.Tensor:
    """Merge by DOGE, which unlike the other rules holds every expert's matrix at once."""
    weights, terms = doge_terms(deltas, steps, learning_rate, eta, density, shared, cutoffs)
    return torch.einsum("t,rtc->rc", weights, terms)


def doge_terms(
    deltas: Sequence[torch.Tensor],
    steps: int,
    learning_rate: float,
    eta: float,
    density: float,
    shared: float,
    cutoffs: Sequence[float] | None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return each expert's coefficient, and the corrected task vectors by row and expert."""
    first = deltas[0]
    stacked = first.new_empty(len(first), len(deltas), first.shape[1])
    for expert, delta in enumerate(deltas):
        stacked[:, expert] = delta
    norms = torch.linalg.vector_norm(stacked, dim=(0, 2))
    weights = torch.where(norms > 0, eta / norms, 0)
    correction = _correction(stacked, weights, steps, learning_rate, shared)
    for expert, task_vector in enumerate(stacked.unbind(dim=1)):
        kept = is_among_largest(task_vector, density, cutoffs[expert] if cutoffs else None) & (
            task_vector != 0
        )
        task_vector.add_(correction).mul_(kept)
    return weights, stacked


def _correction(
    stacked: torch.Tensor, weights: torch.Tensor, steps: int, learning_rate: float, shared: float
) -> torch.Tensor:
    rows, count, columns = stacked.shape
    directions, total = min(rows, columns), float(weights.sum())
    correction = stacked.new_zeros(rows, columns)
    if not total:
        return correction
    lefts = [leading(delta, max(1, directions // count))[0] for delta in stacked.unbind(dim=1)]
    basis = svd(torch.cat(lefts, dim=1))[0][:, : int(shared * directions + 1e-9)].contiguous()
    merged = torch.einsum("t,rtc->rc", weights, stacked)
    # By row and expert, the inner product that the loss squares, before any correction.
    gaps = torch.einsum("rtc,rtc->rt", stacked, stacked) - torch.einsum(
        "rtc,rc->rt", stacked, merged
    )
    optimizer = torch.optim.Adam([correction], lr=learning_rate, fused=True)
    for _ in range(steps):
        errors = torch.baddbmm(gaps[:, None], correction[:, None], stacked.mT, alpha=-total)
        gradient = torch.bmm(errors.mul_(-2 * total), stacked)[:, 0]
        correction.grad = gradient.addmm_(basis, basis.T @ gradient, alpha=-1)
        optimizer.step()
    correction.grad = None
    return correction


class _Doge(MergeRule):
    def survey(self, inputs: RuleInputs, store: Store) -> Survey:
        return Cutoffs(inputs, store, inputs.anchor.density or self.defaults["density"])

    def memory(self, sizes: Sizes) -> tuple[float, float]:
        host, device = super().memory(sizes)
        return host, max(device, (self.copies[0] + len(sizes.plan.experts)) * sizes.matrix)


RULE = _Doge(doge, 1.0, (0.5, 1.0, 1.5, 2, 3, 4, 6, 8), {"eta": (0.07, 0.2)})
