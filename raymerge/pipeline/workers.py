"""Chooses an executor for a plan, and starts the workers that fit it."""

import logging
import math
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial

from raymerge.config.units import gb
from raymerge.methods.rules import collects_grams
from raymerge.methods.sizes import Sizes
from raymerge.pipeline.context import EvalContext
from raymerge.pipeline.costs.memory_plan import MemoryPlan, cpu_worker_bytes, fit_workers
from raymerge.pipeline.costs.scoring import gpu_scoring_memory, shared_bytes
from raymerge.pipeline.engine_trial import vllm_failure
from raymerge.pipeline.solver import solver_of
from raymerge.report.progress import Progress
from raymerge.runtime.executor import Executor
from raymerge.runtime.executors import has_ray, open_executor
from raymerge.runtime.local import LocalExecutor
from raymerge.runtime.machine import Machine
from raymerge.runtime.sizing import Node, Workers, slots
from raymerge.runtime.worker import WorkerSetup
from raymerge.storage.store.artifacts import Store
from raymerge.tasks.plan import Plan

log = logging.getLogger(__name__)


@contextmanager
def open_workers(
    plan: Plan, progress: Progress, where: Executor | str | None
) -> Iterator[EvalContext]:
    """Fit the plan's workers to an executor, or to the Ray at an address."""
    asked = plan.job.resources
    with ExitStack() as stack:
        if not isinstance(executor := where, Executor):
            room = partial(object_store_for, [plan], progress)
            executor = stack.enter_context(open_executor(plan.job, executor, needs_ray(plan), room))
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
    workers, settings, notice = fit_workers(plan, executor.nodes(), executor.gpu_memory)
    executor.require_room(workers)
    if notice:
        progress.give_notice(notice)
    bytes_each = None if asked.workers else cpu_worker_bytes(plan, settings)
    sizes = Sizes(plan, settings)
    if executor.is_a_cluster and plan.command != "eval":
        _warn_of_small_stores(sizes, workers, executor.nodes(), progress)
    setup = WorkerSetup(plan, settings, gpu_scoring_memory(sizes))
    with executor.serving(setup, workers, bytes_each):
        log.info("Workers: %s. Engine: %s, %s.", executor, settings.engine, settings.precision)
        yield EvalContext(plan, settings, executor, progress)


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


def needs_ray(plan: Plan) -> bool:
    """Whether it has trials, or work for several workers that this process can't do alike."""
    machine = _machine(plan)
    workers, settings, _ = fit_workers(plan, [machine.node], lambda: machine.gpu_memory)
    if plan.command == "search":
        # A search may start a second engine, which on a GPU vLLM allows only in a new process.
        may_restart = settings.uses_vllm and settings.on_gpu
        return solver_of(plan).trials != 0 or workers.count > 1 or may_restart
    # A group's sums round by its size, and a recipe is to give its search's very weights.
    has_group = plan.command == "merge" and (plan.job.method.distils or plan.polish)
    has_passes = plan.tasks or collects_grams(plan)
    is_shared_out = has_group or (has_passes and workers.count * workers.gpus > 1)
    return has_ray() and (workers.gpus > 1 or bool(is_shared_out and workers.count > 1))


def _warn_of_shortages(memory: MemoryPlan, progress: Progress) -> None:
    # A shortage is an estimate, and so no reason to refuse a run.
    if shortages := " ".join(each.text for each in memory.shortages()):
        progress.give_notice(f"This job may not fit. {shortages} `raymerge check` says what would.")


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
