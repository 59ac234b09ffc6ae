"""Reading the calibration files as a calibration set for each teacher."""

import random
from collections.abc import Mapping, Sequence
from statistics import fmean

from raymerge.config.job_file import JobFile
from raymerge.config.tasks import TaskSpec
from raymerge.models.checkpoints.checkpoint import Checkpoint
from raymerge.pipeline.planning.task_reader import CalibrationFile, TaskReader
from raymerge.tasks.example import Example, Limits
from raymerge.tasks.plan import CalibrationSet
from raymerge.tasks.reasoning import USUAL_LIMITS
from raymerge.tasks.task import Task, task_shares


def read_calibration_sets(
    job_file: JobFile,
    files: Sequence[CalibrationFile],
    teachers: Mapping[Checkpoint, str],
    tasks: Sequence[Task],
    base: Checkpoint,
    reader: TaskReader,
    limit: int,
) -> list[CalibrationSet]:
    default_length = TaskSpec.model_fields["max_new_tokens"].default
    outputs = {file.teacher: reader.kind(file).outputs for file in files}
    rows: dict[Checkpoint, list[Example]] = {teacher: [] for teacher in teachers}
    for file in files:
        with job_file.blaming(*file.place):
            rows[file.teacher] += reader.calibration_examples(file, limit)
    taught = {
        teacher: [task for task in tasks if (task.expert or base) == teacher]
        for teacher in teachers
        if rows[teacher]
    }
    shares = task_shares([task.spec for task in tasks])
    weights = {
        teacher: sum(shares[task.name] for task in its_tasks)
        for teacher, its_tasks in taught.items()
    }
    # An expert with no task counts as much as the others do on average.
    default = fmean([weight for weight in weights.values() if weight] or [1.0])
    return [
        CalibrationSet(
            teachers[teacher],
            teacher,
            random.Random(0).sample(rows[teacher], len(rows[teacher])),
            round((weights[teacher] or default) / default, 9),
            max((task.spec.max_new_tokens for task in its_tasks), default=default_length),
            its_tasks[0].stop if len({task.stop for task in its_tasks}) == 1 else (),
            # CLIP's heads belong to tasks, and any of an expert's shows what it has learnt.
            next((task.head for task in its_tasks if task.head), teacher),
            its_tasks[0].outputs if its_tasks else outputs[teacher],
            next(
                (x.model_copy(update={"samples": 1}) for t in its_tasks if (x := t.sampling)), None
            ),
            _limits(its_tasks),
        )
        for teacher, its_tasks in taught.items()
    ]


def _limits(tasks: Sequence[Task]) -> Limits:
    """Return the tasks' limits, within what a row that is trained on should have."""
    theirs = zip(*(task.limits for task in tasks), strict=True) if tasks else zip(USUAL_LIMITS)
    return Limits(*map(min, map(max, theirs), USUAL_LIMITS))
