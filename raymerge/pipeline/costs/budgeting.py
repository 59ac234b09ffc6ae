"""Chooses a run's rows, and makes a first guess at its rounds and steps, to fit its budget."""

import math
from bisect import bisect
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import cycle, islice
from typing import Any, Self, TypeVar

from raymerge.config.job import Job, RowLimits
from raymerge.config.tasks import SPLITS, Split
from raymerge.config.units import duration
from raymerge.errors import RaymergeError
from raymerge.methods.sizes import Sizes, scoring_tokens
from raymerge.models.device import DeviceSettings
from raymerge.pipeline.costs.rates import END_SECONDS, Rates, stage_seconds
from raymerge.pipeline.solver import solver_of, stages_of
from raymerge.pipeline.stages.stage import StageEstimate, with_job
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
MIN_ROWS, _MIN_STEPS, _MIN_TRIALS = 16, 4, 8
_MAX_TRIALS_FACTOR = 8
# Of the validation and test rows, where even the least level doesn't fit. The last leaves MIN_ROWS.
_HALVINGS = (0, 1, 2, 3, 32)
#: The most rows of a split that are read to plan a budget.
SAMPLED_ROWS = 2048
# The next start is timed anew, and should fit too.
_MARGIN = 1.15


@dataclass(frozen=True)
class Allocation:
    """What a budget has chosen. The journal keeps it, so that a resume has the same rows."""

    rows: dict[str, int | None]
    steps: int
    #: The method's options that set how much work it does.
    options: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Self:
        options = {key: x for key, x in record.items() if key not in ("rows", "steps")}
        return cls(record["rows"], record["steps"], options)

    def to_record(self) -> dict[str, Any]:
        return {"rows": self.rows, "steps": self.steps, **self.options}

    @property
    def limits(self) -> RowLimits:
        return RowLimits.model_validate(self.rows)

    def apply(self, plan: Plan) -> Plan:
        """Return a plan that was read with these rows, with these options and steps."""
        job, polish = plan.job, plan.polish
        known = self.options.keys() & type(job.method).model_fields.keys()
        job = job.with_defaults(
            method=job.method.with_defaults(**{x: self.options[x] for x in known})
        )
        if job.budget and job.search.trials is None and (usual := solver_of(plan).trials):
            job = job.with_defaults(
                search=job.search.with_defaults(trials=_MAX_TRIALS_FACTOR * usual)
            )
        return replace(plan, job=job, polish=polish and polish.with_defaults(steps=self.steps))

    def cuts(self, asked: Plan) -> list[str]:
        """Say which of the rows that the job asked for are left out."""
        counts = {x: [task.row_count(x) for task in asked.tasks_with(x)] for x in SPLITS}
        most: dict[str, int] = {split: max(each, default=0) for split, each in counts.items()}
        sets = [x.rows for x in asked.calibration_sets] + [x.calibration for x in asked.experts]
        most["calibration"] = min(max(map(len, sets), default=0), asked.calibration_rows)
        return [
            f"Each task was limited to {limit:,} {use} rows, of up to {most[use]:,}."
            for use, limit in self.rows.items()
            if limit and limit < most[use]
        ]


@dataclass(frozen=True)
class Forecast:
    plan: Plan
    settings: DeviceSettings
    workers: int
    rates: Rates
    #: The seconds that pass before the first stage.
    start: float

    def seconds(self, plan: Plan, only_needed: bool = False) -> dict[str, float]:
        """Return each stage's seconds by its id. `only_needed` leaves out those that can be cut."""
        sizes = Sizes(plan, self.settings, self.workers)
        stages = (x for x in stages_of(plan) if not (only_needed and x.cut(plan)))
        found = {x.id: stage_seconds(sizes, self.rates, x.estimate(sizes)) for x in stages}
        return {"start and end": self.start + END_SECONDS, **found}

    def allocated(self, allocation: Allocation) -> dict[str, float]:
        """Return each stage's seconds under an allocation, with the fewest trials worth running."""
        plan = allocation.apply(_resized(self.plan, allocation.rows))
        if solver_of(plan).trials != 0:
            trials = min(solver_of(plan).trials or _MIN_TRIALS, _MIN_TRIALS)
            if plan.polish:
                # They give way with the polish, since a round gains far more than they do.
                trials = min(trials, max(allocation.steps // _MIN_STEPS, 1))
            plan = with_job(plan, "search", trials=trials, time=None)
        return self.seconds(plan)

    def fit(self, budget: float) -> Allocation:
        """Return the most that ends within this many seconds, or else what gives an anchor."""
        scored: dict[str, int | None] = {split: self._rows(split, budget) for split in SPLITS}
        *others, least = self._allocations(scored)
        scarce = [self._with_fewer_scored(least, halvings) for halvings in _HALVINGS]
        for allocation in (*others, *scarce):
            if sum(self.allocated(allocation).values()) <= budget:
                return allocation
        for allocation in scarce:
            plan = with_job(_resized(self.plan, allocation.rows), "search", trials=0, time=None)
            if (needed := sum(self.seconds(replace(plan, polish=None), True).values())) <= budget:
                return allocation
        raise RaymergeError(
            f"{duration(budget)} is too little for any scored model. The least that would do is "
            f"about {math.ceil(_MARGIN * needed)} s."
        )

    def _with_fewer_scored(self, allocation: Allocation, halvings: int) -> Allocation:
        rows = dict(allocation.rows)
        for split in SPLITS if halvings else ():
            counts = (task.row_count(split) for task in self.plan.tasks_with(split))
            most = rows[split] or max(counts, default=MIN_ROWS)
            rows[split] = max(most >> halvings, min(most, MIN_ROWS))
        return replace(allocation, rows=rows)

    def refit(self, allocation: Allocation, spare: float) -> Allocation:
        """Return the most that the optional stages can do in this time, on the same test rows."""
        optional = [stage.id for stage in stages_of(self.plan) if stage.cut(self.plan)]
        for other in self._allocations(allocation.rows):
            if sum(map(self.allocated(other).__getitem__, optional)) <= spare:
                break
        return other

    def describe(self, allocation: Allocation, budget: float) -> str:
        rows = ", ".join(f"{limit or 'all'} {use}" for use, limit in allocation.rows.items())
        parts = [f"Budget: {duration(budget)}.", f"A task's rows: {rows}."]
        if sum(self.allocated(allocation).values()) > budget:
            return " ".join([*parts, "There may be time only for the anchor."])
        parts += [f"{key.capitalize()}: at most {x}." for key, x in allocation.options.items()]
        parts += [f"Steps of the polish: about {allocation.steps}."] * bool(self.plan.polish)
        return " ".join(parts)

    def _allocations(self, scored: dict[str, int | None]) -> Iterator[Allocation]:
        plan, job = self.plan, self.plan.job
        steps = polish_steps(plan) if plan.polish else 0
        is_given = plan.polish and "steps" in plan.polish.model_fields_set
        # GPU-hours are only a limit, and the job's own rows are the most that it has asked for.
        levels = [level for level in _LEVELS if level <= 1 or (job.budget and plan.polish)]
        for level in levels:
            calibration = max(round(level * plan.calibration_rows), MIN_ROWS)
            rows = scored | {"calibration": min(calibration, job.rows.calibration or calibration)}
            taken = steps if is_given else max(round(level * steps), _MIN_STEPS)
            yield Allocation(rows, taken, job.method.at_effort(level))

    def _rows(self, split: Split, budget: float) -> int | None:
        """Return the most rows a task at which one model's scoring keeps to its share."""
        limit: int | None = getattr(self.plan.job.rows, split)
        sizes = Sizes(self.plan, self.settings, self.workers)
        tasks = self.plan.tasks_with(split)
        counts = [task.row_count(split) for task in tasks]
        tokens = sum(
            scoring_tokens(task, rows) * task.row_count(split) / len(rows)
            for task in tasks
            for rows in [task.examples[split]]
        )
        estimate = StageEstimate(scoring_operations=sizes.token_operations * tokens)
        needed = stage_seconds(sizes, self.rates, estimate)
        is_spared = split == "validation" and self.plan.polish and solver_of(self.plan).trials == 0
        seconds = budget * (_SHARE_WITH_NO_TRIALS if is_spared else _SCORING_SHARE)
        if needed <= seconds:
            return limit
        wanted = sum(counts) * seconds / needed
        limits = range(1, max(counts) + 1)
        fitting = bisect(limits, wanted, key=lambda limit: sum(min(limit, n) for n in counts))
        return min(max(fitting, MIN_ROWS), max(counts))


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
