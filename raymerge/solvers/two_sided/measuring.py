"""Measuring one calibration set's moments of every linear layer's inputs and output gradients."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial

import torch

from raymerge.models.layout.layers import Layer, Layout
from raymerge.solvers.two_sided.moments import MomentSum
from raymerge.training.teacher_outputs import TeacherOutputs
from raymerge.training.trainable import TrainableModel

# A prediction that differs from the teacher's by less than this is not scaled up to unit length:
# most of a generator's tokens are certain, and their differences are rounding noise.
_MIN_DIFFERENCE = 1e-3


def moment_widths_of(layer: Layer) -> dict[str, int]:
    """Return the width of each of a layer's moments, by its name."""
    widths = {}
    for name, matrix in layer.matrices.items():
        widths[f"in/{matrix.source}"] = layer.input_width(name)
        widths[f"out/{name}"] = math.prod(layer.shapes[name]) // layer.input_width(name)
    return widths


def add_to_moments(
    student: TrainableModel,
    layout: Layout,
    teacher_outputs: TeacherOutputs,
    rows: Sequence[int],
    sums: Mapping[str, MomentSum],
) -> set[str]:
    """Add these rows to the sums `in/SOURCE` and `out/WEIGHT`, and name those that the head runs.

    The gradient is that of the KL divergence from the teacher, at unit length for each prediction.
    An input counts by the size of the gradient that meets it, which also leaves out padding, and
    tokens that no prediction depends on.
    """
    modules = student.linear_modules(teacher_outputs.calibration_set.head)
    sources = {name: m.source for layer in layout.layers for name, m in layer.matrices.items()}
    inputs: dict[str, torch.Tensor] = {}
    outputs: dict[str, torch.Tensor] = {}
    added: set[str] = set()

    def keep(name: str, _: object, given: tuple[torch.Tensor, ...], output: torch.Tensor) -> None:
        inputs[sources[name]] = given[0].detach().flatten(end_dim=-2)
        outputs[name] = output.requires_grad_()

    def add(name: str, vectors: torch.Tensor) -> None:
        # A routed expert that no token reaches has no say, and its weight stays the anchor's.
        if len(vectors):
            added.add(name)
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
            # Or they would stay beside the next batch's.
            del gradients
            inputs.clear()
            outputs.clear()
    return added
