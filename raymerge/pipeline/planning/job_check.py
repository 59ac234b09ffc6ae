"""Refuses a job whose keys don't suit its command, its method or its model."""

from importlib.util import find_spec

from raymerge.config.job import Job, Polish
from raymerge.config.job_file import JobFile
from raymerge.config.tasks import SPLITS, TaskSpec
from raymerge.evaluation.engines import require_engine
from raymerge.models.checkpoints.checkpoint import Checkpoint
from raymerge.models.layout.layers import Layout
from raymerge.tasks.kinds import kind_of
from raymerge.tasks.plan import Command

#: What to say of a key that the job's method doesn't list among its `job_keys`.
_OF_OTHER_METHODS = {
    "preset": "the paper's method is bmm. Remove one of the two.",
    "posterior": "it is that of `method: bmm`, unpolished, in the last MLP. Set that or remove it.",
    "polish.first": "it belongs to two-sided. Remove it.",
    "polish.tune": "it belongs to two-sided. Remove it.",
}


def tasks_without_rows(job: Job) -> list[str]:
    """Name the tasks that have no file of any use, and whose experts have none either."""
    taught = {name for name, source in job.experts.items() if source.calibration}
    return [task.name for task in job.tasks if task.expert not in taught and not _has_rows(task)]


def _has_rows(task: TaskSpec) -> bool:
    return task.has_rows("calibration") or any(map(task.has_rows, SPLITS))


def unused_row_keys(job: Job) -> list[str]:
    """Return a notice for each key that asks for rows which this run hasn't made."""
    notices = []
    if job.pool and not any(task.pooled for task in job.tasks):
        notices.append("`pool` isn't used. Only `raymerge search` sorts its rows.")
    written = {task.expert for task in job.tasks if task.written}
    if unused := [name for name, x in job.experts.items() if x.about and name not in written]:
        notices.append(
            f"The `about` of {', '.join(unused)} isn't used. `raymerge search` writes prompts for "
            "a language model that has few rows, if every other expert has or can write some."
        )
    return notices


def require_runnable(file: JobFile, command: Command) -> None:
    """Refuse what is wrong whatever the checkpoints turn out to be."""
    job = file.job
    _require_data_for_purpose(file, command)
    with file.blaming("engine"):
        require_engine(job.engine, kind_of(job.tasks[0]) if job.tasks else None)
    for name in ("wandb", "mlflow") if command == "search" else ():
        if getattr(job.trackers, name) is not None and not find_spec(name):
            raise file.error(("trackers",), f"{name} isn't installed: pip install {name}.")
    if job.objective.length_penalty and not (job.tasks and kind_of(job.tasks[0]).generates):
        raise file.error(("objective", "length_penalty"), "no task generates. Remove it.")


def _require_data_for_purpose(file: JobFile, command: Command) -> None:
    tasks = file.job.tasks
    if command == "eval" and not any(task.has_rows("validation") or task.test for task in tasks):
        raise file.error(("tasks",), "nothing to score. Add a `data`, `validation` or `test` file.")
    if command != "eval" and not file.job.experts and not any(t.expert for t in tasks):
        raise file.error((), "nothing to merge. Add `experts`, or an `expert` to a task.")
    for index, task in enumerate(tasks):
        if not task.expert and not _has_rows(task):
            message = "it has no expert and no rows. To guard the base, give it `calibration`."
            raise file.error(("tasks", index), message)


def require_kinds_fit(file: JobFile, base: Checkpoint, layout: Layout) -> None:
    has_rows = file.job.tasks or any(x.calibration for x in file.job.experts.values())
    if has_rows and not layout.family.takes_rows:
        raise file.error(
            ("tasks", 0, "kind") if file.job.tasks else ("experts",),
            f"{base} is a {layout.architecture}, which can't do any kind of task. To merge it "
            "with no data, list its fine-tunes under `experts`, with no tasks or rows.",
        )
    for index, spec in enumerate(file.job.tasks):
        if not kind_of(spec).suits_family(layout.family):
            message = f"{base} is a {layout.architecture}, which can't do {spec.kind}."
            place = ("tasks", index, "kind")
            raise file.error(place, f"{message} Correct one of the two.")


def require_export_fits(file: JobFile, base: Checkpoint, layout: Layout) -> None:
    asked = file.job.export
    if asked.classifiers and (layout.generates or layout.family.is_zero_shot):
        message = f"a {layout.architecture} has no trained heads. Remove this key."
        raise file.error(("export", "classifiers"), message)
    if asked.lora and not layout.generates:
        raise file.error(("export", "lora"), "it is for language models. Remove it.")
    if asked.lora and (base.edits.new_ids or "rope_parameters" in base.edits.settings):
        message = "an adapter can't hold the experts' new tokens or RoPE settings. Remove it."
        raise file.error(("export", "lora"), message)


def require_method_fits(
    file: JobFile, layout: Layout, polish: Polish | None, can_judge: bool
) -> None:
    """Refuse the keys that the job's settled method, or the model's depth, can't honour."""
    job = file.job
    given = {
        "preset": job.preset,
        "posterior": job.posterior,
        "polish.first": polish and polish.first,
        "polish.tune": polish and polish.tune,
    }
    for key, message in _OF_OTHER_METHODS.items():
        if given[key] and key not in job.method.job_keys:
            raise file.error(tuple(key.split(".")), message)
    if polish and polish.keep == "if-better" and not can_judge:
        message = "nothing can judge it. Add a `validation` file, or `polish.keep: always`."
        raise file.error(("polish",), message)
    # An option that is a tuple has a value for each block of layers.
    counts = {("method", key): len(value) for key, value in job.method if isinstance(value, tuple)}
    for place, count in ({("search", "blocks"): job.search.blocks or 1} | counts).items():
        if count > (depth := layout.depth):
            message = f"{count} blocks can't be made of {depth} layers. Use {depth} or fewer."
            raise file.error(place, message)
    if job.posterior and (polish or layout.last_matrix in layout.layers[-2].left_out):
        raise file.error(("posterior",), _OF_OTHER_METHODS["posterior"])
    is_labelled = any(task.validation for task in job.tasks if kind_of(task).classifies)
    if job.posterior and not (job.objective.labels and is_labelled):
        message = "it needs labelled `validation` rows of a classification task. Add some."
        raise file.error(("posterior",), message)
