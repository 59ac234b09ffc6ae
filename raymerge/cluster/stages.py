"""Statistics and the anchor as Ray tasks, and the layers' place in the object store."""

from collections.abc import Sequence
from typing import Any

import ray
import torch

from raymerge.assembly.assembler import LayerArrays
from raymerge.assembly.preparation import Preparation
from raymerge.checkpoints.layout import Layer
from raymerge.plan import Plan
from raymerge.progress import Progress, silence_libraries
from raymerge.sizing import Workers

Call = tuple[Any, ...]


def _work(preparation: Preparation, workers: Workers, calls: Sequence[Call]) -> None:
    silence_libraries()
    torch.set_num_threads(workers.cpus)
    for function, *arguments in calls:
        function(preparation, *arguments, torch.device("cuda" if workers.gpus else "cpu"))


def _load_layer(
    preparation: Preparation, workers: Workers, layer: Layer, anchor_scale: float | None
) -> LayerArrays:
    # Rounding can depend on the thread count, and a reused process keeps its last task's.
    torch.set_num_threads(workers.cpus)
    return preparation.load_layer(layer, anchor_scale)


class Stages:
    def __init__(self, preparation: Preparation, workers: Workers, progress: Progress) -> None:
        self._preparation, self._workers, self._progress = preparation, workers, progress
        self._shared = ray.put(preparation)

    def compute_statistics(self, plan: Plan) -> dict[str, int]:
        """Fill in what the store lacks. Counts the experts' Grams and the layers' sums."""
        preparation, layers = self._preparation, self._preparation.layout.layers
        grams = [
            (Preparation.collect_grams, index, plan.experts[index].calibration)
            for index, entry in enumerate(preparation.gram_entries)
            if not all(entry.has(layer.name) for layer in layers)
        ]
        sums = [
            (Preparation.sum_moments, kind, layer)
            for kind, entry in preparation.moment_entries.items()
            for layer in layers
            if layer.solved and not entry.has(layer.name)
        ]
        self._run("Grams", grams)
        self._run("Sums", sums)
        needed = len(preparation.gram_entries) + len(plan.gram_kinds) * plan.layout.depth
        return {"computed": len(grams) + len(sums), "reused": needed - len(grams) - len(sums)}

    def build_anchor(self) -> None:
        entry, layers = self._preparation.anchor_entry, self._preparation.layout.layers
        missing = [layer for layer in layers if not entry.has(layer.name)]
        self._run("Anchor", [(Preparation.build_anchor, layer) for layer in missing])

    def place_layers(self, anchor_scale: float | None) -> list[Any]:
        """A reference to each layer's arrays. Ray can remake a lost one by its task."""
        task: Any = ray.remote(num_cpus=self._workers.cpus)(_load_layer)
        layers = [
            task.remote(self._shared, self._workers, layer, anchor_scale)
            for layer in self._preparation.layout.layers
        ]
        # Actors that started first could take every CPU from the tasks that they wait for.
        ray.wait(layers, num_returns=len(layers), fetch_local=False)
        return layers

    def _run(self, stage: str, calls: Sequence[Call]) -> None:
        if not calls:
            return
        workers = self._workers
        task: Any = ray.remote(num_cpus=workers.cpus, num_gpus=workers.gpus)(_work)
        # Ray ends a process after each task on a GPU, so there a task does a worker's whole share.
        count = min(workers.count, len(calls)) if workers.gpus else len(calls)
        waiting = [calls[start::count] for start in reversed(range(count))]
        running: list[Any] = []
        with self._progress.stage(stage, count) as advance:
            while waiting or running:
                # No more at once than there are workers, whose number was fitted to memory.
                while waiting and len(running) < workers.count:
                    running.append(task.remote(self._shared, workers, waiting.pop()))
                finished, running = ray.wait(running)
                ray.get(finished)
                advance("")
