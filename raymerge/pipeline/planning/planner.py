"""Turns a job into a plan in three steps: its checkpoints, then its method, then its rows."""

from dataclasses import dataclass, replace

from raymerge.config.anchor import Anchor
from raymerge.config.job import Job, RowLimits
from raymerge.config.job_file import JobFile
from raymerge.config.method import JobFacts, parse_method
from raymerge.config.paper import paper_protocol
from raymerge.errors import choices_hint
from raymerge.methods.rules import needs_teachers, rule_of
from raymerge.models.checkpoints.checkpoint import Checkpoint
from raymerge.models.checkpoints.edits import Edits
from raymerge.models.checkpoints.expert_mean import ExpertMean
from raymerge.models.heads.task_heads import has_scorable_head, require_scorable
from raymerge.models.layout.discovery import find_layout, with_dtype
from raymerge.models.layout.layers import Layout
from raymerge.models.layout.parts import as_adapter, restricted
from raymerge.pipeline.planning.agreement import (
    agreement_tasks,
    held_out_share,
    without_unlabelled_rows,
)
from raymerge.pipeline.planning.anchor_choice import rival_anchors, settle_anchor
from raymerge.pipeline.planning.calibration import (
    calibration_files,
    gram_rows,
    read_calibration_sets,
)
from raymerge.pipeline.planning.checkpoint_check import (
    check_checkpoints,
    embedders,
    require_shared_head,
    settle_edits,
    shares_head,
)
from raymerge.pipeline.planning.held_out import separate
from raymerge.pipeline.planning.inputs import Inputs, ResumeState, find_inputs
from raymerge.pipeline.planning.job_check import (
    require_export_fits,
    require_kinds_fit,
    require_method_fits,
    tasks_without_rows,
    unused_row_keys,
)
from raymerge.pipeline.planning.task_reader import TaskReader
from raymerge.pipeline.planning.tokenizer_choice import choose_image_processor, choose_tokenizer
from raymerge.pipeline.planning.weights_check import check_weights
from raymerge.tasks.kinds.kind import TaskSources
from raymerge.tasks.plan import Command, Plan

_DISTILLATION_ROWS = 1024


@dataclass(frozen=True)
class Checked:
    """A job whose checkpoints have passed the check."""

    inputs: Inputs
    #: In the widest of the checkpoints' types, and before any part of it is left out.
    layout: Layout
    tokenizer: Checkpoint | None
    notices: list[str]


@dataclass(frozen=True)
class Draft:
    """A checked job whose method is settled, and whose rows are still to be read."""

    inputs: Inputs
    #: It has no tasks and no calibration rows.
    plan: Plan


def make_plan(file: JobFile, command: Command, resumed: ResumeState | None = None) -> Plan:
    return read_rows(settle_method(check_inputs(file, command, resumed), command))


def check_inputs(file: JobFile, command: Command, resumed: ResumeState | None = None) -> Checked:
    notices: list[str] = []
    inputs = find_inputs(file, command, resumed or ResumeState(), True, notices)
    layout = _widest_layout(inputs)
    require_kinds_fit(inputs.file, inputs.base, layout)
    if file.job.share_head:
        require_shared_head(inputs.file, layout, list(inputs.experts))
    tokenizer, edits = _check_checkpoints(inputs, layout, notices)
    inputs = replace(inputs, base=replace(inputs.base, edits=edits))
    layout = _widest_layout(inputs) if "vocab_size" in edits.settings else layout
    tokenizer = tokenizer and replace(tokenizer, edits=edits)
    return Checked(inputs, layout, tokenizer, notices)


def settle_method(checked: Checked, command: Command) -> Draft:
    """Choose the method's defaults, its anchors and the part of the model that it merges."""
    inputs, tokenizer, notices = checked.inputs, checked.tokenizer, list(checked.notices)
    file, base, experts = inputs.file, inputs.base, list(inputs.experts.values())
    layout = _merged_part(file, command, checked.layout, notices)
    has_calibration = bool(calibration_files(inputs))
    is_search, headless = command == "search", _headless(inputs, layout)
    can_judge = file.job.has_validation or (is_search and has_calibration)
    facts = JobFacts(is_search, layout.generates, has_calibration, can_judge, headless)
    if is_search and (unseen := tasks_without_rows(file.job)):
        notices.append(
            f"These tasks have no rows, so nothing shows what they lose: {', '.join(unseen)}."
        )
    if command == "eval":
        # Nothing is merged, so the workers needn't have room for the job's method.
        job, polish = file.job.model_copy(update={"method": parse_method("average")}), None
    else:
        job = file.job.method.settled(file, facts, notices)
        polish = job.polish if job.polish and job.polish.steps != 0 else None
        require_method_fits(replace(file, job=job), layout, polish, can_judge)
    default = settle_anchor(file, job.method.anchor, base.config.model_type)
    with file.blaming("method"):
        names = {*job.experts, *(expert.name for expert in experts)}
        check_weights(default, names, len(experts), layout, notices)
    anchors = {default.name or "checkpoint": default}
    if command == "search":
        anchors = rival_anchors(file, job, default, layout, notices)
    if command != "eval":
        notices += [*_unsolved_notices(job, layout, default), *unused_row_keys(job)]
    with file.blaming("tokenizer"):
        embedding = embedders(file, base, inputs.experts, tokenizer if job.tokenizer else None)
    require_export_fits(file, base, layout)
    rows = job.method.calibration_rows(facts)
    if polish or job.method.distils:
        rows = rows or _DISTILLATION_ROWS
    rows = (
        rows
        or rule_of(default).calibration_rows
        or paper_protocol(layout.generates).calibration_rows
    )
    plan = Plan(
        command, job, base, layout, experts, [], tokenizer, anchors, inputs.anchor, [],
        job.rows.calibration or rows, polish, notices,
        {name: inputs.by_name[name] for name in job.experts}, embedding,
    )  # fmt: skip
    return Draft(inputs, plan)


def read_rows(draft: Draft, limits: RowLimits | None = None) -> Plan:
    """Read the rows that the plan needs, within `limits` in the place of the job's own."""
    inputs, plan = draft.inputs, replace(draft.plan, notices=list(draft.plan.notices))
    if limits:
        file = replace(inputs.file, job=inputs.file.job.model_copy(update={"rows": limits}))
        inputs, rows = replace(inputs, file=file), limits.calibration or plan.calibration_rows
        plan = replace(
            plan, job=plan.job.model_copy(update={"rows": limits}), calibration_rows=rows
        )
    if plan.job.tasks or _needs_grams(plan) or _needs_teachers(plan):
        plan = with_rows(inputs, plan, TaskReader(task_sources(inputs, plan)), held_out_share(plan))
        for each in plan.calibration_sets:
            with inputs.file.blaming(*inputs.locator.places.get(each.teacher, ("base",))):
                require_scorable(each.head, plan.layout)
    return replace(plan, notices=list(dict.fromkeys(plan.notices)))


def with_rows(inputs: Inputs, plan: Plan, reader: TaskReader, held_out: float) -> Plan:
    """Fill a draft's plan with the reader's rows. `held_out` is the share that scores agreement."""
    job, limit, files = plan.job, plan.calibration_rows, calibration_files(inputs)
    tasks = [reader.task(at, inputs.by_name.get(x.expert or "")) for at, x in enumerate(job.tasks)]
    agreement = agreement_tasks(files, tasks, inputs.experts, reader, held_out) if held_out else []
    tasks, unlabelled = without_unlabelled_rows(tasks, reader)
    agreement += unlabelled
    if _needs_grams(plan):
        rows = gram_rows(inputs, reader, limit)
        plan = replace(
            plan, experts=[replace(x, calibration=rows[x.checkpoint]) for x in plan.experts]
        )
    if _needs_teachers(plan):
        plan = replace(plan, calibration_sets=read_calibration_sets(inputs, tasks, reader, limit))
        names = [each.name for each in plan.calibration_sets]
        named = {("method", *place): name for place, name in job.method.named_teachers.items()}
        balanced = plan.polish.balance if plan.polish else None
        named |= {("polish", "balance", name): name for name in balanced or ()}
        for place, name in named.items():
            if name not in names:
                message = f"no expert is named '{name}'. {choices_hint(name, names)}"
                raise inputs.file.error(place, message)
    if agreement:
        job = job.with_defaults(tasks=[*job.tasks, *(x.spec for x in agreement)], hold_out=held_out)
    return replace(plan, job=job, tasks=tasks + agreement)


def _needs_grams(plan: Plan) -> bool:
    return plan.job.method.needs_grams or rule_of(plan.job.method.anchor).needs_grams


def _needs_teachers(plan: Plan) -> bool:
    return plan.job.method.distils or bool(plan.polish) or needs_teachers(plan)


def _widest_layout(inputs: Inputs) -> Layout:
    with inputs.file.blaming("base"):
        shares = shares_head(inputs.file.job, inputs.base)
        return find_layout(inputs.base, inputs.generates, inputs.merged, shares)


def _check_checkpoints(
    inputs: Inputs, layout: Layout, notices: list[str]
) -> tuple[Checkpoint | None, Edits]:
    """Return the source of the tokenizer or image processor, and the edits to the base."""
    file, base, locator, named = inputs.file, inputs.base, inputs.locator, None
    if asked := file.job.tokenizer:
        named = inputs.by_name.get(asked.checkpoint)
        named = named or locator.find(asked.checkpoint, asked.revision, "tokenizer")
    given = file, named, base, inputs.by_name, notices
    places = {checkpoint: locator.places[checkpoint] for checkpoint in inputs.merged}
    notices += check_checkpoints(file, base, layout, places)
    if layout.sees_images:
        return choose_image_processor(*given), Edits()
    source = choose_tokenizer(*given, layout.generates)
    return source, settle_edits(file, base, layout, places, source, notices)


def _merged_part(file: JobFile, command: Command, widest: Layout, notices: list[str]) -> Layout:
    job, layout = file.job, with_dtype(widest, file.job.export.dtype)
    if widest.dtype.itemsize > max(layout.dtype.itemsize, layout.base_dtype.itemsize):
        notices.append(
            f"export.dtype is {job.export.dtype}, which rounds away much of the experts' "
            "smaller changes. `auto` would keep them."
        )
    with file.blaming("only", "layers"):
        layout = restricted(layout, job.only) if job.only else layout
    if job.export.lora and layout.generates and command != "eval":
        notices.append(
            "An adapter holds only the layers' matrices, so with `export.lora` the embeddings, "
            "norms, biases and any routed experts stay the base's, in model/ too."
        )
        return as_adapter(layout)
    return layout


def _headless(inputs: Inputs, layout: Layout) -> tuple[str, ...]:
    tasked = {inputs.by_name.get(task.expert or "") for task in inputs.file.job.tasks}
    return tuple(
        expert.name
        for checkpoint, expert in inputs.experts.items()
        if not (layout.generates or checkpoint in tasked)
        and (layout.family.is_zero_shot or not has_scorable_head(checkpoint))
    )


def _unsolved_notices(job: Job, layout: Layout, anchor: Anchor) -> list[str]:
    shapes = (item for layer in layout.layers[:-1] for item in layer.shapes.items())
    stacked = next((name for name, shape in shapes if len(shape) == 3 and min(shape) > 1), None)
    if not stacked or (
        job.method.is_plain and (anchor.tensors or rule_of(anchor).tensors) == "all"
    ):
        return []
    return [
        f"Tensors such as {stacked} hold several matrices, and aren't solved or "
        "decomposed. `task-arithmetic`, `ties` and `dare` merge them; others average them."
    ]


def task_sources(inputs: Inputs, plan: Plan) -> TaskSources:
    file, base, layout = inputs.file, plan.base, plan.layout
    if plan.tokenizer is None:
        lacking = "image processor" if layout.sees_images else "tokenizer"
        if isinstance(base, ExpertMean):
            message = f"the experts have no {lacking}. Name a checkpoint that has theirs."
            raise file.error(("tokenizer",), message)
        raise file.error(("base",), f"{base} has no {lacking}. Save one beside it.")
    given = file, base, layout, plan.tokenizer, inputs.locator.find, separate(file, plan.notices)
    return TaskSources(*given, experts=inputs.by_name, embedders=plan.embedders)
