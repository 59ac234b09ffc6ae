"""Actors that start when there is work for them, and are replaced when they are lost."""

from collections import Counter, deque
from collections.abc import Iterator, Sequence
from typing import Any, Self

import ray

from raymerge.cluster.fleet import Fleet
from raymerge.cluster.losses import LOSSES, MOST_DEATHS, is_node_loss


class ActorPool:
    """Of a class that is made from `setup`, and has a method `call`, which may be repeated."""

    def __init__(self, actor_class: type, setup: Any, fleet: Fleet) -> None:
        workers = fleet.workers
        self._class: Any = ray.remote(num_cpus=workers.cpus, num_gpus=workers.gpus)(actor_class)
        self._setup, self.fleet = setup, fleet
        self._actors: list[Any] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for actor in self._actors:
            ray.kill(actor)

    def map(self, calls: Sequence[tuple[Any, ...]]) -> Iterator[tuple[int, Any]]:
        """Each call's index and result, as they finish."""
        waiting, unfinished = deque(range(len(calls))), len(calls)
        # The index is None while an actor is asked whether it is up.
        running: dict[Any, tuple[Any, int | None]] = {}
        deaths: Counter[int | None] = Counter()
        while unfinished:
            if waiting:
                self._grow(unfinished)
                # Work goes only to actors that are up: the cluster may have no room for the others.
                for actor in set(self._actors) - {actor for actor, _ in running.values()}:
                    running[actor.__ray_ready__.remote()] = (actor, None)
            for finished in self.fleet.wait(list(running)):
                actor, index = running.pop(finished)
                try:
                    result = ray.get(finished)
                except LOSSES as error:
                    self._actors.remove(actor)
                    ray.kill(actor)
                    deaths[index] += not is_node_loss(error)
                    if deaths[index] >= MOST_DEATHS * (self.fleet.most if index is None else 1):
                        raise
                    waiting.extendleft([] if index is None else [index])
                    continue
                if waiting:
                    following = waiting.popleft()
                    running[actor.call.remote(*calls[following])] = (actor, following)
                if index is not None:
                    unfinished -= 1
                    yield index, result

    def _grow(self, wanted: int) -> None:
        while len(self._actors) < min(wanted, self.fleet.most):
            self._actors.append(self._class.remote(self._setup))
