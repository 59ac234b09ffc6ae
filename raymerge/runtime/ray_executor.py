"""The executor whose workers are Ray actors, on nodes that may come and go."""

import logging
import math
import time
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass, replace
from itertools import cycle
from pathlib import Path
from typing import TYPE_CHECKING, Any

import ray
from ray.exceptions import RayError

from raymerge.config.job import Resources
from raymerge.errors import RaymergeError
from raymerge.models.device import accelerator
from raymerge.models.layout.layers import Layer
from raymerge.runtime.executor import Executor, GroupWork, Item, MakeLayer, Value, no_room_for
from raymerge.runtime.file_server import serving_files
from raymerge.runtime.host import Assignment
from raymerge.runtime.losses import MAX_DEATHS, Fault
from raymerge.runtime.pool import Member, WorkerPool
from raymerge.runtime.ray_group import RayGroup
from raymerge.runtime.session import cluster_nodes, explaining_ray_errors
from raymerge.runtime.sizing import Node, Workers, size_workers, slots
from raymerge.runtime.worker import Work, Worker, WorkerSetup
from raymerge.training.group import Step

if TYPE_CHECKING:
    from raymerge.runtime.tune.trials import TrialLoop

log = logging.getLogger(__name__)
_SECONDS_BETWEEN_LOOKS = 1.0
_MAX_REMAKINGS = 100
# About what it costs to start a worker and its engine again.
_IDLE_SECONDS = 60


class ClusterState:
    """Knows the live nodes. It is asked many times a second, and asks Ray once."""

    def __init__(self) -> None:
        self._nodes: list[Node] = []
        self._taken_at = -math.inf

    def nodes(self, afresh: bool = False) -> list[Node]:
        if afresh or time.monotonic() - self._taken_at > _SECONDS_BETWEEN_LOOKS:
            self._nodes, self._taken_at = cluster_nodes(), time.monotonic()
        return self._nodes


@dataclass
class _SharedLayer:
    layer: Layer
    reference: Any
    maker: Member


class RayExecutor(Executor):
    def __init__(self, is_embedded: bool, store: Path) -> None:
        """Use the running Ray, which `is_embedded` if we started it, and the driver's `store`."""
        super().__init__()
        self.is_a_cluster, self._store = not is_embedded, store
        self.pool, self._cluster = WorkerPool(), ClusterState()
        self._layers: list[_SharedLayer] = []
        self._remakings = 0

    def __str__(self) -> str:
        return str(self.workers)

    def nodes(self) -> list[Node]:
        return self._cluster.nodes()

    def gpu_memory(self) -> float:
        # Ray doesn't report it, and a cluster's head may have no GPU.
        task: Any = ray.remote(num_cpus=0, num_gpus=1)(_gpu_memory)
        return float(ray.get(task.remote()))

    def require_room(self, workers: Workers) -> None:
        """Wait for one node, since a cluster that starts from none shows only then what it has."""
        if not self.is_a_cluster:
            super().require_room(workers)
        elif not any(slots(workers, node) for node in self.nodes()):
            log.info("%s Waiting for the cluster to add one.", no_room_for(workers))
            task: Any = ray.remote(num_cpus=workers.cpus, num_gpus=workers.gpus)(lambda: None)
            ray.get(task.remote())
            self._cluster.nodes(afresh=True)

    @contextmanager
    def serving(
        self, setup: WorkerSetup, workers: Workers, bytes_each: float | None = None
    ) -> Iterator[None]:
        self.workers, self._bytes_each = workers, bytes_each if self.is_a_cluster else None
        self.setup, self._setup = setup, ray.put(setup)
        files = serving_files(self._store) if self.is_a_cluster else nullcontext()
        try:
            with explaining_ray_errors(), files as self._driver_files:
                yield
        finally:
            self._layers = []
            if not setup.leaves_process_clean:
                self.pool.close()

    def take_setup(self, setup: WorkerSetup) -> None:
        if setup.id != self.setup.id and not self.setup.leaves_process_clean:
            self.pool.close()
        self.setup, self._setup = setup, ray.put(setup)

    def present(self, work: Work, on_one_node: bool = False) -> int:
        """Count the workers that the nodes have room for now, or one that has to wait."""
        shape = self._shape(work)
        room = [slots(shape, node) for node in self.nodes()]
        return max(1, min(shape.count, max(room, default=0) if on_one_node else sum(room)))

    def map(
        self, function: Callable[[Worker, Item], Value], items: Sequence[Item], work: Work
    ) -> Iterator[tuple[int, Value]]:
        for index, result, _ in self._run(self.assignment(function, work), items):
            yield index, result

    def stream(
        self, function: Callable[[Worker, Item], Iterator[str]], items: Sequence[Item]
    ) -> Generator[str, None, None]:
        threads = self.threads_for(len(items))
        assignment = replace(self.assignment(function, Work.MODEL), threads=threads)
        with closing(self._run(assignment, items, in_steps=True)) as steps:
            yield from (note for _, note, _ in steps)

    def in_group(
        self, begin: Callable[[], GroupWork], limit: int, is_on_one_node: bool = False
    ) -> Generator[Step, None, None]:
        return RayGroup(self, limit, is_on_one_node).run(begin)

    def share_layers(self, make: MakeLayer, layers: Sequence[Layer]) -> None:
        self._layers, self._make_layer = [], make
        made = self._run(self.assignment(self._make_layer, Work.ENGINE), layers, fetches=False)
        by_index = {at: _SharedLayer(layers[at], reference, maker) for at, reference, maker in made}
        self._layers = [by_index[index] for index in range(len(layers))]

    def drop_layers(self) -> None:
        self._layers = []

    def run_trials(self, loop: "TrialLoop") -> None:
        from raymerge.runtime.tune.tuning import tune_trials

        try:
            tune_trials(loop, self)
        finally:
            self.pool.trim(self.present(Work.ENGINE))

    def assignment(self, function: Callable[[Worker, Any], Any], work: Work) -> Assignment:
        layers = [shared.reference for shared in self._layers]
        return Assignment(
            self._setup, self._driver_files, work, self._shape(work).cpus, layers, function
        )

    def borrow(self, assignment: Any, work: Work, wanted: int) -> Member | None:
        """Lend a host that is ready for an assignment, if there is one, and ask for `wanted`."""
        shape = self._shape(work)
        self.pool.grow(min(wanted, shape.count), shape)
        return self.pool.borrow(assignment)

    def recover(self, member: Member, fault: Fault, assignment: Assignment) -> Any:
        """Replace the host or remake the lost layers. Returns a reference to the assignment."""
        log.debug("A call gave no result: %s", fault.text)
        if not fault.lost_layer or self._remakings >= _MAX_REMAKINGS * len(self._layers):
            self.pool.drop(member, with_last_lines=fault.was_raised)
            if fault.lost_layer:
                raise RaymergeError("The cluster keeps losing its layers. Run the command again.")
        makers = [x.maker for x in self._layers if x.reference.hex() == fault.lost_layer]
        # The others of that maker lay on the same node. This host makes them before its next call.
        for shared in (shared for shared in self._layers if shared.maker in makers):
            self._remake(shared, member)
            self._remakings += 1
        member.is_lent = False
        return ray.put(replace(assignment, layers=[x.reference for x in self._layers]))

    def idle_hosts(self, busy: Sequence[Member]) -> list[Member]:
        """List the hosts whose nodes were rented for this run, and have none of these on them."""
        is_rented = self.is_a_cluster and self._bytes_each is None
        return self.pool.elsewhere(busy) if is_rented else []

    def give_back(self, busy: Sequence[Member]) -> bool:
        """End the idle hosts, if there are any, so that the autoscaler can take their nodes."""
        idle = self.idle_hosts(busy)
        # It keeps a node that holds the first copy of an object.
        stranded = [shared for shared in self._layers if shared.maker in idle]
        for shared, member in zip(stranded, cycle(busy)):
            self._remake(shared, member)
        for member in idle:
            self.pool.drop(member)
        if idle:
            log.info("%d idle workers were given back to the cluster.", len(idle))
        return bool(idle)

    def _remake(self, shared: _SharedLayer, member: Member) -> None:
        _, shared.reference = member.actor.call.remote(shared.layer, self._make_layer)
        shared.maker = member

    def _shape(self, work: Work) -> Workers:
        shape = super()._shape(work)
        if self._bytes_each is None:
            return shape
        asked = Resources(cpus=shape.cpus, gpus=shape.gpus)
        return replace(shape, count=size_workers(asked, self.nodes(), self._bytes_each).count)

    def _run(
        self,
        assignment: Assignment,
        items: Sequence[Any],
        in_steps: bool = False,
        fetches: bool = True,
    ) -> Generator[tuple[int, Any, Member], None, None]:
        """Yield each item's index, its result or a reference to that, and the host that made it."""
        if not items:
            return
        sent, waiting = ray.put(assignment), deque(range(len(items)))
        running: dict[Any, tuple[int, Any, Member]] = {}
        deaths: Counter[int] = Counter()

        def submit(index: int, member: Member) -> None:
            lines, result = (member.actor.step if in_steps else member.actor.call).remote(
                items[index]
            )
            running[lines] = index, result, member

        member: Member | None = None
        last_begun = time.monotonic()
        try:
            while waiting or running:
                wanted = len(waiting) + len(running)
                while waiting and (member := self.borrow(sent, assignment.work, wanted)):
                    submit(waiting.popleft(), member)
                    last_begun = time.monotonic()
                if fetches and not waiting and time.monotonic() - last_begun > _IDLE_SECONDS:
                    working = [each for _, _, each in running.values()]
                    self.give_back([*working, *(shared.maker for shared in self._layers)])
                self.on_wait()
                awaited = [*running, *(self.pool.probes if waiting else ())]
                ready = ray.wait(awaited, timeout=_SECONDS_BETWEEN_LOOKS)[0] if awaited else []
                for lines in running.keys() & ready:
                    index, result, member = running.pop(lines)
                    try:
                        member.log_lines(ray.get(lines))
                        result = ray.get(result) if fetches else result
                    except RayError as error:
                        fault = Fault.of(error)
                        sent = self.recover(member, fault, assignment)
                        deaths[index] += not (fault.is_node_loss or fault.lost_layer)
                        if fault.was_raised or deaths[index] >= MAX_DEATHS:
                            raise
                        waiting.appendleft(index)
                        continue
                    member.is_lent = False
                    if not in_steps or result is not None:
                        yield index, result, member
                    if in_steps and result is not None:
                        member.is_lent = True
                        submit(index, member)
        finally:
            if ray.is_initialized():
                for _, _, member in running.values():
                    self.pool.drop(member)
                self.pool.trim(self.present(assignment.work))


def _gpu_memory() -> int:
    return int(accelerator().get_device_properties(0).total_memory)
