"""What the rounds have reached, and the blend of it with the anchor that a candidate takes."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from raymerge.config.method import Method
from raymerge.methods.assembly.narrowing import widened
from raymerge.methods.assembly.solution import (
    Correction,
    LayerInputs,
    Rows,
    Solution,
    TensorLoader,
    Update,
    Whitening,
)
from raymerge.models.layout.layers import Layer
from raymerge.solvers.two_sided.moments import Moment, weighted_mean
from raymerge.solvers.two_sided.rounds import Iterate, Round
from raymerge.solvers.two_sided.whitening import whiteners


@dataclass(frozen=True)
class RoundsSolution(Solution):
    iterate: Iterate
    last_round: Round
    #: Tells apart two computations of that round, which may differ by more than rounding.
    attempt: str | None
    #: How many rounds were run.
    count: int

    def key(self, others: list[str]) -> list[str]:
        return [self.last_round.path.key, *filter(None, [self.attempt]), *others]

    def arrays(self, inputs: LayerInputs) -> dict[Hashable, np.ndarray]:
        layer, iterate, found = inputs.layer, self.iterate, dict[Hashable, np.ndarray]()
        for name in layer.matrices:
            found["solution", name] = inputs.packed(iterate.delta(layer, name))
        for index, responses in enumerate(iterate.responses(layer)):
            found |= {("response", index, name): inputs.packed(x) for name, x in responses.items()}
        if iterate.path and layer.matrices:
            iterate.path.drop_copy(layer.name)
        return found

    def as_run(self, method: Method) -> Method:
        return method.with_defaults(rounds=self.count)

    def input_gram(self, layer: Layer, name: str, device: torch.device) -> torch.Tensor | None:
        key, is_dense = f"in/{layer.matrices[name].source}", self.last_round.rank is None
        moments = [
            Moment.from_parts(parts.__getitem__, key, is_dense)
            for each in self.last_round.moment_artifacts
            for names in [[x for x in each.names(layer.name) if f"{key}/" in x]]
            if (parts := {x: each.read(layer.name, x).to(device) for x in names})
        ]
        return weighted_mean(moments, [1.0] * len(moments)) if moments else None

    def whitening(self) -> Whitening:
        return Whitening(self.last_round.path.key, partial(whiteners, self.last_round))


@dataclass(frozen=True)
class Blend(Correction):
    """Goes `reach` of the way to the solution, and adds each teacher's response by its emphasis."""

    reach: float
    emphasis: tuple[float, ...]
    #: Whether the polished model takes the solution's place.
    is_polished: bool

    def fetch(self, loader: TensorLoader) -> Callable[[], Update]:
        name, solution = loader.name, None
        if self.reach and self.is_polished:
            solution = loader.bring(("polished", name), loader.arrays.polished[name])
        elif self.reach:
            solution = loader.solved("solution", name)
        responses = [
            (emphasis, loader.solved("response", index, name))
            for index, emphasis in enumerate(self.emphasis)
            if emphasis and ("response", index, name) in loader.arrays.solved
        ]
        shape = loader.arrays.base[name].shape

        def update(delta: torch.Tensor, rows: Rows) -> None:
            if solution is not None:
                delta.lerp_(widened(solution[rows]), self.reach)
            for emphasis, response in responses:
                if response.shape == shape:
                    delta.add_(widened(response[rows]), alpha=emphasis)
                else:
                    left, right = response[: shape[0]][rows], response[shape[0] :]
                    delta.addmm_(widened(left), widened(right).T, alpha=emphasis)

        return lambda: update
