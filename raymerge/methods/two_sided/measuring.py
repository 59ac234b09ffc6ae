"""Measuring one calibration set's moments of every linear layer's inputs and output gradients."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial

import torch

from raymerge.errors import RaymergeError
from raymerge.methods.two_sided.moments import DenseSum, Moment, SketchedSum
from raymerge.models.layout import Layout
from raymerge.training.teacher_outputs import TeacherOutputs
from raymerge.training.trainable import TrainableModel

#: Starts the sum for a moment of this name and width.
NewSum = Callable[[str, int], DenseSum | SketchedSum]

# A prediction that differs from the teacher's by less than this is not scaled up to unit length:
# most of a generator's tokens are certain, and their differences are rounding noise.
_MIN_DIFFERENCE = 1e-3


def measure_moments(
    student: TrainableModel,
    layout: Layout,
    teacher_outputs: TeacherOutputs,
    rows: Sequence[int],
    new_sum: NewSum,
) -> dict[str, Moment]:
    """Measure the moments `in/SOURCE` and `out/WEIGHT` at the student's present weights.

    The gradient is that of the KL divergence from the teacher, at unit length for each prediction.
    An input counts by the size of the gradient that meets it, which also leaves out padding, and
    tokens that no prediction depends on.
    """
    modules = student.linear_modules(teacher_outputs.calibration_set.head)
    sources = {name: m.source for layer in layout.layers for name, m in layer.matrices.items()}
    inputs: dict[str, torch.Tensor] = {}
    outputs: dict[str, torch.Tensor] = {}
    sums: dict[str, DenseSum | SketchedSum] = {}

    def keep(name: str, _: object, given: tuple[torch.Tensor, ...], output: torch.Tensor) -> None:
        inputs[sources[name]] = given[0].detach().flatten(end_dim=-2)
        outputs[name] = output.requires_grad_()

    def add(name: str, vectors: torch.Tensor) -> None:
        if name not in sums:
            sums[name] = new_sum(name, vectors.shape[1])
        sums[name].add(vectors)

    with ExitStack() as hooks, torch.enable_grad():
        for name, module in modules.items():
            hooks.enter_context(module.register_forward_hook(partial(keep, name)))
        for logits, targets in teacher_outputs.batches(student, rows):
            difference = teacher_outputs.outputs.loss_direction(logits.detach(), targets)
            difference /= difference.norm(dim=1, keepdim=True).clamp(min=_MIN_DIFFERENCE)
            gradients = torch.autograd.grad(
                logits, list(outputs.values()), difference, materialize_grads=True
            )
            sizes: dict[str, torch.Tensor | float] = defaultdict(float)
            for name, gradient in zip(outputs, gradients, strict=True):
                vectors = gradient.flatten(end_dim=-2).float()
                size = vectors.square().sum(dim=1)
                add(f"out/{name}", vectors[size != 0])
                sizes[sources[name]] += size
            for source, given in inputs.items():
                size = torch.as_tensor(sizes[source])
                add(f"in/{source}", (given.float() * size.sqrt()[:, None])[size != 0])
    if not all(total.is_finite() for total in sums.values()):
        raise RaymergeError(
            f"The gradients on the rows of {teacher_outputs.calibration_set.teacher} are NaN or "
            "overflow. "
            "Lower `method.anchor.scale`, or use `method: bmm`."
        )
    return {name: total.moment() for name, total in sums.items()}
