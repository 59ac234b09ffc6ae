"""The stage that sums the experts' Grams, and their products with the task vectors."""

from dataclasses import replace

from raymerge.methods.linalg.gram_sums import sum_moments
from raymerge.methods.sizes import Sizes, gram_bytes, layer_gram_bytes, layer_matrix_bytes
from raymerge.models.layout.layers import Layer
from raymerge.pipeline.context import Context, State
from raymerge.pipeline.stages.stage import MemoryEstimate, Stage, StageEstimate
from raymerge.runtime.worker import Work, Worker
from raymerge.solvers.bmm.factorisation import decomposes
from raymerge.solvers.bmm.options import options_in
from raymerge.solvers.bmm.sums import StoredSums, gram_name
from raymerge.storage.store.artifacts import read_each
from raymerge.tasks.plan import Plan


class Sums(Stage):
    id = "sums"

    def applies(self, plan: Plan) -> bool:
        return bool(options_in(plan.job).gram_kinds)

    def estimate(self, sizes: Sizes) -> StageEstimate:
        kinds, on_gpu = options_in(sizes.plan.job).gram_kinds, sizes.settings.on_gpu
        host = max(layer_gram_bytes(x) + layer_matrix_bytes(x) for x in sizes.layout.layers)
        device = 3 * sizes.matrix + sizes.gram * (on_gpu + (on_gpu or "data-free" in kinds))
        grams = gram_bytes(sizes.layout, "activations") * ("activations" in kinds)
        experts = len(sizes.plan.experts)
        return StageEstimate(
            [MemoryEstimate("Sums", host, device, Work.TENSORS)],
            sizes.layout.depth,
            operations=len(kinds) * experts * sizes.product_operations,
            stored=sums_bytes(sizes),
            disk=sums_bytes(sizes) + sizes.checkpoints(experts + 1) + experts * grams,
        )

    def run(self, context: Context, state: State) -> State:
        plan, store = context.plan, context.store
        vectors, grams = context.preparation.vectors, context.preparation.gram_artifacts
        experts = list(map(store.fingerprint, vectors.experts))
        inputs, keys = (
            (plan.layout.key, store.fingerprint(plan.base), experts),
            [x.key for x in grams],
        )
        artifacts = {
            kind: store.artifact("moments", kind, inputs, keys if kind == "activations" else None)
            for kind in options_in(plan.job).gram_kinds
        }
        context.hold.add(artifact.name for artifact in artifacts.values())
        missing = [
            (kind, layer)
            for kind, artifact in artifacts.items()
            for layer in plan.layout.layers
            if layer.solved and not artifact.has(layer.name)
        ]

        def add_up(worker: Worker, item: tuple[str, Layer]) -> None:
            (kind, layer), sums = item, {}
            for name, matrix in layer.solved.items():
                deltas = vectors.deltas(layer, name, worker.device)
                own = read_each(grams, layer.name, matrix.source, worker.device)
                gram, cross = sum_moments(deltas, own if kind == "activations" else None)
                sums[f"gram/{gram_name(layer, name, kind)}"] = gram.cpu()
                sums[f"cross/{name}"] = cross.cpu()
            artifacts[kind].write(layer.name, sums)

        context.run("Sums", add_up, missing, Work.TENSORS)
        state = state.counting(len(missing), len(artifacts) * plan.layout.depth)
        return replace(state, solution=StoredSums(artifacts, decomposes(plan)))


def sums_bytes(sizes: Sizes) -> float:
    kinds = options_in(sizes.plan.job).gram_kinds
    return sum(gram_bytes(sizes.layout, kind) + 4 * sizes.solved for kind in kinds)
