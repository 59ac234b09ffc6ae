"""Running many calls as Ray tasks, as many at once as there are workers."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import ray
import torch

from raymerge.cluster.session import cluster_nodes
from raymerge.progress import Progress, silence_libraries
from raymerge.sizing import Workers

#: A function, and its arguments after the one that all the calls share.
Call = tuple[Any, ...]


def prepare_process(cpus: int) -> None:
    silence_libraries()
    # Rounding can depend on the thread count, and a reused process keeps its last task's.
    torch.set_num_threads(cpus)


def _work(shared: Any, cpus: int, calls: Sequence[Call]) -> None:
    prepare_process(cpus)
    for function, *arguments in calls:
        function(shared, *arguments)


class TaskRunner:
    def __init__(self, workers: Workers, progress: Progress) -> None:
        self.workers, self.progress = workers, progress
        self.device = torch.device("cuda" if workers.gpus else "cpu")

    def for_calls(self, count: int) -> "TaskRunner":
        """So few calls leave workers idle, so each gets as many of their cores as its node has."""
        workers = self.workers
        if workers.gpus:
            return self
        largest = max((node.cpus for node in cluster_nodes()), default=0)
        cpus = max(workers.cpus, min(largest, workers.count * workers.cpus // max(count, 1)))
        return TaskRunner(replace(workers, cpus=cpus), self.progress)

    def stage(self, name: str, shared: Any, calls: Sequence[Call]) -> None:
        if not calls:
            return
        workers = self.workers
        task: Any = ray.remote(num_cpus=workers.cpus, num_gpus=workers.gpus)(_work)
        # Ray ends a process after each task on a GPU, so there a task does a worker's whole share.
        count = min(workers.count, len(calls)) if workers.gpus else len(calls)
        waiting = [calls[start::count] for start in reversed(range(count))]
        running: list[Any] = []
        with self.progress.stage(name, count) as advance:
            while waiting or running:
                # No more at once than there are workers, whose number was fitted to memory.
                while waiting and len(running) < workers.count:
                    running.append(task.remote(shared, workers.cpus, waiting.pop()))
                finished, running = ray.wait(running)
                ray.get(finished)
                advance("")
