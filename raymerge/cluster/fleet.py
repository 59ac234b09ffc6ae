"""A run's workers on a cluster whose nodes come and go."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import ray
import torch

from raymerge.bill import Bill
from raymerge.cluster.depot import Site, enter_site
from raymerge.cluster.session import cluster_nodes
from raymerge.job import Resources
from raymerge.progress import silence_libraries
from raymerge.sizing import Node, Workers, size_workers, slots

_SECONDS_BETWEEN_LOOKS = 1.0


def prepare_process(cpus: int, site: Site | None) -> None:
    silence_libraries()
    # Rounding can depend on the thread count, and a reused process keeps its last task's.
    torch.set_num_threads(cpus)
    enter_site(site)


class Census:
    """The live nodes. It is asked many times a second, and Ray once."""

    def __init__(self) -> None:
        self._nodes, self._taken_at = cluster_nodes(), time.monotonic()

    @property
    def nodes(self) -> list[Node]:
        if time.monotonic() - self._taken_at > _SECONDS_BETWEEN_LOOKS:
            self._nodes, self._taken_at = cluster_nodes(), time.monotonic()
        return self._nodes

    def gpus(self) -> int:
        return sum(node.gpus for node in self.nodes)


@dataclass(frozen=True)
class Fleet:
    workers: Workers
    #: None on our own Ray, which has one node.
    site: Site | None = None
    bill: Bill | None = None
    #: A CPU worker's memory, if their number is to follow the nodes. None holds it at the count.
    bytes_each: float | None = None
    census: Census = field(default_factory=Census)

    @property
    def most(self) -> int:
        """As many as the job allows. Work that waits for them is what the autoscaler sees."""
        if self.bytes_each is None:
            return self.workers.count
        shape = Resources(cpus=self.workers.cpus, gpus=self.workers.gpus)
        return size_workers(shape, self.census.nodes, self.bytes_each).count

    @property
    def present(self) -> int:
        """Those that the nodes have room for now. At least one, which may have to wait."""
        return max(1, min(self.most, sum(slots(self.workers, n) for n in self.census.nodes)))

    def on_single_gpus(self) -> "Fleet":
        return replace(self, workers=self.workers.on_single_gpus())

    def for_calls(self, count: int) -> "Fleet":
        """So few calls leave workers idle, so each gets as many of their cores as a node has."""
        workers = self.workers
        if workers.gpus:
            return self
        # The smallest, so that the calls still fit when another node has left.
        room = min((n.cpus for n in self.census.nodes if slots(workers, n)), default=0)
        cpus = max(workers.cpus, min(room, self.most * workers.cpus // max(count, 1)))
        return replace(self, workers=replace(workers, cpus=cpus))

    def wait(self, calls: Sequence[Any], fetch: bool = True) -> list[Any]:
        """One that has finished, or none after a moment. The bill runs on meanwhile."""
        self.update_bill()
        finished, _ = ray.wait(list(calls), timeout=_SECONDS_BETWEEN_LOOKS, fetch_local=fetch)
        return list(finished)

    def update_bill(self) -> None:
        if self.bill:
            self.bill.update()

    def has_spent(self, share: float) -> bool:
        return self.bill is not None and self.bill.is_past(share)
