"""Runs the polish on a group of workers, and records its checkpoints."""

import logging
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from raymerge.methods.assembly.candidate import Candidate
from raymerge.methods.sizes import Sizes
from raymerge.pipeline.context import Context
from raymerge.pipeline.costs.polish import max_workers, training_memory
from raymerge.pipeline.polishing.entries import PolishEntries, model_folder
from raymerge.runtime.executor import GroupWork
from raymerge.runtime.worker import Worker
from raymerge.searching.journal import Record
from raymerge.storage.remote.bucket import StoragePath
from raymerge.training.arrangement import PassMemory
from raymerge.training.distiller import Checkpoints, Deadline, Distiller
from raymerge.training.group import Group, Step
from raymerge.training.schedule import Schedule

log = logging.getLogger(__name__)


class TimeLimit(NamedTuple):
    #: In seconds from the command's start.
    end: float
    most_steps: int


def train(
    context: Context,
    distiller: Distiller,
    start: Candidate,
    entries: PolishEntries,
    limit: TimeLimit | None,
) -> Schedule | None:
    """Store the polished model and return its schedule, or None if no step beat the start."""
    plan, rank, schedule = context.plan, distiller.parameters.rank, distiller.schedule
    if rank:
        log.info("The polish trains changes of rank %d, not whole weights.", rank)
    memory, every = (
        training_memory(Sizes(plan, context.settings)),
        plan.job.resources.checkpoint_every,
    )
    folder_for = partial(model_folder, entries.store, entries.key)
    # What a crash may have left of the model.
    entries.model(schedule).remove()

    def begin() -> GroupWork:
        nonlocal schedule
        schedule = distiller.schedule
        if latest := entries.resumable(schedule, adopts=bool(limit)):
            log.info("The polish goes on from step %d.", latest.step)
            schedule = replace(schedule, revisions=schedule.revisions or latest.revisions)
        deadline = Deadline(limit.end - context.budget.elapsed, limit.most_steps) if limit else None
        checkpoints, resumed = (
            Checkpoints(entries.checkpoints, every, latest),
            replace(distiller, schedule=schedule),
        )
        return partial(_polish, resumed, start, folder_for, memory, checkpoints, deadline)

    # A step's gradients of whole weights would take longer to cross a network than to compute.
    group = context.executor.in_group(begin, max_workers(plan), not rank)
    shown = latest.step if (latest := entries.resumable(schedule, adopts=bool(limit))) else 0
    seconds, kept = limit.end - context.budget.elapsed if limit else None, None
    total = None if limit else schedule.last_step
    with context.progress.bar("Polish", total, shown, seconds) as advance, closing(group):
        for step in group:
            schedule = replace(schedule, revisions=step.revisions)
            if step.is_saved:
                entries.note_saved(step._replace(revisions=schedule.until(step.done).revisions))
            if step.done > shown:
                shown = step.done
                advance(f"Planned: {schedule.last_step}. {step.note}" if limit else step.note)
            if step.is_last:
                kept, key = step.kept, entries.checkpoints.key
                schedule = replace(schedule, stop_at=kept or schedule.stop_at)
                # Before the workers write it, so that it is held and can be found again.
                entries.model(schedule).remove()
                choices: Record = {"replanned": [key, schedule.revisions]} if limit else {}
                if kept is not None and not context.budget.is_finishing:
                    choices["best_step"] = [key, kept]
                if choices:
                    context.journal.append("chose", choices=choices)
    return None if kept == 0 else schedule


def _polish(
    distiller: Distiller,
    start: Candidate,
    folder_for: Callable[[Schedule], StoragePath],
    memory: PassMemory,
    checkpoints: Checkpoints,
    deadline: Deadline | None,
    worker: Worker,
    group: Group,
) -> Iterator[Step]:
    arrangement = memory.arranged(group)
    log.debug("The polish has %s.", arrangement)
    given = worker.model, worker.unkept_weights(start), folder_for, group, arrangement
    return distiller.polish(*given, checkpoints, deadline)
