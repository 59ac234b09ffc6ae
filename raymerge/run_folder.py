"""Whether a run may go on in its folder: never over others' files, or another job's trials."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from raymerge.engines.protocol import EngineSettings
from raymerge.errors import RaymergeError
from raymerge.job import Method
from raymerge.job_file import JobFile
from raymerge.job_tasks import SPLITS
from raymerge.output import BILL, JOURNAL, REPORT, TRACKERS
from raymerge.plan import Plan
from raymerge.planning.planner import Begun
from raymerge.searching.journal import JOURNAL_FORMAT, Journal, Record
from raymerge.statistics.store import Store, digest
from raymerge.storage import places
from raymerge.storage.bucket import Place
from raymerge.storage.downloads import lasting_name, ray_working_folder
from raymerge.tasks.metrics import CLOSENESS_VERSION
from raymerge.tasks.task import Task

_OUTPUTS = (
    "model", "recipe.yaml", "result.json", "trials.csv", "front", "posterior.safetensors", REPORT,
)  # fmt: skip
# Keys that an identity has only if the job sets them.
_IF_SET = (".scorer", "only", "search.options", ".head")


def inspect_folder(out: Place, command: str) -> Record | None:
    """Refuse a folder that isn't this command's to write. Returns the header of a search there."""
    if isinstance(out, Path) and out.exists() and not out.is_dir():
        raise RaymergeError(f"{out} is a file. Give a folder as --out.")
    if isinstance(out, Path) and ray_working_folder(out.resolve()):
        raise RaymergeError(
            f"{out} is in the job's working directory, which Ray deletes. Give --out as "
            "s3://BUCKET/KEY, or as an absolute path on the head."
        )
    header = Journal(out / JOURNAL).header
    if header is None:
        if taken := [name for name in _OUTPUTS if (out / name).exists()]:
            raise RaymergeError(f"{out / taken[0]} would be overwritten. Choose another --out.")
        return None
    if header["command"] != command:
        raise RaymergeError(f"{out} holds a {header['command']}. Choose another --out.")
    return header if command == "search" else None


def as_begun(file: JobFile, header: Record | None) -> JobFile:
    """A search that began as BMM by default goes on as BMM, whatever the default is now."""
    # Only a release whose default was BMM leaves the objective out.
    if header is None or "objective" in header["identity"] or "method" in file.job.model_fields_set:
        return file
    return replace(file, job=file.job.model_copy(update={"method": Method(name="bmm")}))


def settled_in(header: Record | None) -> Begun:
    if header is None:
        return Begun()
    return Begun(header["revisions"], header["identity"].get("choice of anchor") == digest(True))


def require_inputs_elsewhere(out: Place, plan: Plan) -> None:
    model = out / "model"
    target = str(model.resolve() if isinstance(model, Path) else model)
    inputs = (plan.base, plan.anchor_checkpoint, *(expert.checkpoint for expert in plan.experts))
    for checkpoint in filter(None, inputs):
        names = (checkpoint.folder, lasting_name(checkpoint.folder))
        if any(Path(name).is_relative_to(target) for name in names):
            raise RaymergeError(f"{checkpoint} is an input of the job. Choose another --out.")


def forget_smoke_run(out: Place, header: Record) -> None:
    """Each begins afresh, since the job has often been corrected in between."""
    if not header.get("smoke"):
        raise RaymergeError(f"{out} holds a whole search. Choose another --out.")
    for name in (*_OUTPUTS, BILL, TRACKERS, JOURNAL):
        places.remove(out / name)


def with_engine_as_begun(plan: Plan, journal: Journal) -> Plan:
    """What `auto` chose for a search's first trials holds for the rest, on any hardware."""
    header = journal.header if journal.header and journal.trials else {}
    chosen = {key: header.get(key) for key in ("engine", "precision")}
    pinned = {key: own for key, own in chosen.items() if own and getattr(plan.job, key) == "auto"}
    return replace(plan, job=plan.job.model_copy(update=pinned))


def begin(
    journal: Journal, command: str, plan: Plan, engine: EngineSettings, store: Store, smoke: bool
) -> None:
    """Start the journal, or make sure that its trials were scored for this same job."""
    identity = _identity(plan, engine.name, store)
    # Trials are all that a changed job would spoil; until then a mistake can be corrected.
    if journal.header is None or not journal.trials:
        journal.append(
            "started",
            format=JOURNAL_FORMAT,
            closeness=CLOSENESS_VERSION,
            command=command,
            identity=identity,
            revisions=plan.hub_revisions,
            engine=engine.name,
            precision=engine.precision,
            smoke=smoke,
        )
        return
    recorded = journal.header["identity"]
    keys = [*recorded, *(key for key in identity.keys() - recorded if key.endswith(_IF_SET))]
    if changed := [key for key in keys if identity.get(key) != recorded.get(key)]:
        raise RaymergeError(
            f"{journal.path.parent} holds a search with another {', '.join(changed[:6])}. "
            "Undo the change to resume it, or choose another --out."
        )


def _identity(plan: Plan, engine: str, store: Store) -> dict[str, str]:
    """A hash for each key that shapes a trial's score: of contents, so files may move.

    Only keys that a journal has are compared, so a later release may add more.
    """
    job, method = plan.job, plan.job.method
    parts: dict[str, Any] = {
        "base": store.fingerprint(plan.base),
        "engine": engine,
        "precision": job.precision,
        "set of experts": [store.fingerprint(expert.checkpoint) for expert in plan.experts],
        "set of calibration rows": [expert.calibration for expert in plan.experts],
        "set of lessons": [
            (store.fingerprint(lesson.teacher), [row.identity() for row in lesson.rows])
            for lesson in plan.lessons
            if method.is_two_sided
        ],
        "choice of anchor": len(plan.anchors) > 1,
        "preset": job.preset,
        "objective": job.objective.model_dump(),
        "set of tasks": [task.name for task in plan.tasks],
        "method.statistics": plan.statistics,
        "method.anchor": (
            method.anchor.model_dump(exclude={"checkpoint", "revision"}, exclude_none=True),
            plan.anchor_checkpoint and store.fingerprint(plan.anchor_checkpoint),
        ),
    }
    for key, value in method.model_dump(exclude={"anchor", "statistics"}).items():
        parts[f"method.{key}"] = value
    for key, value in job.search.model_dump(
        exclude={"trials", "time", "finalists", "options", "rung_timeout"}
    ).items():
        parts[f"search.{key}"] = value
    if job.search.options is not None:
        parts["search.options"] = job.search.options
    if job.only:
        parts["only"] = job.only.model_dump()
    for task in plan.tasks:
        settings = task.spec.model_dump(include={"group", "weight", "floor", "max_new_tokens"})
        settings |= {"stop": task.stop, "expert": task.expert and store.fingerprint(task.expert)}
        settings |= {s: [row.identity() for row in task.examples.get(s, [])] for s in SPLITS}
        if plan.layout.family == "clip" and task.head:
            settings["head"] = store.fingerprint(task.head)
        if not task.marker.is_exact:
            settings["scorer"] = _scorer_identity(task, store)
        parts |= {f"tasks.{task.name}.{key}": value for key, value in settings.items()}
    return {key: digest(value) for key, value in parts.items()}


def _scorer_identity(task: Task, store: Store) -> object:
    spec, judging = task.spec, task.marker.judging
    return (
        spec.scorer.model_dump(exclude={"judge", "function"}, exclude_defaults=True),
        spec.lm_eval and (spec.lm_eval.metric, spec.lm_eval.filter),
        judging and (store.fingerprint(judging.model), judging.settings),
        task.marker.identity(),
    )
