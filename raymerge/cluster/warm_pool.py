"""A pool's calls as tasks, in processes that have made their imports already.

Ray gives each actor a new process, whose imports take longer than most stages of a small job.
"""

import threading
import uuid
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Any

import ray

from raymerge.cluster.fleet import Fleet
from raymerge.cluster.losses import TASK_RETRIES
from raymerge.cluster.pool import ActorPool
from raymerge.cluster.session import keeps_processes
from raymerge.cluster.tasks import run_tasks

_SECONDS_OF_RESIDENCE = 10
#: In a worker: the one object that answers calls, under its pool's key, and its eviction.
_resident: dict[str, tuple[Any, threading.Timer]] = {}


def pool_of(actor_class: type, setup: Any, fleet: Fleet, may_share: bool = True) -> ActorPool:
    """A GPU's memory, like vLLM's, is sure to be freed only when its process ends."""
    is_warm = may_share and keeps_processes() and not fleet.workers.gpus
    return (_WarmPool if is_warm else ActorPool)(actor_class, setup, fleet)


class _WarmPool(ActorPool):
    def __init__(self, actor_class: type, setup: Any, fleet: Fleet) -> None:
        super().__init__(actor_class, setup, fleet)
        # In a list, which Ray passes on without fetching what it holds.
        self._host = (_call_resident, uuid.uuid4().hex, actor_class, [ray.put(setup)])

    def map(self, calls: Sequence[tuple[Any, ...]]) -> Iterator[tuple[int, Any]]:
        options = {"num_cpus": self.fleet.workers.cpus, "max_retries": TASK_RETRIES}
        hosted = [(*self._host, *call) for call in calls]
        with closing(run_tasks(self.fleet, hosted, (), **options)) as finished:
            for index, result in finished:
                yield index, ray.get(result)


def _call_resident(key: str, actor_class: type, setup: list[Any], *call: Any) -> Any:
    held = _resident.pop(key, None)
    if held:
        held[1].cancel()
    _resident.clear()
    resident = held[0] if held else actor_class(ray.get(setup[0]))
    result = resident.call(*call)
    # No call can be aimed at a process, so it frees the model by itself once the calls stop.
    eviction = threading.Timer(_SECONDS_OF_RESIDENCE, _resident.pop, (key, None))
    eviction.daemon = True
    _resident[key] = resident, eviction
    eviction.start()
    return result
