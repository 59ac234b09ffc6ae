"""AdaMerging: a coefficient for each expert and tensor, trained to lower the entropy of the merged
model's predictions on unlabelled rows (Yang et al., arXiv 2310.02575)."""

import random
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from raymerge.errors import RaymergeError
from raymerge.methods.assembly.task_vectors import TaskVectors
from raymerge.methods.rules.average import average
from raymerge.methods.rules.doge import RULE as DOGE
from raymerge.methods.rules.doge import doge_terms
from raymerge.methods.rules.magnitudes import Cutoffs
from raymerge.methods.rules.rule import LayerDeltas, MergeRule, RuleInputs, Survey
from raymerge.methods.sizes import Sizes
from raymerge.models.layout.layers import Layer
from raymerge.models.resident import ResidentModel
from raymerge.storage.store.artifacts import Store
from raymerge.training.distillation_data import DistillationData
from raymerge.training.teacher_outputs import TeacherOutputs
from raymerge.training.trainable import TrainableModel

_STEPS = 1000


@dataclass(frozen=True)
class _Mixture:
    """One tensor as the base plus a trainable weighted sum of the experts' task vectors."""

    base: torch.Tensor
    #: A flattened task vector for each expert.
    terms: torch.Tensor
    coefficients: torch.Tensor

    @property
    def delta(self) -> torch.Tensor:
        return (self.coefficients @ self.terms).view_as(self.base)


def adamerging(
    vectors: TaskVectors,
    distillation: DistillationData,
    model: ResidentModel,
    cutoffs: Sequence[float],
    steps: int = _STEPS,
    learning_rate: float = 1e-3,
    batch: int = 16,
    start: float | str = 0.3,
    seed: int = 0,
) -> Generator[str, None, LayerDeltas]:
    """Yield progress after each step, and return the layers. All task vectors are held at once."""
    student, layers = distillation.student(model, trains=True), vectors.layout.layers
    mixtures, fixed = {}, {}
    for layer in layers:
        for name in layer.shapes:
            base = layer.orient(name, vectors.weight(layer, name, vectors.base)).to(student.device)
            if name in layer.left_out:
                fixed[name] = vectors.unmerged(layer, name, student.device)
                student.load([(name, base + layer.orient(name, fixed[name]))])
            else:
                deltas = vectors.weighted(layer, name, student.device)
                mixtures[name] = _Mixture(base, *_start(layer, name, deltas, start, cutoffs))
    teacher_outputs = [
        distillation.teacher_outputs(index) for index in range(len(distillation.calibration_sets))
    ]
    optimizer = torch.optim.Adam(
        [mixture.coefficients for mixture in mixtures.values()], learning_rate
    )
    weights = {name: student.backbone.get_parameter(name).requires_grad_() for name in mixtures}
    rng = random.Random(seed)
    for _ in range(steps):
        student.load((name, mixture.base + mixture.delta) for name, mixture in mixtures.items())
        for calibration_set, teacher in zip(
            distillation.calibration_sets, teacher_outputs, strict=True
        ):
            rows = rng.sample(range(len(teacher.examples)), min(batch, len(teacher.examples)))
            _add_entropy_gradient(student, teacher, rows, calibration_set.weight)
        for name, mixture in mixtures.items():
            gradient, weights[name].grad = weights[name].grad, None
            if gradient is not None:
                mixture.coefficients.grad = mixture.terms @ gradient.flatten()
        optimizer.step()
        yield "Training its coefficients."
    if not all(mixture.coefficients.isfinite().all() for mixture in mixtures.values()):
        raise RaymergeError("AdaMerging diverged. Lower its `learning_rate`, or its `start`.")

    def merged(layer: Layer) -> dict[str, torch.Tensor]:
        trained = {n: layer.orient(n, mixtures[n].delta) for n in layer.shapes if n in mixtures}
        return {name: fixed[name] for name in layer.left_out} | trained

    return ((layer, merged(layer)) for layer in layers)


def _start(
    layer: Layer,
    name: str,
    deltas: Sequence[torch.Tensor],
    start: float | str,
    cutoffs: Sequence[float],
) -> tuple[torch.Tensor, torch.Tensor]:
    if start == "doge" and name in layer.matrices:
        coefficients, terms = doge_terms(deltas, **DOGE.defaults, cutoffs=cutoffs)
        return torch.stack(
            [layer.orient(name, term).flatten() for term in terms.unbind(1)]
        ), coefficients
    terms = torch.stack([layer.orient(name, delta).flatten() for delta in deltas])
    return terms, terms.new_full([len(terms)], 1 / len(terms) if start == "doge" else float(start))


def _add_entropy_gradient(
    student: TrainableModel, teacher_outputs: TeacherOutputs, rows: list[int], weight: float
) -> None:
    for logits, _ in teacher_outputs.batches(student, rows):
        if (entropy := teacher_outputs.outputs.entropy(logits)) is not None:
            (weight * entropy / teacher_outputs.prediction_count(rows)).backward()


class _AdaMerging(MergeRule):
    needs_teachers = True
    is_built_whole = True

    def survey(self, inputs: RuleInputs, store: Store) -> Survey | None:
        return DOGE.survey(inputs, store) if inputs.anchor.start == "doge" else None

    def training_steps(self, options: Mapping[str, Any]) -> int:
        return int(options.get("steps", _STEPS))

    def build(
        self, inputs: RuleInputs, model: ResidentModel, survey: Survey | None
    ) -> Generator[str, None, LayerDeltas]:
        assert inputs.distillation, "It needs teachers."
        cutoffs = survey.values() if isinstance(survey, Cutoffs) else []
        options = inputs.anchor.options
        return adamerging(inputs.vectors, inputs.distillation, model, cutoffs, **options)

    def memory(self, sizes: Sizes) -> tuple[float, float]:
        host, device = super().memory(sizes)
        task_vectors = 4 * sizes.parameters * (len(sizes.plan.experts) + 2)
        return host, device + sizes.student(trains=True) + sizes.backward + task_vectors


RULE = _AdaMerging(average, 1.0, (0.8, 0.9, 1.0, 1.1, 1.2), calibration_rows=1024)
