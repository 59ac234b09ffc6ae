"""The executor whose workers are Ray actors, on nodes that may come and go."""

import logging
import math
import time
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import ray
from ray.exceptions import RayError

from raymerge.config.job import Resources
from raymerge.errors import RaymergeError
from raymerge.methods.assembly.assembler import LayerArrays
from raymerge.models.layout import Layer
from raymerge.runtime.executor import Executor, Item, Value, no_room_for
from raymerge.runtime.file_server import serving_files
from raymerge.runtime.host import Assignment
from raymerge.runtime.losses import MAX_DEATHS, Fault
from raymerge.runtime.pool import Member, WorkerPool
from raymerge.runtime.session import cluster_nodes, explaining_ray_errors
from raymerge.runtime.sizing import Node, Workers, size_workers, slots
from raymerge.runtime.worker import Work, Worker, WorkerSetup

if TYPE_CHECKING:
    from raymerge.runtime.tune.trials import TrialLoop

log = logging.getLogger(__name__)
_SECONDS_BETWEEN_LOOKS = 1.0
_MAX_REMAKINGS = 100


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
        self._is_embedded, self._store = is_embedded, store
        self.pool, self._cluster = WorkerPool(), ClusterState()
        self._layers: list[_SharedLayer] = []
        self._remakings = 0

    def __str__(self) -> str:
        return str(self.workers)

    def nodes(self) -> list[Node]:
        return self._cluster.nodes()

    def require_room(self, workers: Workers) -> None:
        """Wait for one node, since a cluster that starts from none shows only then what it has."""
        if self._is_embedded:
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
        self.workers, self._bytes_each = workers, None if self._is_embedded else bytes_each
        self._setup = ray.put(setup)
        files = nullcontext() if self._is_embedded else serving_files(self._store)
        try:
            with explaining_ray_errors(), files as self._site:
                yield
        finally:
            self._layers = []
            if not setup.leaves_process_clean:
                self.pool.close()

    def present(self, work: Work) -> int:
        """Count the workers that the nodes have room for now, or one that has to wait."""
        shape = self._shape(work)
        return max(1, min(shape.count, sum(slots(shape, node) for node in self.nodes())))

    def map(
        self, function: Callable[[Worker, Item], Value], items: Sequence[Item], work: Work
    ) -> Iterator[tuple[int, Value]]:
        for index, result, _ in self._run(self.assignment(function, work), items):
            yield index, result

    def stream(
        self, function: Callable[[Worker, Item], Iterator[str]], items: Sequence[Item]
    ) -> Generator[str, None, None]:
        shape = self._shape(Work.MODEL)
        threads = self._threads_for_few(len(items), shape)
        if not self._is_embedded and self._bytes_each is None:
            # Nodes that were rented for these workers would be paid to stand idle.
            self.pool.release(max(len(items), *(slots(shape, node) for node in self.nodes())))
        assignment = replace(self.assignment(function, Work.MODEL), threads=threads)
        with closing(self._run(assignment, items, in_steps=True)) as steps:
            yield from (note for _, note, _ in steps)

    def share_layers(self, make: Callable[[Layer], LayerArrays], layers: Sequence[Layer]) -> None:
        self._layers, self._make_layer = [], lambda _, layer: make(layer)
        made = self._run(self.assignment(self._make_layer, Work.ENGINE), layers, fetches=False)
        by_index = {at: _SharedLayer(layers[at], reference, maker) for at, reference, maker in made}
        self._layers = [by_index[index] for index in range(len(layers))]

    def run_trials(self, loop: "TrialLoop") -> None:
        from raymerge.runtime.tune.tuning import tune_trials

        try:
            tune_trials(loop, self)
        finally:
            self.pool.trim(self.present(Work.ENGINE))

    def assignment(self, function: Callable[[Worker, Any], Any], work: Work) -> Assignment:
        layers = [shared.reference for shared in self._layers]
        return Assignment(self._setup, self._site, work, self._shape(work).cpus, layers, function)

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
            _, shared.reference = member.actor.call.remote(shared.layer, self._make_layer)
            shared.maker, self._remakings = member, self._remakings + 1
        member.is_lent = False
        return ray.put(replace(assignment, layers=[x.reference for x in self._layers]))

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
        try:
            while waiting or running:
                wanted = len(waiting) + len(running)
                while waiting and (member := self.borrow(sent, assignment.work, wanted)):
                    submit(waiting.popleft(), member)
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
