"""What one machine has."""

import os
import shutil
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import psutil

from raymerge.models.device import accelerator, gpus_have_bfloat16
from raymerge.runtime.sizing import Node

_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_CGROUP = Path("/sys/fs/cgroup")
_CPU_QUOTAS = (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"])
#: What Ray gives its object store when it isn't told.
OBJECT_STORE_SHARE = 0.3
_SHARED_MEMORY = Path("/dev/shm")
_DEFAULT_GPU_BYTES = 80e9


@dataclass(frozen=True)
class Machine:
    cpus: int
    gpus: int
    #: Of each GPU. These four are in bytes.
    gpu_memory: float
    memory: float
    shared_memory: float
    #: What is free on the store's disk, and what the store holds, which a run may reuse.
    disk: float
    has_bfloat16: bool = True

    @classmethod
    def here(cls, store: Path) -> Self:
        gpus = range(accelerator().device_count())
        sizes = [accelerator().get_device_properties(gpu).total_memory for gpu in gpus]
        memory = min([psutil.virtual_memory().total, *_container_limits()])
        shared = shutil.disk_usage(_SHARED_MEMORY).free if _SHARED_MEMORY.is_dir() else memory
        free = shutil.disk_usage(next(path for path in store.parents if path.exists())).free
        held = sum(file.stat().st_size for file in store.glob("*/*/*.safetensors"))
        room = min(sizes, default=0), memory, shared, free + held
        return cls(usable_cpus(), len(sizes), *room, gpus_have_bfloat16())

    @property
    def node(self) -> Node:
        """The machine as a Ray on it would report it."""
        memory = int((1 - OBJECT_STORE_SHARE) * self.memory)
        return Node(self.cpus, self.gpus, memory, has_bfloat16=self.has_bfloat16)

    def but_with(
        self,
        gpus: int | None = None,
        gpu_gb: float | None = None,
        memory_gb: float | None = None,
        disk_gb: float | None = None,
    ) -> Self:
        """Return another machine, with a core for each GPU and room in /dev/shm."""
        gpus = (self.gpus or int(bool(gpu_gb))) if gpus is None else gpus
        return replace(
            self,
            cpus=max(self.cpus, gpus),
            gpus=gpus,
            gpu_memory=gpu_gb * 1e9 if gpu_gb else self.gpu_memory or _DEFAULT_GPU_BYTES,
            memory=memory_gb * 1e9 if memory_gb else self.memory,
            shared_memory=memory_gb * 1e9 if memory_gb else self.shared_memory,
            disk=disk_gb * 1e9 if disk_gb else self.disk,
        )


def usable_cpus() -> int:
    """Count the cores that this process may use, within any quota of its container."""
    affinity = getattr(os, "sched_getaffinity", None)
    counts = [len(affinity(0)) if affinity else os.cpu_count() or 1]
    for names in _CPU_QUOTAS:
        # A quota that isn't set is `max` or -1.
        with suppress(OSError, ValueError):
            quota, period = map(int, " ".join((_CGROUP / x).read_text() for x in names).split())
            counts += [max(1, quota // period)] if quota > 0 else []
    return min(counts)


def _container_limits() -> list[int]:
    texts = [path.read_text().strip() for path in map(Path, _CGROUP_LIMITS) if path.is_file()]
    return [int(text) for text in texts if text.isdigit()]
