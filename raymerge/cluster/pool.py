"""Actors that start when there is work for them, and end with a `with` block."""

from collections.abc import Iterator, Sequence
from typing import Any, Self

import ray

from raymerge.sizing import Workers


class ActorPool:
    """Of a class that is made from `setup`, and has a method `call`."""

    def __init__(self, actor_class: type, setup: Any, workers: Workers) -> None:
        self._class: Any = ray.remote(num_cpus=workers.cpus, num_gpus=workers.gpus)(actor_class)
        self._setup, self.size = setup, workers.count
        self._actors: list[Any] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for actor in self._actors:
            ray.kill(actor)

    def map(self, calls: Sequence[tuple[Any, ...]]) -> Iterator[tuple[int, Any]]:
        """Each call's index and result, as they finish."""
        waiting = list(enumerate(calls))[::-1]
        self._grow(len(waiting))
        # Work goes only to actors that are up: a busy cluster may have no room for the others.
        running: dict[Any, tuple[Any, int | None]] = {
            actor.__ray_ready__.remote(): (actor, None) for actor in self._actors
        }
        while waiting or any(index is not None for _, index in running.values()):
            (finished,), _ = ray.wait(list(running))
            actor, index = running.pop(finished)
            result = ray.get(finished)
            if waiting:
                following, arguments = waiting.pop()
                running[actor.call.remote(*arguments)] = (actor, following)
            if index is not None:
                yield index, result

    def _grow(self, wanted: int) -> None:
        while len(self._actors) < min(wanted, self.size):
            self._actors.append(self._class.remote(self._setup))
