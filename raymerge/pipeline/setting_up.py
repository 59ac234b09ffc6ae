"""What precedes a command's stages: the check, the output, the workers and the journal."""

import logging
import math
import uuid
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import get_args

from raymerge.config.job import Precision
from raymerge.config.job_file import JobFile
from raymerge.config.units import gb
from raymerge.errors import RaymergeError
from raymerge.methods.rules import collects_grams
from raymerge.methods.sizes import Sizes
from raymerge.pipeline.context import Context, EvalContext
from raymerge.pipeline.costs.budgeting import Allocation, Forecast, budget_seconds
from raymerge.pipeline.costs.memory_plan import MemoryPlan, cpu_worker_bytes, fit_workers
from raymerge.pipeline.costs.pace import Pace, measure_pace
from raymerge.pipeline.costs.pacing import sizes_of, spare_seconds
from raymerge.pipeline.costs.scoring import scoring_bytes, shared_bytes
from raymerge.pipeline.engine_trial import vllm_failure
from raymerge.pipeline.planning.planner import draft_plan, make_plan, read_rows
from raymerge.pipeline.planning.sampling import sampled_plan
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
from raymerge.pipeline.smoke import SMOKE_FOLDER, with_few_rows, with_few_steps
from raymerge.pipeline.stages.stage import Stage
from raymerge.report.logs import RunLog
from raymerge.report.progress import Progress, silence_libraries
from raymerge.runtime.budget import Budget
from raymerge.runtime.executor import Executor
from raymerge.runtime.executors import has_ray, open_executor
from raymerge.runtime.local import LocalExecutor
from raymerge.runtime.machine import Machine
from raymerge.runtime.sizing import Node, Workers, slots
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
def open_workers(
    plan: Plan, progress: Progress, where: Executor | str | None
) -> Iterator[EvalContext]:
    """Fit the plan's workers to an executor, or to the Ray at an address."""
    asked = plan.job.resources
    with ExitStack() as stack:
        if not isinstance(executor := where, Executor):
            room = partial(object_store_for, [plan], progress)
            executor = stack.enter_context(
                open_executor(plan.job, executor, _needs_ray(plan), room)
            )
            if isinstance(executor, LocalExecutor) and plan.command != "eval":
                _warn_of_shortages(MemoryPlan.in_process(plan, _machine(plan)), progress)
        executor.require_room(Workers(1, asked.cpus or 1, asked.gpus or 0))
        with _serving(plan, progress, executor) as context:
            if plan.job.engine != "auto" or not (notice := vllm_failure(context)):
                yield context
                return
        progress.give_notice(notice)
        plan = replace(plan, job=plan.job.model_copy(update={"engine": "transformers"}))
        with _serving(plan, progress, executor) as context:
            yield context


@contextmanager
def _serving(plan: Plan, progress: Progress, executor: Executor) -> Iterator[EvalContext]:
    asked = plan.job.resources
    workers, settings, notice = fit_workers(plan, executor.nodes())
    executor.require_room(workers)
    if notice:
        progress.give_notice(notice)
    bytes_each = None if asked.workers else cpu_worker_bytes(plan, settings)
    sizes = Sizes(plan, settings)
    if executor.is_a_cluster and plan.command != "eval":
        _warn_of_small_stores(sizes, workers, executor.nodes(), progress)
    setup = WorkerSetup(plan, settings, scoring_bytes(sizes))
    with executor.serving(setup, workers, bytes_each):
        log.info("Workers: %s. Engine: %s, %s.", executor, settings.engine, settings.precision)
        yield EvalContext(plan, settings, executor, progress)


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
    earlier = inspect_folder(out, command)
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
        with _checking(progress):
            draft = draft_plan(file, command, None if smoke else settled_in(earlier))
            asked = sampled_plan(draft, sampled) if sampled else read_rows(draft)
        # A sample's notices would count its rows, and the plan that follows gives its own.
        asked = asked if sampled else _announced(asked, progress)
        asked = with_few_steps(asked) if smoke else asked
        require_inputs_elsewhere(out, asked)
        output = stack.enter_context(claim(out))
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
    new = WorkerSetup(plan, settings, scoring_bytes(Sizes(plan, settings)))
    workers.executor.take_setup(replace(new, id=setup.id) if setup.fits_engine(plan) else new)
    return replace(workers, plan=plan)


def object_store_for(plans: Iterable[Plan], progress: Progress) -> int | None:
    """Size our own Ray's object store for the largest plan, or return None to leave it to Ray."""
    largest = 0
    for plan in plans:
        memory = MemoryPlan.of(plan, _machine(plan))
        _warn_of_shortages(memory, progress)
        if memory.spilled:
            progress.give_notice(
                f"The layers take {gb(memory.spilled)} and the object store holds "
                f"{gb(memory.object_store)}, so each trial reads them from disk."
            )
        largest = max(largest, memory.object_store_for_ray or 0)
    return largest or None


def _needs_ray(plan: Plan) -> bool:
    """Whether it is a search, or has work for several workers that this process can't do alike."""
    if plan.command == "search":
        return True
    workers, _, _ = fit_workers(plan, [_machine(plan).node])
    # A group's sums round by its size, and a recipe is to give its search's very weights.
    has_group = plan.command == "merge" and (plan.job.method.distils or plan.polish)
    has_passes = plan.tasks or collects_grams(plan)
    is_shared_out = has_group or (has_passes and workers.count * workers.gpus > 1)
    return has_ray() and (workers.gpus > 1 or bool(is_shared_out and workers.count > 1))


def _warn_of_shortages(memory: MemoryPlan, progress: Progress) -> None:
    # A shortage is an estimate, and so no reason to refuse a run.
    for shortage in memory.shortages():
        progress.give_notice(f"This job may not fit. {shortage}")


def _warn_of_small_stores(
    sizes: Sizes, workers: Workers, nodes: Iterable[Node], progress: Progress
) -> None:
    held = min((node.object_store for node in nodes if slots(workers, node)), default=math.inf)
    if (needed := shared_bytes(sizes)) > held:
        progress.give_notice(
            f"The layers take {gb(needed)} and a node's object store holds {gb(held)}, so trials "
            "there read them from disk. Start the nodes with a larger `--object-store-memory`."
        )


def _machine(plan: Plan) -> Machine:
    return Machine.here(Store(plan.job.store).folder)
