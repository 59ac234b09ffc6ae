"""Reading earlier releases' recipes and searches by the rules that they were made under."""

from collections.abc import Set
from dataclasses import replace

from raymerge.config.job import Export, Job, Polish
from raymerge.config.tasks import KINDS, USES, TaskSpec
from raymerge.config.values import DataPart

_RECIPE_KEYS = {
    "format", "base", "engine", "precision", "method", "polish", "objective", "experts", "rows",
    "search", "tasks",
}  # fmt: skip


def migrated(job: Job, keys: Set[str]) -> Job:
    """Spell out what a recipe of format 1 took for granted. `keys` are those of the job's file."""
    if "recipe_format" in keys or not keys >= _RECIPE_KEYS:
        return job
    job = job if "export" in keys else with_first_defaults(job)
    job = with_fixed_rates(job) if job.polish else job
    export = job.export.model_copy(update={"classifiers": bool(job.export.classifiers)})
    unset = {} if "unfinished_answers" in keys else {"unfinished_answers": "drop"}
    return job.model_copy(update={"export": export, "share_head": bool(job.share_head), **unset})


def with_first_defaults(job: Job) -> Job:
    """Spell out the defaults that have changed, so that the job gives the model that it gave."""
    first = {"shared_rows": "train", "control_tokens": "mean", "export": Export(dtype="base")}
    tasks = list(map(_task_as_first, job.tasks))
    unset = {key: value for key, value in first.items() if key not in job.model_fields_set}
    return job.model_copy(update=unset | {"tasks": tasks})


def with_fixed_rates(job: Job) -> Job:
    """Return the job with a polish that has one temperature, and steps of a fixed size."""
    polish = job.polish or Polish()
    fixed = {"rate_factor": polish.rate_factor or 1.0, "temperature": polish.temperature or 2.0}
    return job.with_defaults(polish=polish.with_defaults(**fixed))


def _task_as_first(task: TaskSpec) -> TaskSpec:
    if "scorer" in KINDS[task.kind].keys and not task.lm_eval:
        task = task.model_copy(update={"max_new_tokens": task.max_new_tokens})
    if not task.data or "keep_classes" in task.split.model_fields_set:
        return task
    parts = {use: part for use in USES if isinstance(part := getattr(task, use), DataPart)}
    task = task.with_defaults(**{use: replace(x, keeps_classes=False) for use, x in parts.items()})
    return task.model_copy(update={"split": task.split.model_copy(update={"keep_classes": False})})
