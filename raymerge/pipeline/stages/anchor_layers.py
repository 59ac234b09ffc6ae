"""Shares every anchor's layers, so that a search can choose among them."""

from dataclasses import replace

from raymerge.methods.sizes import Sizes
from raymerge.pipeline.stages.solution_layers import SharedLayers
from raymerge.pipeline.stages.stage import StageEstimate
from raymerge.tasks.plan import Plan


class AnchorLayers(SharedLayers):
    def applies(self, plan: Plan) -> bool:
        return plan.command == "search"

    def estimate(self, sizes: Sizes) -> StageEstimate:
        disk = sizes.checkpoints(1) + 4 * sizes.parameters * len(sizes.plan.anchors)
        return replace(super().estimate(sizes), operations=0, eigen_operations=0, disk=disk)


STAGE = AnchorLayers()
