"""Two-sided BMM as a solver, with the space that is searched around its solution."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from raymerge.config.job import Job
from raymerge.config.values import as_grid
from raymerge.methods.assembly.anchors import AnchorBuilder
from raymerge.methods.assembly.candidate import Candidate
from raymerge.methods.assembly.narrowing import narrows_layers
from raymerge.methods.lattice import Dimension, Point
from raymerge.methods.sizes import Sizes
from raymerge.methods.space import SCALE_STEPS, Space
from raymerge.pipeline.solver import Solver, SolverCosts
from raymerge.pipeline.stages import DELIVERY, POLISH, SEARCH, SOLUTION, anchoring
from raymerge.pipeline.stages.stage import Stage
from raymerge.solvers.two_sided.forms import has_responses, moment_rank, response_bytes
from raymerge.solvers.two_sided.options import options_in
from raymerge.solvers.two_sided.params import TwoSidedParams
from raymerge.solvers.two_sided.stage import Rounds

_DEFAULT_TRIALS = 24
_TWO_SIDED_SCALES = (0.85, 1.15)
_REACH = Dimension(0.7, 1.3, 30, adjustable=False)
_EMPHASIS = Dimension(-1.0, 2.0, 30, adjustable=False)


class TwoSidedSolver(Solver):
    solves = True

    def stages(self) -> list[Stage | str]:
        # A polish that came after the trials could undo what they choose.
        tuning = [*POLISH, *SEARCH] if self._polishes_first else [*SEARCH, *POLISH]
        return [*anchoring(self.plan), Rounds(), *SOLUTION, *tuning, *DELIVERY]

    @property
    def _polishes_first(self) -> bool:
        return bool(self.plan.polish and self.plan.polish.first)

    @property
    def trials(self) -> int | None:
        return self._trials_or(_DEFAULT_TRIALS)

    def space(self, builder: AnchorBuilder | None = None, tried: Point | None = None) -> Space:
        plan = self.plan
        names = [each.name for each in plan.calibration_sets] if has_responses(plan) else []
        return TwoSidedSpace(plan.job, plan.layout.generates, plan.layout.depth, names)

    def default_change(self) -> TwoSidedParams:
        method = options_in(self.plan.job)
        emphasis = (method.emphasis.get(each.name, 0.0) for each in self.plan.calibration_sets)
        return TwoSidedParams(method.scale, method.reach, tuple(emphasis))

    def polish_start(self, winner: Candidate) -> Candidate | None:
        if not self._polishes_first:
            return winner
        unchanged = as_grid(1.0), as_grid(1.0), (0.0,) * len(self.plan.calibration_sets)
        return replace(winner, change=TwoSidedParams(*unchanged)) if winner.change else None

    def describe_statistics(self) -> str:
        rank = moment_rank(self.plan)
        return f"compact moments of rank {rank}" if rank else "dense moments"

    def costs(self, sizes: Sizes) -> SolverCosts:
        whole = 4 * sizes.solved * (1 + self._polishes_first) + response_bytes(self.plan)
        shared = whole / (2 if narrows_layers(sizes.layout, True) else 1)
        return SolverCosts(shared, disk=4 * sizes.solved, layer_host=sizes.layer_matrices)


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


SOLVER = TwoSidedSolver
