"""Collecting each expert's activation Grams on its calibration rows."""

from dataclasses import replace

from raymerge.methods.grams import GRAM_TOKENS, forward_dtype, plan_passes
from raymerge.methods.rules import collects_grams
from raymerge.methods.sizes import Sizes, gram_bytes
from raymerge.pipeline.context import Context, State
from raymerge.pipeline.costs.passes import forward_memory, pass_estimate
from raymerge.pipeline.stages.stage import Stage, StageEstimate
from raymerge.runtime.worker import Work, Worker
from raymerge.tasks.batches import token_count
from raymerge.tasks.plan import Plan
from raymerge.training.arrangement import PassMemory
from raymerge.training.parallel import arranged_model


class GramCollection(Stage):
    def applies(self, plan: Plan) -> bool:
        return collects_grams(plan)

    def estimate(self, sizes: Sizes) -> StageEstimate:
        plan, (largest, passes) = sizes.plan, _largest_pass(sizes)
        # A layer's other Grams wait for its last one.
        waiting = (passes > 1) * (sizes.layer_grams - sizes.gram)
        host = waiting + sizes.settings.on_gpu * largest
        memory = replace(pass_estimate("Grams", _pass_memory(sizes), sizes), host=host)
        each = gram_bytes(sizes.layout, "activations")
        return StageEstimate(
            [memory],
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

        memory = _pass_memory(Sizes(context.plan, context.settings))

        def collect(worker: Worker, expert: int) -> None:
            group, plan = worker.alone(), worker.plan
            arrangement, dtype = memory.arranged(group), forward_dtype(plan.layout, worker.device)
            tokens = int(arrangement.batch_share * GRAM_TOKENS)
            with arranged_model(worker.model, dtype, arrangement, group) as model:
                preparation.collect_grams(model, expert, plan.experts[expert].calibration, tokens)

        context.run("Grams", collect, missing, Work.MODEL)
        return state.counting(len(missing), len(preparation.gram_artifacts))


def _largest_pass(sizes: Sizes) -> tuple[int, int]:
    """Return the bytes of the most Grams that one pass collects, and the number of passes."""
    layers = sizes.layout.layers
    grams = {name: 4 * x.input_width(name) ** 2 for x in layers for name in x.matrices}
    passes = plan_passes(layers, sizes.plan.job.resources.gram_memory_gb * 1e9)
    return max(sum(grams[name] for name in readers.values()) for readers in passes), len(passes)


def _pass_memory(sizes: Sizes) -> PassMemory:
    model, batch = sizes.parameters * sizes.gram_itemsize, sizes.forward(GRAM_TOKENS, 4)
    memory = forward_memory(sizes, model, batch)
    rows = (token_count(row) for expert in sizes.plan.experts for row in expert.calibration)
    share = max(rows, default=GRAM_TOKENS) / GRAM_TOKENS
    return replace(memory, rest=memory.rest + _largest_pass(sizes)[0], row_share=share)


STAGE = GramCollection()
