"""The polish before the trials, so that it can't undo what they choose."""

from dataclasses import replace

from raymerge.methods.sizes import Sizes
from raymerge.methods.two_sided.solver import TwoSidedSolver
from raymerge.pipeline.context import Context, State
from raymerge.pipeline.stages import sharing
from raymerge.pipeline.stages.polish import Polishing
from raymerge.pipeline.stages.stage import StageEstimate
from raymerge.pipeline.stages.verdict import judge_polish
from raymerge.tasks.plan import Plan


class EarlyPolishing(Polishing):
    id = "polish"

    def applies(self, plan: Plan) -> bool:
        return bool(plan.polish and plan.polish.first)

    def estimate(self, sizes: Sizes) -> StageEstimate:
        training, shared = super().estimate(sizes), sharing.STAGE.estimate(sizes)
        return replace(training, disk=training.disk + shared.disk + sizes.model)

    def run(self, context: Context, state: State) -> State:
        given = state.winner.candidate
        if given.change is None:
            return state
        plain = replace(given, change=TwoSidedSolver(context.plan).plain_change())
        state = self.polish(context, state, plain)
        if not state.polished:
            return state
        state = sharing.STAGE.run(context, state)
        state = judge_polish(context, state, replace(given, is_polished=True))
        return replace(state, searches_polished=state.winner.candidate.is_polished)


STAGE = EarlyPolishing()
