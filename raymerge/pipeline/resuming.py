"""Whether a run may go on in its folder: never over others' files, or another job's trials."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

from raymerge.config.job import Job
from raymerge.config.job_file import JobFile
from raymerge.config.tasks import SPLITS
from raymerge.errors import RaymergeError
from raymerge.evaluation.engines.vllm_support import is_doubtful
from raymerge.evaluation.row_metrics import PROXY_SCORE_VERSION
from raymerge.models.checkpoints.adapter import Adapter
from raymerge.models.checkpoints.expert_mean import ExpertMean
from raymerge.models.device import DeviceSettings
from raymerge.pipeline.costs.budgeting import SAMPLED_ROWS, Allocation
from raymerge.pipeline.exported import disown_exported
from raymerge.pipeline.identity import (
    EARLY_POLISH,
    RATES,
    TUNED_POLISH,
    Identity,
    changed_keys,
    identity_of,
)
from raymerge.pipeline.migration import TEST_ROWS, is_first_release, migrated_identity, migrated_job
from raymerge.pipeline.planning.inputs import ResumeState
from raymerge.pipeline.planning.planner import Draft
from raymerge.searching.journal import JOURNAL_FORMAT, Journal, Record
from raymerge.storage import paths
from raymerge.storage.output.folder import (
    BEST,
    BUDGET,
    DRAWS_FILE,
    JOURNAL,
    REPLIES,
    REPORT,
    Output,
)
from raymerge.storage.output.written import GUARDED
from raymerge.storage.remote.bucket import StoragePath
from raymerge.storage.remote.downloads import lasting_name, ray_working_folder
from raymerge.storage.store.artifacts import Store, digest
from raymerge.tasks.plan import Plan

_REMADE = ("result.json", "trials.csv", DRAWS_FILE, REPLIES, REPORT)


@dataclass(frozen=True)
class Budgeting:
    """What a start has made of the job's budget."""

    draft: Draft
    #: As the job asked for it, with at most `sampled_rows` of each split.
    asked: Plan
    sampled_rows: int | None
    allocation: Allocation | None
    #: Whether the budget was planned at this start, or found to be gone.
    is_new: bool


def inspect_folder(out: StoragePath, command: str | None) -> Journal:
    """Refuse a folder that isn't this command's to write. Returns its journal."""
    if isinstance(out, Path) and out.exists() and not out.is_dir():
        raise RaymergeError(f"{out} is a file. Give a folder as --out.")
    if isinstance(out, Path) and ray_working_folder(out.resolve()):
        raise RaymergeError(
            f"{out} is in the job's working directory, which Ray deletes. Give --out as "
            "s3://BUCKET/KEY, or as an absolute path on the head."
        )
    journal = Journal(out / JOURNAL)
    if journal.header is None:
        if taken := [name for name in (*GUARDED, *_REMADE) if (out / name).exists()]:
            raise RaymergeError(f"{out / taken[0]} would be overwritten. Choose another --out.")
    elif command and journal.header["command"] != command:
        raise RaymergeError(f"{out} holds a {journal.header['command']}. Choose another --out.")
    return journal


def with_recorded_defaults(file: JobFile, journal: Journal) -> JobFile:
    """Keep a run on the defaults that its scores came from, whatever today's are."""
    if not journal.header or not _has_work(journal):
        return file
    return replace(file, job=migrated_job(file.job, journal.header, journal.anchor))


def settled_in(journal: Journal) -> ResumeState:
    if (header := journal.header) is None or header["command"] != "search":
        return ResumeState()
    return ResumeState(
        header["revisions"], header.get("has_mean_base", False) and _has_work(journal)
    )


def sampled_rows(journal: Journal, job: Job) -> int | None:
    """Return the most rows of a split that are read before a budget is planned, or None for all."""
    if earlier := (journal.header or {}).get("budget"):
        sampled: int | None = earlier.get("sampled_rows")
        return sampled
    return SAMPLED_ROWS if any(_limits(job)) and _is_open(journal) else None


def allocation_in(
    journal: Journal, plan: Plan, settings: DeviceSettings, finishes: bool
) -> tuple[bool, Allocation | None]:
    """Return whether the job's budget is to be planned anew, and otherwise what it chose before."""
    if not (earlier := (journal.header or {}).get("budget")):
        return _is_open(journal) and not finishes, None
    if _has_work(journal):
        is_kept = finishes or not _is_larger(plan.job, earlier)
    else:
        # Another timing of the machine would choose other rows, and so lose what the store holds.
        has_its_limits = finishes or earlier["limits"] == _limits(plan.job)
        is_kept = has_its_limits and earlier["asked"] == _asked(plan, settings)
    return (
        (False, Allocation.from_record(earlier["allowance"])) if is_kept else (not finishes, None)
    )


def _is_open(journal: Journal) -> bool:
    return not (journal.header and _has_work(journal))


def _asked(plan: Plan, settings: DeviceSettings) -> str:
    return digest(identity_of(plan, plan.command, settings.engine, Store(plan.job.store)))


def _is_larger(job: Job, earlier: Record) -> bool:
    """Whether either limit has been raised, or taken away."""
    pairs = zip(_limits(job), earlier["limits"], strict=True)
    return any((now or math.inf) > (before or math.inf) for now, before in pairs)


def _limits(job: Job) -> list[float | None]:
    return [job.budget, job.resources.gpu_hours]


def require_inputs_elsewhere(out: StoragePath, plan: Plan) -> None:
    model = out / "model"
    target = str(model.resolve() if isinstance(model, Path) else model)
    experts = [expert.checkpoint for expert in plan.experts]
    starts = (expert.ancestor or expert.base for expert in experts if isinstance(expert, Adapter))
    inputs = (plan.base, plan.anchor_checkpoint, plan.tokenizer, *experts, *starts)
    for checkpoint in filter(None, inputs):
        names = (checkpoint.folder, lasting_name(checkpoint.folder))
        if any(Path(name).is_relative_to(target) for name in names):
            raise RaymergeError(f"{checkpoint} is an input of the job. Choose another --out.")


def forget_smoke_run(output: Output, header: Record) -> None:
    """Delete an earlier smoke run's files, since the job has often been corrected since."""
    if not header.get("smoke"):
        raise RaymergeError(f"{output.place} holds a whole search. Choose another --out.")
    for name in GUARDED:
        with output.replacing(name):
            pass
    for name in (*_REMADE, BEST, BUDGET, JOURNAL):
        paths.remove(output.place / name)


def with_recorded_engine(plan: Plan, journal: Journal) -> Plan:
    """Pin the engine and the precision that `auto` chose for a search's first trials."""
    # A merge too, which may have been scored on transformers because vLLM failed on its model.
    was_on_transformers = (journal.header or {}).get("engine") == "transformers"
    has_fallen_back = was_on_transformers and is_doubtful(plan.layout, on_gpu=False)
    if has_fallen_back and plan.job.engine == "auto" and _has_work(journal):
        plan = replace(plan, job=plan.job.model_copy(update={"engine": "transformers"}))
    if not (header := _search_to_resume(journal)):
        return plan
    pinned = {
        key: header[key] for key in ("engine", "precision") if getattr(plan.job, key) == "auto"
    }
    return replace(plan, job=plan.job.model_copy(update=pinned))


def begin(
    journal: Journal,
    command: str,
    plan: Plan,
    settings: DeviceSettings,
    budgeting: Budgeting,
    smoke: bool = False,
    overwrite: bool = False,
) -> None:
    """Start the journal, unless that would cost another job its trials or its model."""
    identity = identity_of(plan, command, settings.engine, Store(plan.job.store))
    earlier, budget = (journal.header or {}).get("budget"), None
    asked = _asked(budgeting.asked, settings) if earlier or budgeting.allocation else None
    if budgeting.allocation:
        budget = {
            "limits": earlier["limits"] if earlier and not budgeting.is_new else _limits(plan.job),
            "asked": asked,
            "allowance": budgeting.allocation.to_record(),
            "sampled_rows": budgeting.sampled_rows,
        }
    if journal.header and not overwrite:
        changed = _changes(journal, identity, plan)
        is_rebudgeted = earlier and earlier["asked"] == asked
        # With no trials, nothing rests on the polish, or on the defaults that follow from it.
        is_open = plan.job.method.open_options if command == "search" else ()
        free = {EARLY_POLISH, TUNED_POLISH, RATES, *(f"method.{option}" for option in is_open)}
        is_free = is_rebudgeted or (free >= set(changed) and not journal.reports)
        if changed and _has_work(journal) and not is_free:
            remedy = "add --overwrite to replace its model"
            raise RaymergeError(
                f"{journal.path.parent} holds a {command} with another {', '.join(changed[:6])}. "
                f"Choose another --out, or {remedy if command == 'merge' else 'undo the change'}."
            )
        is_kept = journal.reports or not (budgeting.is_new and (budget or earlier))
        has_begun = (
            (command == "search" and _has_work(journal)) or journal.trials or journal.choices
        )
        if not changed and is_kept and has_begun:
            if is_first_release(journal.header) and TEST_ROWS not in journal.choices:
                tests = {key: identity[key] for key in identity if key.endswith(".test")}
                journal.append("chose", choices={TEST_ROWS: tests})
            return
    if overwrite:
        disown_exported(journal.path.parent)
    journal.append(
        "started",
        format=JOURNAL_FORMAT,
        proxy_score=PROXY_SCORE_VERSION,
        command=command,
        identity=identity,
        revisions=plan.hub_revisions,
        has_mean_base=isinstance(plan.base, ExpertMean),
        engine=settings.engine,
        precision=settings.precision,
        smoke=smoke,
        budget=budget,
    )


def _changes(journal: Journal, identity: Identity, plan: Plan) -> list[str]:
    """Name what has changed since the run began, by the job's own keys."""
    changed = changed_keys(migrated_identity(journal, identity, plan), identity)
    parts = {"set of lessons": "set of calibration rows"}
    for spec in plan.job.tasks:
        uses = (use for use in SPLITS if spec.data and use not in spec.model_fields_set)
        parts |= {f"tasks.{spec.name}.{use}": f"tasks.{spec.name}.data" for use in uses}
    # A message has room for few, and a plain key of the job is likely the cause of the others.
    changed.sort(key=lambda key: not key.isidentifier())
    return list(dict.fromkeys(parts.get(key, key) for key in changed))


def _has_work(journal: Journal) -> bool:
    """Whether the run has a score or a model. Until then, its job can be corrected."""
    model = journal.path.parent / "model"
    return bool(journal.reports) or paths.size_of(model / paths.MODEL_MARK) is not None


def _search_to_resume(journal: Journal) -> Record | None:
    header = journal.header
    return header if header and header["command"] == "search" and _has_work(journal) else None
