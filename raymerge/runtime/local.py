"""The executor that is this process."""

from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import TYPE_CHECKING

import torch

from raymerge.methods.assembly.assembler import LayerArrays
from raymerge.models.layout import Layer
from raymerge.runtime.executor import Executor, Item, Value
from raymerge.runtime.machine import Machine
from raymerge.runtime.problem import rung_order
from raymerge.runtime.sizing import Node, Workers
from raymerge.runtime.worker import Work, Worker, WorkerSetup
from raymerge.storage.lazy import LazySequence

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

    @contextmanager
    def serving(
        self, setup: WorkerSetup, workers: Workers, bytes_each: float | None = None
    ) -> Iterator[None]:
        self.workers, self._layers, threads = workers, [], torch.get_num_threads()
        try:
            with closing(setup.start()) as self.worker:
                yield
        finally:
            torch.set_num_threads(threads)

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
        threads = self._threads_for_few(len(items), self._shape(Work.MODEL))
        for item in items:
            self.worker.prepare(Work.MODEL, self._layers, threads)
            for note in function(self.worker, item):
                yield note
                self.on_wait()

    def share_layers(self, make: Callable[[Layer], LayerArrays], layers: Sequence[Layer]) -> None:
        # A merge reads each layer only a few times, so none is kept.
        self._layers = LazySequence(make, layers)

    def run_trials(self, loop: "TrialLoop") -> None:
        dispatcher, problem = loop.dispatcher, loop.problem
        self.worker.prepare(Work.ENGINE, self._layers, self.workers.cpus)
        while trial := dispatcher.next(1):
            while trial.status == "running":
                result = problem.score_rung(self.worker, rung_order(trial))
                for record in result.get("rung", []):
                    dispatcher.record_rung(trial.number, record)
                if result["done"] or loop.scheduler.stops(trial.number, result):
                    dispatcher.end(trial.number, result.get("failure"))
                loop.meanwhile()
                self.on_wait()
