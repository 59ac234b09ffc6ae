"""Statistics and the anchor as Ray tasks, and the layers' place in the object store."""

from collections.abc import Callable, Sequence
from typing import Any

import ray
import torch

from raymerge.assembly.preparation import Preparation
from raymerge.plan import Plan
from raymerge.progress import Progress, silence_libraries
from raymerge.sizing import Workers

Call = tuple[Any, ...]


# Ray would otherwise start a new process, and import torch again, for each task on a GPU.
@ray.remote(max_calls=0)
def _work(cpus: int, function: Callable[..., Any], *arguments: Any) -> Any:
    silence_libraries()
    torch.set_num_threads(cpus)
    try:
        return function(*arguments)
    finally:
        torch.cuda.empty_cache()


class Stages:
    def __init__(self, preparation: Preparation, workers: Workers, progress: Progress) -> None:
        self._preparation, self._workers, self._progress = preparation, workers, progress
        self._shared = ray.put(preparation)
        self._device = torch.device("cuda" if workers.gpus else "cpu")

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
        cpus = self._workers.cpus
        layers = [
            _work.options(num_cpus=cpus).remote(
                cpus, Preparation.load_layer, self._shared, layer, anchor_scale
            )
            for layer in self._preparation.layout.layers
        ]
        # Actors that started first could take every CPU from the tasks that they wait for.
        ray.wait(layers, num_returns=len(layers), fetch_local=False)
        return layers

    def _run(self, stage: str, calls: Sequence[Call]) -> None:
        if not calls:
            return
        cpus, waiting = self._workers.cpus, list(reversed(calls))
        task = _work.options(num_cpus=cpus, num_gpus=self._workers.gpus)
        running: list[Any] = []
        with self._progress.stage(stage, len(calls)) as advance:
            while waiting or running:
                # No more at once than there are workers, whose number was fitted to memory.
                while waiting and len(running) < self._workers.count:
                    function, *arguments = waiting.pop()
                    running.append(
                        task.remote(cpus, function, self._shared, *arguments, self._device)
                    )
                finished, running = ray.wait(running)
                ray.get(finished)
                advance("")
