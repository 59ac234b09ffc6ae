"""Scoring each task's expert, and the base, on its validation rows, which set the standard."""

from dataclasses import replace

from raymerge.evaluation.evaluator import AsReleased
from raymerge.evaluation.objective import Objective
from raymerge.methods.sizes import Sizes
from raymerge.pipeline.context import Context, State
from raymerge.pipeline.costs.scoring import scoring_memory
from raymerge.pipeline.stages.stage import Stage, StageEstimate
from raymerge.pipeline.weak_experts import notice_weak_experts
from raymerge.tasks.plan import Plan


class References(Stage):
    def applies(self, plan: Plan) -> bool:
        return bool(plan.tasks)

    def estimate(self, sizes: Sizes) -> StageEstimate:
        validation = sizes.split_operations["validation"]
        disk = sizes.checkpoints(len(sizes.plan.experts) + 1)
        return StageEstimate([scoring_memory(sizes)], scoring_operations=2 * validation, disk=disk)

    def run(self, context: Context, state: State) -> State:
        job = context.plan.job
        # The paper's searcher sees nothing but the score.
        grader, references = context.evaluator(state).consult_references(not job.preset)
        state = replace(state, grader=grader, objective=Objective(job, references))
        base = AsReleased(context.plan.base)
        of_base = context.evaluator(state).whole("Base on validation rows", base, "validation")
        notice_weak_experts(context, grader, "validation", grader.references, (references, of_base))
        return state


STAGE = References()
