"""BMM as a solver, with the paper's search space."""

from raymerge.config.job import Job
from raymerge.config.paper import paper_protocol
from raymerge.config.values import ROLES, grid_value
from raymerge.methods.assembly.anchors import AnchorBuilder
from raymerge.methods.assembly.narrowing import narrows_layers
from raymerge.methods.bmm.factorisation import decomposes, ridge_lattice
from raymerge.methods.bmm.params import BmmParams
from raymerge.methods.lattice import Dimension, Point
from raymerge.methods.sizes import Sizes
from raymerge.methods.solver import Solver
from raymerge.methods.space import SCALE_STEPS, Space

_MIX = Dimension(0.0, 1.0, 10, adjustable=False)


class BmmSolver(Solver):
    @property
    def trials(self) -> int | None:
        return self._trials_or(paper_protocol(self.plan.layout.generates).trials)

    def space(self, builder: AnchorBuilder | None = None, tried: Point | None = None) -> Space:
        return BmmSpace(self.plan.job, self.plan.layout.generates, self.plan.layout.depth)

    def given_change(self) -> BmmParams | None:
        method = self.method
        is_anchor = not method.solves and all(set(block) == {1} for block in method.scale)
        return None if is_anchor else BmmParams(method.ridge, method.scale, method.mix)

    def shared_bytes(self, sizes: Sizes) -> float:
        is_half = narrows_layers(sizes.layout, True) and decomposes(self.plan)
        return sizes.sums / (2 if is_half else 1)


class BmmSpace(Space):
    """The paper's: four ridges and a scale for each block of layers."""

    def __init__(self, job: Job, generates: bool, depth: int) -> None:
        super().__init__(job, generates, depth)
        for block in range(self._blocks):
            for role in ROLES:
                self.dimensions[f"ridge.{block}.{role}"] = ridge_lattice(job, generates)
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
