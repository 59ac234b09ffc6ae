"""The best change of low rank for a matrix, by its entries or by its outputs on likely inputs."""

import torch

from raymerge.methods.linalg.spectra import leading

# The share of the Gram's trace that is spread over all directions, for inputs that it hasn't seen.
_DAMPING = 0.03


def truncated(
    delta: torch.Tensor, rank: int, gram: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the `B` and `A` that minimise `tr((U − BA) G (U − BA)ᵀ)`, or with no Gram the norm.

    `B` has the leading left vectors of `U L`, where `G = L Lᵀ`, and `A` is `Bᵀ U`.
    """
    weighed = delta
    if gram is not None and (trace := float(gram.trace())) > 0:
        damped = gram.double() / trace
        damped.diagonal().add_(_DAMPING / len(gram))
        weighed = delta @ torch.linalg.cholesky(damped).float()
    left = leading(weighed, min(rank, *delta.shape))[0]
    # PEFT and vLLM take one rank for all matrices.
    up = torch.nn.functional.pad(left, (0, rank - left.shape[1]))
    return up, up.T @ delta
