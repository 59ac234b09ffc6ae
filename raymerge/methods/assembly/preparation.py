"""The work that precedes assembly, in pieces of one expert or one layer."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import torch

from raymerge.methods.assembly.anchors import AnchorBuilder
from raymerge.methods.assembly.candidate import Candidate
from raymerge.methods.assembly.layer_arrays import Arrays, LayerArrays
from raymerge.methods.assembly.narrowing import narrows_layers
from raymerge.methods.assembly.solution import LayerInputs, Solution
from raymerge.methods.assembly.task_vectors import TaskVectors
from raymerge.methods.assembly.transfer import as_array
from raymerge.methods.grams import GRAM_TOKENS, collect_grams, forward_dtype
from raymerge.methods.rules import collects_grams
from raymerge.models.checkpoints.checkpoint import Checkpoint
from raymerge.models.layout.layers import Layer, Layout
from raymerge.models.resident import LiveModel
from raymerge.storage.store.artifacts import Artifact, Store
from raymerge.tasks.example import Tokens
from raymerge.tasks.plan import Plan
from raymerge.training.distillation_data import DistillationData

_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Preparation:
    """The inputs of a merge, and the store entries that are made from them."""

    vectors: TaskVectors
    anchors: dict[str, AnchorBuilder]
    gram_artifacts: list[Artifact]
    gram_budget_bytes: float

    @classmethod
    def of(cls, plan: Plan, store: Store, distillation: DistillationData) -> Self:
        weights = [store.fingerprint(expert.checkpoint) for expert in plan.experts]
        inputs = plan.layout.key, store.fingerprint(plan.base)
        dtype = str(forward_dtype(plan.layout, distillation.settings.device))
        grams = [
            store.artifact("grams", inputs, fingerprint, expert.calibration, dtype)
            for expert, fingerprint in zip(plan.experts, weights, strict=True)
            if expert.calibration
        ]
        anchors = {
            name: AnchorBuilder.of(anchor, plan, store, grams, distillation)
            for name, anchor in plan.anchors.items()
        }
        vectors = TaskVectors(
            plan.base, [expert.checkpoint for expert in plan.experts], plan.layout
        )
        stored = grams if collects_grams(plan) else []
        budget = plan.job.resources.gram_memory_gb * 1e9
        return cls(vectors, anchors, stored, budget)

    @property
    def layout(self) -> Layout:
        return self.vectors.layout

    @property
    def artifacts(self) -> list[Artifact]:
        held = list(self.gram_artifacts)
        for builder in self.anchors.values():
            held += [builder.artifact, *(builder.survey.artifacts if builder.survey else ())]
        return held

    def collect_grams(
        self, model: LiveModel, expert: int, rows: list[Tokens], tokens: int = GRAM_TOKENS
    ) -> None:
        artifact, checkpoint = self.gram_artifacts[expert], self.vectors.experts[expert]
        missing = [layer for layer in self.layout.layers if not artifact.has(layer.name)]
        budget = self.gram_budget_bytes
        for layer, grams in collect_grams(model, checkpoint, missing, rows, budget, tokens):
            artifact.write(layer.name, grams)
            # Or they would stay for the whole of the next pass.
            grams.clear()

    def load_layer(
        self,
        layer: Layer,
        chosen: Candidate | None,
        solution: Solution | None = None,
        device: torch.device = _CPU,
        polished: Checkpoint | None = None,
    ) -> LayerArrays:
        """Load a layer with every anchor, or with the chosen one and what its solver adds."""
        source = self.vectors.base
        base = {x: layer.orient(x, self.layout.read(source, x, source)) for x in layer.shapes}
        if chosen is None:
            anchors = {key: _arrays(each.read_layer(layer)) for key, each in self.anchors.items()}
            return LayerArrays(_arrays(base), anchors)
        anchor, finished = self.anchors[chosen.anchor].read_layer(layer), {}
        narrows = narrows_layers(self.layout, bool(solution))
        inputs = LayerInputs(layer, anchor, chosen.anchor_scale, narrows, device)
        for name in layer.shapes if narrows else ():
            scale = replace(chosen, change=None).setting(self.layout, layer, name).anchor_scale
            # On the host, which rounds as a GPU does, and has room for a whole token table.
            weight = (scale * anchor[name]).add_(base[name])
            finished[name] = as_array(weight.to(self.layout.dtype_of(name)))
        trained = layer.shapes.keys() - self.layout.token_tables.keys() - layer.left_out
        # Only these are ever anything but the anchor's.
        changed = trained if polished else layer.matrices.keys() - layer.left_out
        names = changed if narrows else layer.shapes.keys()
        return LayerArrays(
            _arrays({name: base[name] for name in names}),
            {chosen.anchor: {name: inputs.packed(anchor[name]) for name in names}},
            chosen.anchor_scale,
            solution.arrays(inputs) if solution else {},
            finished,
            {
                name: inputs.packed(self.vectors.weight(layer, name, polished) - base[name])
                for name in trained
                if polished
            },
        )


def _arrays(tensors: Mapping[str, torch.Tensor]) -> Arrays:
    return {name: as_array(tensor) for name, tensor in tensors.items()}
