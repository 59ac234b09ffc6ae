"""Tasks that score agreement with a teacher, where it has no validation rows of its own."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from raymerge.config.tasks import TaskSpec
from raymerge.models.checkpoints.checkpoint import Checkpoint
from raymerge.models.heads.task_heads import has_scorable_head
from raymerge.pipeline.planning.task_reader import CalibrationFile, TaskReader
from raymerge.tasks.data.splitting import sample
from raymerge.tasks.example import Example
from raymerge.tasks.plan import Expert, Plan
from raymerge.tasks.task import Task

_USUAL_SHARE = 0.2
# A reply's opening shows most of what a model has forgotten, and every trial reads it.
_REPLY_TOKENS = 64


def held_out_share(plan: Plan) -> float:
    """Return the job's `hold_out`, which by default is 0 where validation rows choose nothing."""
    job, polish = plan.job, plan.polish
    if job.hold_out is not None:
        return job.hold_out
    chooses = plan.command != "merge" or (polish and polish.keep == "if-better")
    return _USUAL_SHARE if plan.command == "search" or (chooses and job.has_validation) else 0


def agreement_tasks(
    files: Sequence[CalibrationFile],
    tasks: Sequence[Task],
    experts: Mapping[Checkpoint, Expert],
    reader: TaskReader,
    share: float,
) -> list[Task]:
    """Return one for each task, or expert with no task, that has only calibration rows."""
    sources, found = reader.sources, dict[str, Task]()
    # A task's own file comes before its expert's.
    for file in sorted(files, key=lambda file: file.spec is None):
        if file.spec:
            own = [task for task in tasks if task.name == file.spec.name]
        else:
            own = [task for task in tasks if task.expert == file.teacher]
        name = own[0].name if own else experts[file.teacher].name
        can_run = (
            own
            or sources.layout.generates
            or (not sources.layout.family.is_zero_shot and has_scorable_head(file.teacher))
        )
        if can_run and name not in found and not any("validation" in x.examples for x in own):
            with sources.file.blaming(*file.place):
                its_files = [x for x in files if x.spec is file.spec] if file.spec else [file]
                rows = [row for each in its_files for row in reader.hold_out(each, share)]
                task = _agreement_task(
                    name, file.teacher, reader.kind(file).name, next(iter(own), None), rows, reader
                )
            if task.name in {spec.name for spec in sources.file.job.tasks}:
                message = f"'{task.name}' is the name of the held-out rows of {name}. Rename it."
                raise sources.file.error(("tasks",), message)
            found[name] = task
    sources.separation.notices += [
        f"{name} has no validation rows and too few others to hold out, so no choice counts it."
        for name, task in found.items()
        if not task.examples["validation"]
    ]
    return [task for task in found.values() if task.examples["validation"]]


def without_unlabelled_rows(
    tasks: Sequence[Task], reader: TaskReader
) -> tuple[list[Task], list[Task]]:
    """Move the validation rows of each task with `labels: false` to one that scores agreement."""
    kept, standing_in = [], []
    for task in tasks:
        if not task.spec.labels and "validation" in task.examples:
            rows = [
                replace(row, answer=None, loglikelihood_requests=())
                for row in task.examples["validation"]
            ]
            teacher = task.expert or reader.sources.base
            agreement = _agreement_task(task.name, teacher, task.spec.kind, task, rows, reader)
            if not agreement.examples["validation"]:
                message = f"the validation rows of {task.name} leave no room for a reply."
                raise reader.sources.file.error(("tasks",), f"{message} Shorten them.")
            standing_in.append(agreement)
            task = replace(
                task, examples={x: each for x, each in task.examples.items() if x != "validation"}
            )
        kept.append(task)
    return kept, standing_in


def _agreement_task(
    name: str,
    teacher: Checkpoint,
    kind: str,
    task: Task | None,
    held_out: Sequence[Example],
    reader: TaskReader,
) -> Task:
    base, generates = reader.sources.base, reader.sources.layout.generates
    keys = task.spec.model_dump(include={"group", "weight", "floor", "classes"}) if task else {}
    asked = task.max_new_tokens + 2 if task else _REPLY_TOKENS
    length = min(asked, _REPLY_TOKENS, base.positions // 2)
    spec = TaskSpec(name=name, kind=task.spec.kind if task else kind, **keys)
    spec = spec.with_defaults(name=f"{name} (agreement)", max_new_tokens=length)
    rows = [
        row for row in held_out if not generates or row.longest_prompt + length <= base.positions
    ]
    head = task.head if task else None if generates else teacher
    return Task(
        spec, task.expert if task else teacher, head,
        {"validation": sample(rows, reader.sources.file.job.rows.validation)},
        task.stop if task else (), stands_for=name,
    )  # fmt: skip
