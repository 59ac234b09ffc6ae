"""The executor that is this process."""

from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING

import torch

from raymerge.methods.assembly.layer_arrays import LayerArrays
from raymerge.models.layout.layers import Layer
from raymerge.models.memory import FreeMemory, one_more_setback
from raymerge.runtime.executor import Executor, GroupWork, Item, MakeLayer, Value
from raymerge.runtime.machine import OBJECT_STORE_SHARE, Machine
from raymerge.runtime.problem import require_no_halt, rung_order
from raymerge.runtime.sizing import Node, Workers
from raymerge.runtime.worker import Work, Worker, WorkerSetup
from raymerge.storage.lazy import LazySequence
from raymerge.training.group import Group, Step

if TYPE_CHECKING:
    from raymerge.runtime.tune.trials import TrialLoop


class LocalExecutor(Executor):
    """Has one worker. A call gets the threads that it would on Ray, and so the same rounding."""

    def __init__(self, machine: Machine) -> None:
        super().__init__()
        self._machine = machine
        self._layers: Sequence[LayerArrays] = []

    def __str__(self) -> str:
        return f"this process, as {self.workers}"

    def nodes(self) -> list[Node]:
        return [self._machine.node]

    def gpu_memory(self) -> float:
        return self._machine.gpu_memory

    @contextmanager
    def serving(
        self, setup: WorkerSetup, workers: Workers, bytes_each: float | None = None
    ) -> Iterator[None]:
        self.workers, self._layers, threads = workers, [], torch.get_num_threads()
        # What Ray's object store would hold, unless the layers are read once, by the export.
        self._layer_bytes = OBJECT_STORE_SHARE * self._machine.memory * setup.rereads_layers
        self.setup, self.worker = setup, setup.start()
        try:
            yield
        finally:
            self.worker.close()
            torch.set_num_threads(threads)

    def take_setup(self, setup: WorkerSetup) -> None:
        self.setup, self.worker = setup, setup.start(self.worker)

    def concurrency(self, work: Work) -> int:
        # transformers builds and runs models under global settings, which threads would share.
        return self.workers.count if work == Work.TENSORS and not self.workers.gpus else 1

    def map(
        self, function: Callable[[Worker, Item], Value], items: Sequence[Item], work: Work
    ) -> Iterator[tuple[int, Value]]:
        if not items:
            return
        cpus = self._shape(work).cpus
        self.worker.prepare(work, self._layers, cpus)
        call = partial(function, self.worker)
        with ExitStack() as stack:
            results: Iterator[Value] = map(call, items)
            if (count := self.concurrency(work)) > 1:
                threads = ThreadPoolExecutor(count, "", torch.set_num_threads, (cpus,))
                stack.callback(threads.shutdown, cancel_futures=True)
                results = threads.map(call, items)
            for numbered in enumerate(results):
                yield numbered
                self.on_wait()

    def stream(
        self, function: Callable[[Worker, Item], Iterator[str]], items: Sequence[Item]
    ) -> Generator[str, None, None]:
        threads = self.threads_for(len(items))
        for item in items:
            self.worker.prepare(Work.MODEL, self._layers, threads)
            for note in function(self.worker, item):
                yield note
                self.on_wait()

    def in_group(
        self, begin: Callable[[], GroupWork], limit: int, is_on_one_node: bool = False
    ) -> Generator[Step, None, None]:
        self.worker.prepare(Work.MODEL, self._layers, self.threads_for(1))
        on_gpu, setbacks = self.worker.settings.on_gpu, 0
        while True:
            self.worker.free()
            room = FreeMemory.measure(on_gpu, self._machine.node.memory, setbacks=setbacks)
            try:
                for step in begin()(self.worker, Group(room)):
                    yield step
                    self.on_wait()
                return
            except torch.OutOfMemoryError as error:
                setbacks = one_more_setback(setbacks, error)

    def share_layers(self, make: MakeLayer, layers: Sequence[Layer]) -> None:
        kept: dict[str, LayerArrays] = {}

        def made(layer: Layer) -> LayerArrays:
            if layer.name in kept:
                return kept[layer.name]
            arrays = make(self.worker, layer)
            if sum(each.nbytes for each in (arrays, *kept.values())) <= self._layer_bytes:
                kept[layer.name] = arrays
            return arrays

        self._layers = LazySequence(made, layers)

    def drop_layers(self) -> None:
        self._layers = []

    def run_trials(self, loop: "TrialLoop") -> None:
        dispatcher, problem = loop.dispatcher, loop.problem
        self.worker.prepare(Work.ENGINE, self._layers, self.workers.cpus)
        while trial := dispatcher.next(1):
            while trial.status == "running":
                result = problem.score_rung(self.worker, rung_order(trial))
                require_no_halt(result)
                for record in result.get("rung", []):
                    dispatcher.record_rung(trial.number, record)
                if result["done"] or loop.scheduler.stops(trial.number, result):
                    dispatcher.end(trial.number, result.get("failure"))
                loop.meanwhile()
                self.on_wait()
