"""Scores the experts and the base on test rows early, so that a budget has little left to guess."""

import math
import random
from dataclasses import replace

from raymerge.evaluation.evaluator import EXPERTS, AsReleased
from raymerge.evaluation.grading import RowSet
from raymerge.methods.sizes import Sizes
from raymerge.pipeline.context import Context, State
from raymerge.pipeline.costs.budgeting import MIN_ROWS
from raymerge.pipeline.costs.pacing import sizes_of, test_share
from raymerge.pipeline.stages.stage import Stage, StageEstimate
from raymerge.tasks.plan import Plan
from raymerge.tasks.task import Task


class TestReferences(Stage):
    def applies(self, plan: Plan) -> bool:
        return plan.job.has_budget and bool(plan.tasks_with("test"))

    def estimate(self, sizes: Sizes) -> StageEstimate:
        return StageEstimate(scoring_operations=2 * sizes.split_operations["test"])

    def run(self, context: Context, state: State) -> State:
        if not context.pace:
            return state
        rows = affordable_test_rows(context)
        models = EXPERTS, AsReleased(context.plan.base)
        evaluator = context.evaluator(state).testing_on(rows)
        # The store keeps their replies, and no choice reads them.
        evaluator.ask("Experts on test rows", [(model, "test") for model in models])
        return replace(state, test_rows=rows)


def affordable_test_rows(
    context: Context, within: RowSet | None = None, seconds: float = math.inf
) -> RowSet:
    """Return the test rows that there is time for."""
    share, rows = test_share(context, sizes_of(context), seconds), {}
    for task in context.plan.tasks_with("test"):
        count = len(task.examples["test"])
        taken = min(
            max(math.ceil(share * count), MIN_ROWS), len(within[task.name]) if within else count
        )
        rows[task.name] = test_sample(task, taken)
    return rows


def test_sample(task: Task, count: int) -> list[int]:
    """Return this many of a task's test rows. A smaller sample lies within a larger one."""
    every = len(task.examples["test"])
    return sorted(random.Random(task.name).sample(range(every), every)[:count])


STAGE = TestReferences()
