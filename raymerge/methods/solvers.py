"""The solvers, by the job's `method.name`."""

from raymerge.methods.bmm.solver import BmmSolver
from raymerge.methods.solver import Solver
from raymerge.methods.two_sided.solver import TwoSidedSolver
from raymerge.methods.weight_search import WeightSolver
from raymerge.tasks.plan import Plan

SOLVERS: dict[str, type[Solver]] = {
    "bmm": BmmSolver,
    "two-sided": TwoSidedSolver,
}


def solver_of(plan: Plan) -> Solver:
    return SOLVERS.get(plan.job.method.name, WeightSolver)(plan)
