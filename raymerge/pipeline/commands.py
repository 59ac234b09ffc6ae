"""`search`, `merge` and `eval`. The stages of the first two are listed by the job's solver."""

from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

from raymerge.config.job_file import JobFile
from raymerge.config.tasks import SPLITS
from raymerge.config.values import Source
from raymerge.evaluation.evaluator import AsReleased
from raymerge.models.checkpoints.checkpoint import Checkpoint
from raymerge.models.checkpoints.expert_mean import ExpertMean
from raymerge.models.checkpoints.finder import Finder
from raymerge.models.checks.compatibility import require_same_rope, require_same_structure
from raymerge.models.device import DeviceSettings
from raymerge.models.heads.task_heads import NamedHead, head_for_scoring
from raymerge.models.layout.discovery import find_layout, with_dtype
from raymerge.pipeline.context import Context, State
from raymerge.pipeline.costs.pacing import run_stage
from raymerge.pipeline.planning.base_choice import names_its_base
from raymerge.pipeline.setting_up import checked_plan, open_run, replanned
from raymerge.pipeline.solver import stages_of
from raymerge.pipeline.workers import open_workers
from raymerge.report.logs import RunLog
from raymerge.report.page import write_report
from raymerge.report.progress import Progress
from raymerge.report.result import RESULT_FORMAT, Result, write_result
from raymerge.runtime.executor import Executor
from raymerge.storage.remote.bucket import StoragePath
from raymerge.storage.store.artifacts import Store
from raymerge.storage.store.holds import Hold
from raymerge.tasks.kinds import kind_of
from raymerge.tasks.plan import Plan


def search(
    file: JobFile,
    out: StoragePath,
    where: Executor | str | None,
    smoke: bool = False,
    heard: set[str] | None = None,
    started: float | None = None,
    finishes: bool = False,
) -> Result:
    """Search on an executor, or at an address. Notices that were `heard` aren't repeated."""
    progress = Progress(heard, started)
    with open_run(file, "search", out, progress, where, smoke, finishes=finishes) as run:
        return run_stages(*run, {"smoke": True} if smoke else {})


def merge(
    file: JobFile,
    out: StoragePath,
    where: Executor | str | None,
    overwrite: bool = False,
    started: float | None = None,
) -> Result:
    with open_run(file, "merge", out, Progress(started=started), where, overwrite=overwrite) as run:
        return run_stages(*run, {})


def evaluate(file: JobFile, model: str, where: Executor | str | None) -> Result:
    """Score a checkpoint afresh, so that a reported score can be checked."""
    progress = Progress()
    job = file.job
    if not (job.base or job.experts or any(task.expert for task in job.tasks)):
        own = Source(checkpoint=str(Path(model).resolve()) if Path(model).exists() else model)
        file = replace(file, job=job.with_defaults(base=own))
    uses_store = not names_its_base(file) or any(kind_of(task).sees_images for task in job.tasks)
    with Hold(Store(job.store), model).living() if uses_store else nullcontext():
        plan, checkpoint = _with_model(checked_plan(file, "eval", progress), model)
        with open_workers(plan, progress, where) as context:
            state = context.first_state()
            if not plan.job.objective.labels or any(task.stands_for for task in plan.tasks):
                state = replace(state, grader=context.evaluator(state).consult_references()[0])
            asked = [(AsReleased(checkpoint), split) for split in SPLITS]
            rows = context.evaluator(state).together("Scores", asked)
    scores = {split: state.objective.summary(rows[model, split]) for model, split in asked}
    return _header(context.settings) | {"scores": {"model": scores}}


def run_stages(context: Context, run_log: RunLog, extras: Result) -> Result:
    plan, state = context.plan, context.first_state()
    for stage in stages_of(plan):
        if stage.id == "teacher_outputs" and stage.cut(plan):
            context = replanned(context, stage)
        with context.progress.timing(stage.id):
            state = run_stage(context, stage, state)
        run_log.publish()
        if state.is_settled:
            break
    context.budget.save()
    if not (result := context.reported) or not state.is_settled:
        result = _result(context, state) | extras
        # Where there is a result.json, all else is whole, but for the report that is made from it.
        write_result(context.output.folder / "result.json", result)
        context.output.publish("result.json")
    write_report(context.output.place)
    # A larger budget, or the rest of a run that was finished early, goes on from them.
    keeps = plan.job.resources.keep_rounds or plan.job.budget or context.budget.is_finishing
    if dropped := (*state.temporary, *(() if keeps else state.scratch)):
        context.hold.drop(dropped)
    return result


def _result(context: Context, state: State) -> Result:
    plan, progress, workers = context.plan, context.progress, context.executor.workers
    return {
        **_header(context.settings),
        **state.result,
        "notices": progress.notices,
        "family": plan.layout.family.name,
        "experts_merged": [expert.name for expert in plan.experts],
        "provided_rows": {x.name: list(x.spec.provided) for x in plan.job_tasks if x.spec.provided},
        "has_mean_base": isinstance(plan.base, ExpertMean),
        "workers": {"count": workers.count, "cpus": workers.cpus, "gpus": workers.gpus},
        "seconds": progress.seconds,
        "stage_seconds": progress.stage_seconds,
        "budget": plan.job.budget,
        "budget_cuts": [*_rows_cut(context), *context.budget.cuts],
        "gpu_hours": context.budget.hours,
        "wall_seconds": progress.wall_seconds,
    }


def _rows_cut(context: Context) -> list[str]:
    chosen = context.budgeting
    return chosen.allocation.cuts(chosen.asked) if chosen and chosen.allocation else []


def _header(settings: DeviceSettings) -> Result:
    return {"format": RESULT_FORMAT, "engine": settings.engine, "precision": settings.precision}


def _with_model(plan: Plan, model: str) -> tuple[Plan, Checkpoint]:
    """Find the checkpoint, and give the plan its type and its heads."""
    checkpoint = Finder(Path.cwd(), plan.job.trust_remote_code).find(model, None, plan.base)
    experts = [expert.checkpoint for expert in plan.experts]
    family = plan.layout.family
    widest = find_layout(plan.base, family.generates, [*experts, checkpoint], family.merges_head)
    layout = with_dtype(widest, plan.job.export.dtype)
    require_same_structure(checkpoint, plan.base, layout)
    require_same_rope(checkpoint, plan.base)
    tasks = [
        replace(task, head=head_for_scoring(checkpoint, name, own, experts, layout))
        for task in plan.tasks
        if task.head
        for name, own in [(task.stands_for or task.name, NamedHead(task.head, task.spec.classes))]
    ]
    return replace(plan, layout=layout, tasks=tasks or plan.tasks), checkpoint
