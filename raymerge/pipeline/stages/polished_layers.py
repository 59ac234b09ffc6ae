"""Adds a polished model to the shared layers, so that the trials can start from it."""

from raymerge.pipeline.context import Context, State
from raymerge.pipeline.stages.solution_layers import SharedLayers
from raymerge.tasks.plan import Plan


class PolishedLayers(SharedLayers):
    def applies(self, plan: Plan) -> bool:
        return bool(plan.polish and plan.polish.first)

    def run(self, context: Context, state: State) -> State:
        return super().run(context, state) if state.polished else state


STAGE = PolishedLayers()
