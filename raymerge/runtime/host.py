"""The Ray actor that a worker lives in. Importing this module imports no torch."""

import logging
import os
import platform
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import ray

from raymerge.runtime.interfaces import choose_nccl_interface
from raymerge.runtime.process import tune_process
from raymerge.runtime.shared_layers import read_on_demand

if TYPE_CHECKING:
    from raymerge.runtime.worker import Work

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Assignment:
    """What a host is to do with each item that it is sent, and all that it needs for that."""

    #: A reference to the run's `WorkerSetup`, which is fetched only if it is new to the host.
    setup: Any
    driver_files: Any
    work: "Work"
    threads: int
    layers: list[Any]
    function: Callable[[Any, Any], Any]
    #: If so, the engine and the scorers start before the first item, whose time is limited.
    is_for_trials: bool = False


class Placement(NamedTuple):
    node: str = ""
    address: str = ""
    gpus: tuple[str, ...] = ()


class _Lines(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._lines: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self._lines.append(f"{time.strftime('%H:%M:%S')} {self.format(record)}")

    def take(self) -> list[str]:
        lines, self._lines = self._lines, []
        return lines


class Host:
    """`call` and `step` return the lines that were logged, and then their result."""

    def __init__(self) -> None:
        tune_process()
        choose_nccl_interface(ray.util.get_node_ip_address())
        self._lines = _Lines()
        logging.captureWarnings(True)
        for logger in map(logging.getLogger, ("raymerge", "py.warnings")):
            logger.addHandler(self._lines)
            logger.setLevel(logging.DEBUG)
        log.debug("Process %d on %s.", os.getpid(), platform.node())
        self._setup: Any = None
        self._worker: Any = None
        self._steps: Iterator[Any] | None = None
        self._references: list[Any] = []
        self._layers = read_on_demand([])

    def assign(self, assignment: Assignment) -> tuple[list[str], Placement]:
        from raymerge.runtime.file_server import use_driver_files

        # First, since a generator that was given up cleans the model as it is dropped.
        self._steps, self._function = None, assignment.function
        use_driver_files(assignment.driver_files)
        if assignment.setup != self._setup:
            earlier, self._worker = self._worker, None
            self._setup, self._worker = assignment.setup, ray.get(assignment.setup).start(earlier)
        # A worker keeps its resident tensors for as long as it is given the same layers.
        if assignment.layers != self._references:
            self._references, self._layers = assignment.layers, read_on_demand(assignment.layers)
        self._worker.prepare(assignment.work, self._layers, assignment.threads)
        if assignment.is_for_trials:
            self._worker.get_ready_for_trials()
        node, gpus = ray.get_runtime_context().get_node_id(), tuple(map(str, ray.get_gpu_ids()))
        return self.lines(), Placement(node, ray.util.get_node_ip_address(), gpus)

    @ray.method(num_returns=2)
    def call(self, item: Any, function: Callable[[Any, Any], Any] | None = None) -> Any:
        result = (function or self._function)(self._worker, item)
        return self.lines(), result

    @ray.method(num_returns=2)
    def step(self, item: Any) -> Any:
        """Take one step of the function's generator. The result is None after the last."""
        steps = self._steps or self._function(self._worker, item)
        note = next(steps, None)
        self._steps = None if note is None else steps
        return self.lines(), note

    def lines(self) -> list[str]:
        return self._lines.take()
