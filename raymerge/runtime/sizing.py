"""How many workers the hardware has room for, and what each one gets."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from raymerge.config.job import Resources

# A CPU search gains more from threads than from further trials that can't learn from each other.
_MAX_CPU_WORKERS_A_NODE = 4
_MAX_CPUS_A_GPU = 8


@dataclass(frozen=True)
class Node:
    cpus: int
    gpus: int
    memory: int
    id: str = ""
    has_bfloat16: bool = True
    object_store: int = 0


@dataclass(frozen=True)
class Workers:
    """How many workers run at once, and what each one gets."""

    count: int
    cpus: int
    #: Below 1, several workers share a GPU.
    gpus: float

    def on_single_gpus(self) -> "Workers":
        """Return the same hardware as workers of one GPU, for stages that can't split a model."""
        if (spanned := int(self.gpus)) <= 1:
            return self
        return Workers(self.count * spanned, max(1, self.cpus // spanned), 1)

    def __str__(self) -> str:
        return f"{self.count} × ({self.cpus} CPU{f', {self.gpus:g} GPU' if self.gpus else ''})"


def size_workers(asked: Resources, nodes: Sequence[Node], bytes_each: float) -> Workers:
    gpu_nodes = [node for node in nodes if node.gpus]
    gpus = int(bool(gpu_nodes)) if asked.gpus is None else asked.gpus
    if gpus:
        fitting = [(node, fit) for node in gpu_nodes if (fit := _workers_on(node.gpus, gpus))]
        room = [min(fit, max(1, node.cpus // (asked.cpus or 1))) for node, fit in fitting]
        shares = [node.cpus // fit for (node, _), fit in zip(fitting, room, strict=True)]
        maximum = _MAX_CPUS_A_GPU * math.ceil(gpus)
        cpus = asked.cpus or max(1, min(min(shares, default=1), maximum))
        return Workers(asked.workers or max(1, sum(room)), cpus, gpus)
    nodes = [node for node in nodes if node.cpus] or [Node(1, 0, 0)]
    room = [
        min(node.cpus // (asked.cpus or 1), max(1, int(node.memory // bytes_each)))
        for node in nodes
    ]
    count = asked.workers or max(1, sum(min(fit, _MAX_CPU_WORKERS_A_NODE) for fit in room))
    on_each_node = math.ceil(count / len(nodes))
    return Workers(count, asked.cpus or max(1, min(node.cpus for node in nodes) // on_each_node), 0)


def slots(workers: Workers, node: Node) -> int:
    """Count the workers of this shape that Ray would place on the node."""
    by_cpus = node.cpus // workers.cpus
    return min(by_cpus, _workers_on(node.gpus, workers.gpus)) if workers.gpus else by_cpus


def _workers_on(gpus: int, each: float) -> int:
    if each > 1:
        return gpus // int(each)
    # Ray counts in ten-thousandths, rounded down, and a share never spans two GPUs.
    return gpus * (10_000 // max(1, int(each * 10_000)))
