"""The interface through which every stage runs its work."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, TypeVar

from raymerge.errors import RaymergeError
from raymerge.methods.assembly.layer_arrays import LayerArrays
from raymerge.models.layout.layers import Layer
from raymerge.runtime.sizing import Node, Workers, slots
from raymerge.runtime.worker import Work, Worker, WorkerSetup
from raymerge.training.group import Group, Step

if TYPE_CHECKING:
    from raymerge.runtime.tune.trials import TrialLoop

Item = TypeVar("Item")
Value = TypeVar("Value")
GroupWork = Callable[[Worker, Group], Iterator[Step]]
MakeLayer = Callable[[Worker, Layer], LayerArrays]


class Executor(ABC):
    """Runs functions of a worker and an item. It may repeat a call whose worker is lost."""

    #: Whether its nodes were started by others, who chose their sizes.
    is_a_cluster = False
    #: What the workers that it is serving have.
    setup: WorkerSetup

    def __init__(self) -> None:
        self.workers = Workers(1, 1, 0)
        #: Called about once a second, or between calls. It raises to stop the run.
        self.on_wait: Callable[[], None] = lambda: None

    @abstractmethod
    def nodes(self) -> list[Node]: ...

    @abstractmethod
    def gpu_memory(self) -> float:
        """Return the bytes of one of the GPUs."""

    @abstractmethod
    def serving(
        self, setup: WorkerSetup, workers: Workers, bytes_each: float | None = None
    ) -> AbstractContextManager[None]:
        """Keep workers for one run. With a CPU worker's bytes, their number follows the nodes."""

    @abstractmethod
    def take_setup(self, setup: WorkerSetup) -> None:
        """Give the workers another setup. They keep their engines if its id is the same."""

    @abstractmethod
    def map(
        self, function: Callable[[Worker, Item], Value], items: Sequence[Item], work: Work
    ) -> Iterator[tuple[int, Value]]:
        """Yield each item's index and result, as they finish."""

    @abstractmethod
    def stream(
        self, function: Callable[[Worker, Item], Iterator[str]], items: Sequence[Item]
    ) -> Generator[str, None, None]:
        """Yield the notes of a few long passes through the model. Closing it gives them up."""

    @abstractmethod
    def in_group(
        self, begin: Callable[[], GroupWork], limit: int, is_on_one_node: bool = False
    ) -> Generator[Step, None, None]:
        """Yield the steps of up to `limit` workers that work together. Closing it gives them up.

        Whenever the group is formed anew, `begin` gives the work from its last checkpoint on. A
        group that has run out of memory on a GPU is formed anew with less room.
        """

    @abstractmethod
    def share_layers(self, make: MakeLayer, layers: Sequence[Layer]) -> None:
        """Give every worker's assembler these layers from now on."""

    @abstractmethod
    def drop_layers(self) -> None: ...

    @abstractmethod
    def run_trials(self, loop: "TrialLoop") -> None: ...

    def concurrency(self, work: Work) -> int:
        """Return how many calls of this kind may run at once."""
        return self._shape(work).count

    def require_room(self, workers: Workers) -> None:
        if not any(slots(workers, node) for node in self.nodes()):
            raise RaymergeError(
                f"{no_room_for(workers)} Lower `resources.cpus` or `resources.gpus`."
            )

    def gpus(self) -> int:
        return sum(node.gpus for node in self.nodes())

    def _shape(self, work: Work) -> Workers:
        return self.workers if work == Work.ENGINE else self.workers.on_single_gpus()

    def threads_for(self, calls: int) -> int:
        """Share out among a few calls the cores of the workers that they leave idle."""
        workers = self._shape(Work.MODEL)
        if workers.gpus:
            return workers.cpus
        # The smallest, so that the calls still fit when another node has left.
        room = min((node.cpus for node in self.nodes() if slots(workers, node)), default=0)
        return max(workers.cpus, min(room, workers.count * workers.cpus // max(calls, 1)))


def no_room_for(workers: Workers) -> str:
    return f"No node has room for a worker of {workers.cpus} CPU and {workers.gpus} GPU."
