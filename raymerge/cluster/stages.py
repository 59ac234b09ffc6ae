"""Statistics and anchors as Ray tasks, and the layers' place in the object store."""

from typing import Any

import ray

from raymerge.assembly.assembler import LayerArrays
from raymerge.assembly.candidate import Candidate
from raymerge.assembly.preparation import Preparation
from raymerge.checkpoints.layout import Layer
from raymerge.cluster.tasks import TaskRunner, prepare_process
from raymerge.plan import Plan
from raymerge.two_sided.rounds import Iterate


def _load_layer(
    preparation: Preparation,
    cpus: int,
    layer: Layer,
    chosen: Candidate | None,
    solved: Iterate | None,
) -> LayerArrays:
    prepare_process(cpus)
    return preparation.load_layer(layer, chosen, solved)


class Stages:
    def __init__(self, preparation: Preparation, runner: TaskRunner) -> None:
        self._preparation, self._runner = preparation, runner
        self._shared = ray.put(preparation)

    def compute_statistics(self, plan: Plan) -> dict[str, int]:
        """Fill in what the store lacks. Counts the experts' Grams and the layers' sums."""
        preparation, layers = self._preparation, self._preparation.layout.layers
        device = self._runner.device
        grams = [
            (Preparation.collect_grams, index, plan.experts[index].calibration, device)
            for index, entry in enumerate(preparation.gram_entries)
            if not all(entry.has(layer.name) for layer in layers)
        ]
        sums = [
            (Preparation.sum_moments, kind, layer, device)
            for kind, entry in preparation.moment_entries.items()
            for layer in layers
            if layer.solved and not entry.has(layer.name)
        ]
        self._runner.stage("Grams", self._shared, grams)
        self._runner.stage("Sums", self._shared, sums)
        needed = len(preparation.gram_entries) + len(plan.gram_kinds) * plan.layout.depth
        return {"computed": len(grams) + len(sums), "reused": needed - len(grams) - len(sums)}

    def build_anchors(self) -> None:
        device, surveys, calls = self._runner.device, {}, []
        for name, work in self._preparation.anchors.items():
            missing = work.missing_layers
            for expert, entry in enumerate(work.surveys if missing else ()):
                if not work.is_surveyed(expert):
                    surveys[entry.key] = (Preparation.survey, name, expert, device)
            pieces = missing[:1] if work.anchor.is_built_whole else missing
            calls += [(Preparation.build_anchor, name, layer, device) for layer in pieces]
        self._runner.stage("Surveys of the experts", self._shared, list(surveys.values()))
        if any(work.anchor.is_built_whole for work in self._preparation.anchors.values()):
            self._runner.for_calls(len(calls)).stage("Anchor", self._shared, calls)
            return
        self._runner.stage("Anchor", self._shared, calls)

    def place_layers(self, chosen: Candidate | None, solved: Iterate | None) -> list[Any]:
        """A reference to each layer's arrays. Ray can remake a lost one by its task."""
        workers = self._runner.workers
        task: Any = ray.remote(num_cpus=workers.cpus)(_load_layer)
        layers: list[Any] = []
        for layer in self._preparation.layout.layers:
            # No more at once than there are workers, whose number was fitted to memory.
            if (finished := len(layers) + 1 - workers.count) > 0:
                ray.wait(layers, num_returns=finished, fetch_local=False)
            layers.append(task.remote(self._shared, workers.cpus, layer, chosen, solved))
        # Actors that started first could take every CPU from the tasks that they wait for.
        ray.wait(layers, num_returns=len(layers), fetch_local=False)
        return layers
