"""`--smoke`: the job made as small as it can be while it still passes through every stage."""

from dataclasses import replace
from typing import Any, TypeVar

from pydantic import BaseModel

from raymerge.job import RowLimits
from raymerge.job_anchor import METHOD_OPTIONS
from raymerge.job_file import JobFile
from raymerge.plan import Plan

SMOKE_FOLDER = "smoke"
_ROWS = 16
# The second time through a step finds other faults than the first.
_TWICE = 2

Section = TypeVar("Section", bound=BaseModel)


def with_few_rows(file: JobFile) -> JobFile:
    job = file.job
    search = _but(job.search, trials=_TWICE, time=None, first_rung=_ROWS // 2, reduction=2)
    rows = RowLimits(**{use: min(most or _ROWS, _ROWS) for use, most in job.rows})
    workers = job.resources.workers and min(job.resources.workers, _TWICE)
    resources = _but(job.resources, workers=workers)
    return replace(file, job=_but(job, search=search, rows=rows, resources=resources))


def with_few_steps(plan: Plan) -> Plan:
    """After the check, which settles the method, the anchors and whether there is a polish."""
    job, (name, anchor) = plan.job, next(iter(plan.anchors.items()))
    if "steps" in METHOD_OPTIONS.get(anchor.name or "", ()):
        anchor = anchor.with_options({"steps": _TWICE})
    method = _but(job.method, rounds=min(job.method.rounds, _TWICE))
    posterior = job.posterior and _but(job.posterior, samples=_TWICE)
    return replace(
        plan,
        job=_but(job, method=method, posterior=posterior),
        anchors={name: anchor},
        polish=plan.polish and _but(plan.polish, steps=_TWICE),
    )


def _but(section: Section, **changes: Any) -> Section:
    return section.model_copy(update=changes)
