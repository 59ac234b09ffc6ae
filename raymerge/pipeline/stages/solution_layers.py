"""Shares the layers that candidates are assembled from: the chosen anchor's, and the solution's."""

from functools import partial

from raymerge.methods.assembly.candidate import Candidate
from raymerge.methods.assembly.layer_arrays import LayerArrays
from raymerge.methods.assembly.preparation import Preparation
from raymerge.methods.assembly.solution import Solution
from raymerge.methods.sizes import Sizes
from raymerge.models.checkpoints.checkpoint import Checkpoint
from raymerge.models.layout.layers import Layer
from raymerge.pipeline.context import Context, State
from raymerge.pipeline.costs.scoring import layer_memory
from raymerge.pipeline.solver import solver_of
from raymerge.pipeline.stages.stage import Stage, StageEstimate
from raymerge.runtime.worker import Worker


class SharedLayers(Stage):
    def estimate(self, sizes: Sizes) -> StageEstimate:
        costs = solver_of(sizes.plan).costs(sizes)
        return StageEstimate(
            [layer_memory(sizes)],
            sizes.layout.depth,
            operations=costs.layer_operations,
            eigen_operations=costs.layer_eigen_operations,
            disk=sizes.checkpoints(1) + 4 * sizes.parameters + costs.disk,
        )

    def run(self, context: Context, state: State) -> State:
        chosen = state.chosen_anchor.candidate if state.chosen_anchor else None
        polished = state.polished.model if state.polished else None
        make = partial(_make_layer, context.preparation, chosen, state.solution, polished)
        context.executor.share_layers(make, context.plan.layout.layers)
        return state


def _make_layer(
    preparation: Preparation,
    chosen: Candidate | None,
    solution: Solution | None,
    polished: Checkpoint | None,
    worker: Worker,
    layer: Layer,
) -> LayerArrays:
    # A lost layer is made again among the trials, whose resident tensors would leave no room.
    worker.assembler.release()
    return preparation.load_layer(layer, chosen, solution, worker.device, polished)


STAGE = SharedLayers()
