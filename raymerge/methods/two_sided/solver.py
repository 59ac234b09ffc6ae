"""Two-sided BMM as a solver, with the space that is searched around its solution."""

from collections.abc import Sequence

from raymerge.config.job import Job
from raymerge.methods.assembly.narrowing import narrows_layers
from raymerge.methods.lattice import Dimension, Point
from raymerge.methods.sizes import Sizes
from raymerge.methods.solver import Solver
from raymerge.methods.space import SCALE_STEPS, Space
from raymerge.methods.two_sided.forms import has_responses, moment_rank, response_bytes
from raymerge.methods.two_sided.params import TwoSidedParams

_DEFAULT_TRIALS = 24
_TWO_SIDED_SCALES = (0.85, 1.15)
_REACH = Dimension(0.7, 1.3, 30, adjustable=False)
_EMPHASIS = Dimension(-1.0, 1.0, 20, adjustable=False)


class TwoSidedSolver(Solver):
    @property
    def trials(self) -> int | None:
        return self._trials_or(_DEFAULT_TRIALS)

    def space(self) -> Space:
        plan = self.plan
        names = [each.name for each in plan.calibration_sets] if has_responses(plan) else []
        return TwoSidedSpace(plan.job, plan.layout.generates, plan.layout.depth, names)

    def given_change(self) -> TwoSidedParams:
        method = self.method
        emphasis = (method.emphasis.get(each.name, 0.0) for each in self.plan.calibration_sets)
        return TwoSidedParams(method.scale, method.reach, tuple(emphasis))

    def describe_statistics(self) -> str:
        rank = moment_rank(self.plan)
        form = f"compact moments of rank {rank}" if rank else "dense moments"
        return form if has_responses(self.plan) else f"{form}, and no search of emphasis"

    def shared_bytes(self, sizes: Sizes) -> float:
        whole = 4 * sizes.solved + response_bytes(self.plan)
        return whole / (2 if narrows_layers(sizes.layout, True) else 1)


class TwoSidedSpace(Space):
    """A scale and a reach for each block, and an emphasis for each of `teachers`."""

    def __init__(self, job: Job, generates: bool, depth: int, teachers: Sequence[str]) -> None:
        super().__init__(job, generates, depth)
        self._teachers = teachers
        scales = job.search.scale if "scale" in job.search.model_fields_set else _TWO_SIDED_SCALES
        for block in range(self._blocks):
            self.dimensions[f"scale.{block}"] = Dimension(*scales, SCALE_STEPS)
            self.dimensions[f"reach.{block}"] = _REACH
        self.dimensions |= {f"emphasis.{teacher}": _EMPHASIS for teacher in teachers}

    def change(self, point: Point) -> TwoSidedParams:
        emphasis = tuple(point[f"emphasis.{teacher}"] for teacher in self._teachers)
        return TwoSidedParams(self._grid(point, "scale"), self._grid(point, "reach"), emphasis)

    def _given(self) -> Point:
        method = self._method
        emphasis = {f"emphasis.{name}": method.emphasis.get(name, 0.0) for name in self._teachers}
        return (
            emphasis | self._by_block(method.scale, "scale") | self._by_block(method.reach, "reach")
        )
