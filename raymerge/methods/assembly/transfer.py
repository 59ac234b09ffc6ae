"""From the object store's arrays to tensors on a device, while that device computes."""

import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle
from typing import TypeVar

import numpy as np
import torch

from raymerge.storage.counts import count

Item = TypeVar("Item")

PINNED_BUFFERS, PINNED_BYTES = 2, 64 * 2**20


def as_array(tensor: torch.Tensor) -> np.ndarray:
    """View a tensor as an array. NumPy has no bfloat16, so that travels as its bits."""
    return (tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


def as_tensor(array: np.ndarray) -> torch.Tensor:
    with warnings.catch_warnings():
        # The object store's views are read-only, and nothing writes to them.
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        tensor = torch.from_numpy(array)
    return tensor.view(torch.bfloat16) if tensor.dtype == torch.int16 else tensor


def one_ahead(items: Iterator[Item]) -> Iterator[Item]:
    """Yield the items, making each on another thread while the caller uses the one before."""
    with ThreadPoolExecutor(1) as thread:
        coming = thread.submit(next, items)
        while True:
            try:
                ready = [coming.result()]
            except StopIteration:
                return
            coming = thread.submit(next, items)
            # Popped, so that this frame doesn't keep an item that the caller is done with.
            yield ready.pop()


class Uploader:
    """For one thread at a time. On a CPU, a tensor is a view of its array."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        if device.type == "cuda":
            self._stream = torch.cuda.Stream(device)
            self._buffers = cycle(
                [
                    (torch.empty(PINNED_BYTES, dtype=torch.uint8).pin_memory(), torch.cuda.Event())
                    for _ in range(PINNED_BUFFERS)
                ]
            )

    def __call__(self, array: np.ndarray) -> torch.Tensor:
        source = as_tensor(array)
        count("uploaded", source.nbytes * (self._device.type != "cpu"))
        if self._device.type == "cuda":
            return self._through_pinned_buffers(source)
        return source.to(self._device)

    def _through_pinned_buffers(self, source: torch.Tensor) -> torch.Tensor:
        """Upload a tensor, filling one pinned buffer while the GPU drains the other."""
        with torch.cuda.stream(self._stream):
            target = torch.empty(source.shape, dtype=source.dtype, device=self._device)
            for given, taken in zip(_pieces(source), _pieces(target), strict=True):
                buffer, drained = next(self._buffers)
                drained.synchronize()
                taken.copy_(buffer[: len(given)].copy_(given), non_blocking=True)
                drained.record(self._stream)
        self._stream.synchronize()
        return target


def use_on_current_stream(*uploaded: torch.Tensor | None) -> None:
    """Keep the allocator from giving these tensors' memory to an upload while kernels read it.

    Call it on the thread that computes, whose stream under vLLM isn't the default one.
    """
    for tensor in uploaded:
        if tensor is not None and tensor.is_cuda:
            tensor.record_stream(torch.cuda.current_stream(tensor.device))


def _pieces(tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    pieces: tuple[torch.Tensor, ...] = tensor.reshape(-1).view(torch.uint8).split(PINNED_BYTES)
    return pieces
