"""The work that precedes assembly, in pieces of one expert or one layer."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import torch

from raymerge.methods.assembly.anchors import AnchorBuilder
from raymerge.methods.assembly.candidate import Candidate
from raymerge.methods.assembly.layer_arrays import Arrays, LayerArrays, gram_name
from raymerge.methods.assembly.narrowing import narrowed, narrows_layers
from raymerge.methods.assembly.task_vectors import TaskVectors
from raymerge.methods.assembly.transfer import as_array
from raymerge.methods.bmm import spectrum
from raymerge.methods.bmm.factorisation import decomposes
from raymerge.methods.bmm.sums import sum_moments
from raymerge.methods.grams import collect_grams, forward_dtype
from raymerge.methods.rules import collects_grams
from raymerge.methods.two_sided.rounds import Iterate
from raymerge.models.checkpoints.checkpoint import Checkpoint
from raymerge.models.layout.layers import Layer, Layout
from raymerge.models.resident import ResidentModel
from raymerge.storage.store.artifacts import Artifact, Store, read_each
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
    moment_artifacts: dict[str, Artifact]
    gram_budget_bytes: float
    #: Whether BMM's Grams are shared as their eigenvectors.
    decomposes: bool

    @classmethod
    def of(cls, plan: Plan, store: Store, distillation: DistillationData) -> Self:
        weights = [store.fingerprint(expert.checkpoint) for expert in plan.experts]
        inputs = (plan.layout.key, store.fingerprint(plan.base), weights)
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
        budget = plan.job.resources.gram_memory_gb * 1e9
        return cls(vectors, anchors, stored, moments, budget, decomposes(plan))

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
        self,
        layer: Layer,
        chosen: Candidate | None,
        solved: Iterate | None = None,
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
        narrows = narrows_layers(self.layout, bool(solved or self.moment_artifacts))
        pack = partial(_arrays, convert=narrowed if narrows else None, device=device)
        for name in layer.shapes if narrows else ():
            scale = replace(chosen, change=None).setting(self.layout, layer, name).anchor_scale
            weight = (scale * anchor[name].to(device)).add_(base[name].to(device))
            finished[name] = as_array(weight.to(self.layout.dtype_of(name)).cpu())
        trained = layer.shapes.keys() - self.layout.token_tables.keys() - layer.left_out
        # Only these are ever anything but the anchor's.
        changed = trained if polished else layer.matrices.keys() - layer.left_out
        names = changed if narrows else layer.shapes.keys()
        arrays = LayerArrays(
            _arrays({name: base[name] for name in names}),
            {chosen.anchor: pack({name: anchor[name] for name in names})},
            chosen.anchor_scale,
            finished=finished,
        )
        for name in trained if polished else ():
            weight = self.vectors.weight(layer, name, polished or source)
            arrays.polished.update(pack({name: weight - base[name]}))
        if solved:
            for name in layer.matrices:
                arrays.solution.update(pack({name: solved.delta(layer, name)}))
            arrays.responses.extend(map(pack, solved.responses(layer)))
            if solved.path and layer.matrices:
                solved.path.drop_copy(layer.name)
        for kind in self.moment_artifacts:
            self._add_residuals(arrays, layer, kind, anchor, narrows, device)
        return arrays

    def _add_residuals(
        self,
        arrays: LayerArrays,
        layer: Layer,
        kind: str,
        anchor: Mapping[str, torch.Tensor],
        narrows: bool,
        device: torch.device,
    ) -> None:
        """Add BMM's Grams and its residuals `R = Σ U_t G_t − U_a G`."""
        read = partial(self.moment_artifacts[kind].read, layer.name)
        grams, residuals = arrays.grams.setdefault(kind, {}), arrays.residuals.setdefault(kind, {})
        assert arrays.anchor_scale is not None
        for shared in dict.fromkeys(gram_name(layer, name, kind) for name in layer.solved):
            stored = read(f"gram/{shared}")
            gram = stored.to(device)
            if self.decomposes:
                values, vectors = spectrum.decompose(gram)
                arrays.eigenvalues[shared] = values.cpu().numpy()
                stored = (vectors.half() if narrows else vectors).cpu()
            grams[shared] = stored.numpy()
            for name in (x for x in layer.solved if gram_name(layer, x, kind) == shared):
                cross, start = read(f"cross/{name}").to(device), anchor[name].to(device)
                residual = torch.addmm(cross, start, gram, alpha=-arrays.anchor_scale)
                if self.decomposes:
                    residual = spectrum.rotated(residual, values, vectors)
                    residual = narrowed(residual) if narrows else residual
                residuals[name] = residual.cpu().numpy()


def _arrays(
    tensors: Mapping[str, torch.Tensor],
    convert: Callable[[torch.Tensor], torch.Tensor] | None = None,
    device: torch.device = _CPU,
) -> Arrays:
    return {
        name: as_array(convert(tensor.to(device)).cpu() if convert else tensor)
        for name, tensor in tensors.items()
    }
