"""Sharing the layers that candidates are assembled from: every anchor, or the chosen one's."""

from functools import partial

from raymerge.methods.assembly.candidate import Candidate
from raymerge.methods.assembly.layer_arrays import LayerArrays
from raymerge.methods.assembly.preparation import Preparation
from raymerge.methods.bmm.factorisation import decomposes
from raymerge.methods.sizes import Sizes, gram_widths
from raymerge.methods.two_sided.rounds import Iterate
from raymerge.models.checkpoints.checkpoint import Checkpoint
from raymerge.models.layout.layers import Layer
from raymerge.pipeline.context import Context, State
from raymerge.pipeline.costs.scoring import making_bytes
from raymerge.pipeline.stages.stage import MemoryEstimate, Stage, StageEstimate
from raymerge.runtime.worker import Worker

_REMEDY = "use `method: {name: bmm, factorisation: cholesky}`"


class Sharing(Stage):
    def estimate(self, sizes: Sizes) -> StageEstimate:
        plan, (host, device) = sizes.plan, making_bytes(sizes)
        remedy = _REMEDY if decomposes(plan) else "use a larger GPU" * sizes.settings.on_gpu
        memory = MemoryEstimate("Sharing layers", host, device, remedy, shares_layers=True)
        kinds = plan.gram_kinds if decomposes(plan) else ()
        widths = [width for kind in kinds for width in gram_widths(sizes.layout, kind)]
        solved = sizes.sums + 4 * sizes.solved * plan.job.method.is_two_sided
        return StageEstimate(
            [memory],
            sizes.layout.depth,
            operations=sizes.product_operations * (len(plan.gram_kinds) + len(kinds)),
            eigen_operations=sum(width**3 for width in widths),
            disk=sizes.checkpoints(1) + 4 * sizes.parameters + solved,
        )

    def run(self, context: Context, state: State) -> State:
        chosen = state.chosen_anchor.candidate if state.chosen_anchor else None
        solved = state.solution.iterate if state.solution else None
        polished = state.polished.model if state.polished else None
        make = partial(_make_layer, context.preparation, chosen, solved, polished)
        context.executor.share_layers(make, context.plan.layout.layers)
        return state


def _make_layer(
    preparation: Preparation,
    chosen: Candidate | None,
    solved: Iterate | None,
    polished: Checkpoint | None,
    worker: Worker,
    layer: Layer,
) -> LayerArrays:
    # A lost layer is made again among the trials, whose resident tensors would leave no room.
    worker.assembler.release()
    return preparation.load_layer(layer, chosen, solved, worker.device, polished)


STAGE = Sharing()
