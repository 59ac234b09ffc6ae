"""What precedes a command's stages: the check, the output, the workers and the journal."""

import logging
import math
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import get_args

from raymerge.config.job import Precision
from raymerge.config.job_file import JobFile
from raymerge.config.units import duration, gb
from raymerge.errors import RaymergeError
from raymerge.methods.rules import collects_grams
from raymerge.methods.sizes import Sizes
from raymerge.models.device import DeviceSettings
from raymerge.pipeline.context import Context, Workbench
from raymerge.pipeline.costs.budgeting import Forecast, budget_seconds
from raymerge.pipeline.costs.memory_plan import MemoryPlan, cpu_worker_bytes, fit_workers
from raymerge.pipeline.costs.rates import Rates
from raymerge.pipeline.costs.scoring import scoring_bytes, shared_bytes
from raymerge.pipeline.engine_trial import vllm_failure
from raymerge.pipeline.planning.planner import ResumeState, make_plan
from raymerge.pipeline.planning.sampling import sampled_plan
from raymerge.pipeline.resuming import (
    Budgeting,
    allowance_in,
    as_begun,
    begin,
    forget_smoke_run,
    inspect_folder,
    require_inputs_elsewhere,
    sampled_rows,
    settled_in,
    with_engine_as_begun,
)
from raymerge.pipeline.smoke import SMOKE_FOLDER, with_few_rows, with_few_steps
from raymerge.report.logs import RunLog
from raymerge.report.progress import Progress, silence_libraries
from raymerge.runtime.budget import Budget
from raymerge.runtime.executor import Executor
from raymerge.runtime.executors import has_ray, open_executor
from raymerge.runtime.local import LocalExecutor
from raymerge.runtime.machine import Machine
from raymerge.runtime.sizing import Node, Workers, slots
from raymerge.runtime.worker import WorkerSetup
from raymerge.searching.journal import Journal
from raymerge.storage import paths
from raymerge.storage.output.folder import BUDGET, JOURNAL, claim
from raymerge.storage.remote.bucket import StoragePath
from raymerge.storage.store.artifacts import Store, store_root
from raymerge.storage.store.holds import Hold
from raymerge.tasks.plan import Command, Plan

log = logging.getLogger(__name__)
_WORKER_START_SECONDS = 12
Settle = Callable[[DeviceSettings, Workers, int], Plan]


def checked_plan(
    file: JobFile,
    command: Command,
    progress: Progress,
    resumed: ResumeState | None = None,
    sampled: int | None = None,
) -> Plan:
    """Check the job. With `sampled`, read only so many rows of a split, for planning a budget."""
    silence_libraries()
    with progress.timing("check"), progress.bar("Check"):
        if sampled:
            # Its notices would count the sample's rows, and the plan that follows gives its own.
            return sampled_plan(file, command, resumed, sampled)
        plan = make_plan(file, command, resumed)
    for notice in plan.notices:
        progress.give_notice(notice)
    return plan


@contextmanager
def open_workbench(
    plan: Plan,
    progress: Progress,
    where: Executor | str | None,
    settle: Settle | None = None,
) -> Iterator[Workbench]:
    """Fit workers to the executor or the address. `settle` gives their plan, from the GPUs too."""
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
        with _serving(plan, progress, executor, settle) as bench:
            if plan.job.engine != "auto" or not (notice := vllm_failure(bench)):
                yield bench
                return
        progress.give_notice(notice)
        plan = replace(plan, job=plan.job.model_copy(update={"engine": "transformers"}))
        with _serving(plan, progress, executor, settle) as bench:
            yield bench


@contextmanager
def _serving(
    plan: Plan, progress: Progress, executor: Executor, settle: Settle | None
) -> Iterator[Workbench]:
    asked = plan.job.resources
    workers, settings, notice = fit_workers(plan, executor.nodes())
    executor.require_room(workers)
    if notice:
        progress.give_notice(notice)
    bytes_each = None if asked.workers else cpu_worker_bytes(plan, settings)
    plan = settle(settings, workers, executor.gpus()) if settle else plan
    sizes = Sizes(plan, settings)
    if executor.is_a_cluster and plan.command != "eval":
        _warn_of_small_stores(sizes, workers, executor.nodes(), progress)
    setup = WorkerSetup(plan, settings, scoring_bytes(sizes))
    with executor.serving(setup, workers, bytes_each):
        log.info("Workers: %s. Engine: %s, %s.", executor, settings.engine, settings.precision)
        yield Workbench(plan, settings, executor, progress)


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
            file = as_begun(file, earlier)
        resumed = None if smoke else settled_in(earlier)
        sampled = None if smoke else sampled_rows(earlier, file.job)
        plan = checked_plan(file, command, progress, resumed, sampled)
        plan = with_few_steps(plan) if smoke else plan
        require_inputs_elsewhere(out, plan)
        output = stack.enter_context(claim(out))
        if smoke and earlier.header:
            forget_smoke_run(output, earlier.header)
        journal, checked, is_logging = Journal(out / JOURNAL), plan, False

        def settle(settings: DeviceSettings, workers: Workers, gpus: int) -> Plan:
            nonlocal finishes, is_logging
            # It is called again if vLLM fails, and must then plan from the same start.
            plan = checked
            store.hash_ahead([plan.base, *(expert.checkpoint for expert in plan.experts)])
            (is_open, allowance), asked = allowance_in(journal, plan, settings, finishes), plan
            if is_open and (seconds := budget_seconds(plan.job, gpus)):
                start = progress.wall_seconds + _WORKER_START_SECONDS
                with file.blaming(*(["budget"] if plan.job.budget else ["resources", "gpu_hours"])):
                    allowance = Forecast(plan, settings, workers, start).fit(seconds)
                log.info("Budget: %s. %s", duration(seconds), allowance.describe(plan))
            if allowance:
                limited = replace(file, job=allowance.limit_rows(file.job))
                plan = allowance.apply(checked_plan(limited, command, progress, resumed))
                finishes |= allowance.is_short
            elif sampled:
                plan = checked_plan(file, command, progress, resumed)
            budgeting = Budgeting(asked, sampled, allowance, is_open)
            begin(journal, command, plan, settings, budgeting, smoke, overwrite)
            # Only now, so that a run that is refused leaves the folder as it was.
            if not is_logging:
                stack.enter_context(run_log.writing_to(output))
                is_logging = True
            if settings.precision not in get_args(Precision):
                return plan
            # For the recipe, since the rounds and the polish depend on it.
            return replace(plan, job=plan.job.model_copy(update={"precision": settings.precision}))

        pinned = plan if overwrite else with_engine_as_begun(plan, journal)
        if plan.job.budget:
            # Kept for the plan. While Ray starts, its processes make the cores seem far slower.
            here = MemoryPlan.of(pinned, _machine(plan))
            Rates.measure(pinned.layout, here.settings, here.workers)
        bench = stack.enter_context(open_workbench(pinned, progress, where, settle))
        limit, executor = plan.job.resources.gpu_hours, bench.executor
        budget = Budget(
            out / BUDGET, limit, executor.gpus, progress.started, seconds=plan.job.budget,
            is_finishing=finishes,
        )  # fmt: skip
        stack.enter_context(budget)
        executor.on_wait = budget.update
        yield Context.of(bench, output, journal, hold, budget), run_log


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
    has_group = plan.command == "merge" and (plan.job.method.is_two_sided or plan.polish)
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
