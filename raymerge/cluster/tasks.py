"""Running many calls at once, on as many workers as there are."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import cycle
from typing import Any

import ray
import torch
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raymerge.cluster.depot import Site
from raymerge.cluster.fleet import Fleet, prepare_process
from raymerge.cluster.losses import TASK_RETRIES
from raymerge.cluster.pool import ActorPool
from raymerge.progress import Progress

#: A function, and its arguments after the one that all the calls share.
Call = tuple[Any, ...]


def _work(cpus: int, site: Site | None, function: Callable[..., Any], *arguments: Any) -> Any:
    prepare_process(cpus, site)
    return function(*arguments)


def _work_in_steps(*call: Any) -> Iterator[str]:
    yield from _work(*call)


class Caller:
    """An actor that calls any function, and keeps its process between calls."""

    def __init__(self, setup: tuple[int, Site | None]) -> None:
        prepare_process(*setup)

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return function(*arguments)


@contextmanager
def _cancelling(running: Any) -> Iterator[None]:
    """A run that stops leaves nothing running, even where Ray goes on."""
    try:
        yield
    except BaseException:
        for task in running:
            ray.cancel(task, force=True)
        raise


def run_tasks(
    fleet: Fleet, calls: Sequence[Call], nodes: Sequence[str] = (), **options: Any
) -> Generator[tuple[int, Any], None, None]:
    """Each call's index and a reference to its result, as they finish.

    Any `nodes` take the calls in turn, for as long as they live.
    """
    task: Any = ray.remote(_work)
    places = cycle([NodeAffinitySchedulingStrategy(own, soft=True) for own in nodes] or [None])
    waiting = list(enumerate(calls))[::-1]
    running: dict[Any, int] = {}
    with _cancelling(running):
        while waiting or running:
            # No more at once than there are workers, whose number was fitted to memory.
            while waiting and len(running) < fleet.most:
                index, call = waiting.pop()
                placed = task.options(scheduling_strategy=next(places), **options)
                running[placed.remote(fleet.workers.cpus, fleet.site, *call)] = index
            for finished in fleet.wait(list(running), fetch=False):
                yield running.pop(finished), finished


class TaskRunner:
    def __init__(self, fleet: Fleet, progress: Progress) -> None:
        self.fleet, self.progress = fleet, progress
        self.device = torch.device("cuda" if fleet.workers.gpus else "cpu")

    def stage(self, name: str, shared: Any, calls: Sequence[Call]) -> None:
        if not calls:
            return
        fleet, whole = self.fleet, [(function, shared, *rest) for function, *rest in calls]
        with self.progress.stage(name, len(calls)) as advance:
            if fleet.workers.gpus:
                # Ray would start a new process for each task on a GPU.
                with ActorPool(Caller, (fleet.workers.cpus, fleet.site), fleet) as pool:
                    for _ in pool.map(whole):
                        advance("")
                return
            tasks = run_tasks(fleet, whole, num_cpus=fleet.workers.cpus, max_retries=TASK_RETRIES)
            # Closed now, since a call to Ray after its end would start another.
            with closing(tasks):
                for _, finished in tasks:
                    ray.get(finished)
                    advance("")

    def long_calls(
        self,
        name: str,
        calls: Sequence[Call],
        steps: int,
        gives_up: Callable[[], bool] = lambda: False,
    ) -> bool:
        """A stage of a few generators, which yield a note after each step. False if given up."""
        fleet = self.fleet.for_calls(len(calls))
        cpus, gpus = fleet.workers.cpus, fleet.workers.gpus
        remote = ray.remote(num_cpus=cpus, num_gpus=gpus, max_retries=TASK_RETRIES)
        task: Any = remote(_work_in_steps)
        waiting = list(calls)[::-1]
        running: list[Any] = []
        with self.progress.stage(name, steps) as advance, _cancelling(running):
            while (waiting or running) and not gives_up():
                while waiting and len(running) < fleet.most:
                    running.append(task.remote(cpus, fleet.site, *waiting.pop()))
                for notes in fleet.wait(running):
                    if (note := next(notes, None)) is None:
                        running.remove(notes)
                    else:
                        advance(ray.get(note))
            for unfinished in running:
                ray.cancel(unfinished, force=True)
        return not waiting and not running
