"""The diagonal of an expert's Fisher information, on its calibration rows."""

from collections.abc import Sequence

import torch

from raymerge.errors import RaymergeError
from raymerge.training.teacher_outputs import TeacherOutputs
from raymerge.training.trainable import TrainableModel


def fisher_diagonal(
    student: TrainableModel,
    names: Sequence[str],
    teacher_outputs: TeacherOutputs,
    rows: int,
    seed: int,
) -> dict[str, torch.Tensor]:
    """Return the mean Fisher information over predictions, at the student's weights.

    It is the expectation under the model's own probabilities, and so needs no labels.
    """
    weights = [student.backbone.get_parameter(name).requires_grad_() for name in names]
    sums = [torch.zeros_like(weight, dtype=torch.float32) for weight in weights]
    generator, examples = torch.Generator().manual_seed(seed), teacher_outputs.examples[:rows]
    for example in examples:
        logits = student.logits(teacher_outputs.calibration_set.head, [example])
        probe = teacher_outputs.outputs.fisher_probe(logits, teacher_outputs.spread, generator)
        gradients = torch.autograd.grad(probe, weights, allow_unused=True)
        for total, gradient in zip(sums, gradients, strict=True):
            if gradient is not None:
                total.addcmul_(gradient, gradient)
    if not all(total.sum().isfinite() for total in sums):
        raise RaymergeError(
            f"The gradients of {teacher_outputs.calibration_set.teacher} overflow. "
            "Set `precision: float32`."
        )
    count = teacher_outputs.prediction_count(range(len(examples)))
    return {name: total.div_(count) for name, total in zip(names, sums, strict=True)}
