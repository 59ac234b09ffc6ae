"""What `raymerge check` says: first from the configs alone, and then from the whole job."""

from collections.abc import Iterator, Mapping
from typing import Any

from raymerge.config.job_file import JobFile
from raymerge.config.tasks import SPLITS
from raymerge.config.units import duration, gb
from raymerge.errors import RaymergeError
from raymerge.pipeline.costs.advice import advice
from raymerge.pipeline.costs.budgeting import SAMPLED_ROWS, Forecast, budget_seconds
from raymerge.pipeline.costs.memory_plan import MemoryPlan
from raymerge.pipeline.costs.rates import Rates
from raymerge.pipeline.planning.job_check import tasks_without_rows
from raymerge.pipeline.planning.planner import check_inputs, read_rows, settle_method
from raymerge.pipeline.planning.sampling import sampled_plan
from raymerge.pipeline.planning.sketch import sketch_plan
from raymerge.pipeline.rows.needs import needs_of
from raymerge.pipeline.rows.no_rows import as_a_merge
from raymerge.pipeline.rows.providing import row_sources
from raymerge.pipeline.solver import solver_of
from raymerge.report.progress import Progress, silence_libraries
from raymerge.runtime.machine import Machine
from raymerge.storage.store.artifacts import Store
from raymerge.tasks.plan import Plan
from raymerge.training.distiller import polish_rank, polish_steps

# Imports, and the start of Ray and its workers. vLLM's own start is added to that.
_START_SECONDS, _VLLM_START_SECONDS = 25, 60


def check_job(
    file: JobFile, name: str, configs_only: bool, other_machine: Mapping[str, Any]
) -> Iterator[str]:
    """Yield the lines of `raymerge check`. `other_machine` has `Machine.but_with`'s arguments."""
    silence_libraries()
    here = Machine.here(Store(file.job.store).folder)
    machine = here.but_with(**other_machine)
    memory = MemoryPlan.of(sketch_plan(file, "search"), machine)
    command, needs = memory.plan.command, []
    if not configs_only and not memory.shortages():
        checked = check_inputs(file, command)
        if needs := needs_of(checked.inputs, checked.layout, checked.tokenizer):
            row_sources(checked, needs)
            # The rows that a search will make have the usual lengths here.
            notices = checked.notices
        else:
            unsearched = as_a_merge(checked)
            command = "merge" if unsearched else "search"
            draft = settle_method(unsearched or checked, command)
            plan = sampled_plan(draft, SAMPLED_ROWS) if file.job.budget else read_rows(draft)
            memory, notices = MemoryPlan.of(plan, machine), plan.notices
        progress = Progress()
        for notice in notices:
            progress.give_notice(notice)
    else:
        yield from memory.plan.notices
    yield from describe(memory)
    if shortages := memory.shortages():
        lines = f"{name} doesn't fit.", *(each.text for each in shortages), advice(file, memory)
        raise RaymergeError("\n".join(lines))
    for need in needs:
        source = "be written by a model" if need.key == "written" else "come from the pool"
        yield f"Task {need.spec.name}: calibration rows will {source}"
    for task in () if configs_only or needs else memory.plan.tasks:
        counts = [f"{task.row_count(split)} {split}" for split in SPLITS]
        yield f"Task {task.name}: {' and '.join(counts)} rows"
    with file.blaming("budget"):
        yield from _describe_time(memory)
    if configs_only:
        yield f"{name} fits. Its weights and rows were not read."
    elif empty := tasks_without_rows(
        memory.plan.job.with_defaults(tasks=[x.spec for x in memory.plan.job_tasks])
    ):
        yield (
            f"{name} would {command} with no rows for {', '.join(empty)}, and not see what is lost "
            "there. Give each a `data` file, or at least `calibration` rows."
        )
    else:
        yield f"{name} is ready to {command}."


def describe(memory: MemoryPlan) -> Iterator[str]:
    plan, machine, settings = memory.plan, memory.machine, memory.settings
    layout = plan.layout
    count = layout.parameter_count
    yield f"Model: {layout.architecture}, {layout.depth} layers, {count:,} parameters"
    yield f"Experts: {', '.join(expert.name for expert in plan.experts)}"
    yield f"Method: {plan.job.method.name}. Statistics: {solver_of(plan).describe_statistics()}"
    yield f"Polish: {_describe_polish(plan)}"
    yield f"Workers: {memory.workers}. Engine: {settings.engine}, {settings.precision}"
    if memory.notice:
        yield memory.notice
    rows = [["Stage", "Workers", "Each GPU", "Processes", "Object store"]]
    for stage in memory.rows:
        taken = stage.gpu, memory.totals(stage)[1], memory.shared(stage)
        sizes = (gb(size) if size else "-" for size in taken)
        rows.append([stage.estimate.title, str(stage.workers.count), *sizes])
    for first, *others in rows:
        yield f"  {first:<16}" + "".join(f"{cell:>14}" for cell in others)
    if memory.workers.gpus:
        needed = max(stage.gpu for stage in memory.rows)
        rest = ". Tensors are kept in the rest" * (needed < machine.gpu_memory)
        yield f"GPU: {gb(needed)} of {gb(machine.gpu_memory)}{rest}"
    for shares in (stage.shares for stage in memory.rows if stage.shares and settings.uses_vllm):
        turns = ", and sleeps while a judge runs" * shares.takes_turns
        yield f"vLLM takes {gb(shares.engine)} of each GPU{turns}"
    yield (
        f"Memory: {gb(memory.peak_memory)} of {gb(machine.memory)}, with caches that take what is "
        "free. The object store has "
        f"{gb(memory.object_store)} of the {gb(machine.shared_memory)} in /dev/shm"
    )
    yield (
        f"Disk: {gb(memory.disk)} of {gb(machine.disk)}: {gb(memory.stored)} in "
        f"{Store(plan.job.store).place}, {gb(memory.spilled + memory.scratch)} spilled or in "
        "scratch files, and "
        f"{gb(memory.exported)} for model/"
    )


def _describe_time(memory: MemoryPlan) -> Iterator[str]:
    plan = memory.plan
    settings, rates = memory.settings, Rates.measure(plan.layout, memory.settings, memory.workers)
    start = _START_SECONDS + _VLLM_START_SECONDS * (settings.uses_vllm and settings.on_gpu)
    forecast = Forecast(plan, settings, memory.workers.count, rates, start)
    if not (budget := budget_seconds(plan.job, memory.machine.gpus)):
        seconds = sum(forecast.seconds(plan).values())
        yield f"Time: roughly {duration(seconds)}, if nothing is stored yet"
        return
    allocation = forecast.fit(budget)
    yield forecast.describe(allocation, budget)
    for stage, seconds in forecast.allocated(allocation).items():
        if seconds >= 0.5:
            yield f"  {stage.replace('_', ' ').capitalize():<16}{duration(seconds):>14}"
    yield "A run times its workers and plans again. The polish and the trials take what is left."


def _describe_polish(plan: Plan) -> str:
    if plan.polish is None:
        return "none"
    rank = polish_rank(plan)
    steps = (
        "the steps that the budget allows" if plan.job.has_budget else f"{polish_steps(plan)} steps"
    )
    return f"{steps}, on {f'changes of rank {rank}' if rank else 'whole weights'}"
