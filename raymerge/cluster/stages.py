"""Statistics and anchors as Ray tasks, and the layers' place in the object store."""

import math
from typing import Any

import ray

from raymerge.assembly.candidate import Candidate
from raymerge.assembly.preparation import Preparation
from raymerge.cluster.tasks import TaskRunner, run_tasks
from raymerge.plan import Plan
from raymerge.sizing import slots
from raymerge.two_sided.rounds import Iterate

_PROCESS_BYTES, _COPIES_OF_A_LAYER = 1.5e9, 12
# Ray counts each remaking of a lost layer as a retry.
_REMAKINGS = 100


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
        device, shared = self._runner.device, self._shared
        works = {name: own for name, own in self._preparation.anchors.items() if own.missing_layers}
        # By key, since the variants of one method share their surveys.
        surveys = {
            entry.key: (Preparation.survey, name, expert, device)
            for name, work in works.items()
            for expert, entry in enumerate(work.surveys)
            if not work.is_surveyed(expert)
        }
        self._runner.stage("Surveys of the experts", shared, list(surveys.values()))
        by_layer = [
            (Preparation.build_anchor_layer, name, layer, device)
            for name, work in works.items()
            if not work.anchor.is_built_whole
            for layer in work.missing_layers
        ]
        self._runner.stage("Anchor", shared, by_layer)
        if whole := [name for name, work in works.items() if work.anchor.is_built_whole]:
            calls = [(Preparation.build_anchor, shared, name, device) for name in whole]
            self._runner.long_calls("Anchor", calls, sum(works[name].steps for name in whole))

    def place_layers(self, chosen: Candidate | None, solved: Iterate | None) -> list[Any]:
        """A reference to each layer's arrays. Ray remakes a lost one from the store, by its task.

        The task asks for memory and no CPU, since the actors that wait for it hold them all.
        """
        fleet, layers = self._runner.fleet, self._preparation.layout.layers
        weights = max(sum(map(math.prod, layer.shapes.values())) for layer in layers)
        # Left to itself, Ray would put them all on the head, which may be small.
        nodes = [own for own in fleet.census.nodes if slots(fleet.workers, own)]
        room = min(own.memory for own in nodes or fleet.census.nodes)
        memory = int(min(_PROCESS_BYTES + 4 * weights * _COPIES_OF_A_LAYER, room / 2))
        calls = [(Preparation.load_layer, self._shared, own, chosen, solved) for own in layers]
        options = {"num_cpus": 0, "memory": memory, "max_retries": _REMAKINGS}
        placed = dict(run_tasks(fleet, calls, [own.id for own in nodes], **options))
        return [placed[index] for index in range(len(layers))]
