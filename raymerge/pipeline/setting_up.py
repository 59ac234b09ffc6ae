"""Does what precedes a command's stages: the check, the rows, the budget and the journal."""

import logging
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import get_args

from raymerge.config.job import Precision
from raymerge.config.job_file import JobFile
from raymerge.errors import RaymergeError
from raymerge.methods.sizes import Sizes
from raymerge.pipeline.context import Context, EvalContext
from raymerge.pipeline.costs.budgeting import Allocation, Forecast, budget_seconds
from raymerge.pipeline.costs.pace import Pace, measure_pace
from raymerge.pipeline.costs.pacing import sizes_of, spare_seconds
from raymerge.pipeline.costs.scoring import gpu_scoring_memory
from raymerge.pipeline.planning.planner import check_inputs, make_plan, read_rows, settle_method
from raymerge.pipeline.planning.sampling import sampled_plan
from raymerge.pipeline.planning.sketch import sketch_plan
from raymerge.pipeline.resuming import (
    Budgeting,
    allocation_in,
    begin,
    forget_smoke_run,
    inspect_folder,
    require_inputs_elsewhere,
    sampled_rows,
    settled_in,
    with_recorded_defaults,
    with_recorded_engine,
)
from raymerge.pipeline.rows.needs import needs_of
from raymerge.pipeline.rows.no_rows import as_a_merge
from raymerge.pipeline.rows.providing import provide_rows
from raymerge.pipeline.smoke import SMOKE_FOLDER, with_few_rows, with_few_steps
from raymerge.pipeline.stages.stage import Stage
from raymerge.pipeline.workers import needs_ray, object_store_for, open_workers
from raymerge.report.logs import RunLog
from raymerge.report.progress import Progress, silence_libraries
from raymerge.runtime.budget import Budget
from raymerge.runtime.executor import Executor
from raymerge.runtime.executors import open_executor
from raymerge.runtime.worker import Work, WorkerSetup
from raymerge.searching.journal import Journal
from raymerge.storage import paths
from raymerge.storage.output.folder import BUDGET, JOURNAL, claim
from raymerge.storage.remote.bucket import StoragePath
from raymerge.storage.store.artifacts import Store, store_root
from raymerge.storage.store.holds import Hold
from raymerge.tasks.plan import Command, Plan

log = logging.getLogger(__name__)
# A smaller change in the calibration rows gains less than reading them again costs.
_WORTH_REPLANNING = 1.9


def checked_plan(file: JobFile, command: Command, progress: Progress) -> Plan:
    with _checking(progress):
        plan = make_plan(file, command)
    return _announced(plan, progress)


@contextmanager
def _checking(progress: Progress) -> Iterator[None]:
    silence_libraries()
    with progress.timing("check"), progress.bar("Check"):
        yield


def _announced(plan: Plan, progress: Progress) -> Plan:
    for notice in plan.notices:
        progress.give_notice(notice)
    return plan


@contextmanager
def open_run(
    file: JobFile,
    command: Command,
    out: StoragePath,
    progress: Progress,
    where: Executor | str | None,
    smoke: bool = False,
    overwrite: bool = False,
    finishes: bool = False,
) -> Iterator[tuple[Context, RunLog]]:
    # Statistics on the head's disk would be lost with the head.
    root = store_root(file.job.store, None if isinstance(out, Path) else out / "store")
    if smoke:
        # Apart, so that no stage is skipped for what an earlier run has stored.
        out, root = out / SMOKE_FOLDER, root / SMOKE_FOLDER / uuid.uuid4().hex
        file = with_few_rows(file)
    file, store = replace(file, job=file.job.model_copy(update={"store": root})), Store(root)
    # With no validation rows, a search may turn out to be one merge.
    earlier = inspect_folder(out, command if file.job.has_validation else None)
    if finishes and not earlier.header:
        raise RaymergeError(f"{out} holds no search. Give the --out of one that was stopped.")
    with ExitStack() as stack:
        run_log = stack.enter_context(RunLog())
        if smoke:
            stack.callback(paths.remove, root)
        hold = stack.enter_context(Hold(store, out).living())
        if not (smoke or overwrite):
            file = with_recorded_defaults(file, earlier)
        sampled = None if smoke else sampled_rows(earlier, file.job)
        claimed = cache(lambda: stack.enter_context(claim(out)))
        with _checking(progress):
            checked = check_inputs(file, command, None if smoke else settled_in(earlier))
            needs = (
                needs_of(checked.inputs, checked.layout, checked.tokenizer)
                if command == "search"
                else []
            )
        if needs:
            claimed()
            if not isinstance(where, Executor):
                # Both sets of workers run on one Ray, whose object store is sized for the search.
                room = partial(object_store_for, [sketch := sketch_plan(file, command)], progress)
                where = stack.enter_context(open_executor(file.job, where, needs_ray(sketch), room))
            checked = provide_rows(checked, needs, out, where, progress)
        if command == "search" and (unsearched := as_a_merge(checked)):
            checked, command = unsearched, "merge"
        inspect_folder(out, command)
        with progress.timing("check"):
            draft = settle_method(checked, command)
            asked = sampled_plan(draft, sampled) if sampled else read_rows(draft)
        # A sample's notices would count its rows, and the plan that follows gives its own.
        asked = asked if sampled else _announced(asked, progress)
        asked = with_few_steps(asked) if smoke else asked
        require_inputs_elsewhere(out, asked)
        output = claimed()
        if smoke and earlier.header:
            forget_smoke_run(output, earlier.header)
        journal = Journal(out / JOURNAL)
        pinned = asked if overwrite else with_recorded_engine(asked, journal)
        workers = stack.enter_context(open_workers(pinned, progress, where))
        executor, settings = workers.executor, workers.settings
        store.hash_ahead([asked.base, *(expert.checkpoint for expert in asked.experts)])
        budget = Budget(
            out / BUDGET, asked.job.resources.gpu_hours, executor.gpus, progress.started,
            seconds=asked.job.budget, is_finishing=finishes,
        )  # fmt: skip
        executor.on_wait = stack.enter_context(budget).update
        is_open, allocation = allocation_in(journal, asked, settings, finishes)
        if (pace := _pace(workers, budget)) and is_open:
            allocation = _allocation(file, workers, pace)
        budgeting = Budgeting(draft, asked, sampled, allocation, is_open)
        plan = _budgeted_plan(budgeting, progress)
        begin(journal, command, plan, settings, budgeting, smoke, overwrite)
        # Only now, so that a run that is refused leaves the folder as it was.
        stack.enter_context(run_log.writing_to(output))
        context = Context.of(_with_plan(workers, plan), output, journal, hold, budget)
        yield replace(context, pace=pace, budgeting=budgeting), run_log


def replanned(context: Context, stage: Stage) -> Context:
    """Choose the calibration rows again as the first stage reads them, if the pace has changed."""
    budgeting, pace, journal = context.budgeting, context.pace, context.journal
    is_open = budgeting and budgeting.is_new and not journal.reports
    if not (is_open and budgeting and pace and (before := budgeting.allocation)):
        return context
    forecast = Forecast(budgeting.asked, context.settings, sizes_of(context).workers, pace.rates, 0)
    after = forecast.refit(before, spare_seconds(context, stage))
    less, more = sorted(each.rows["calibration"] or 0 for each in (before, after))
    if more < _WORTH_REPLANNING * less or any(x.calibration for x in context.plan.experts):
        return context
    log.info("At this pace a task gets up to %d calibration rows.", after.rows["calibration"])
    budgeting, anchor = replace(budgeting, allocation=after), journal.anchor
    plan = _budgeted_plan(budgeting, context.progress)
    begin(journal, plan.command, plan, context.settings, budgeting)
    if anchor and not journal.anchor:
        journal.append(**anchor)
    fresh = Context.of(
        _with_plan(context, plan), context.output, journal, context.hold, context.budget
    )
    return replace(fresh, pace=pace, budgeting=budgeting)


def _budgeted_plan(budgeting: Budgeting, progress: Progress) -> Plan:
    if not ((allocation := budgeting.allocation) or budgeting.sampled_rows):
        return budgeting.asked
    with _checking(progress):
        plan = read_rows(budgeting.draft, allocation.limits if allocation else None)
    return _announced(allocation.apply(plan) if allocation else plan, progress)


def _pace(workers: EvalContext, budget: Budget) -> Pace | None:
    seconds = budget_seconds(workers.plan.job, workers.executor.gpus())
    if not seconds or budget.is_finishing:
        return None
    with workers.progress.timing("timing"), workers.progress.bar("Timing the workers"):
        return measure_pace(workers.executor, seconds)


def _allocation(file: JobFile, workers: EvalContext, pace: Pace) -> Allocation:
    count, start = workers.executor.concurrency(Work.ENGINE), workers.progress.wall_seconds
    forecast = Forecast(workers.plan, workers.settings, count, pace.rates, start)
    with file.blaming(*(["budget"] if file.job.budget else ["resources", "gpu_hours"])):
        allocation = forecast.fit(pace.seconds)
    log.info(forecast.describe(allocation, pace.seconds))
    return allocation


def _with_plan(workers: EvalContext, plan: Plan) -> EvalContext:
    """Give the workers the plan that is to be run, whose rows may not be those they began with."""
    settings, setup = workers.settings, workers.executor.setup
    if settings.precision in get_args(Precision):
        # For the recipe, since the rounds and the polish depend on it.
        plan = replace(plan, job=plan.job.model_copy(update={"precision": settings.precision}))
    new = WorkerSetup(plan, settings, gpu_scoring_memory(Sizes(plan, settings)))
    workers.executor.take_setup(replace(new, id=setup.id) if setup.fits_engine(plan) else new)
    return replace(workers, plan=plan)
