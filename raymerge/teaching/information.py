"""The diagonal of an expert's Fisher information, on its calibration rows."""

from collections.abc import Sequence

import torch

from raymerge.errors import RaymergeError
from raymerge.teaching.notes import Notes, is_regression
from raymerge.teaching.student import Student


def fisher_diagonal(
    student: Student, names: Sequence[str], notes: Notes, rows: int, seed: int
) -> dict[str, torch.Tensor]:
    """At the student's weights, as a mean over predictions.

    It is the expectation under the model's own probabilities, and so needs no labels. The gradient
    of `Σ ±√p·log p`, with random signs, has that as its mean square for one backward pass a row.
    """
    weights = [student.backbone.get_parameter(name).requires_grad_() for name in names]
    sums = [torch.zeros_like(weight, dtype=torch.float32) for weight in weights]
    generator, drills = torch.Generator().manual_seed(seed), notes.drills[:rows]
    for drill in drills:
        logits = student.logits(notes.head, [drill])
        if is_regression(logits):
            probe = logits.sum() / notes.spread
        else:
            signs = (2 * torch.randint(2, logits.shape, generator=generator) - 1).to(logits)
            logs = logits.log_softmax(dim=1)
            probe = (signs * (logs.detach() / 2).exp() * logs).sum()
        gradients = torch.autograd.grad(probe, weights, allow_unused=True)
        for total, gradient in zip(sums, gradients, strict=True):
            if gradient is not None:
                total.addcmul_(gradient, gradient)
    if not all(total.sum().isfinite() for total in sums):
        raise RaymergeError(f"The gradients of {notes.teacher} overflow. Set `precision: float32`.")
    count = notes.prediction_count(range(len(drills)))
    return {name: total.div_(count) for name, total in zip(names, sums, strict=True)}
