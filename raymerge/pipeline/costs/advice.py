"""Finds settings that make a job fit a machine, by planning the job again with each."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import yaml

from raymerge.config.job_file import JobFile
from raymerge.errors import RaymergeError
from raymerge.methods.rules import collects_grams
from raymerge.pipeline.costs.memory_plan import MemoryPlan
from raymerge.pipeline.planning.sketch import sketch_plan
from raymerge.tasks.plan import Plan

Keys = Mapping[str, Any]
# In the order of what they cost the merge. One that a job's method doesn't take is passed over.
_CHEAPER_FORMS: tuple[Keys, ...] = (
    {"method.factorisation": "cholesky"},
    {"polish.tune": False},
    {"precision": "bfloat16"},
    {"method.moments": "compact"},
    {"polish.rank": 64},
    {"method.rank": 64},
    {"polish.rank": 16},
    {"method.anchor": "average"},
    {"polish": False},
    {"method": "ties", "polish": False},
    {"method": "task-arithmetic", "polish": False},
)


def advice(file: JobFile, memory: MemoryPlan) -> str:
    """Say which settings make the job fit, or that none that were tried do."""
    kept: list[Keys] = []
    best = memory
    for change in _changes(memory):
        if _excess(tried := _planned(file, memory, [*kept, change])) < _excess(best) and tried:
            kept, best = [*kept, change], tried
        if not best.shortages():
            break
    else:
        left = " ".join(each.text for each in best.shortages())
        return (
            "No setting makes it fit this machine."
            + f" Even with the smallest: {left}" * bool(kept)
            + "\nA job with no rows takes least, since `raymerge merge` works a layer at a time."
        )
    # An early change may have become needless, as a lower rank is once the polish is off.
    for change in kept[:-1]:
        fewer = [each for each in kept if each is not change]
        kept = kept if _excess(_planned(file, memory, fewer)) else fewer
    keys = _joined(kept)
    flags = " ".join(f"--set {key}={_as_yaml(value)}" for key, value in keys.items())
    is_same = all(key.startswith("resources.") for key in keys)
    return f"It fits{'' if is_same else ', though the merge may score lower,'} with: {flags}"


def _changes(memory: MemoryPlan) -> Iterator[Keys]:
    for key in ("gpus", "gpu_memory_share", "object_store_gb"):
        yield {f"resources.{key}": None}
    yield {"resources.factor_cache_gb": 0}
    yield {"resources.gram_memory_gb": 1}
    count = memory.workers.on_single_gpus().count
    while count := count // 2:
        yield {"resources.workers": count}
    yield from _CHEAPER_FORMS


def _planned(file: JobFile, memory: MemoryPlan, changes: list[Keys]) -> MemoryPlan | None:
    """Plan the job with these changes, on the same rows. It is None if they are no valid job."""
    plan, keys = memory.plan, _joined(changes)
    try:
        changed = file.with_keys(keys)
        if not all(key.startswith("resources.") for key in keys):
            plan = _with_rows_of(plan, sketch_plan(changed, "search"))
        job = plan.job.model_copy(update={"resources": changed.job.resources})
        return MemoryPlan.of(replace(plan, job=job), memory.machine)
    except RaymergeError:
        return None


def _with_rows_of(plan: Plan, sketch: Plan) -> Plan:
    """Return the sketch with the plan's rows, of each kind that both of their methods read."""
    sets = (
        plan.calibration_sets
        if plan.calibration_sets and sketch.calibration_sets
        else sketch.calibration_sets
    )
    experts = plan.experts if collects_grams(sketch) and collects_grams(plan) else sketch.experts
    return replace(
        sketch, layout=plan.layout, tasks=plan.tasks, calibration_sets=sets, experts=experts
    )


def _excess(memory: MemoryPlan | None) -> float:
    return sum(each.excess for each in memory.shortages()) if memory else math.inf


def _joined(changes: list[Keys]) -> dict[str, Any]:
    """Join the changes, leaving out any that a later one replaces with its whole section."""
    keys: dict[str, Any] = {}
    for key, value in (item for change in changes for item in change.items()):
        keys = {x: held for x, held in keys.items() if not x.startswith(f"{key}.")} | {key: value}
    return keys


def _as_yaml(value: object) -> str:
    return yaml.safe_dump(value).splitlines()[0]
