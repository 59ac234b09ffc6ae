"""The interface of a solver, which improves on the anchor. As it stands, it is a plain merge."""

from raymerge.methods.assembly.anchors import AnchorBuilder
from raymerge.methods.assembly.candidate import Params
from raymerge.methods.lattice import Point
from raymerge.methods.sizes import Sizes
from raymerge.methods.space import Space
from raymerge.tasks.plan import Plan


class Solver:
    def __init__(self, plan: Plan) -> None:
        self.plan, self.method = plan, plan.job.method

    @property
    def trials(self) -> int | None:
        """The number of trials to run, or None if only time limits them."""
        return 0

    def space(self, builder: AnchorBuilder | None = None, tried: Point | None = None) -> Space:
        """Return what trials vary, given the chosen anchor's builder and an earlier trial."""
        return Space(self.plan.job, self.plan.layout.generates, self.plan.layout.depth)

    def given_change(self) -> Params | None:
        """Return what the job's `method` does to the anchor, with no search."""
        return None

    def describe_statistics(self) -> str:
        return self.plan.statistics or "none"

    def shared_bytes(self, sizes: Sizes) -> float:
        """Count what it adds to the base and the anchor in the layers that trials share."""
        return 0

    def _trials_or(self, default: int) -> int | None:
        search = self.plan.job.search
        return (None if search.time else default) if search.trials is None else search.trials
