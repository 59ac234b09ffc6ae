"""Fitting a run's rows, rounds and steps to its budget, before it starts."""

import math
from bisect import bisect
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import cycle, islice
from typing import Any, TypeVar

from raymerge.config.job import Job, RowLimits
from raymerge.config.tasks import SPLITS, Split
from raymerge.config.units import duration
from raymerge.errors import RaymergeError
from raymerge.methods.sizes import Sizes, scoring_tokens
from raymerge.methods.solvers import solver_of
from raymerge.models.device import DeviceSettings
from raymerge.pipeline.costs.rates import END_SECONDS, Rates, stage_seconds
from raymerge.pipeline.stages import stages_of
from raymerge.pipeline.stages.stage import StageEstimate, with_job
from raymerge.runtime.sizing import Workers
from raymerge.tasks.example import Example
from raymerge.tasks.plan import Plan
from raymerge.tasks.task import Task
from raymerge.training.distiller import polish_steps

Row = TypeVar("Row")
# As multiples of the default's calibration rows and steps.
_LEVELS = (8, 6, 4, 3, 2, 1.5, 1, 0.7, 0.5, 0.35, 0.25, 0.18, 0.125, 0.06, 0.03)
# The most of a budget for one model's scoring. Several models are scored on each split.
_SCORING_SHARE = 0.05
# With no trials to choose among, validation rows gain less than the polish would from their time.
_SHARE_WITH_NO_TRIALS = 0.025
_MIN_ROWS, _MIN_STEPS, _MIN_TRIALS = 16, 4, 8
_MAX_TRIALS_FACTOR = 8
#: The most rows of a split that are read to plan a budget.
SAMPLED_ROWS = 2048
# The next start is timed anew, and should fit too.
_MARGIN = 1.15
_SKIPPED_WHEN_SHORT = ("teacher_outputs", "rounds", "polish", "trials")


@dataclass(frozen=True)
class Allowance:
    """What a budget has chosen. The journal keeps it, so that a resume makes the same model."""

    rows: dict[str, int | None]
    rounds: int
    steps: int
    #: Whether there is time only for the anchor.
    is_short: bool = False

    def describe(self, plan: Plan) -> str:
        rows = ", ".join(f"{limit or 'all'} {use}" for use, limit in self.rows.items())
        if self.is_short:
            return f"There is time only for the anchor. A task's rows: {rows}."
        parts = [
            f"At most {self.rounds} round{'s' * (self.rounds > 1)}."
        ] * plan.job.method.is_two_sided
        parts += [f"About {self.steps} steps of the polish."] * bool(plan.polish)
        return " ".join([f"A task's rows: {rows}.", *parts])

    def limit_rows(self, job: Job) -> Job:
        return job.model_copy(update={"rows": RowLimits.model_validate(self.rows)})

    def apply(self, plan: Plan) -> Plan:
        """Return a plan that was read with these rows, with these rounds and steps."""
        job, polish = plan.job, plan.polish
        job = job.with_defaults(method=job.method.with_defaults(rounds=self.rounds))
        if job.budget and job.search.trials is None and (usual := solver_of(plan).trials):
            job = job.with_defaults(
                search=job.search.with_defaults(trials=_MAX_TRIALS_FACTOR * usual)
            )
        return replace(plan, job=job, polish=polish and polish.with_defaults(steps=self.steps))


@dataclass(frozen=True)
class Forecast:
    plan: Plan
    settings: DeviceSettings
    workers: Workers
    #: The seconds that pass before the first stage.
    start: float

    def seconds(self, plan: Plan) -> dict[str, float]:
        """Return each stage's seconds, by its id."""
        sizes, found = Sizes(plan, self.settings, self.workers.count), dict[str, float]()
        for stage in stages_of(plan):
            found[stage.id] = found.get(stage.id, 0) + self._time(sizes, stage.estimate(sizes))
        return {"start and end": self.start + END_SECONDS, **found}

    def allowed(self, allowance: Allowance) -> dict[str, float]:
        """Return each stage's seconds under an allowance, with the fewest trials worth running."""
        plan = allowance.apply(_resized(self.plan, allowance.rows))
        if solver_of(plan).trials != 0:
            trials = min(solver_of(plan).trials or _MIN_TRIALS, _MIN_TRIALS)
            if plan.polish:
                # They give way with the polish, since a round gains far more than they do.
                trials = min(trials, max(allowance.steps // _MIN_STEPS, 1))
            plan = with_job(plan, "search", trials=trials, time=None)
        skipped = _SKIPPED_WHEN_SHORT if allowance.is_short else ()
        return {stage: x for stage, x in self.seconds(plan).items() if stage not in skipped}

    def fit(self, budget: float) -> Allowance:
        """Return the most that ends within this many seconds."""
        for allowance in self._allowances(budget):
            if (needed := sum(self.allowed(allowance).values())) <= budget:
                return allowance
        raise RaymergeError(
            f"{duration(budget)} is too little for any scored model. The least that would do is "
            f"about {math.ceil(_MARGIN * needed)} s."
        )

    def _allowances(self, budget: float) -> Iterator[Allowance]:
        plan, job = self.plan, self.plan.job
        steps, rounds = polish_steps(plan) if plan.polish else 0, job.method.rounds
        # GPU-hours are only a limit, and the job's own rows are the most that it has asked for.
        levels = [level for level in _LEVELS if level <= 1 or (job.budget and plan.polish)]
        scored: dict[str, int | None] = {split: self._rows(split, budget) for split in SPLITS}
        for level in levels:
            rows = dict(scored)
            calibration = max(round(level * plan.calibration_rows), _MIN_ROWS)
            rows["calibration"] = min(calibration, job.rows.calibration or calibration)
            is_given = plan.polish and "steps" in plan.polish.model_fields_set
            yield Allowance(
                rows,
                min(rounds, math.ceil(2 * level)) if plan.stops_rounds_early else rounds,
                steps if is_given else max(round(level * steps), _MIN_STEPS),
            )
        yield Allowance(rows, rounds, steps, is_short=True)
        fewest = {use: min(limit or _MIN_ROWS, _MIN_ROWS) for use, limit in rows.items()}
        yield Allowance({**fewest}, rounds, steps, is_short=True)

    def _rows(self, split: Split, budget: float) -> int | None:
        """Return the most rows a task at which one model's scoring keeps to its share."""
        limit: int | None = getattr(self.plan.job.rows, split)
        sizes = Sizes(self.plan, self.settings, self.workers.count)
        tasks = self.plan.tasks_with(split)
        counts = [task.row_count(split) for task in tasks]
        tokens = sum(
            scoring_tokens(task, rows) * task.row_count(split) / len(rows)
            for task in tasks
            for rows in [task.examples[split]]
        )
        needed = self._time(sizes, StageEstimate(model_operations=sizes.token_operations * tokens))
        is_spared = split == "validation" and self.plan.polish and solver_of(self.plan).trials == 0
        seconds = budget * (_SHARE_WITH_NO_TRIALS if is_spared else _SCORING_SHARE)
        if needed <= seconds:
            return limit
        wanted = sum(counts) * seconds / needed
        limits = range(1, max(counts) + 1)
        fitting = bisect(limits, wanted, key=lambda limit: sum(min(limit, n) for n in counts))
        return min(max(fitting, _MIN_ROWS), max(counts))

    def _time(self, sizes: Sizes, estimate: StageEstimate) -> float:
        rates = Rates.measure(self.plan.layout, self.settings, self.workers)
        return stage_seconds(sizes, rates, estimate)


def budget_seconds(job: Job, gpus: int) -> float | None:
    """Return the seconds that the job's `budget` and its GPU-hours allow, if either is a limit."""
    hours = job.resources.gpu_hours
    return min(filter(None, (job.budget, hours and gpus and hours * 3600 / gpus)), default=None)


def _resized(plan: Plan, limits: dict[str, Any]) -> Plan:
    """Return a plan with about the rows that these limits would give, for counting its work."""
    wanted = limits["calibration"]

    def calibrating(rows: list[Row]) -> list[Row]:
        # A set that is under the limit has no more rows to give.
        has_more = len(rows) >= plan.calibration_rows
        return list(islice(cycle(rows), wanted)) if has_more else rows[:wanted]

    def scored(task: Task, split: Split) -> list[Example]:
        count = min(limits[split] or math.inf, task.row_count(split))
        return list(islice(cycle(task.examples[split]), int(count)))

    return replace(
        plan,
        tasks=[
            replace(task, examples={x: scored(task, x) for x in task.examples}, unread={})
            for task in plan.tasks
        ],
        experts=[replace(x, calibration=calibrating(x.calibration)) for x in plan.experts],
        calibration_sets=[replace(x, rows=calibrating(x.rows)) for x in plan.calibration_sets],
    )
