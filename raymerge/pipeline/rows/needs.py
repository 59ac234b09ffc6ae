"""Decides which tasks of a search are to be given rows, and adds the tasks that are missing."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from raymerge.config.job import Job
from raymerge.config.tasks import KINDS, TaskSpec
from raymerge.models.checkpoints.checkpoint import Checkpoint
from raymerge.models.heads.task_heads import has_scorable_head
from raymerge.models.layout.layers import Layout
from raymerge.pipeline.planning.calibration import calibration_files
from raymerge.pipeline.planning.inputs import Inputs
from raymerge.tasks.kinds import default_kind, kind_of

#: With fewer rows of its own, a language model's task is given more like them.
FEW_ROWS = 64
_GUARD = "general"


@dataclass(frozen=True)
class Need:
    """A task that is to be given rows."""

    #: Its place among the job's tasks, or past them if the search adds it.
    index: int
    spec: TaskSpec
    key: Literal["written", "pooled"]
    #: Its expert, or the base for the task that guards a chat model's general skills.
    teacher: Checkpoint
    about: str | None = None

    @property
    def is_guard(self) -> bool:
        return self.spec.expert is None


def needs_of(
    inputs: Inputs, layout: Layout, tokenizer: Checkpoint | None, is_sketch: bool = False
) -> list[Need]:
    """List the tasks that are to be given rows. A sketch reads no tokenizer and no data."""
    job = inputs.file.job
    if job.pool and (layout.family.is_seq2seq or not layout.family.takes_rows):
        raise inputs.file.error(("pool",), f"a {layout.architecture} can't sort rows. Remove it.")
    writes = bool(job.write_rows) and layout.generates and not layout.family.is_seq2seq
    # Rows that neither teach nor choose would go unused.
    writes = (
        writes and (job.method.distils or not job.has_validation) and bool(tokenizer or is_sketch)
    )
    is_chat = writes and (is_sketch or bool(tokenizer and tokenizer.has_chat_template()))
    needs, added = list[Need](), len(job.tasks)
    for checkpoint, expert in inputs.experts.items():
        own = [
            (at, x)
            for at, x in enumerate(job.tasks)
            if inputs.by_name.get(x.expert or "") == checkpoint
        ]
        names = [name for name, each in inputs.by_name.items() if each == checkpoint]
        about = next(filter(None, (job.experts[x].about for x in names if x in job.experts)), None)
        count = own_rows(inputs, checkpoint, is_sketch) if job.pool or writes else FEW_ROWS
        if own:
            index, spec = own[0]
        elif layout.generates or (not is_sketch and has_scorable_head(checkpoint)):
            kind, name = default_kind(layout.family, checkpoint), _unused(expert.name, job)
            index, spec = added, TaskSpec(name=name, expert=names[0], kind=kind)
        else:
            continue
        has_no_rows = not (spec.has_rows("calibration") or spec.validation or spec.test)
        if is_chat and has_no_rows and "chat" not in spec.model_fields_set:
            spec = spec.model_copy(update={"chat": True})
        can_write = spec.calibration if count else about or (is_chat and spec.chat)
        if job.pool and not KINDS[spec.kind].takes_pool:
            message = f"{spec.kind} tasks can't take rows from a pool. Give each task its own."
            raise inputs.file.error(("pool",), message)
        if job.pool and not spec.pooled:
            needs.append(Need(index, spec, "pooled", checkpoint))
        elif writes and count < FEW_ROWS and can_write and not spec.provided:
            needs.append(Need(index, spec, "written", checkpoint, about))
        added += bool(needs) and needs[-1].index == added
    given = {need.teacher for need in needs} | {x.teacher for x in calibration_files(inputs)}
    if not given >= inputs.experts.keys():
        # Rows for only some experts would tilt the merge toward those.
        return []
    is_guarded = any(task.expert is None for task in job.tasks) or inputs.base in inputs.experts
    if is_chat and job.guard and not is_guarded and (is_sketch or inputs.base.has_chat_template()):
        spec = TaskSpec(
            name=_unused(_GUARD, job, needs), kind="generation", chat=True, overlong="skip"
        )
        needs.insert(0, Need(added, spec, "written", inputs.base))
    return needs


def own_rows(inputs: Inputs, expert: Checkpoint, is_sketch: bool = False) -> int:
    """Count the calibration rows that the job has for an expert. Only small counts are exact."""
    count = 0
    for file in (file for file in calibration_files(inputs) if file.teacher == expert):
        if is_sketch or not (file.path and file.spec):
            return FEW_ROWS
        with inputs.file.blaming(*file.place):
            count += len(kind_of(file.spec).read_rows(file.path, file.spec))
    return count


def with_files(inputs: Inputs, files: list[tuple[Need, Path]]) -> Inputs:
    """Return the inputs of the job in which these tasks have these files."""
    tasks = dict(enumerate(inputs.file.job.tasks))
    for need, path in sorted(files, key=lambda pair: pair[0].index):
        tasks[need.index] = need.spec.model_copy(update={need.key: path})
    job = inputs.file.job.with_defaults(tasks=list(tasks.values()))
    return replace(inputs, file=replace(inputs.file, job=job))


def _unused(name: str, job: Job, needs: list[Need] | None = None) -> str:
    taken = {x.name.casefold() for x in (*job.tasks, *(need.spec for need in needs or ()))}
    while name.casefold() in taken:
        name += "_"
    return name
