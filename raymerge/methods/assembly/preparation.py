"""The work that precedes assembly, in pieces of one expert or one layer."""

from dataclasses import dataclass
from typing import Self

import torch

from raymerge.methods.assembly.anchors import AnchorBuilder
from raymerge.methods.assembly.assembler import LayerArrays, gram_name
from raymerge.methods.assembly.candidate import Candidate
from raymerge.methods.assembly.task_vectors import TaskVectors
from raymerge.methods.assembly.transfer import as_array
from raymerge.methods.bmm.sums import sum_moments
from raymerge.methods.grams import collect_grams, forward_dtype
from raymerge.methods.rules import collects_grams
from raymerge.methods.two_sided.rounds import Iterate
from raymerge.models.layout import Layer, Layout
from raymerge.models.resident import ResidentModel
from raymerge.storage.store import Artifact, Store, read_each
from raymerge.tasks.example import Tokens
from raymerge.tasks.plan import Plan
from raymerge.training.distillation_data import DistillationData


@dataclass(frozen=True)
class Preparation:
    """The inputs of a merge, and the store entries that are made from them."""

    vectors: TaskVectors
    anchors: dict[str, AnchorBuilder]
    gram_artifacts: list[Artifact]
    moment_artifacts: dict[str, Artifact]
    gram_budget_bytes: float

    @classmethod
    def of(cls, plan: Plan, store: Store, distillation: DistillationData) -> Self:
        weights = [store.fingerprint(expert.checkpoint) for expert in plan.experts]
        inputs = (plan.layout.architecture, store.fingerprint(plan.base), weights)
        dtype = str(forward_dtype(plan.layout, distillation.settings.device))
        grams = [
            store.artifact("grams", inputs[:2], fingerprint, expert.calibration, dtype)
            for expert, fingerprint in zip(plan.experts, weights, strict=True)
            if expert.calibration
        ]
        gram_keys = [artifact.key for artifact in grams]
        moments = {
            kind: store.artifact(
                "moments", kind, inputs, gram_keys if kind == "activations" else None
            )
            for kind in plan.gram_kinds
        }

        anchors = {
            name: AnchorBuilder.of(anchor, plan, store, grams, distillation)
            for name, anchor in plan.anchors.items()
        }
        vectors = TaskVectors(
            plan.base, [expert.checkpoint for expert in plan.experts], plan.layout
        )
        stored = grams if collects_grams(plan) else []
        return cls(vectors, anchors, stored, moments, plan.job.resources.gram_memory_gb * 1e9)

    @property
    def layout(self) -> Layout:
        return self.vectors.layout

    @property
    def artifacts(self) -> list[Artifact]:
        held = [*self.gram_artifacts, *self.moment_artifacts.values()]
        for builder in self.anchors.values():
            held += [builder.artifact, *(builder.survey.artifacts if builder.survey else ())]
        return held

    def collect_grams(self, model: ResidentModel, expert: int, rows: list[Tokens]) -> None:
        artifact, checkpoint = self.gram_artifacts[expert], self.vectors.experts[expert]
        missing = [layer for layer in self.layout.layers if not artifact.has(layer.name)]
        budget = self.gram_budget_bytes
        for layer, grams in collect_grams(model, checkpoint, self.layout, missing, rows, budget):
            artifact.write(layer.name, grams)
            # Or they would stay for the whole of the next pass.
            grams.clear()

    def sum_moments(self, kind: str, layer: Layer, device: torch.device) -> None:
        sums = {}
        for name in layer.solved:
            deltas = self.vectors.deltas(layer, name, device)
            grams = read_each(self.gram_artifacts, layer.name, layer.matrices[name].source, device)
            gram, cross = sum_moments(deltas, grams if kind == "activations" else None)
            sums[f"gram/{gram_name(layer, name, kind)}"] = gram.cpu()
            sums[f"cross/{name}"] = cross.cpu()
        self.moment_artifacts[kind].write(layer.name, sums)

    def load_layer(
        self, layer: Layer, chosen: Candidate | None, solved: Iterate | None = None
    ) -> LayerArrays:
        """Load a layer with every anchor, or with the chosen one and what its solver adds.

        For BMM that is the residuals `R = Σ U_t G_t − U_a G`.
        """
        anchors = {
            key: {name: tensor.numpy() for name, tensor in builder.read_layer(layer).items()}
            for key, builder in self.anchors.items()
            if chosen is None or key == chosen.anchor
        }
        source = self.vectors.base
        base = {
            name: as_array(layer.orient(name, self.layout.read(source, name, source)))
            for name in layer.shapes
        }
        if chosen is None:
            return LayerArrays(base, anchors)
        arrays = LayerArrays(base, anchors, chosen.anchor_scale)
        if solved:
            for name in layer.matrices:
                arrays.solution[name] = solved.delta(layer, name).numpy()
            for responses in solved.responses(layer):
                arrays.responses.append({name: each.numpy() for name, each in responses.items()})
        for kind, artifact in self.moment_artifacts.items():
            arrays.grams[kind], arrays.residuals[kind] = {}, {}
            for name in layer.solved:
                shared_name = gram_name(layer, name, kind)
                gram = artifact.read(layer.name, f"gram/{shared_name}")
                cross = artifact.read(layer.name, f"cross/{name}")
                anchor = torch.from_numpy(anchors[chosen.anchor][name])
                residual = torch.addmm(cross, anchor, gram, alpha=-chosen.anchor_scale)
                arrays.grams[kind][shared_name] = gram.numpy()
                arrays.residuals[kind][name] = residual.numpy()
        return arrays
