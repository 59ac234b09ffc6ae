"""Plans the rest of a run again before each stage, from the pace that its workers have shown."""

import math
from collections import deque
from copy import copy
from dataclasses import replace

from raymerge.evaluation.grading import EvalRequest, joined
from raymerge.methods.sizes import Sizes
from raymerge.pipeline.context import Context, State
from raymerge.pipeline.costs.polish import polish_estimate
from raymerge.pipeline.costs.rates import stage_seconds
from raymerge.pipeline.solver import stages_of
from raymerge.pipeline.stages.stage import Stage, StageEstimate
from raymerge.runtime.budget import OutOfTime
from raymerge.runtime.worker import Work
from raymerge.searching.journal import Trial
from raymerge.searching.rungs import row_sets
from raymerge.tasks.plan import Plan

# The most of a budget that one model's test rows may take, once the machine has slowed down.
_MOST_TEST_SHARE = 0.07
_MOST_OPTIONAL_SHARE = 0.1
_RECENT_TRIALS = 4
#: Of the time that the polish and the trials have between them.
POLISH_SHARE = 0.6


def run_stage(context: Context, stage: Stage, state: State) -> State:
    """Run a stage. One that the run can do without is given up when the rest needs its time."""
    budget, cut = context.budget, stage.cut(context.plan)
    # Trials that were scored need their solution again, however long that takes.
    is_exempt = stage.paces_itself or budget.is_finishing or context.has_unreported_trials
    if not (cut and context.pace) or is_exempt:
        return stage.run(context, state)
    try:
        # Workers that are stopped in the middle of a call have to start again.
        with budget.reserving(_Reserve(context, stage).least, context.pace.start_seconds):
            return stage.run(context, state)
    except OutOfTime:
        budget.cuts.append(cut)
        budget.is_finishing = True
        return state


def spare_seconds(context: Context, stage: Stage) -> float:
    """Return the time that the later stages leave to this one, and to others that can give way."""
    if not context.pace:
        return math.inf
    return context.budget.seconds_left - _Reserve(context, stage).seconds()


def seconds_of(context: Context, estimate: StageEstimate, sizes: Sizes | None = None) -> float:
    assert context.pace
    pace = context.pace
    return pace.slowness * stage_seconds(sizes or sizes_of(context), pace.first_rates, estimate)


def sizes_of(context: Context, work: Work = Work.ENGINE) -> Sizes:
    return Sizes(context.plan, context.settings, context.executor.concurrency(work))


def test_share(context: Context, sizes: Sizes, seconds: float = math.inf) -> float:
    """Return the share of the test rows that one model has time for, at the present pace."""
    if not context.pace:
        return 1
    needed = seconds_of(
        context, StageEstimate(scoring_operations=sizes.split_operations["test"]), sizes
    )
    return min(min(_MOST_TEST_SHARE * context.pace.seconds, seconds) / (needed or 1e-9), 1)


class _Reserve:
    """The time that the stages after one need, less those that take only what is left."""

    def __init__(self, context: Context, stage: Stage) -> None:
        self._context, self._sizes, stages = context, sizes_of(context), stages_of(context.plan)
        self._later = stages[[each.id for each in stages].index(stage.id) + 1 :]

    def seconds(self) -> float:
        """Count the optional scores too, which can give way if the machine slows at the end."""
        assert self._context.pace
        needed, optional = self._parts(self._context.plan)
        return needed + min(optional, _MOST_OPTIONAL_SHARE * self._context.pace.seconds)

    def least(self) -> float:
        """Count only what a run with no polish needs."""
        return self._parts(replace(self._context.plan, polish=None))[0]

    def _parts(self, plan: Plan) -> tuple[float, float]:
        context, sizes, whole = self._context, copy(self._sizes), self._sizes.split_operations
        sizes.split_operations = whole | {"test": whole["test"] * test_share(context, self._sizes)}
        later = [x.estimate(sizes) for x in self._later if x.applies(plan) and not x.cut(plan)]
        needed = sum(seconds_of(context, replace(x, optional_operations=0), sizes) for x in later)
        optional = StageEstimate(optional_operations=sum(x.optional_operations for x in later))
        assert context.pace
        return context.pace.end_seconds + needed, seconds_of(context, optional, sizes)


class TrialDeadline:
    """Follows the pace of the trials, and says when no more should start."""

    def __init__(self, context: Context, stage: Stage) -> None:
        self._context, self._later = context, _Reserve(context, stage)
        self._rungs = row_sets(context.plan, "validation")
        self._recent: deque[float] = deque(maxlen=_RECENT_TRIALS)
        self._last_end = context.budget.elapsed
        self._reserve = self._later.seconds() if context.pace else -math.inf
        self._for_polish = 0.0
        if context.pace and (polish := context.plan.polish) and not polish.first:
            # Short polishes are run for the full one's sake, so that takes all of its share.
            planned = seconds_of(context, polish_estimate(sizes_of(context)))
            share = POLISH_SHARE * max(self.seconds_left, 0)
            self._for_polish = share if polish.tune else min(share, planned)

    def note_end(self, trial: Trial) -> None:
        if pace := self._context.pace:
            costs, now = trial.costs, self._context.budget.elapsed
            own = sum(cost for name, cost in costs.items() if name.endswith("_seconds"))
            self._recent.append(max(own, now - self._last_end))
            self._last_end = now
            asked = EvalRequest("validation", joined(self._rungs[: len(trial.rungs)]))
            pace.note_scoring(self._context.plan, asked, costs.get("scoring_seconds", 0))
            self._reserve = self._later.seconds()

    @property
    def seconds_left(self) -> float:
        return self._context.budget.seconds_left - self._reserve - self._for_polish

    def is_near(self) -> bool:
        """Whether another trial might leave too little time for finishing."""
        # Few trials are as long as the longest, and the polish can give way to one that is.
        return self.seconds_left < max(max(self._recent, default=0) - self._for_polish / 2, 0)
