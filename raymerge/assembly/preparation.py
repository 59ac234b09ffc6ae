"""The work that precedes assembly, in pieces of one expert or one layer."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import torch

from raymerge.assembly.anchors import AnchorWork
from raymerge.assembly.assembler import LayerArrays, gram_name
from raymerge.assembly.candidate import Candidate
from raymerge.assembly.task_vectors import TaskVectors
from raymerge.assembly.transfer import as_array
from raymerge.checkpoints.layout import Layer, Layout
from raymerge.on_demand import OnDemand
from raymerge.plan import Plan
from raymerge.statistics.grams import collect_grams
from raymerge.statistics.moments import sum_moments
from raymerge.statistics.store import Entry, Store
from raymerge.tasks.example import Tokens
from raymerge.teaching.course import Course
from raymerge.two_sided.rounds import Iterate


@dataclass(frozen=True)
class Preparation:
    """The inputs of a merge, and the store entries that are made from them."""

    vectors: TaskVectors
    anchors: dict[str, AnchorWork]
    gram_entries: list[Entry]
    moment_entries: dict[str, Entry]
    gram_budget_bytes: float

    @classmethod
    def of(cls, plan: Plan, store: Store, on_gpu: bool, course: Course | None = None) -> Self:
        """`course` is for the methods that take gradients."""
        weights = [store.fingerprint(expert.checkpoint) for expert in plan.experts]
        inputs = (plan.layout.architecture, store.fingerprint(plan.base), weights)
        forward_dtype = str(plan.layout.dtype if on_gpu else torch.float32)
        grams = [
            store.entry("grams", inputs[:2], fingerprint, expert.calibration, forward_dtype)
            for expert, fingerprint in zip(plan.experts, weights, strict=True)
            if expert.calibration
        ]
        gram_keys = [entry.key for entry in grams]
        moments = {
            kind: store.entry("moments", kind, inputs, gram_keys if kind == "activations" else None)
            for kind in plan.gram_kinds
        }

        anchors = {
            name: AnchorWork.of(anchor, plan, store, grams, course)
            for name, anchor in plan.anchors.items()
        }
        vectors = TaskVectors(plan.base, [own.checkpoint for own in plan.experts], plan.layout)
        stored = grams if plan.collects_grams else []
        return cls(vectors, anchors, stored, moments, plan.job.resources.gram_memory_gb * 1e9)

    @property
    def layout(self) -> Layout:
        return self.vectors.layout

    @property
    def anchor_entries(self) -> dict[str, Entry]:
        return {name: work.entry for name, work in self.anchors.items()}

    @property
    def entries(self) -> list[Entry]:
        anchors = [own for work in self.anchors.values() for own in (work.entry, *work.surveys)]
        return [*self.gram_entries, *self.moment_entries.values(), *anchors]

    def collect_grams(self, expert: int, rows: list[Tokens], device: torch.device) -> None:
        entry, vectors = self.gram_entries[expert], self.vectors
        missing = [layer for layer in self.layout.layers if not entry.has(layer.name)]
        model = vectors.experts[expert], vectors.base, self.layout
        for layer, grams in collect_grams(*model, missing, rows, device, self.gram_budget_bytes):
            entry.write(layer.name, grams)
            # Or they would stay for the whole of the next pass.
            grams.clear()

    def sum_moments(self, kind: str, layer: Layer, device: torch.device) -> None:
        sums = {}
        for name in layer.solved:
            deltas = self.vectors.deltas(layer, name, device)
            grams = self._grams(layer, name, device) if kind == "activations" else None
            gram, cross = sum_moments(deltas, grams)
            sums[f"gram/{gram_name(layer, name, kind)}"] = gram.cpu()
            sums[f"cross/{name}"] = cross.cpu()
        self.moment_entries[kind].write(layer.name, sums)

    def survey(self, anchor: str, expert: int, device: torch.device) -> None:
        self.anchors[anchor].survey(expert, device)

    def build_anchor(self, anchor: str, device: torch.device) -> Iterator[str]:
        return self.anchors[anchor].build(device)

    def build_anchor_layer(self, anchor: str, layer: Layer, device: torch.device) -> None:
        self.anchors[anchor].build_layer(layer, device)

    def load_layer(
        self, layer: Layer, chosen: Candidate | None, solved: Iterate | None = None
    ) -> LayerArrays:
        """Every anchor or, once one is chosen, that one with what the method adds to it.

        For BMM that is the residuals `R = Σ U_t G_t − U_a G`.
        """
        anchors = {
            key: {name: tensor.numpy() for name, tensor in entry.read_all(layer.name).items()}
            for key, entry in self.anchor_entries.items()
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
        for kind, entry in self.moment_entries.items():
            arrays.grams[kind], arrays.residuals[kind] = {}, {}
            for name in layer.solved:
                shared_name = gram_name(layer, name, kind)
                gram = entry.read(layer.name, f"gram/{shared_name}")
                cross = entry.read(layer.name, f"cross/{name}")
                anchor = torch.from_numpy(anchors[chosen.anchor][name])
                residual = torch.addmm(cross, anchor, gram, alpha=-chosen.anchor_scale)
                arrays.grams[kind][shared_name] = gram.numpy()
                arrays.residuals[kind][name] = residual.numpy()
        return arrays

    def _grams(self, layer: Layer, name: str, device: torch.device) -> Sequence[torch.Tensor]:
        source = layer.matrices[name].source
        return OnDemand(lambda entry: entry.read(layer.name, source).to(device), self.gram_entries)
