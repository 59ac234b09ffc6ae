"""BMM's correction `R (G + λI)⁻¹` as one product for any ridge, from `G = QΛQᵀ`."""

import torch

from raymerge.methods.assembly.narrowing import unit_of
from raymerge.methods.linalg.factor_cache import ridge_too_small
from raymerge.storage.counts import count

# `RQ` is kept divided by `Λ` plus this, which gives it the size of a task vector.
_STORED_RIDGE = 1e-4


def decompose(gram: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return a Gram's eigenvalues and eigenvectors, in float32."""
    count("factorisations")
    # float32 would lose the small eigenvalues, on which the small ridges act.
    values, vectors = torch.linalg.eigh(gram.double())
    return values.float(), vectors.float().contiguous()


def rotated(residual: torch.Tensor, values: torch.Tensor, vectors: torch.Tensor) -> torch.Tensor:
    return (residual @ vectors).div_(values.clamp(min=0) + _STORED_RIDGE)


def correction(
    residual: torch.Tensor,
    values: torch.Tensor,
    vectors: torch.Tensor,
    ridge: float,
    noise: torch.Tensor | None = None,
) -> torch.Tensor:
    """Return the correction from a `rotated` residual. `noise` is white, for a posterior draw."""
    if values[0] + ridge <= 0:
        raise ridge_too_small(ridge)
    unit, shifted = unit_of(residual), values + ridge
    scaled = residual * ((values.clamp(min=0) + _STORED_RIDGE) / shifted)
    if noise is not None:
        scaled.addcmul_(noise.to(scaled), shifted.rsqrt(), value=1 / unit)
    # A GPU multiplies float16 some ten times faster, and still sums in float32.
    is_half = residual.dtype == vectors.dtype and vectors.device.type != "cpu" and noise is None
    dtype = vectors.dtype if is_half else torch.float32
    return (scaled.to(dtype) @ vectors.to(dtype).T).float().mul_(unit)
