"""Measures a worker's free memory, and caches tensors within it."""

import logging
import math
import tempfile
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import IO, Self

import psutil
import torch

from raymerge.errors import RaymergeError
from raymerge.models.device import accelerator
from raymerge.storage.counts import count
from raymerge.storage.files import naming_a_full_disk
from raymerge.storage.remote.copies import local_store_folder

#: The shares of free memory that are planned for. Allocators waste some, and other programs grow.
GPU_SHARE, HOST_SHARE = 0.92, 0.8
# The share of a GPU that work plans for, by the number of times that it has run out of memory.
_AFTER_SETBACKS = (1, 0.85, 0.7, 0.5, 0.25, 0)
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class FreeMemory:
    """Free bytes. `gpu` is None for a worker that computes in the host's memory."""

    gpu: float | None
    host: float

    @classmethod
    def measure(
        cls, on_gpu: bool, node_bytes: float = math.inf, neighbours: int = 1, setbacks: int = 0
    ) -> Self:
        """Measure this worker's share of the free memory on a node with `neighbours` workers."""
        host = HOST_SHARE * min(node_bytes, psutil.virtual_memory().available) / neighbours
        share = GPU_SHARE * _AFTER_SETBACKS[setbacks]
        return cls(share * accelerator().mem_get_info()[0] if on_gpu else None, host)

    @property
    def device(self) -> float:
        return self.host if self.gpu is None else self.gpu

    @property
    def total(self) -> float:
        return (self.gpu or 0) + self.host

    def less(self, device: float, host: float = 0) -> "FreeMemory":
        if self.gpu is None:
            return FreeMemory(None, max(self.host - device - host, 0))
        return FreeMemory(max(self.gpu - device, 0), max(self.host - host, 0))

    def plus(self, device: float) -> "FreeMemory":
        return self.less(-device)

    def split(self, size: float) -> tuple["FreeMemory", "FreeMemory"]:
        """Reserve this many bytes, on the GPU first. Return the reservation and the remainder."""
        gpu = min(size, self.gpu or 0)
        host = min(size - gpu, self.host)
        return FreeMemory(None if self.gpu is None else gpu, host), self.less(gpu, host)


def one_more_setback(setbacks: int, error: object) -> int:
    """Count that a GPU has run out of memory again, or raise if nothing smaller is left to try."""
    log.debug("%s", error)
    if setbacks + 1 == len(_AFTER_SETBACKS):
        raise RaymergeError(
            "The GPU ran out of memory, even with one row at a time and nothing cached. End any "
            "other program on it, or run `raymerge check` to see what would fit."
        )
    log.info("The GPU ran out of memory. Going on with less cached, or smaller batches.")
    return setbacks + 1


class TensorCache(ExitStack):
    """Keeps tensors on the device while its room lasts, then on the host, then in a scratch file.

    The first to come stay, which is best for passes that take them in one order.
    """

    def __init__(self, device: torch.device, room: FreeMemory) -> None:
        super().__init__()
        self.device = device
        self._free = {torch.device("cpu"): room.host}
        if room.gpu is not None:
            self._free = {device: room.gpu, **self._free}
        self._held: dict[Hashable, tuple[torch.device, torch.Tensor]] = {}
        self.callback(self._held.clear)
        self._scratch: IO[bytes] | None = None
        #: By key, a place in the file and its size, and the shape and type of what lies there.
        self._slots: dict[Hashable, tuple[int, int, torch.Size, torch.dtype]] = {}
        self._scratch_bytes = 0

    def __contains__(self, key: Hashable) -> bool:
        return key in self._held or key in self._slots

    def __getitem__(self, key: Hashable) -> torch.Tensor:
        """Return a tensor on the device. It may be the one that is kept, so don't change it."""
        if key in self._held:
            return self._held[key][1].to(self.device)
        (offset, _, shape, dtype), scratch = self._slots[key], self._file()
        tensor = torch.empty(shape, dtype=dtype)
        scratch.seek(offset)
        count("read", scratch.readinto(_bytes_of(tensor)))  # type: ignore[attr-defined]
        return tensor.to(self.device)

    def __setitem__(self, key: Hashable, tensor: torch.Tensor) -> None:
        if key in self._held:
            place, old = self._held.pop(key)
            self._free[place] += old.nbytes
        if not self._keep(key, tensor, copy=False):
            self._spill(key, tensor)

    def fetch(self, key: Hashable, read: Callable[[], torch.Tensor]) -> torch.Tensor:
        """Return a cached tensor, or `read` it. One that does not fit is read again each time."""
        # A copy, since what is read may be a view of a mapped file.
        if key in self._held or self._keep(key, tensor := read(), copy=True):
            return self[key]
        return tensor.to(self.device)

    def _keep(self, key: Hashable, tensor: torch.Tensor, copy: bool) -> bool:
        for place, free in self._free.items():
            if tensor.nbytes <= free:
                self._held[key] = place, tensor.to(place, copy=copy)
                self._free[place] -= tensor.nbytes
                return True
        return False

    def _spill(self, key: Hashable, tensor: torch.Tensor) -> None:
        offset, size, *_ = self._slots.get(key, (0, 0))
        if size < tensor.nbytes:
            offset, size = self._scratch_bytes, tensor.nbytes
            self._scratch_bytes += size
        self._slots[key] = offset, size, tensor.shape, tensor.dtype
        with naming_a_full_disk(local_store_folder()):
            scratch = self._file()
            scratch.seek(offset)
            count("written", scratch.write(_bytes_of(tensor.cpu().contiguous())))
            scratch.flush()

    def _file(self) -> IO[bytes]:
        if self._scratch is None:
            # Not the temporary folder, which may be in memory. With no name, no kill can leave it.
            (folder := local_store_folder()).mkdir(parents=True, exist_ok=True)
            self._scratch = self.enter_context(tempfile.TemporaryFile(dir=folder))  # noqa: SIM115
        return self._scratch


def _bytes_of(tensor: torch.Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data
