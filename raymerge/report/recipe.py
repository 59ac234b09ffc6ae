"""recipe.yaml: a job for `raymerge merge` in which every choice is made."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from raymerge.config.job import JOB_FORMAT, MEAN_BASE, RECIPE_FORMAT
from raymerge.config.tasks import PROVIDED, USES
from raymerge.config.values import DataPart, DataSource, HubData
from raymerge.methods.assembly.candidate import Candidate
from raymerge.models.checkpoints.adapter import Adapter
from raymerge.models.checkpoints.checkpoint import Checkpoint
from raymerge.models.checkpoints.expert_mean import ExpertMean
from raymerge.models.checkpoints.hub_names import commit_of
from raymerge.models.families.scorer import head_labels
from raymerge.storage.files import write_text
from raymerge.storage.remote.downloads import lasting_name
from raymerge.storage.text import stated_for
from raymerge.tasks.data.formats.hub import pinned
from raymerge.tasks.plan import Plan
from raymerge.tasks.task import Task
from raymerge.training.distiller import Distiller

_ONE_RUNG = 10**9
BASE_METHOD = {"name": "task-arithmetic", "scale": 0.0}


def write_recipe(path: Path, plan: Plan, candidate: Candidate, distiller: Distiller | None) -> None:
    write_text(path, as_yaml(recipe_of(plan, candidate, distiller)))


def as_yaml(recipe: Mapping[str, Any]) -> str:
    return yaml.safe_dump(dict(recipe), sort_keys=False, allow_unicode=True)


def read_recipe(text: str) -> dict[str, Any]:
    """Return a recipe's keys. That of an earlier release may have been edited, or deleted."""
    with suppress(yaml.YAMLError, TypeError, ValueError):
        return dict(yaml.safe_load(text))
    return {}


def recipe_of(plan: Plan, candidate: Candidate, distiller: Distiller | None) -> dict[str, Any]:
    job, method = plan.job, method_keys(plan, candidate)
    names = {expert.checkpoint: expert.name for expert in plan.experts}
    # In the job's order, which is that of their calibration rows.
    named = plan.named_experts | {name: checkpoint for checkpoint, name in names.items()}
    experts = {name: _merged_source(checkpoint, plan) for name, checkpoint in named.items()}
    for name, source in job.experts.items():
        if source.onto and isinstance(adapter := named[name], Adapter):
            experts[name] = _source(adapter) | {"onto": _source(adapter.base)}
        if source.calibration:
            experts[name]["calibration"] = _data(source.calibration)
    dtype = str(plan.layout.dtype).removeprefix("torch.")
    recipe = {
        "format": JOB_FORMAT,
        "recipe_format": RECIPE_FORMAT,
        # The mean's folder is in the store, from which it may be cleaned.
        "base": MEAN_BASE if isinstance(plan.base, ExpertMean) else _source(plan.base),
        "engine": job.engine,
        "precision": job.precision,
        "export": {"dtype": "base" if dtype == "float64" else dtype}
        | job.export.model_dump(exclude={"dtype"}, exclude_defaults=True),
        "method": method,
        "polish": _polish(plan, distiller, candidate.is_polished),
        "objective": job.objective.model_dump(exclude_none=True),
        "experts": experts,
        "rows": job.rows.model_dump(exclude_none=True) | {"calibration": plan.calibration_rows},
        # These set the batches in which validation rows are scored.
        "search": job.search.model_dump(include={"seed", "first_rung", "reduction"})
        | ({"first_rung": _ONE_RUNG} if job.preset else {}),
        "tasks": [_task(task, names) for task in plan.job_tasks],
    }
    if plan.tokenizer and (job.tokenizer or plan.tokenizer != plan.base):
        recipe["tokenizer"] = _source(plan.tokenizer)
    given = {"only", "report", "shared_rows", "control_tokens", "run_code", "trust_remote_code"}
    given |= {"hold_out"} if job.hold_out else set()
    given |= {"unfinished_answers"} if plan.has_answers_to_write else set()
    if plan.mean_head:
        recipe["share_head"] = True
    elif head_labels(plan.base) and plan.layout.family.takes_rows:
        recipe["share_head"] = plan.layout.family.merges_head
    given |= {"posterior"} if method["name"] == "bmm" else set()
    return recipe | job.model_dump(include=given, exclude_defaults=True)


def recipe_of_base(recipe: Mapping[str, Any]) -> dict[str, Any]:
    """Return the same job with a method that leaves the base as it is."""
    kept = {key: value for key, value in recipe.items() if key not in ("only", "posterior")}
    return kept | {"method": BASE_METHOD, "polish": False}


def _task(task: Task, names: Mapping[Checkpoint, str]) -> dict[str, Any]:
    # Not less the defaults, since a `max_new_tokens` that is set holds where its default wouldn't.
    keys = task.spec.model_dump(mode="json", exclude_unset=True)
    for key in keys.keys() & {"data", *USES, *PROVIDED}:
        keys[key] = _data(getattr(task.spec, key))
    if task.expert:
        keys["expert"] = names[task.expert]
    for section, key in (("scorer", "function"), ("lm_eval", "task")):
        if file := (keys.get(section) or {}).get(key):
            keys[section][key] = lasting_name(file)
    if task.spec.shots and task.spec.shots.file:
        keys["shots"]["file"] = _data(task.spec.shots.file)
    if judging := task.scorer.judging:
        keys["scorer"]["judge"] |= _source(judging.model)
    return keys


def _data(source: DataSource) -> Any:
    source = source.whole if isinstance(source, DataPart) else source
    if isinstance(source, HubData):
        return pinned(source).model_dump(exclude_none=True)
    name = lasting_name(str(source))
    return {"path": name, **stated} if (stated := stated_for(source)) else name


def _source(checkpoint: Checkpoint) -> dict[str, Any]:
    revision = {"revision": commit} if (commit := commit_of(checkpoint)) else {}
    return {"checkpoint": lasting_name(str(checkpoint)), **revision}


def _merged_source(checkpoint: Checkpoint, plan: Plan) -> dict[str, Any]:
    if not isinstance(checkpoint, Adapter) or (checkpoint.base, checkpoint.ancestor) == (
        plan.base,
        None,
    ):
        return _source(checkpoint)
    if isinstance(plan.base, ExpertMean):
        return _source(checkpoint) | {"onto": _source(checkpoint.base)}
    return _source(checkpoint) | {"trained_on": "ancestor" if checkpoint.ancestor else "fine-tune"}


def _polish(plan: Plan, distiller: Distiller | None, is_first: bool) -> dict[str, Any] | bool:
    if distiller is None:
        return False
    fixed = {"learning_rate": distiller.learning_rate, "rate_factor": distiller.rate_factor}
    fixed["temperature"] = plan.polish.temperature if plan.polish else None
    rate = {key: value for key, value in fixed.items() if value} | distiller.tuning.to_keys()
    order = {"first": True} if is_first else {}
    schedule = distiller.schedule
    steps: dict[str, Any] = {"steps": schedule.steps}
    steps |= {"replanned": dict(schedule.revisions)} if schedule.revisions else {}
    steps |= {"stop_at": schedule.last_step} if schedule.last_step < schedule.total else {}
    return {**steps, **rate, "rank": distiller.parameters.rank, "keep": "always", **order}


def method_keys(plan: Plan, candidate: Candidate) -> dict[str, Any]:
    """Return the `method` of the job that makes this candidate."""
    chosen = plan.anchors[candidate.anchor]
    anchor = {"name": chosen.name, **chosen.options}
    anchor |= {"weights": chosen.weights} if chosen.weights else {}
    if plan.anchor_checkpoint:
        anchor = _source(plan.anchor_checkpoint)
    anchor["scale"] = candidate.anchor_scale
    if candidate.change:
        return candidate.change.to_recipe(plan, anchor)
    # No plain method names a checkpoint, and an infinite ridge leaves BMM at its anchor.
    return anchor if chosen.name else {"name": "bmm", "anchor": anchor, "ridge": float("inf")}
