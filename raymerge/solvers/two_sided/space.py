"""What a search varies around the two-sided solution, and in the polish that starts from it."""

from collections.abc import Collection, Sequence

from raymerge.config.job import Job
from raymerge.methods.lattice import Dimension, Point
from raymerge.methods.space import SCALE_STEPS, Space
from raymerge.solvers.two_sided.options import options_in
from raymerge.solvers.two_sided.params import TwoSidedParams
from raymerge.tasks.plan import Plan
from raymerge.training.tuning import Tuning

_TWO_SIDED_SCALES = (0.85, 1.15)
_REACH = Dimension(0.7, 1.3, 30, adjustable=False)
_EMPHASIS = Dimension(-1.0, 2.0, 30, adjustable=False)
# A multiple of the job's own value.
_FACTOR = Dimension(1 / 3, 3.0, 12, logarithmic=True, adjustable=False)


class TwoSidedSpace(Space):
    """A scale and a reach for each block, and an emphasis for each of `teachers`."""

    def __init__(self, job: Job, generates: bool, depth: int, teachers: Sequence[str]) -> None:
        super().__init__(job, generates, depth)
        self._method, self._teachers = options_in(job), teachers
        scales = job.search.scale if "scale" in job.search.model_fields_set else _TWO_SIDED_SCALES
        for block in range(self._blocks):
            self.dimensions[f"scale.{block}"] = Dimension(*scales, SCALE_STEPS)
            self.dimensions[f"reach.{block}"] = _REACH
        self.dimensions |= {f"emphasis.{teacher}": _EMPHASIS for teacher in teachers}

    def favouring(self, experts: Collection[str]) -> list[Point]:
        start, names = self.start(), [f"emphasis.{x}" for x in self._teachers if x in experts]
        return [start | {name: start[name] + more for name in names} for more in (1, 2)]

    def change(self, point: Point) -> TwoSidedParams:
        emphasis = tuple(point[f"emphasis.{teacher}"] for teacher in self._teachers)
        return TwoSidedParams(self._grid(point, "scale"), self._grid(point, "reach"), emphasis)

    def _given(self) -> Point:
        method = self._method
        emphasis = {f"emphasis.{name}": method.emphasis.get(name, 0.0) for name in self._teachers}
        return (
            emphasis | self._by_block(method.scale, "scale") | self._by_block(method.reach, "reach")
        )


class PolishSpace(TwoSidedSpace):
    """A polish's start, in one block unless the job sets more, its steps' size and its balance."""

    def __init__(self, plan: Plan, teachers: Sequence[str]) -> None:
        job, layout = plan.job, plan.layout
        search = job.search.with_defaults(blocks=job.search.blocks or 1)
        super().__init__(job.with_defaults(search=search), layout.generates, layout.depth, teachers)
        self._own = Tuning.of(plan.polish) if plan.polish else Tuning()
        self._factors = ["step_factor", *(f"balance.{teacher}" for teacher in teachers)]
        self.dimensions |= dict.fromkeys(self._factors, _FACTOR)

    def favouring(self, experts: Collection[str]) -> list[Point]:
        names = [f"balance.{teacher}" for teacher in self._teachers if teacher in experts]
        # More weight on every expert is no change.
        factors = (2, 3) if len(names) < len(self._teachers) else ()
        return [self.start() | dict.fromkeys(names, factor) for factor in factors]

    def tuning(self, point: Point) -> Tuning:
        own = self._own
        balance = {x: own.balance.get(x, 1) * point[f"balance.{x}"] for x in self._teachers}
        return Tuning(own.step_factor * point["step_factor"], balance)

    def _given(self) -> Point:
        return super()._given() | dict.fromkeys(self._factors, 1.0)
