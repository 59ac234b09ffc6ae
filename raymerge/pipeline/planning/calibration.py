"""Reading the calibration files as a calibration set for each teacher."""

import random
from collections.abc import Sequence
from statistics import fmean

from raymerge.config.tasks import TaskSpec
from raymerge.models.checkpoints.checkpoint import Checkpoint
from raymerge.pipeline.planning.inputs import Inputs, unused_name
from raymerge.pipeline.planning.task_reader import CalibrationFile, TaskReader
from raymerge.tasks.example import Example, Limits, Tokens
from raymerge.tasks.plan import CalibrationSet
from raymerge.tasks.reasoning import USUAL_LIMITS
from raymerge.tasks.task import Task, task_shares


def calibration_files(inputs: Inputs) -> list[CalibrationFile]:
    job, by_name = inputs.file.job, inputs.by_name
    files = [
        CalibrationFile(path, ("experts", name, "calibration"), by_name[name], None)
        for name, source in job.experts.items()
        if (path := source.calibration)
    ]
    for index, spec in enumerate(job.tasks):
        teacher = by_name[spec.expert] if spec.expert else inputs.base
        if spec.calibration or spec.lm_eval:
            files.append(
                CalibrationFile(spec.calibration, ("tasks", index, "calibration"), teacher, spec)
            )
        files += [
            CalibrationFile(x, ("tasks", index, key), teacher, spec)
            for key, x in spec.provided.items()
        ]
    return files


def gram_rows(inputs: Inputs, reader: TaskReader, limit: int) -> dict[Checkpoint, list[Tokens]]:
    """Read the rows on which each expert's activation Grams are collected."""
    files = [x for x in calibration_files(inputs) if x.spec is None or x.spec.expert]
    _require_calibration(inputs, files)
    rows: dict[Checkpoint, list[Tokens]] = {expert: [] for expert in inputs.experts}
    for file in files:
        with inputs.file.blaming(*file.place):
            rows[file.teacher] += reader.gram_rows(file, limit)
    return rows


def read_calibration_sets(
    inputs: Inputs, tasks: Sequence[Task], reader: TaskReader, limit: int
) -> list[CalibrationSet]:
    files, base = calibration_files(inputs), inputs.base
    _require_calibration(inputs, files)
    teachers = {checkpoint: expert.name for checkpoint, expert in inputs.experts.items()}
    teachers.setdefault(base, unused_name("base", inputs.experts.values()))
    default_length = TaskSpec.model_fields["max_new_tokens"].default
    outputs = {file.teacher: reader.kind(file).outputs for file in files}
    rows: dict[Checkpoint, list[Example]] = {teacher: [] for teacher in teachers}
    for file in files:
        with inputs.file.blaming(*file.place):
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
            keeps_unfinished=inputs.file.job.unfinished_answers == "keep",
        )
        for teacher, its_tasks in taught.items()
    ]


def _require_calibration(inputs: Inputs, files: list[CalibrationFile]) -> None:
    for checkpoint, expert in inputs.experts.items():
        if not any(file.teacher == checkpoint for file in files):
            raise inputs.file.error(
                inputs.locator.places[checkpoint],
                f"'{expert.name}' has no calibration rows. Add a `calibration` file, or use "
                "`method: {name: bmm, statistics: data-free}` with `polish: false`.",
            )


def _limits(tasks: Sequence[Task]) -> Limits:
    """Return the tasks' limits, within what a row that is trained on should have."""
    theirs = zip(*(task.limits for task in tasks), strict=True) if tasks else zip(USUAL_LIMITS)
    return Limits(*map(min, map(max, theirs), USUAL_LIMITS))
