"""Scorers as Ray actors, for the scoring and the export that lie outside the search."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch

from raymerge.assembly.candidate import Candidate
from raymerge.cluster.depot import Site
from raymerge.cluster.fleet import Fleet, prepare_process
from raymerge.cluster.shared_layers import read_on_demand
from raymerge.cluster.warm_pool import pool_of
from raymerge.engines.protocol import EngineSettings
from raymerge.plan import Plan
from raymerge.scorer import Outcome, Request, Scorer


@dataclass(frozen=True)
class ScorerSetup:
    """All that a worker needs. `layers` holds references into the object store."""

    plan: Plan
    settings: EngineSettings
    cpus: int
    site: Site | None
    layers: list[Any]

    @classmethod
    def of(cls, plan: Plan, settings: EngineSettings, fleet: Fleet, layers: list[Any]) -> Self:
        return cls(plan, settings, fleet.workers.cpus, fleet.site, layers)

    def start(self) -> Scorer:
        prepare_process(self.cpus, self.site)
        return Scorer(self.plan, self.settings, read_on_demand(self.layers))


class _ScorerActor:
    def __init__(self, setup: ScorerSetup) -> None:
        self._setup = setup
        self._scorer: Scorer | None = None

    def call(self, method: str, *arguments: Any) -> Any:
        # Started here, since an error in a constructor reaches the driver only as a dead actor.
        self._scorer = self._scorer or self._setup.start()
        return getattr(self._scorer, method)(*arguments)


class ScorerPool:
    def __init__(self, setup: ScorerSetup, fleet: Fleet) -> None:
        self._setup = setup
        self._pool = pool_of(_ScorerActor, setup, fleet, setup.settings.name != "vllm")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.__exit__()

    def score(self, requests: Sequence[Request]) -> Iterator[tuple[int, Outcome]]:
        """Each request's index and outcome, as they finish."""
        return self._pool.map([("score", request) for request in requests])

    def weights(self, candidate: Candidate) -> Iterator[tuple[str, torch.Tensor]]:
        """The candidate's tensors, from the same code and device that score it."""
        for position in range(len(self._setup.layers)):
            yield from self.layer_weights(position, candidate).items()

    def layer_weights(self, position: int, candidate: Candidate) -> dict[str, torch.Tensor]:
        ((_, tensors),) = self._pool.map([("layer_weights", position, candidate)])
        return dict(tensors)
