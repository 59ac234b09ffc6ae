"""Summing the experts' Grams and their products with the task vectors, for BMM."""

from raymerge.methods.sizes import Sizes, gram_bytes, layer_gram_bytes, layer_matrix_bytes
from raymerge.models.layout.layers import Layer
from raymerge.pipeline.context import Context, State
from raymerge.pipeline.stages.stage import MemoryEstimate, Stage, StageEstimate
from raymerge.runtime.worker import Work, Worker
from raymerge.tasks.plan import Plan


class Sums(Stage):
    def applies(self, plan: Plan) -> bool:
        return bool(plan.gram_kinds)

    def estimate(self, sizes: Sizes) -> StageEstimate:
        plan, on_gpu = sizes.plan, sizes.settings.on_gpu
        host = max(layer_gram_bytes(x) + layer_matrix_bytes(x) for x in sizes.layout.layers)
        device = 3 * sizes.matrix + sizes.gram * (
            on_gpu + (on_gpu or "data-free" in plan.gram_kinds)
        )
        grams = gram_bytes(sizes.layout, "activations") * ("activations" in plan.gram_kinds)
        remedy = "use `method: two-sided`, or a plain merge"
        return StageEstimate(
            [MemoryEstimate("Sums", host, device, remedy, Work.TENSORS)],
            sizes.layout.depth,
            operations=len(plan.gram_kinds) * len(plan.experts) * sizes.product_operations,
            stored=sizes.sums,
            disk=sizes.sums + sizes.checkpoints(len(plan.experts) + 1) + len(plan.experts) * grams,
        )

    def run(self, context: Context, state: State) -> State:
        preparation, layout = context.preparation, context.plan.layout
        missing = [
            (kind, layer)
            for kind, artifact in preparation.moment_artifacts.items()
            for layer in layout.layers
            if layer.solved and not artifact.has(layer.name)
        ]

        def add_up(worker: Worker, item: tuple[str, Layer]) -> None:
            preparation.sum_moments(*item, worker.device)

        context.run("Sums", add_up, missing, Work.TENSORS)
        return state.counting(len(missing), len(preparation.moment_artifacts) * layout.depth)


STAGE = Sums()
