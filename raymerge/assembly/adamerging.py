"""AdaMerging: a coefficient for each expert and tensor, trained to lower the entropy of the merged
model's predictions on unlabelled rows (Yang et al., arXiv 2310.02575)."""

import random
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass

import torch

from raymerge.assembly.task_vectors import TaskVectors
from raymerge.checkpoints.layout import Layer
from raymerge.errors import RaymergeError
from raymerge.methods import METHODS
from raymerge.methods.doge import doge_terms
from raymerge.teaching.course import Course
from raymerge.teaching.notes import Notes, is_regression
from raymerge.teaching.student import Student

USUAL_STEPS = 1000


@dataclass(frozen=True)
class _Mixture:
    """Of one tensor, as the live model holds it."""

    base: torch.Tensor
    #: A flattened task vector for each expert.
    terms: torch.Tensor
    coefficients: torch.Tensor

    @property
    def delta(self) -> torch.Tensor:
        return (self.coefficients @ self.terms).view_as(self.base)


def adamerging(
    vectors: TaskVectors,
    course: Course,
    cutoffs: Sequence[float],
    steps: int = USUAL_STEPS,
    learning_rate: float = 1e-3,
    batch: int = 16,
    start: float | str = 0.3,
    seed: int = 0,
) -> Generator[str, None, Iterator[tuple[Layer, dict[str, torch.Tensor]]]]:
    """Yields a note after each step, and returns the layers. It holds all task vectors at once."""
    student, layers = course.student(trains=True), vectors.layout.layers
    mixtures, fixed = {}, {}
    for layer in layers:
        for name in layer.shapes:
            base = layer.orient(name, vectors.weight(layer, name, vectors.base)).to(student.device)
            if name in layer.left_out:
                fixed[name] = vectors.unmerged(layer, name, student.device)
                student.load([(name, base + layer.orient(name, fixed[name]))])
            else:
                deltas = vectors.deltas(layer, name, student.device)
                mixtures[name] = _Mixture(base, *_start(layer, name, deltas, start, cutoffs))
    notes = [course.notes(index) for index in range(len(course.lessons))]
    optimizer = torch.optim.Adam([own.coefficients for own in mixtures.values()], learning_rate)
    weights = {name: student.backbone.get_parameter(name).requires_grad_() for name in mixtures}
    rng = random.Random(seed)
    for _ in range(steps):
        student.load((name, own.base + own.delta) for name, own in mixtures.items())
        for lesson, own in zip(course.lessons, notes, strict=True):
            rows = rng.sample(range(len(own.drills)), min(batch, len(own.drills)))
            _add_entropy_gradient(student, own, rows, lesson.weight)
        for name, mixture in mixtures.items():
            gradient, weights[name].grad = weights[name].grad, None
            if gradient is not None:
                mixture.coefficients.grad = mixture.terms @ gradient.flatten()
        optimizer.step()
        yield "Training its coefficients."
    if not all(own.coefficients.isfinite().all() for own in mixtures.values()):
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
        coefficients, terms = doge_terms(deltas, **METHODS["doge"].defaults, cutoffs=cutoffs)
        return torch.stack(
            [layer.orient(name, own).flatten() for own in terms.unbind(1)]
        ), coefficients
    terms = torch.stack([layer.orient(name, delta).flatten() for delta in deltas])
    return terms, terms.new_full([len(terms)], 1 / len(terms) if start == "doge" else float(start))


def _add_entropy_gradient(student: Student, notes: Notes, rows: list[int], weight: float) -> None:
    for logits, _ in notes.batches(student, rows):
        # A regressor's answer has no entropy.
        if not is_regression(logits):
            logs = logits.log_softmax(dim=1)
            (-weight * (logs.exp() * logs).sum() / notes.prediction_count(rows)).backward()
