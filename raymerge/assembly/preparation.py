"""The work that precedes assembly, in pieces of one expert or one layer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch

from raymerge.assembly.assembler import LayerArrays, gram_name
from raymerge.assembly.candidate import Candidate
from raymerge.assembly.transfer import as_array
from raymerge.checkpoints.layout import Layer, Layout
from raymerge.checkpoints.reading import Checkpoint
from raymerge.job import Anchor
from raymerge.methods import METHODS
from raymerge.on_demand import OnDemand
from raymerge.plan import Plan
from raymerge.statistics.grams import collect_grams
from raymerge.statistics.moments import sum_moments
from raymerge.statistics.store import Entry, Store
from raymerge.tasks.example import Tokens
from raymerge.two_sided.rounds import Iterate


@dataclass(frozen=True)
class Preparation:
    """The inputs of a merge, and the store entries that are made from them."""

    base: Checkpoint
    experts: list[Checkpoint]
    layout: Layout
    anchors: dict[str, Anchor]
    anchor_checkpoint: Checkpoint | None
    gram_entries: list[Entry]
    moment_entries: dict[str, Entry]
    anchor_entries: dict[str, Entry]
    gram_budget_bytes: float

    @classmethod
    def of(cls, plan: Plan, store: Store, on_gpu: bool) -> Self:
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

        def recipe(anchor: Anchor) -> object:
            if plan.anchor_checkpoint:
                return store.fingerprint(plan.anchor_checkpoint)
            needs_grams = METHODS[anchor.name or ""].needs_grams
            return anchor.name, anchor.options, gram_keys if needs_grams else None

        experts = [expert.checkpoint for expert in plan.experts]
        anchor_entries = {
            name: store.entry("anchors", inputs, recipe(anchor))
            for name, anchor in plan.anchors.items()
        }
        return cls(
            plan.base, experts, plan.layout, plan.anchors, plan.anchor_checkpoint,
            grams, moments, anchor_entries, plan.job.resources.gram_memory_gb * 1e9,
        )  # fmt: skip

    def collect_grams(self, expert: int, rows: list[Tokens], device: torch.device) -> None:
        entry, budget = self.gram_entries[expert], self.gram_budget_bytes
        missing = [layer for layer in self.layout.layers if not entry.has(layer.name)]
        found = collect_grams(self.experts[expert], self.layout, missing, rows, device, budget)
        for layer, grams in found:
            entry.write(layer.name, grams)
            # Or they would stay for the whole of the next pass.
            grams.clear()

    def sum_moments(self, kind: str, layer: Layer, device: torch.device) -> None:
        sums = {}
        for name in layer.solved:
            deltas = self._deltas(layer, name, self.experts, device)
            grams = self._grams(layer, name, device) if kind == "activations" else None
            gram, cross = sum_moments(deltas, grams)
            sums[f"gram/{gram_name(layer, name, kind)}"] = gram.cpu()
            sums[f"cross/{name}"] = cross.cpu()
        self.moment_entries[kind].write(layer.name, sums)

    def build_anchor(self, anchor: str, layer: Layer, device: torch.device) -> None:
        merged = {
            name: self._anchor_tensor(self.anchors[anchor], layer, name, device).cpu()
            for name in layer.shapes
        }
        self.anchor_entries[anchor].write(layer.name, merged)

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
        base = {
            name: as_array(layer.orient(name, self.layout.read(self.base, name, self.base)))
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

    def _anchor_tensor(
        self, anchor: Anchor, layer: Layer, name: str, device: torch.device
    ) -> torch.Tensor:
        if self.anchor_checkpoint:
            return self._deltas(layer, name, [self.anchor_checkpoint], device)[0]
        method = METHODS[anchor.name or ""]
        deltas = self._deltas(layer, name, self.experts, device)
        if name not in layer.matrices:
            return method.others(deltas)
        grams = [self._grams(layer, name, device)] if method.needs_grams else []
        return method.merge(deltas, *grams, **anchor.options)

    def _read(self, layer: Layer, name: str, checkpoint: Checkpoint) -> torch.Tensor:
        return layer.orient(name, self.layout.read(checkpoint, name, self.base).float())

    def _deltas(
        self, layer: Layer, name: str, checkpoints: list[Checkpoint], device: torch.device
    ) -> Sequence[torch.Tensor]:
        base = self._read(layer, name, self.base).to(device)
        return OnDemand(lambda own: self._read(layer, name, own).to(device) - base, checkpoints)

    def _grams(self, layer: Layer, name: str, device: torch.device) -> Sequence[torch.Tensor]:
        source = layer.matrices[name].source
        return OnDemand(lambda entry: entry.read(layer.name, source).to(device), self.gram_entries)
