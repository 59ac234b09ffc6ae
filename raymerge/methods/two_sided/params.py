"""The hyperparameters of a model near the two-sided solution."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

from raymerge.config.values import Grid, grid_keys, grid_value
from raymerge.methods.assembly.candidate import Params, Setting
from raymerge.methods.two_sided.forms import moment_rank
from raymerge.models.layout.layers import Layer, Layout
from raymerge.tasks.plan import Plan


@dataclass(frozen=True)
class TwoSidedParams(Params):
    """Names `scale·(U_a + reach·(U − U_a) + Σ emphasis_t·D_t)`, where `U` is the solution."""

    uses_rounds: ClassVar[bool] = True
    scale: Grid
    reach: Grid
    #: One for each calibration set.
    emphasis: tuple[float, ...]

    def setting(self, anchor: Setting, layout: Layout, layer: Layer, name: str) -> Setting:
        role = layer.matrices[name].role
        if role is None or layer.index is None:
            # A pooler lies in no block, and takes the solution as it is.
            return replace(anchor, reach=1.0, emphasis=self.emphasis)
        scale, reach = (
            grid_value(grid, layer.index, layout.depth, role) for grid in (self.scale, self.reach)
        )
        return replace(anchor, scale=scale, reach=reach, emphasis=self.emphasis)

    def to_key(self) -> dict[str, Any]:
        return {"scale": self.scale, "reach": self.reach, "emphasis": self.emphasis}

    def to_recipe(self, plan: Plan, anchor: dict[str, Any]) -> dict[str, Any]:
        method, rank = plan.job.method, moment_rank(plan)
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
