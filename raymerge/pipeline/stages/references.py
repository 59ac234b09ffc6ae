"""Scoring each task's expert on its validation rows, which candidates are measured against."""

from dataclasses import replace

from raymerge.evaluation.objective import Objective
from raymerge.methods.sizes import Sizes
from raymerge.pipeline.context import Context, State
from raymerge.pipeline.stages.scoring_costs import scoring_memory
from raymerge.pipeline.stages.stage import Stage, StageEstimate
from raymerge.tasks.plan import Plan


class References(Stage):
    def applies(self, plan: Plan) -> bool:
        return bool(plan.tasks)

    def estimate(self, sizes: Sizes) -> StageEstimate:
        validation = sizes.split_operations["validation"]
        disk = sizes.checkpoints(len(sizes.plan.experts))
        return StageEstimate([scoring_memory(sizes)], model_operations=validation, disk=disk)

    def run(self, context: Context, state: State) -> State:
        job = context.plan.job
        # The paper's searcher sees nothing but the score.
        grader, references = context.evaluator(state).consult_references(not job.preset)
        return replace(state, grader=grader, objective=Objective(job, references))


STAGE = References()
