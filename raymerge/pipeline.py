"""The commands, each as its steps in order."""

import uuid
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import get_args

from raymerge.bill import Bill
from raymerge.capacity.machine import Machine
from raymerge.capacity.memory_plan import MemoryPlan
from raymerge.checkpoints.compatibility import require_same_structure
from raymerge.checkpoints.finding import Finder
from raymerge.checkpoints.heads import head_for_scoring
from raymerge.checkpoints.walking import find_layout, with_dtype
from raymerge.cluster.hardware import hardware_for
from raymerge.cluster.scorers import ScorerPool, ScorerSetup
from raymerge.cluster.session import Room, ray_session
from raymerge.delivery import deliver, publish, write_front
from raymerge.evaluation import Evaluation
from raymerge.grading import Grader
from raymerge.job import Precision
from raymerge.job_file import JobFile
from raymerge.job_tasks import SPLITS
from raymerge.output import BILL, JOURNAL, claim
from raymerge.plan import Plan
from raymerge.planning.planner import Begun, Purpose, make_plan
from raymerge.progress import Progress, silence_libraries
from raymerge.report.result import RESULT_FORMAT, Result, search_summary
from raymerge.run import Run
from raymerge.run_folder import (
    as_begun,
    begin,
    forget_smoke_run,
    inspect_folder,
    require_inputs_elsewhere,
    settled_in,
    with_engine_as_begun,
)
from raymerge.searching.journal import Journal
from raymerge.searching.selection import Choice
from raymerge.smoke import SMOKE_FOLDER, with_few_rows, with_few_steps
from raymerge.statistics.holds import Hold
from raymerge.statistics.store import Store, store_root
from raymerge.storage import places
from raymerge.storage.bucket import Place
from raymerge.tasks.metrics import Grades
from raymerge.tasks.objective import Objective
from raymerge.units import gb


def search(
    file: JobFile,
    out: Place,
    address: str | None,
    smoke: bool = False,
    heard: set[str] | None = None,
    on_own_ray: bool = False,
) -> Result:
    """`on_own_ray` says that the caller's Ray is one that we started, and no cluster."""
    progress = Progress(heard)
    with _checked_run(file, "search", out, address, progress, smoke, on_own_ray=on_own_ray) as run:
        run.prepare()
        anchor = run.choose_anchor()
        setup = run.solve(anchor.candidate)
        run.search(setup, anchor)
        winner = run.choose_winner(setup, anchor)
        polished = run.polish(setup, winner.candidate)
        with run.scorers(setup) as evaluation:
            result = deliver(run, evaluation, winner, anchor, polished)
            front = write_front(run, evaluation, anchor.candidate)
        summary = search_summary(run.journal, winner, run.space, run.objective)
        result["search"] = summary | {"method": run.plan.job.method.name, "front": front}
        result |= {"smoke": True} if smoke else {}
        publish(run, result)
    return result


def merge(file: JobFile, out: Place, address: str | None, overwrite: bool = False) -> Result:
    with _checked_run(file, "merge", out, address, Progress(), overwrite=overwrite) as run:
        run.prepare()
        anchor = run.given_anchor()
        setup = run.solve(anchor)
        merged = replace(anchor, change=run.given_change())
        polished = run.polish(setup, merged)
        with run.scorers(setup) as evaluation:
            run.consult_references(evaluation)
            winner, start = (
                Choice(
                    model,
                    Grades(evaluation.whole(f"{name} on validation rows", model, "validation")),
                )
                for name, model in (("Merged", merged), ("Anchor", anchor))
            )
            result = deliver(run, evaluation, winner, start, polished)
        publish(run, result)
    return result


def evaluate(file: JobFile, model: str, address: str | None) -> Result:
    """Always scores afresh, so that it can check a reported score."""
    has_pixels = any(task.kind == "image-classification" for task in file.job.tasks)
    with Hold(Store(file.job.store), model).living() if has_pixels else nullcontext():
        return _evaluate(file, model, address)


def _evaluate(file: JobFile, model: str, address: str | None) -> Result:
    progress = Progress()
    plan = check(file, "eval", progress)
    checkpoint = Finder(Path.cwd(), file.job.trust_remote_code).find(model, None, plan.base)
    experts = [expert.checkpoint for expert in plan.experts]
    layout = find_layout(plan.base, plan.layout.generates, [*experts, checkpoint])
    plan = replace(plan, layout=with_dtype(layout, plan.job.export.dtype))
    require_same_structure(checkpoint, plan.base, plan.layout)
    tasks = [
        replace(task, head=head_for_scoring(checkpoint, task.name, task.head, experts, plan.layout))
        for task in plan.tasks
        if task.head
    ]
    plan = replace(plan, tasks=tasks or plan.tasks)
    objective = Objective(plan.job)
    with (
        ray_session(address) as embedded,
        hardware_for(plan, progress, embedded) as (fleet, settings),
        ScorerPool(ScorerSetup.of(plan, settings, fleet, layers=[]), fleet) as pool,
    ):
        grader = Grader({task.name: task for task in plan.tasks}, with_closeness=False)
        evaluation = Evaluation(plan, pool, grader, None, progress)
        if not plan.job.objective.labels:
            evaluation.consult_references()
        scores = {
            split: objective.summary(evaluation.whole(f"{split.title()} rows", checkpoint, split))
            for split in SPLITS
        }
    engine = {"engine": settings.name, "precision": settings.precision}
    return {"format": RESULT_FORMAT, **engine, "scores": {"model": scores}}


def check(file: JobFile, purpose: Purpose, progress: Progress, begun: Begun | None = None) -> Plan:
    silence_libraries()
    with progress.stage("Check"):
        plan = make_plan(file, purpose, begun)
    for notice in plan.notices:
        progress.give_notice(notice)
    return plan


@contextmanager
def _checked_run(
    file: JobFile,
    command: Purpose,
    out: Place,
    address: str | None,
    progress: Progress,
    smoke: bool = False,
    *,
    overwrite: bool = False,
    on_own_ray: bool = False,
) -> Iterator[Run]:
    # Statistics on the head's disk would be lost with the head.
    store = store_root(file.job.store, None if isinstance(out, Path) else out / "store")
    if smoke:
        # Apart, so that no stage is skipped for what an earlier run has stored.
        out, store = out / SMOKE_FOLDER, store / SMOKE_FOLDER / uuid.uuid4().hex
        file = with_few_rows(file)
    file = replace(file, job=file.job.model_copy(update={"store": store}))
    earlier = inspect_folder(out, command)
    with ExitStack() as stack:
        if smoke:
            stack.callback(places.remove, store)
        hold = stack.enter_context(Hold(Store(store), out).living())
        if smoke:
            plan = with_few_steps(check(file, command, progress))
        else:
            plan = check(as_begun(file, earlier), command, progress, settled_in(earlier))
        require_inputs_elsewhere(out, plan)
        output = stack.enter_context(claim(out, progress.say))
        if smoke and earlier.header:
            forget_smoke_run(output, earlier.header)
        journal = Journal(out / JOURNAL)
        embedded = stack.enter_context(ray_session(address, partial(room_for, [plan], progress)))
        pinned = with_engine_as_begun(plan, journal)
        fleet, settings = stack.enter_context(
            hardware_for(pinned, progress, embedded or on_own_ray)
        )
        begin(journal, command, plan, settings, smoke, overwrite)
        if settings.precision in get_args(Precision):
            # For the recipe, since the rounds and the polish depend on it.
            plan = replace(plan, job=plan.job.model_copy(update={"precision": settings.precision}))
        limit = plan.job.resources.gpu_hours
        bill = stack.enter_context(Bill(out / BILL, limit, fleet.census.gpus, progress.started))
        run = Run(plan, output, journal, progress, replace(fleet, bill=bill), settings, hold)
        yield run
        run.drop_own_entries()


def room_for(plans: Iterable[Plan], progress: Progress) -> Room:
    """Size our own Ray for the largest plan. A shortage is an estimate, and so only a warning."""
    object_store, has_room = 0, True
    for plan in plans:
        memory = MemoryPlan.of(plan, Machine.here(Store(plan.job.store).folder))
        for shortage in memory.shortages():
            progress.give_notice(f"This job may not fit. {shortage}")
        if memory.spilled:
            progress.give_notice(
                f"The layers take {gb(memory.spilled)} and the object store holds "
                f"{gb(memory.object_store)}, so each trial reads them from disk."
            )
        object_store = max(object_store, memory.object_store_for_ray or 0)
        has_room &= memory.peak_memory < memory.machine.memory / 2
    return Room(object_store or None, has_room)
