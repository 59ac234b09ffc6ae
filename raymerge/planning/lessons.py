"""Reading the calibration files as lessons, one for each teacher."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from raymerge.checkpoints.reading import Checkpoint
from raymerge.job_file import JobFile, KeyPath
from raymerge.job_tasks import TaskSpec
from raymerge.job_values import DataSource
from raymerge.plan import Lesson
from raymerge.planning.task_planner import TaskPlanner
from raymerge.tasks.example import Example
from raymerge.tasks.objective import task_shares
from raymerge.tasks.task import Task


@dataclass(frozen=True)
class CalibrationFile:
    #: None for an lm-eval task's own rows.
    path: DataSource | None
    place: KeyPath
    teacher: Checkpoint
    #: None if the file is an expert's own.
    spec: TaskSpec | None


def read_lessons(
    job_file: JobFile,
    files: Sequence[CalibrationFile],
    teachers: Mapping[Checkpoint, str],
    tasks: Sequence[Task],
    base: Checkpoint,
    reader: TaskPlanner,
    limit: int,
) -> list[Lesson]:
    plain = TaskSpec(name="any", kind="generation")
    rows: dict[Checkpoint, list[Example]] = {teacher: [] for teacher in teachers}
    for file in files:
        with job_file.blaming(*file.place):
            rows[file.teacher] += reader.lesson_rows(file.path, file.spec, limit)
    taught = {
        teacher: [task for task in tasks if (task.expert or base) == teacher]
        for teacher in teachers
        if rows[teacher]
    }
    shares = task_shares([task.spec for task in tasks])
    weights = {teacher: sum(shares[task.name] for task in own) for teacher, own in taught.items()}
    # An expert with no task counts as much as the others do on average.
    usual = fmean([weight for weight in weights.values() if weight] or [1.0])
    return [
        Lesson(
            teachers[teacher],
            teacher,
            random.Random(0).sample(rows[teacher], len(rows[teacher])),
            round((weights[teacher] or usual) / usual, 9),
            max((task.spec.max_new_tokens for task in own), default=plain.max_new_tokens),
            own[0].stop if len({task.stop for task in own}) == 1 else (),
            # CLIP's heads belong to tasks, and any of an expert's shows what it has learnt.
            next((task.head for task in own if task.head), teacher),
        )
        for teacher, own in taught.items()
    ]
