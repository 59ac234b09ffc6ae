"""Collecting each expert's activation Grams on its calibration rows."""

from raymerge.methods.grams import GRAM_TOKENS, plan_passes
from raymerge.methods.rules import collects_grams
from raymerge.methods.sizes import Sizes, gram_bytes
from raymerge.pipeline.context import Context, State
from raymerge.pipeline.stages.stage import MemoryEstimate, Stage, StageEstimate
from raymerge.runtime.worker import Work, Worker
from raymerge.tasks.plan import Plan


class GramCollection(Stage):
    def applies(self, plan: Plan) -> bool:
        return collects_grams(plan)

    def estimate(self, sizes: Sizes) -> StageEstimate:
        layers, plan = sizes.layout.layers, sizes.plan
        grams = {name: 4 * x.input_width(name) ** 2 for x in layers for name in x.matrices}
        passes = plan_passes(layers, plan.job.resources.gram_memory_gb * 1e9)
        largest = max(sum(grams[name] for name in readers.values()) for readers in passes)
        # A layer's other Grams wait for its last one.
        waiting = (len(passes) > 1) * (sizes.layer_grams - sizes.gram)
        host = waiting + sizes.settings.on_gpu * largest
        device = sizes.parameters * sizes.gram_itemsize + largest + sizes.forward(GRAM_TOKENS, 4)
        each = gram_bytes(sizes.layout, "activations")
        return StageEstimate(
            [MemoryEstimate("Grams", host, device, "lower `resources.gram_memory_gb`")],
            len(plan.experts),
            operations=sizes.gram_tokens * (sizes.token_operations + each / 2),
            stored=len(plan.experts) * each,
            disk=len(plan.experts) * (each + sizes.checkpoints(1)),
        )

    def run(self, context: Context, state: State) -> State:
        preparation, layers = context.preparation, context.plan.layout.layers
        missing = [
            index
            for index, artifact in enumerate(preparation.gram_artifacts)
            if not all(artifact.has(layer.name) for layer in layers)
        ]

        def collect(worker: Worker, expert: int) -> None:
            preparation.collect_grams(worker.model, expert, worker.plan.experts[expert].calibration)

        context.run("Grams", collect, missing, Work.MODEL)
        return state.counting(len(missing), len(preparation.gram_artifacts))


STAGE = GramCollection()
