"""Fisher merging: each entry's mean, weighted by its Fisher information (arXiv 2111.09832)."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from raymerge.methods.linalg.combining import Weights
from raymerge.methods.rules.rule import MEAN_SCALES, MergeRule, RuleInputs, Survey
from raymerge.methods.sizes import Sizes
from raymerge.models.layout.layers import Layer
from raymerge.models.resident import ResidentModel
from raymerge.storage.store.artifacts import Store, read_each
from raymerge.training.fisher import fisher_diagonal

# Of a tensor's mean information. An entry that no row depends on takes the plain mean.
_FLOOR = 1e-8
_ROWS = 256


def fisher(
    deltas: Sequence[torch.Tensor], fishers: Iterable[torch.Tensor], weights: Weights = None
) -> torch.Tensor:
    weights = weights or [1.0] * len(deltas)
    plain = weighted = total = torch.zeros(())
    for delta, information, weight in zip(deltas, fishers, weights, strict=True):
        plain, total = plain + weight * delta, total + abs(weight) * information
        weighted = weighted + weight * information * delta
    plain = plain / (sum(map(abs, weights)) or 1)
    if not (floor := _FLOOR * float(total.mean())):
        return plain
    return (weighted / floor + plain) / (total / floor + 1)


class _Informations(Survey):
    def __init__(self, inputs: RuleInputs, store: Store) -> None:
        assert inputs.distillation, "Fisher information is measured on the calibration sets."
        self._distillation, self._options = inputs.distillation, inputs.anchor.options
        self._layout = inputs.vectors.layout
        asked = {key: self._options.get(key) for key in ("rows", "seed")}, self._layout.unties
        teachers = inputs.distillation.output_artifacts[: len(inputs.vectors.experts)]
        self.artifacts = [store.artifact("fishers", outputs.key, asked) for outputs in teachers]

    def is_done(self, expert: int) -> bool:
        return all(self.artifacts[expert].has(layer.name) for layer in self._layout.layers)

    def run(self, model: ResidentModel, expert: int) -> None:
        student = self._distillation.student(model)
        outputs = self._distillation.teacher_outputs(expert)
        student.load_checkpoint(outputs.calibration_set.teacher)
        rows, seed = self._options.get("rows", _ROWS), self._options.get("seed", 0)
        found = fisher_diagonal(student, list(self._layout.shapes), outputs, rows, seed)
        for layer in self._layout.layers:
            oriented = {name: layer.orient(name, found[name]) for name in layer.shapes}
            self.artifacts[expert].write(layer.name, oriented)

    def arguments(self, layer: Layer, name: str, device: torch.device) -> dict[str, Any]:
        return {"fishers": read_each(self.artifacts, layer.name, name, device)}


class _Fisher(MergeRule):
    needs_teachers = True

    def survey(self, inputs: RuleInputs, store: Store) -> Survey:
        return _Informations(inputs, store)

    def memory(self, sizes: Sizes) -> tuple[float, float]:
        host, device = super().memory(sizes)
        return host, max(device, sizes.student(False) + sizes.backward + 8 * sizes.parameters)

    def stored_bytes(self, sizes: Sizes) -> float:
        return 4 * sizes.parameters * (1 + len(sizes.plan.experts))


RULE = _Fisher(fisher, 1.0, MEAN_SCALES, tensors="all", calibration_rows=_ROWS)
