"""Laying a student and its gradients over a group, with torch's DDP and `fully_shard`."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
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
from raymerge.models.resident import LiveModel, ResidentModel
from raymerge.training.arrangement import Arrangement, Parallelism
from raymerge.training.distillation_data import DistillationData
from raymerge.training.group import Group
from raymerge.training.offloading import offloaded
from raymerge.training.trainable import TrainableModel, student_dtype


class _ShardedModel(LiveModel):
    def load(self, weights: Weights) -> None:
        assign(self.backbone.get_parameter, weights)

    def weight(self, name: str) -> torch.Tensor:
        return whole(self.backbone.get_parameter(name))


@contextmanager
def parallel_student(
    data: DistillationData,
    model: ResidentModel,
    arrangement: Arrangement,
    group: Group,
    trains: bool = False,
) -> Iterator[TrainableModel]:
    """Yield a student that is laid out in this way, and has yet to be loaded."""
    paths = [layer.module for layer in data.layout.layers if layer.index is not None]
    way, dtype = arrangement.way, student_dtype(data.layout, data.settings, trains)
    with ExitStack() as stack:
        if way == Parallelism.SHARDS:
            live = _sharded(data, dtype, paths, group)
        else:
            live = stack.enter_context(arranged_model(model, dtype, arrangement, group))
        is_plain = way == Parallelism.REPLICAS
        student = TrainableModel(live, data.settings, arrangement.batch_share, not is_plain)
        heads = [] if is_plain else [each.head for each in data.calibration_sets]
        for layer in {x[path] for x in map(student.modules, heads) for path in paths}:
            contexts = partial(_contexts, student)
            forward = partial(checkpoint, layer.forward, use_reentrant=False, context_fn=contexts)
            stack.enter_context(mock.patch.object(layer, "forward", forward))
        yield student


def arranged_model(
    model: ResidentModel, dtype: torch.dtype, arrangement: Arrangement, group: Group
) -> AbstractContextManager[LiveModel]:
    """Take the resident model, whole or with its layers offloaded."""
    if arrangement.way == Parallelism.OFFLOADED:
        return offloaded(model, dtype, group, arrangement.for_layers)
    return nullcontext(model.take(dtype))


def _sharded(
    data: DistillationData, dtype: torch.dtype, paths: Sequence[str], group: Group
) -> LiveModel:
    # Sharding changes the modules for good, and the whole model may not fit the device.
    backbone = ResidentModel(data.base, data.layout, torch.device("cpu")).take(dtype).backbone
    mesh = init_device_mesh(data.settings.device.type, (group.size,))
    for path in paths:
        fully_shard(backbone.get_submodule(path), mesh=mesh, reshard_after_forward=True)
    # Without a root each layer would be its own, and keep its whole gradient until the
    # backward pass ends. What lies outside the layers stays whole.
    outside: set[Any] = {x for x in backbone.parameters() if not isinstance(x, DTensor)}
    fully_shard(backbone, mesh=mesh, ignored_params=outside)
    return _ShardedModel(backbone.to(data.settings.device), data.base, data.layout)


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
