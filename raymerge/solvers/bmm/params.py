"""BMM's hyperparameters."""

import math
from dataclasses import dataclass, replace
from typing import Any

from raymerge.config.values import Grid, grid_keys, grid_value
from raymerge.methods.assembly.candidate import Params, Setting
from raymerge.models.layout.layers import Layer, Layout
from raymerge.solvers.bmm.correction import RidgeCorrection
from raymerge.solvers.bmm.factorisation import decomposes
from raymerge.solvers.bmm.options import options_in
from raymerge.tasks.plan import Plan


@dataclass(frozen=True)
class BmmParams(Params):
    ridge: Grid
    scale: Grid
    #: The share of activation Grams, when both kinds are there.
    mix: float

    def setting(
        self, anchor: Setting, layout: Layout, layer: Layer, name: str, is_polished: bool
    ) -> Setting:
        role = layer.matrices[name].role if name in layer.matrices else None
        if role is None or layer.index is None:
            # A pooler lies in no block, and keeps the anchor's value.
            return anchor
        ridge, scale = (
            grid_value(grid, layer.index, layout.depth, role) for grid in (self.ridge, self.scale)
        )
        solved = RidgeCorrection(ridge, self.mix) if math.isfinite(ridge) else None
        return replace(anchor, scale=scale, correction=solved)

    def to_key(self) -> dict[str, Any]:
        return {"ridge": self.ridge, "scale": self.scale, "mix": self.mix}

    def to_recipe(self, plan: Plan, anchor: dict[str, Any]) -> dict[str, Any]:
        statistics = options_in(plan.job).statistics
        return {
            "name": "bmm",
            "anchor": anchor,
            **({"statistics": statistics} if statistics else {}),
            **({"mix": self.mix} if statistics == "mixed" else {}),
            **({"factorisation": "eigen"} if decomposes(plan) else {}),
            "ridge": grid_keys(self.ridge),
            "scale": grid_keys(self.scale),
        }


@dataclass(frozen=True)
class PosteriorDraw(BmmParams):
    """BMM's solution, with the last MLP output matrix drawn from its posterior."""

    beta: float
    seed: int

    def setting(
        self, anchor: Setting, layout: Layout, layer: Layer, name: str, is_polished: bool
    ) -> Setting:
        mean = super().setting(anchor, layout, layer, name, is_polished)
        if name != layout.last_matrix or not isinstance(mean.correction, RidgeCorrection):
            return mean
        return replace(mean, correction=replace(mean.correction, draw=(self.beta, self.seed)))

    def to_key(self) -> dict[str, Any]:
        return super().to_key() | {"beta": self.beta, "seed": self.seed}
