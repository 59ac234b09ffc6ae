"""The hyperparameters of a model near the two-sided solution."""

from dataclasses import dataclass, replace
from typing import Any

from raymerge.config.values import Grid, grid_keys, grid_value
from raymerge.methods.assembly.candidate import Params, Setting
from raymerge.models.layout.layers import Layer, Layout
from raymerge.solvers.two_sided.forms import moment_rank
from raymerge.solvers.two_sided.options import options_in
from raymerge.solvers.two_sided.solution import Blend
from raymerge.tasks.plan import Plan


@dataclass(frozen=True)
class TwoSidedParams(Params):
    """Names `scale·(U_a + reach·(U − U_a) + Σ emphasis_t·D_t)`, where `U` is the solution."""

    scale: Grid
    reach: Grid
    #: One for each calibration set.
    emphasis: tuple[float, ...]

    def setting(
        self, anchor: Setting, layout: Layout, layer: Layer, name: str, is_polished: bool
    ) -> Setting:
        if name not in layer.matrices:
            return replace(anchor, correction=Blend(1.0, (), True)) if is_polished else anchor
        # A pooler lies in no block, and takes the solution as it is.
        scale = reach = 1.0
        if (role := layer.matrices[name].role) and layer.index is not None:
            scale, reach = (
                grid_value(grid, layer.index, layout.depth, role)
                for grid in (self.scale, self.reach)
            )
        blend = Blend(reach, self.emphasis, is_polished) if reach or any(self.emphasis) else None
        return replace(anchor, scale=scale, correction=blend)

    def to_key(self) -> dict[str, Any]:
        return {"scale": self.scale, "reach": self.reach, "emphasis": self.emphasis}

    def to_recipe(self, plan: Plan, anchor: dict[str, Any]) -> dict[str, Any]:
        method, rank = options_in(plan.job), moment_rank(plan)
        # Any emphasis at all costs a copy of the linear weights for each expert.
        names = [each.name for each in plan.calibration_sets] if any(self.emphasis) else []
        return {
            "name": "two-sided",
            "anchor": anchor,
            "rounds": method.rounds,
            **({"moments": "compact", "rank": rank} if rank else {"moments": "dense"}),
            "ridge": grid_keys(method.ridge),
            "scale": grid_keys(self.scale),
            "reach": grid_keys(self.reach),
            "emphasis": dict(zip(names, self.emphasis, strict=False)),
        }
