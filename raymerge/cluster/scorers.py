"""Scorers as Ray actors, for the scoring and the export that lie outside the search."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import ray
import torch

from raymerge.assembly.candidate import Candidate
from raymerge.engines.protocol import EngineSettings
from raymerge.plan import Plan
from raymerge.progress import silence_libraries
from raymerge.scorer import Outcome, Request, Scorer
from raymerge.sizing import Workers


@dataclass(frozen=True)
class ScorerSetup:
    """All that a worker needs. `layers` holds references into the object store."""

    plan: Plan
    settings: EngineSettings
    workers: Workers
    layers: list[Any]

    def start(self) -> Scorer:
        silence_libraries()
        torch.set_num_threads(self.workers.cpus)
        return Scorer(self.plan, self.settings, ray.get(self.layers))


class _ScorerActor:
    def __init__(self, setup: ScorerSetup) -> None:
        self._setup = setup
        self._scorer: Scorer | None = None

    def call(self, method: str, *arguments: Any) -> Any:
        # Started here, since an error in a constructor reaches the driver only as a dead actor.
        self._scorer = self._scorer or self._setup.start()
        return getattr(self._scorer, method)(*arguments)


class ScorerPool:
    """Actors start when there is work for them, and end with the `with` block."""

    def __init__(self, setup: ScorerSetup) -> None:
        self._setup = setup
        self._actors: list[Any] = []

    def __enter__(self) -> "ScorerPool":
        return self

    def __exit__(self, *_: object) -> None:
        for actor in self._actors:
            ray.kill(actor)

    def score(self, requests: Sequence[Request]) -> Iterator[tuple[int, Outcome]]:
        """Each request's index and outcome, as they finish."""
        waiting = list(enumerate(requests))[::-1]
        self._grow(len(waiting))
        # Work goes only to actors that are up: a busy cluster may have no room for the others.
        running: dict[Any, tuple[Any, int | None]] = {
            actor.__ray_ready__.remote(): (actor, None) for actor in self._actors
        }
        while waiting or any(index is not None for _, index in running.values()):
            (finished,), _ = ray.wait(list(running))
            actor, index = running.pop(finished)
            outcome = ray.get(finished)
            if waiting:
                following, request = waiting.pop()
                running[actor.call.remote("score", request)] = (actor, following)
            if index is not None:
                yield index, outcome

    def weights(self, candidate: Candidate) -> Iterator[tuple[str, torch.Tensor]]:
        """The candidate's tensors, from the same code and device that score it."""
        self._grow(1)
        ready = [actor.__ray_ready__.remote() for actor in self._actors]
        actor = self._actors[ready.index(ray.wait(ready)[0][0])]
        for position in range(len(self._setup.layers)):
            yield from ray.get(actor.call.remote("layer_weights", position, candidate)).items()

    def _grow(self, wanted: int) -> None:
        workers = self._setup.workers
        actor_class: Any = ray.remote(num_cpus=workers.cpus, num_gpus=workers.gpus)(_ScorerActor)
        while len(self._actors) < min(wanted, workers.count):
            self._actors.append(actor_class.remote(self._setup))
