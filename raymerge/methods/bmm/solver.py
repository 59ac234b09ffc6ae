"""BMM as a solver, with the paper's search space."""

import math

from raymerge.config.job import Job
from raymerge.config.paper import paper_protocol
from raymerge.config.values import ROLES, grid_value
from raymerge.methods.bmm.params import BmmParams
from raymerge.methods.lattice import Dimension, Point
from raymerge.methods.sizes import Sizes
from raymerge.methods.solver import Solver
from raymerge.methods.space import SCALE_STEPS, Space

# Ridges lie on a lattice, or no two trials would ever share a Cholesky factor.
_RIDGES_PER_DECADE = 4
_MIX = Dimension(0.0, 1.0, 10, adjustable=False)


class BmmSolver(Solver):
    @property
    def trials(self) -> int | None:
        return self._trials_or(paper_protocol(self.plan.layout.generates).trials)

    def space(self) -> Space:
        return BmmSpace(self.plan.job, self.plan.layout.generates, self.plan.layout.depth)

    def given_change(self) -> BmmParams | None:
        method = self.method
        is_anchor = not method.solves and all(set(block) == {1} for block in method.scale)
        return None if is_anchor else BmmParams(method.ridge, method.scale, method.mix)

    def shared_bytes(self, sizes: Sizes) -> float:
        return sizes.sums


def searched_ridges(job: Job, generates: bool) -> tuple[float, float]:
    return job.search.ridge or paper_protocol(generates).ridge_range


class BmmSpace(Space):
    """The paper's: four ridges and a scale for each block of layers."""

    def __init__(self, job: Job, generates: bool, depth: int) -> None:
        super().__init__(job, generates, depth)
        low, high = searched_ridges(job, generates)
        ridge_steps = max(1, round(_RIDGES_PER_DECADE * math.log10(high / low)))
        for block in range(self._blocks):
            for role in ROLES:
                self.dimensions[f"ridge.{block}.{role}"] = Dimension(low, high, ridge_steps, True)
            self.dimensions[f"scale.{block}"] = Dimension(*job.search.scale, SCALE_STEPS)
        if job.method.statistics == "mixed":
            self.dimensions["mix"] = _MIX

    def change(self, point: Point) -> BmmParams:
        ridge = tuple(
            tuple(point[f"ridge.{block}.{role}"] for role in ROLES) for block in range(self._blocks)
        )
        return BmmParams(ridge, self._grid(point, "scale"), point.get("mix", self._method.mix))

    def _given(self) -> Point:
        ridges = {
            f"ridge.{block}.{role}": grid_value(self._method.ridge, block, self._blocks, role)
            for block in range(self._blocks)
            for role in ROLES
        }
        return ridges | self._by_block(self._method.scale, "scale") | {"mix": self._method.mix}
