"""The interface of a solver, which is all that the pipeline knows of the job's method."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from raymerge.config.solvers import solver_module
from raymerge.methods.assembly.anchors import AnchorBuilder
from raymerge.methods.assembly.candidate import Candidate, Params
from raymerge.methods.lattice import Point
from raymerge.methods.sizes import Sizes
from raymerge.methods.space import Space
from raymerge.pipeline.stages import DELIVERY, POLISH, SEARCH, SOLUTION, anchoring, stage_named
from raymerge.tasks.plan import Plan

if TYPE_CHECKING:
    from raymerge.pipeline.stages.stage import Stage


@dataclass(frozen=True)
class SolverCosts:
    """What a solver's arrays add to the bytes and the operations of a plain merge."""

    #: To the layers that trials share, and to what is read from disk for those.
    shared: float = 0
    disk: float = 0
    #: To making the layers: the bytes that one takes, and the operations of all.
    layer_host: float = 0
    layer_device: float = 0
    layer_operations: float = 0
    layer_eigen_operations: float = 0
    #: To assembling a tensor: its least work space, the bytes that stay, and those uploaded.
    work: float = 0
    kept: float = 0
    fetched: float = 0
    #: To each trial.
    trial_operations: float = 0


class Solver:
    """Leaves the anchor as it is. A subclass adds stages that leave a `Solution` in the state."""

    #: Whether `default_change` needs a `Solution`.
    solves = False

    def __init__(self, plan: Plan) -> None:
        self.plan = plan

    def stages(self) -> "list[Stage | str]":
        """List the run's stages in order. A string names a module of `pipeline/stages/`."""
        return [*anchoring(self.plan), *SOLUTION, *SEARCH, *POLISH, *DELIVERY]

    @property
    def trials(self) -> int | None:
        """The number of trials to run, or None if only time limits them."""
        return 0

    def space(self, builder: AnchorBuilder | None = None, tried: Point | None = None) -> Space:
        """Return what trials vary, given the chosen anchor's builder and an earlier trial."""
        return Space(self.plan.job, self.plan.layout.generates, self.plan.layout.depth)

    def default_change(self) -> Params | None:
        """Return what the job's `method` does to the anchor, with no search."""
        return None

    def polish_start(self, winner: Candidate, is_solved: bool) -> Candidate | None:
        """Return the model that the polish trains from, or None to skip the polish."""
        return winner

    def describe_statistics(self) -> str:
        return "none"

    def costs(self, sizes: Sizes) -> SolverCosts:
        return SolverCosts()

    def _trials_or(self, default: int) -> int | None:
        search = self.plan.job.search
        return (None if search.time else default) if search.trials is None else search.trials


def solver_of(plan: Plan) -> Solver:
    solver: type[Solver] = solver_module(plan.job.method.name, "solver").SOLVER
    return solver(plan)


def stages_of(plan: Plan) -> "list[Stage]":
    """Return the stages that apply to a plan. `eval` is sized as a merge."""
    stages = (stage_named(x) if isinstance(x, str) else x for x in solver_of(plan).stages())
    return [stage for stage in stages if stage.applies(plan)]
