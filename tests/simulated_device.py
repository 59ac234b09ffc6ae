"""A strict second device that computes on the CPU. A tensor on the wrong device is an error.

It counts the bytes of its tensors, and raises as a full GPU does when they pass `memory.total`.
It says nothing about streams, kernels, their work space or speed. Importing it makes it the
product's accelerator for good, so it needs a process of its own.
"""

import weakref
from functools import partial
from types import SimpleNamespace

import torch
from torch.utils.backend_registration import (
    _DummyBackendModule,
    _setup_privateuseone_for_python_backend,
)

from raymerge.models import device as devices

NAME, CPU, aten = "simulated", torch.device("cpu"), torch.ops.aten
# As on CUDA, these take indices from the host.
_TAKE_HOST_INDICES = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}


class Backend(_DummyBackendModule):
    def get_device_properties(self, index):
        return SimpleNamespace(name="Simulated", total_memory=memory.total, major=9)

    def current_stream(self):
        return SimpleNamespace(synchronize=lambda: None)

    def get_amp_supported_dtype(self):
        return [torch.bfloat16]

    def mem_get_info(self):
        return memory.total - memory.used, memory.total

    def empty_cache(self):
        pass

    def reset_peak_memory_stats(self):
        memory.peak = memory.used

    def max_memory_allocated(self):
        return memory.peak


_setup_privateuseone_for_python_backend(NAME, Backend())
DEVICE = torch.device(NAME, 0)
counts = SimpleNamespace(operations=0, uploaded=0, refusals=0)
memory = SimpleNamespace(total=80 * 10**9, used=0, peak=0, storages=set())


def allocate(storage):
    def free(key, size):
        memory.storages.remove(key)
        memory.used -= size

    if (key := id(storage)) not in memory.storages:
        if memory.used + (size := storage.nbytes()) > memory.total:
            counts.refusals += 1
            raise torch.OutOfMemoryError(f"The simulated device has no {size} bytes more.")
        memory.storages.add(key)
        memory.used += size
        memory.peak = max(memory.peak, memory.used)
        weakref.finalize(storage, free, key, size)


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held):
        allocate(held.untyped_storage())
        shape = {"strides": held.stride(), "storage_offset": held.storage_offset()}
        wrapper = torch.Tensor._make_wrapper_subclass(
            cls, held.shape, dtype=held.dtype, device=DEVICE, **shape
        )
        wrapper.held = held
        return wrapper

    def __init__(self, held):
        pass

    def tolist(self):
        return self.held.tolist()

    @classmethod
    def __torch_dispatch__(cls, function, types, arguments=(), options=None):
        return run(function, arguments, options or {})


def mapped(change, value):
    """Apply `change` to each tensor in nested lists. `tree_map` would take most of a run's time."""
    if isinstance(value, torch.Tensor):
        return change(value)
    if type(value) in (list, tuple):
        return type(value)([mapped(change, item) for item in value])
    return value


def run(function, arguments, options):
    there, strays = {}, []

    def unwrap(tensor):
        if isinstance(tensor, OnDevice):
            there[id(tensor.held)] = tensor
            return tensor.held
        # As on CUDA, a single number may come from the host, but not be written to.
        if tensor.dim() or (function._schema.is_mutable and tensor is arguments[0]):
            strays.append(tensor)
        return tensor

    counts.operations += 1
    given = mapped(unwrap, arguments)
    named = {key: mapped(unwrap, value) for key, value in options.items()}
    if function is aten.copy_.default:
        counts.uploaded += sum(x.nbytes for x in strays if x is not arguments[0])
        function(*given, **named)
        return arguments[0]
    if function.overloadpacket in _TAKE_HOST_INDICES:
        strays = [x for x in strays if not any(x is index for index in arguments[1])]
    if strays:
        raise RuntimeError(f"{function} was given tensors on both the CPU and the device.")
    if (named.get("device") or DEVICE).type != NAME:
        return function(*given, **named)
    result = function(*given, **(named | {"device": CPU} if "device" in named else named))
    return mapped(lambda x: there[id(x)] if id(x) in there else OnDevice(x), result)


# These have no tensor among their arguments to say where they run.
library = torch.library.Library("aten", "IMPL")
for factory in (
    aten.empty.memory_format, aten.empty_strided.default, aten.eye.default, aten.eye.m,
    aten.arange.default, aten.arange.start, aten.arange.start_step,
):  # fmt: skip
    library.impl(factory, lambda *x, _made=factory, **y: run(_made, x, y), "PrivateUse1")
# `torch.tensor(..., device=...)` copies with the subclass's dispatch switched off.
library.impl("_copy_from", lambda source, target, *_: target.held.copy_(source), "PrivateUse1")
fallbacks = torch.library.Library("_", "IMPL")
fallbacks.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")


def in_autocast_type(function, *arguments, **options):
    dtype = torch.get_autocast_dtype(NAME)
    cast = partial(mapped, lambda x: x.to(dtype) if x.is_floating_point() else x)
    with torch.autocast(NAME, enabled=False):
        return function(*cast(arguments), **{key: cast(x) for key, x in options.items()})


for product in (aten.linear, aten.matmul, aten.addmm, aten.scaled_dot_product_attention):
    library.impl(product.default, partial(in_autocast_type, product), "AutocastPrivateUse1")
devices.ACCELERATOR = NAME
