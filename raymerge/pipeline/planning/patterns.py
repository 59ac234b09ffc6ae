"""Spelling out a job's patterns of experts, such as `run/checkpoint-*`."""

import re
from collections.abc import Collection
from dataclasses import replace

from raymerge.config.job import ExpertSource
from raymerge.config.job_file import JobFile, KeyPath
from raymerge.config.tasks import TaskSpec
from raymerge.models.checkpoints.runs import checkpoints_matching, is_pattern


def is_one_pattern(file: JobFile) -> bool:
    """Whether one pattern gives all of the job's experts."""
    job = file.job
    names = {task.expert for task in job.tasks if task.expert and task.expert not in job.experts}
    names |= {source.checkpoint for source in job.experts.values()}
    return len(names) == 1 and is_pattern(names.pop(), file.folder)


def with_patterns_expanded(file: JobFile, notices: list[str]) -> JobFile:
    """Give each match an entry in `experts`, and a copy of any task that names its pattern."""
    job, written = file.job, dict[KeyPath, KeyPath]()

    def matches(name: str, revision: str | None, *place: str | int) -> dict[str, str]:
        with file.blaming(*place):
            found = checkpoints_matching(name, revision, file.folder)
        notices.append(f"{name} matches {', '.join(found)}.")
        return found

    experts, members = dict[str, ExpertSource](), dict[str, dict[str, str]]()
    for name, source in job.experts.items():
        if not is_pattern(source.checkpoint, file.folder):
            experts[name] = source
            continue
        for step, path in matches(source.checkpoint, source.revision, "experts", name).items():
            own = members.setdefault(name, {})[step] = _name(name, step, [*job.experts, *experts])
            experts[own] = source.model_copy(update={"checkpoint": path})
            written["experts", own] = "experts", name
    tasks: list[TaskSpec] = []
    for index, task in enumerate(job.tasks):
        steps = members.get(named := task.expert or "", {})
        if is_pattern(named, file.folder):
            steps = matches(named, None, "tasks", index, "expert")
        # The latest comes first, since a classifier is exported with its first task's head.
        for step, expert in reversed(steps.items()):
            name = _name(task.name, step, [each.name for each in (*job.tasks, *tasks)])
            keys = {"name": name, "expert": expert, "weight": task.weight / len(steps)}
            written["tasks", len(tasks)] = "tasks", index
            tasks.append(task.model_copy(update=keys))
        if not steps:
            written["tasks", len(tasks)] = "tasks", index
            tasks.append(task)
    return replace(file, job=job.with_defaults(experts=experts, tasks=tasks), written=written)


def _name(stem: str, step: str, taken: Collection[str]) -> str:
    name = f"{stem[:50]}-{re.sub(r'[^0-9A-Za-z_.-]+', '-', step)[-40:]}".rstrip("-.")
    while name.casefold() in map(str.casefold, taken):
        name += "_"
    return name
