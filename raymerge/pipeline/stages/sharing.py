"""Sharing the layers that candidates are assembled from: every anchor, or the chosen one's."""

from functools import partial

from raymerge.methods.sizes import Sizes
from raymerge.pipeline.context import Context, State
from raymerge.pipeline.stages.stage import MemoryEstimate, Stage, StageEstimate


class Sharing(Stage):
    def estimate(self, sizes: Sizes) -> StageEstimate:
        plan = sizes.plan
        made = sizes.layer_matrices * (len(plan.gram_kinds) + plan.job.method.is_two_sided)
        return StageEstimate([MemoryEstimate("Sharing layers", made, 0, "", shares_layers=True)])

    def run(self, context: Context, state: State) -> State:
        chosen = state.chosen_anchor.candidate if state.chosen_anchor else None
        solved = state.solution.iterate if state.solution else None
        make = partial(context.preparation.load_layer, chosen=chosen, solved=solved)
        context.executor.share_layers(make, context.plan.layout.layers)
        return state


STAGE = Sharing()
