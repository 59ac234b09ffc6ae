"""Measures how fast a run's workers are, at its start and whenever they score rows."""

import math
import time
from dataclasses import dataclass, replace
from statistics import fmean

from raymerge.evaluation.grading import EvalRequest, ScoreRequest
from raymerge.methods.sizes import scoring_tokens, token_operations
from raymerge.pipeline.costs.rates import END_SECONDS, Rates
from raymerge.runtime.executor import Executor
from raymerge.runtime.sizing import Workers
from raymerge.runtime.worker import Work, Worker
from raymerge.tasks.plan import Plan

# As shares of the budget: the scoring that is timed at the start, and that which the pace follows.
_TIMED_SHARE, _RECENT_SHARE = 0.003, 0.01
_MOST_TIMED_SECONDS, _MOST_TIMED_WORKERS, _FIRST_ROWS = 20, 8, 4


@dataclass
class Pace:
    #: The whole budget.
    seconds: float
    #: What was measured at the start: a worker's rates and its `present_speed`, and how long the
    #: workers and their engines took to start. A generator's scoring rate is corrected later.
    first_rates: Rates
    first_speed: float
    start_seconds: float
    #: How many times as long as at the start any work takes now.
    slowness: float = 1

    @property
    def rates(self) -> Rates:
        first = self.first_rates
        scoring = first.scoring and first.scoring / self.slowness
        return Rates(first.float32 / self.slowness, first.model / self.slowness, scoring)

    @property
    def end_seconds(self) -> float:
        return END_SECONDS * self.slowness

    def note_scoring(self, plan: Plan, asked: EvalRequest, seconds: float) -> None:
        """Move the pace toward a call's, and the further the longer that call took.

        A generator's pace depends on how full its batches are, so it says nothing of other work.
        """
        if (rate := self.rates.scoring) and (usual := scoring_operations(plan, asked) / rate):
            weight = 1 - math.exp(-max(seconds, usual) / (_RECENT_SHARE * self.seconds))
            change, first = max(1 + weight * (seconds / usual - 1), 1e-3), self.first_rates
            if plan.layout.generates:
                self.first_rates = replace(first, scoring=rate * self.slowness / change)
            else:
                self.slowness *= change

    def note_speed(self, speed: float) -> None:
        """Move the pace a part of the way toward a worker's `present_speed`, which is noisy."""
        self.slowness += (self.first_speed / speed - self.slowness) / 3


def scoring_operations(plan: Plan, asked: EvalRequest) -> float:
    tasks = (task for task in plan.tasks if task.name in asked.rows)
    return token_operations(plan) * sum(scoring_tokens(x, asked.examples(x)) for x in tasks)


def measure_pace(executor: Executor, budget: float) -> Pace:
    """Start the workers and their engines, and time their products and their scoring."""
    seconds, started = min(_TIMED_SHARE * budget, _MOST_TIMED_SECONDS), time.monotonic()
    items = [seconds] * min(executor.concurrency(Work.ENGINE), _MOST_TIMED_WORKERS)
    measured, speeds = zip(*(x for _, x in executor.map(_measure, items, Work.ENGINE)), strict=True)
    scoring = [each.scoring for each in measured if each.scoring]
    float32, model = fmean(x.float32 for x in measured), fmean(x.model for x in measured)
    rates = Rates(float32, model, fmean(scoring) if scoring else None)
    return Pace(budget, rates, fmean(speeds), time.monotonic() - started)


def _measure(worker: Worker, least_seconds: float) -> tuple[Rates, float]:
    return _rates(worker, least_seconds), fmean(worker.settings.present_speed() for _ in range(4))


def _rates(worker: Worker, least_seconds: float) -> Rates:
    plan, settings = worker.plan, worker.settings
    gpus = settings.on_gpu * min(plan.job.resources.gpus or 1, 1)
    rates = Rates.measure(plan.layout, settings, Workers(1, 1, gpus))
    tasks = [task for task in plan.tasks_with("validation") if not task.stands_for]
    if not tasks:
        return rates
    task = max(tasks, key=lambda x: scoring_tokens(x, x.examples["validation"]))
    owner, count, rows = task.expert or plan.base, len(task.examples["validation"]), _FIRST_ROWS
    while True:
        spread = range(0, count, max(count // rows, 1))
        asked = EvalRequest("validation", {task.name: spread}, prompted_as=owner)
        seconds = worker.score(ScoreRequest(owner, asked)).costs["scoring_seconds"]
        # The first call only warms the engine up.
        if rows > _FIRST_ROWS and (seconds >= least_seconds or rows >= count):
            rate = scoring_operations(plan, asked) / max(seconds, 1e-9)
            return rates.with_scoring(rate, plan.layout.generates)
        rows *= 4
