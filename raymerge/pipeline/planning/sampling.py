"""A plan from a sample of each split, so that a budget is planned before all rows are tokenized."""

from dataclasses import replace

from raymerge.config.tasks import SPLITS, Split, TaskSpec
from raymerge.pipeline.planning.planner import Draft, read_rows
from raymerge.tasks.kinds import kind_of
from raymerge.tasks.plan import Plan
from raymerge.tasks.scorers.lm_eval_splits import split_documents


def sampled_plan(draft: Draft, most: int) -> Plan:
    """Return a plan whose tasks have up to `most` rows of a split, and count those they lack."""
    asked = draft.plan.job.rows
    limits = asked.model_copy(update={x: min(getattr(asked, x) or most, most) for x in SPLITS})
    plan, tasks = read_rows(draft, limits), []
    for task in plan.tasks:
        # A split falls short of the limit by the rows that are too long, or has no more.
        full = [
            split
            for split, rows in task.examples.items()
            if len(rows) > most / 2 and not task.stands_for
        ]
        counts = {split: _count(task.spec, split) for split in full}
        unread = {x: max(min(getattr(asked, x) or n, n) - most, 0) for x, n in counts.items()}
        tasks.append(replace(task, unread=unread))
    return replace(plan, job=plan.job.model_copy(update={"rows": asked}), tasks=tasks)


def _count(spec: TaskSpec, split: Split) -> int:
    if spec.lm_eval:
        return len(split_documents(spec, sets_aside=True)[split])
    return len(kind_of(spec).read_rows(getattr(spec, split), spec))
