"""Makes the distiller that a job asks for."""

from raymerge.methods.assembly.candidate import Candidate
from raymerge.methods.assembly.solution import Whitening
from raymerge.pipeline.context import Context, State
from raymerge.training.distiller import Distiller, polish_rank
from raymerge.training.divergence import Divergence
from raymerge.training.schedule import Schedule
from raymerge.training.trained_parameters import LowRankChanges, WholeWeights
from raymerge.training.tuning import Tuning


def whitening_for(state: State, start: Candidate) -> Whitening | None:
    # The anchor's recipe has no solution, and so nothing to whiten the steps with.
    return state.solution.whitening() if start.change and state.solution else None


def distiller_of(
    context: Context, whitening: Whitening | None, steps: int, keeps_best: bool
) -> Distiller:
    plan, asked = context.plan, context.plan.polish
    assert asked
    rank, seed = polish_rank(plan), plan.job.search.seed
    whole = WholeWeights(whitening.whiteners) if whitening else WholeWeights()
    return Distiller(
        context.distillation,
        Schedule(steps, tuple((asked.replanned or {}).items()), asked.stop_at),
        LowRankChanges(rank, seed) if rank else whole,
        asked.learning_rate,
        seed,
        asked.rate_factor,
        keeps_best,
        Tuning.of(asked),
        Divergence(asked.temperature),
    )
