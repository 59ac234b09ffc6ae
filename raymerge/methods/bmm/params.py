"""BMM's hyperparameters."""

from dataclasses import dataclass, replace
from typing import Any

from raymerge.config.values import Grid, grid_keys, grid_value
from raymerge.methods.assembly.candidate import Params, Setting
from raymerge.methods.bmm.factorisation import decomposes
from raymerge.models.layout.layers import Layer, Layout
from raymerge.tasks.plan import Plan


@dataclass(frozen=True)
class BmmParams(Params):
    ridge: Grid
    scale: Grid
    #: The share of activation Grams, when both kinds are there.
    mix: float

    def setting(self, anchor: Setting, layout: Layout, layer: Layer, name: str) -> Setting:
        role = layer.matrices[name].role
        if role is None or layer.index is None:
            # A pooler lies in no block, and keeps the anchor's value.
            return anchor
        ridge, scale = (
            grid_value(grid, layer.index, layout.depth, role) for grid in (self.ridge, self.scale)
        )
        return replace(anchor, ridge=ridge, scale=scale, mix=self.mix)

    def to_key(self) -> dict[str, Any]:
        return {"ridge": self.ridge, "scale": self.scale, "mix": self.mix}

    def to_recipe(self, plan: Plan, anchor: dict[str, Any]) -> dict[str, Any]:
        return {
            "name": "bmm",
            "anchor": anchor,
            **({"statistics": plan.statistics} if plan.statistics else {}),
            **({"mix": self.mix} if len(plan.gram_kinds) > 1 else {}),
            **({"factorisation": "eigen"} if decomposes(plan) else {}),
            "ridge": grid_keys(self.ridge),
            "scale": grid_keys(self.scale),
        }


@dataclass(frozen=True)
class PosteriorDraw(BmmParams):
    """BMM's solution, with the last MLP output matrix drawn from its posterior."""

    beta: float
    seed: int

    def setting(self, anchor: Setting, layout: Layout, layer: Layer, name: str) -> Setting:
        mean = super().setting(anchor, layout, layer, name)
        return replace(mean, draw=(self.beta, self.seed)) if name == layout.last_matrix else mean

    def to_key(self) -> dict[str, Any]:
        return super().to_key() | {"beta": self.beta, "seed": self.seed}
