"""Two-sided BMM as a solver: its stages, its trials and its costs."""

from dataclasses import replace

from raymerge.config.values import as_grid
from raymerge.methods.assembly.anchors import AnchorBuilder
from raymerge.methods.assembly.candidate import Candidate
from raymerge.methods.assembly.narrowing import narrows_layers
from raymerge.methods.lattice import Point
from raymerge.methods.sizes import Sizes
from raymerge.methods.space import Space
from raymerge.pipeline.solver import Solver, SolverCosts
from raymerge.pipeline.stages import DELIVERY, POLISH, SEARCH, SOLUTION, TUNED_POLISH, anchoring
from raymerge.pipeline.stages.stage import Stage
from raymerge.solvers.two_sided.forms import has_responses, moment_rank, response_bytes
from raymerge.solvers.two_sided.options import options_in
from raymerge.solvers.two_sided.params import TwoSidedParams
from raymerge.solvers.two_sided.space import PolishSpace, TwoSidedSpace
from raymerge.solvers.two_sided.stage import Rounds

_DEFAULT_TRIALS = 24


class TwoSidedSolver(Solver):
    solves = True

    def stages(self) -> list[Stage | str]:
        # A polish that came after the trials could undo what they choose.
        tuning = [*POLISH, *SEARCH] if self._polishes_first else [*SEARCH, *POLISH]
        tuning = TUNED_POLISH if self._tunes_polish else tuning
        return [*anchoring(self.plan), Rounds(), *SOLUTION, *tuning, *DELIVERY]

    @property
    def _tunes_polish(self) -> bool:
        return bool(self.plan.polish and self.plan.polish.tune and self.plan.command == "search")

    @property
    def _polishes_first(self) -> bool:
        return bool(self.plan.polish and self.plan.polish.first)

    @property
    def trials(self) -> int | None:
        return self._trials_or(_DEFAULT_TRIALS)

    def space(self, builder: AnchorBuilder | None = None, tried: Point | None = None) -> Space:
        plan = self.plan
        names = [each.name for each in plan.calibration_sets] if has_responses(plan) else []
        if self._tunes_polish:
            return PolishSpace(plan, names)
        return TwoSidedSpace(plan.job, plan.layout.generates, plan.layout.depth, names)

    def default_change(self) -> TwoSidedParams:
        method = options_in(self.plan.job)
        emphasis = (method.emphasis.get(each.name, 0.0) for each in self.plan.calibration_sets)
        return TwoSidedParams(method.scale, method.reach, tuple(emphasis))

    def polish_start(self, winner: Candidate, is_solved: bool) -> Candidate | None:
        if not self._polishes_first:
            # Even if the anchor scores higher, since only the solution's steps are whitened.
            is_passed_over = is_solved and not winner.change
            return replace(winner, change=self.default_change()) if is_passed_over else winner
        unchanged = as_grid(1.0), as_grid(1.0), (0.0,) * len(self.plan.calibration_sets)
        return replace(winner, change=TwoSidedParams(*unchanged)) if winner.change else None

    def describe_statistics(self) -> str:
        rank = moment_rank(self.plan)
        return f"compact moments of rank {rank}" if rank else "dense moments"

    def costs(self, sizes: Sizes) -> SolverCosts:
        whole = 4 * sizes.solved * (1 + self._polishes_first) + response_bytes(self.plan)
        shared = whole / (2 if narrows_layers(sizes.layout, True) else 1)
        return SolverCosts(shared, disk=4 * sizes.solved, layer_host=sizes.layer_matrices)


SOLVER = TwoSidedSolver
