"""The inverse roots of a round's mean moments, which whiten the polish's steps."""

from collections.abc import Callable, Sequence
from functools import partial

import torch

from raymerge.models.layout.layers import Layer
from raymerge.solvers.two_sided.moments import Moment, weighted_mean
from raymerge.solvers.two_sided.rounds import Round
from raymerge.storage.lazy import LazySequence
from raymerge.storage.store.artifacts import Artifact
from raymerge.training.whitened_descent import Sides

_POWER, _DAMPING = 0.5, 0.1


def whiteners(measured: Round) -> dict[str, Callable[[], Sides]]:
    """Return a function for each weight, giving the matrices to the left and right of its gradient.

    A worker calls only those of the weights that it steps.
    """
    settings, is_dense = measured.distillation.settings, measured.rank is None
    device = settings.device
    # A direction needs no more precision than the gradient that it is made from.
    dtype = torch.bfloat16 if settings.mixes_precision else torch.float32
    # The weights that read one input follow each other.
    latest: dict[str, torch.Tensor] = {}

    def root(layer: str, users: Sequence[Artifact], key: str) -> torch.Tensor:
        def moment(user: Artifact) -> Moment:
            return Moment.from_parts(lambda x: user.read(layer, x).to(device), key, is_dense)

        return _inverse_root(LazySequence(moment, users)).to(dtype)

    def sides(layer: Layer, users: Sequence[Artifact], name: str) -> Sides:
        nonlocal latest
        matrix = layer.matrices[name]
        keys = f"out/{name}", f"in/{matrix.source}"
        latest = {k: latest[k] if k in latest else root(layer.name, users, k) for k in keys}
        left, right = keys[:: -1 if matrix.transposed else 1]
        return latest[left], latest[right]

    found: dict[str, Callable[[], Sides]] = {}
    for layer in measured.layers:
        held = {artifact: artifact.names(layer.name) for artifact in measured.moment_artifacts}
        for name in layer.matrices:
            if users := [x for x, names in held.items() if f"out/{name}/diagonal" in names]:
                found[name] = partial(sides, layer, users, name)
    return found


def _inverse_root(moments: Sequence[Moment]) -> torch.Tensor:
    mean = weighted_mean(moments, [1.0] * len(moments))
    values, vectors = torch.linalg.eigh(mean)
    powers = (values.clamp(min=0) + _DAMPING / len(mean)) ** -_POWER
    root: torch.Tensor = vectors * powers @ vectors.T
    return root
