"""The inverse roots of a round's mean moments, which whiten the polish's steps."""

from collections.abc import Sequence

import torch

from raymerge.methods.two_sided.moments import Moment, weighted_mean
from raymerge.methods.two_sided.rounds import Round
from raymerge.training.whitened_descent import Sides

_POWER, _DAMPING = 0.5, 0.1


def whiteners(measured: Round) -> dict[str, Sides]:
    """Return the matrices to the left and right of each weight's gradient, as it is stored."""
    settings, sides = measured.distillation.settings, {}
    # A direction needs no more precision than the gradient that it is made from.
    dtype = torch.bfloat16 if settings.is_reduced else torch.float32
    for layer in measured.layers:
        moments = measured.read_moments(layer)
        roots: dict[str, torch.Tensor] = {}
        for name, matrix in layer.matrices.items():
            pair = f"out/{name}", f"in/{matrix.source}"
            if users := [moment for moment in moments if f"out/{name}/diagonal" in moment]:
                for key in set(pair) - roots.keys():
                    parts = [Moment.from_parts(user, key) for user in users]
                    roots[key] = _inverse_root(parts, settings.device).to(dtype)
                left, right = pair[:: -1 if matrix.transposed else 1]
                sides[name] = roots[left], roots[right]
    return sides


def _inverse_root(moments: Sequence[Moment], device: torch.device) -> torch.Tensor:
    mean = weighted_mean(moments, [1.0] * len(moments)).to(device)
    values, vectors = torch.linalg.eigh(mean)
    powers = (values.clamp(min=0) + _DAMPING / len(mean)) ** -_POWER
    root: torch.Tensor = vectors * powers @ vectors.T
    return root
