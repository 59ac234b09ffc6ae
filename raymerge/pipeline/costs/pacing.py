"""How much of a run's budget a stage may take, by the pace that the run has shown."""

from raymerge.methods.sizes import Sizes
from raymerge.pipeline.context import Context
from raymerge.pipeline.costs.rates import END_SECONDS, Rates, stage_seconds
from raymerge.pipeline.stages import stages_of
from raymerge.pipeline.stages.stage import Stage, StageEstimate
from raymerge.searching.journal import Trial


def seconds_of(context: Context, estimate: StageEstimate) -> float:
    rates = Rates.measure(context.plan.layout, context.settings, context.executor.workers)
    return stage_seconds(_sizes(context), rates.with_scoring(context.budget.scoring_rate), estimate)


def seconds_after(context: Context, stage: Stage) -> float:
    """Return what the stages after this one need. Trials take what is left, and so need none."""
    if not context.budget.is_limited:
        return 0
    stages, sizes = stages_of(context.plan), _sizes(context)
    later = (each for each in stages[stages.index(stage) + 1 :] if each.id != "trials")
    return END_SECONDS + sum(seconds_of(context, each.estimate(sizes)) for each in later)


class TrialDeadline:
    def __init__(self, context: Context, stage: Stage) -> None:
        self._budget, self._reserve = context.budget, seconds_after(context, stage)
        self._longest, self._last_end = 0.0, context.budget.elapsed

    def note_end(self, trial: Trial) -> None:
        own = sum(cost for name, cost in trial.costs.items() if name.endswith("_seconds"))
        now = self._budget.elapsed
        self._longest, self._last_end = max(self._longest, own, now - self._last_end), now

    def is_near(self) -> bool:
        """Whether another trial might leave too little time for finishing."""
        return self._budget.seconds_left < self._reserve + self._longest


def _sizes(context: Context) -> Sizes:
    return Sizes(context.plan, context.settings, context.executor.workers.count)
