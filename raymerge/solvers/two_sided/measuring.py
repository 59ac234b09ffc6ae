"""Measuring one calibration set's moments of every linear layer's inputs and output gradients."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial, reduce
from typing import Any

import torch

from raymerge.models.layout.layers import Layer, Layout
from raymerge.tasks.vocabulary_chunks import chunks
from raymerge.training.teacher_outputs import TeacherOutputs
from raymerge.training.trainable import TrainableModel

# A prediction that differs from the teacher's by less than this is not scaled up to unit length:
# most of a generator's tokens are certain, and their differences are rounding noise.
_MIN_DIFFERENCE = 1e-3
#: Takes a moment's name, and float32 vectors whose outer products are to be added to it.
AddVectors = Callable[[str, torch.Tensor], None]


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
    teacher: TeacherOutputs,
    batches: Iterable[tuple[Sequence[int], float]],
    add: AddVectors,
) -> None:
    """Pass these weighted batches' vectors to `add`, for the moments `in/SOURCE` and `out/WEIGHT`.

    The gradient is that of the KL divergence from the teacher, at unit length for each prediction.
    An input counts by the size of the gradient that meets it, which also leaves out padding, and
    tokens that no prediction depends on.
    """
    modules = student.linear_modules(teacher.calibration_set.head)
    sources = {name: m.source for layer in layout.layers for name, m in layer.matrices.items()}
    collector = _Collector({name: sources[name] for name in modules}, add)
    # The weights are frozen, so this is what the backward pass is run for.
    leaf = torch.zeros((), device=student.device, requires_grad=True)

    def tap(name: str, _: object, given: tuple[torch.Tensor, ...], output: torch.Tensor) -> Any:
        return _Tap.apply(output, given[0].detach(), leaf, partial(collector.take, name))

    with ExitStack() as hooks, torch.enable_grad():
        for name, module in modules.items():
            hooks.enter_context(module.register_forward_hook(partial(tap, name)))
        for rows, weight in batches:
            logits, targets = teacher.batch(student, rows)
            direction = torch.empty_like(logits)
            for some, chunk in chunks(logits):
                difference = teacher.outputs.loss_direction(chunk, targets[some])
                length = difference.norm(dim=1, keepdim=True).clamp(min=_MIN_DIFFERENCE)
                direction[some] = difference.div_(length).mul_(weight)
            logits.backward(direction)
            collector.flush()
            # Or they would stay beside the next batch's.
            del logits, direction


class _Tap(torch.autograd.Function):
    """Shows a linear module's input and output gradient as the backward pass goes by.

    The input is saved as autograd saves any other, so a layer that is recomputed keeps none.
    """

    @staticmethod
    def forward(
        context: Any, output: torch.Tensor, given: torch.Tensor, _: torch.Tensor, take: Any
    ) -> torch.Tensor:
        context.save_for_backward(given)
        context.take = take
        # Not the tensor itself, which the model could then no longer change in place.
        return output.detach()

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
        context.take(*context.saved_tensors, gradient)
        return gradient, None, None, None


class _Collector:
    """Holds an input until the gradients of all the matrices that read it are known."""

    def __init__(self, sources: Mapping[str, str], add: AddVectors) -> None:
        self._sources, self._readers, self._add = sources, Counter(sources.values()), add
        self._waiting: dict[str, tuple[torch.Tensor, list[torch.Tensor]]] = {}

    def take(self, name: str, given: torch.Tensor, gradient: torch.Tensor) -> None:
        vectors, source = gradient.flatten(end_dim=-2).float(), self._sources[name]
        size = vectors.square().sum(dim=1)
        self._add(f"out/{name}", vectors[size != 0])
        del vectors
        _, sizes = self._waiting.setdefault(source, (given, []))
        sizes.append(size)
        if len(sizes) == self._readers[source]:
            self._add_input(source)

    def flush(self) -> None:
        """Add the inputs that have a reader on which no prediction depends."""
        for source in list(self._waiting):
            self._add_input(source)

    def _add_input(self, source: str) -> None:
        given, sizes = self._waiting.pop(source)
        size = reduce(torch.add, reversed(sizes))
        is_met = size != 0
        self._add(f"in/{source}", given.flatten(end_dim=-2)[is_met] * size[is_met, None].sqrt())
