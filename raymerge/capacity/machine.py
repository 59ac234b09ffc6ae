"""What one machine has."""

import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import psutil
import torch

_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_SHARED_MEMORY = Path("/dev/shm")
_USUAL_GPU_BYTES = 80e9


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

    @classmethod
    def here(cls, store: Path) -> Self:
        gpus = range(torch.cuda.device_count())
        sizes = [torch.cuda.get_device_properties(gpu).total_memory for gpu in gpus]
        memory = min([psutil.virtual_memory().total, *_container_limits()])
        shared = shutil.disk_usage(_SHARED_MEMORY).free if _SHARED_MEMORY.is_dir() else memory
        free = shutil.disk_usage(next(path for path in store.parents if path.exists())).free
        held = sum(file.stat().st_size for file in store.glob("*/*/*.safetensors"))
        cpus = psutil.cpu_count() or 1
        return cls(cpus, len(sizes), min(sizes, default=0), memory, shared, free + held)

    def but_with(
        self,
        gpus: int | None = None,
        gpu_gb: float | None = None,
        memory_gb: float | None = None,
        disk_gb: float | None = None,
    ) -> Self:
        """Another machine, which is taken to have a core for each GPU, and room in /dev/shm."""
        gpus = (self.gpus or int(bool(gpu_gb))) if gpus is None else gpus
        return replace(
            self,
            cpus=max(self.cpus, gpus),
            gpus=gpus,
            gpu_memory=gpu_gb * 1e9 if gpu_gb else self.gpu_memory or _USUAL_GPU_BYTES,
            memory=memory_gb * 1e9 if memory_gb else self.memory,
            shared_memory=memory_gb * 1e9 if memory_gb else self.shared_memory,
            disk=disk_gb * 1e9 if disk_gb else self.disk,
        )


def _container_limits() -> list[int]:
    texts = [path.read_text().strip() for path in map(Path, _CGROUP_LIMITS) if path.is_file()]
    return [int(text) for text in texts if text.isdigit()]
