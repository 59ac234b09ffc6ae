"""Laying a student and its optimisers over a group, with torch's DDP, ZeRO and `fully_shard`."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from enum import Enum
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from raymerge.models.layout.layers import Weights
from raymerge.models.resident import ResidentModel
from raymerge.training.distillation_data import DistillationData
from raymerge.training.group import Group
from raymerge.training.trainable import TrainableModel


class Parallelism(Enum):
    REPLICAS = "a replica on each worker"
    RECOMPUTING = "a replica on each worker, and activation checkpointing"
    SHARDS = "a shard on each worker, and activation checkpointing"


@dataclass(frozen=True)
class TrainingMemory:
    """The bytes that training takes of a device, by how they can be divided."""

    #: The layers' weights and gradients, and the state of the optimiser that follows them.
    layers: float
    #: The state of the whitened steps, which even replicas share out.
    whitening: float
    #: What a batch keeps for its backward pass, of which checkpointing leaves this share.
    activations: float
    recomputed_share: float
    rest: float
    #: What a shard holds of the one layer that it has gathered. None if it can't be sharded.
    gathered: float | None

    def bytes_for(self, parallelism: Parallelism, workers: int) -> float:
        layers, activations = self.layers, self.activations
        if parallelism != Parallelism.REPLICAS:
            activations *= self.recomputed_share
        if parallelism == Parallelism.SHARDS:
            layers = layers / workers + (self.gathered or 0)
        return layers + self.whitening / workers + activations + self.rest

    def choose(self, room: float, workers: int) -> Parallelism:
        """Return the fastest way that fits, or else the one that takes least."""
        ways = list(Parallelism)[: 3 if workers > 1 and self.gathered is not None else 2]
        fitting = (way for way in ways if self.bytes_for(way, workers) <= room)
        return next(fitting, min(ways, key=partial(self.bytes_for, workers=workers)))


@contextmanager
def parallel_student(
    data: DistillationData, model: ResidentModel, trains: bool, way: Parallelism, group: Group
) -> Iterator[TrainableModel]:
    """Yield a student that is laid out in this way. Fill it with `assign`."""
    paths = [layer.module for layer in data.layout.layers if layer.index is not None]
    if way == Parallelism.SHARDS:
        # Sharding changes the modules for good, and the whole model may not fit the device.
        student = data.student(ResidentModel(data.base, data.layout, torch.device("cpu")), trains)
        mesh = init_device_mesh(student.device.type, (group.size,))
        for path in paths:
            fully_shard(student.backbone.get_submodule(path), mesh=mesh, reshard_after_forward=True)
        # Without a root each layer would be its own, and keep its whole gradient until the
        # backward pass ends. What lies outside the layers stays whole.
        outside: set[Any] = {x for x in student.backbone.parameters() if not isinstance(x, DTensor)}
        fully_shard(student.backbone, mesh=mesh, ignored_params=outside)
        student.backbone.to(student.device)
    else:
        student = data.student(model, trains)
    with ExitStack() as stack:
        heads = [each.head for each in data.calibration_sets] if way != Parallelism.REPLICAS else []
        for layer in {student.modules(head)[path] for head in heads for path in paths}:
            contexts = partial(_contexts, student)
            forward = partial(checkpoint, layer.forward, use_reentrant=False, context_fn=contexts)
            stack.enter_context(mock.patch.object(layer, "forward", forward))
        yield student


def _contexts(student: TrainableModel) -> tuple[Any, Any]:
    """Return the contexts of a layer's first pass and of its second, which must compute alike."""
    return nullcontext(), student.arithmetic()


def laid_like(tensor: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """Return a tensor that every worker has whole, on a weight's device and sharded if that is."""
    if isinstance(weight, DTensor) and tensor.dim():
        return distribute_tensor(tensor, weight.device_mesh, weight.placements, src_data_rank=None)
    return tensor.to(weight.device)


def whole(tensor: torch.Tensor) -> torch.Tensor:
    """Return a tensor whole. Every worker must ask, since a sharded one is gathered."""
    return tensor.detach().full_tensor() if isinstance(tensor, DTensor) else tensor.detach()  # type: ignore[attr-defined]


@torch.no_grad()
def assign(parameter: Callable[[str], torch.Tensor], weights: Weights) -> None:
    for name, tensor in weights:
        parameter(name).copy_(laid_like(tensor, parameter(name)))


class _Replicated(torch.nn.Module):
    """Shows DDP the weights that are trained and not sharded, whichever head a loss runs under."""

    def __init__(self, weights: Iterable[torch.Tensor]) -> None:
        super().__init__()
        self.weights = torch.nn.ParameterList(weights)

    def forward(self, loss: Callable[[], torch.Tensor]) -> torch.Tensor:
        return loss()


class Gradients:
    """Gives every worker's weights the mean over the workers of their losses' gradients."""

    def __init__(self, weights: Iterable[torch.Tensor], group: Group) -> None:
        module = _Replicated(weight for weight in weights if not isinstance(weight, DTensor))
        self._forward: Any = module
        self._accumulating: Any = nullcontext
        if group.size > 1 and module.weights:
            # A head may skip a weight, such as the pooler. Every worker has made the same start.
            self._forward = DistributedDataParallel(
                module, init_sync=False, find_unused_parameters=True, gradient_as_bucket_view=True
            )
            self._accumulating = self._forward.no_sync

    def accumulate(self, losses: Sequence[Callable[[], torch.Tensor]]) -> float:
        """Return the sum of this worker's losses, of which it must have at least one."""
        total = 0.0
        for at, compute in enumerate(losses, 1):
            with self._accumulating() if at < len(losses) else nullcontext():
                loss = self._forward(compute)
                loss.backward()
            total += loss.item()
        return total
