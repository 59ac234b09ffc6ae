"""The forms that a plan takes at its size, and how many workers the hardware has room for."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from raymerge.checkpoints.layout import Layout
from raymerge.job import Resources
from raymerge.plan import Plan

# A CPU search gains more from threads than from further trials that can't learn from each other.
_MOST_CPU_WORKERS_A_NODE = 4
_MOST_CPUS_A_GPU = 8
# Fixed limits, and not the machine's, so that a job means the same merge wherever it runs.
_MOST_DENSE_BYTES, _MOST_MOMENT_RANK = 2e9, 512
_MOST_RESPONSE_BYTES = 4e9
_MOST_TRAINED_WEIGHTS, _POLISH_RANK = 5e8, 64


@dataclass(frozen=True)
class Node:
    cpus: int
    gpus: int
    memory: int
    id: str = ""


@dataclass(frozen=True)
class Workers:
    """How many workers run at once, and what each one gets."""

    count: int
    cpus: int
    #: Below 1, several workers share a GPU.
    gpus: float

    def on_single_gpus(self) -> "Workers":
        """The same hardware, for the stages that can't split a model over GPUs."""
        if (spanned := int(self.gpus)) <= 1:
            return self
        return Workers(self.count * spanned, max(1, self.cpus // spanned), 1)

    def __str__(self) -> str:
        return f"{self.count} × ({self.cpus} CPU{f', {self.gpus:g} GPU' if self.gpus else ''})"


def gram_widths(layout: Layout, kind: str) -> list[int]:
    widths = {
        matrix.source if kind == "activations" else name: layer.input_width(name)
        for layer in layout.layers
        for name, matrix in layer.solved.items()
    }
    return list(widths.values())


def gram_bytes(layout: Layout, kind: str) -> int:
    return 4 * sum(width**2 for width in gram_widths(layout, kind))


def moment_widths(layout: Layout) -> list[int]:
    """Of one lesson's two-sided moments."""
    outputs = [
        math.prod(layer.shapes[name]) // layer.input_width(name)
        for layer in layout.layers
        for name in layer.solved
    ]
    return gram_widths(layout, "activations") + outputs


def moment_rank(plan: Plan) -> int | None:
    """None for dense moments."""
    method, widths = plan.job.method, moment_widths(plan.layout)
    fits = 4 * len(plan.lessons) * sum(width**2 for width in widths) <= _MOST_DENSE_BYTES
    if method.moments == "dense" or (method.moments == "auto" and fits and not method.rank):
        return None
    return method.rank or min(max(plan.base.merged_config.hidden_size // 4, 16), _MOST_MOMENT_RANK)


def moment_bytes(plan: Plan) -> int:
    """Of all lessons, in one round."""
    rank = moment_rank(plan)
    each = sum(width * min(rank or width, width) for width in moment_widths(plan.layout))
    return 4 * len(plan.lessons) * each


def has_responses(plan: Plan) -> bool:
    """Whether emphasis can be searched, which takes a copy of the solved weights a lesson."""
    fits = 4 * len(plan.lessons) * plan.layout.solved_count <= _MOST_RESPONSE_BYTES
    return (fits and len(plan.lessons) > 1) or bool(plan.job.method.emphasis)


def polish_rank(plan: Plan) -> int:
    """0 for whole weights, which with gradients and optimiser state take 16 bytes each."""
    if plan.polish and plan.polish.rank is not None:
        return plan.polish.rank
    return 0 if plan.layout.solved_count <= _MOST_TRAINED_WEIGHTS else _POLISH_RANK


def size_workers(asked: Resources, nodes: Sequence[Node], bytes_each: float) -> Workers:
    gpu_nodes = [node for node in nodes if node.gpus]
    gpus = int(bool(gpu_nodes)) if asked.gpus is None else asked.gpus
    if gpus:
        fitting = [(node, fit) for node in gpu_nodes if (fit := _workers_on(node.gpus, gpus))]
        room = [min(fit, max(1, node.cpus // (asked.cpus or 1))) for node, fit in fitting]
        shares = [node.cpus // fit for (node, _), fit in zip(fitting, room, strict=True)]
        most = _MOST_CPUS_A_GPU * math.ceil(gpus)
        cpus = asked.cpus or max(1, min(min(shares, default=1), most))
        return Workers(asked.workers or max(1, sum(room)), cpus, gpus)
    nodes = [node for node in nodes if node.cpus] or [Node(1, 0, 0)]
    room = [
        min(node.cpus // (asked.cpus or 1), max(1, int(node.memory // bytes_each)))
        for node in nodes
    ]
    count = asked.workers or max(1, sum(min(fit, _MOST_CPU_WORKERS_A_NODE) for fit in room))
    on_each_node = math.ceil(count / len(nodes))
    return Workers(count, asked.cpus or max(1, min(node.cpus for node in nodes) // on_each_node), 0)


def slots(workers: Workers, node: Node) -> int:
    """How many such workers Ray would place on the node."""
    by_cpus = node.cpus // workers.cpus
    return min(by_cpus, _workers_on(node.gpus, workers.gpus)) if workers.gpus else by_cpus


def _workers_on(gpus: int, each: float) -> int:
    if each > 1:
        return gpus // int(each)
    # Ray counts in ten-thousandths, rounded down, and a share never spans two GPUs.
    return gpus * (10_000 // max(1, int(each * 10_000)))
