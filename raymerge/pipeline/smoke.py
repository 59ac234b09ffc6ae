"""`--smoke`: the job made as small as it can be while it still passes through every stage."""

from dataclasses import replace

from raymerge.config.job import RowLimits
from raymerge.config.job_file import JobFile
from raymerge.pipeline.solver import stages_of
from raymerge.pipeline.stages.stage import SMOKE_STEPS
from raymerge.tasks.plan import Plan

SMOKE_FOLDER = "smoke"
_ROWS = 16


def with_few_rows(file: JobFile) -> JobFile:
    job = file.job
    rows = RowLimits(**{use: min(limit or _ROWS, _ROWS) for use, limit in job.rows})
    workers = job.resources.workers and min(job.resources.workers, SMOKE_STEPS)
    resources = job.resources.model_copy(update={"workers": workers})
    return replace(
        file,
        job=job.model_copy(
            update={
                "rows": rows,
                "resources": resources,
                "budget": None,
                "write_rows": min(job.write_rows, 2 * _ROWS),
            }
        ),
    )


def with_few_steps(plan: Plan) -> Plan:
    for stage in stages_of(plan):
        plan = stage.shrink(plan)
    return plan
