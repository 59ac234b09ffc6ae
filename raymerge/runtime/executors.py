"""Choosing between this process and Ray."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from importlib.util import find_spec

from raymerge.config.job import Job
from raymerge.errors import RaymergeError
from raymerge.runtime.executor import Executor
from raymerge.runtime.local import LocalExecutor
from raymerge.runtime.machine import Machine
from raymerge.storage.store.artifacts import Store


@contextmanager
def open_executor(
    job: Job,
    address: str | None,
    needs_ray: bool,
    object_store_bytes: Callable[[], int | None] = lambda: None,
) -> Iterator[Executor]:
    """Yield Ray's executor if it is needed, named or running already, and else this process."""
    store = Store(job.store).folder
    # Ray sets RAY_ADDRESS for the programs that `ray job submit` runs.
    address = address or os.environ.get("RAY_ADDRESS")
    if not _uses_ray(address, needs_ray):
        yield LocalExecutor(Machine.here(store))
        return
    if not has_ray():
        raise RaymergeError(
            'Trials, several workers and clusters need Ray: pip install "ray[tune]".'
        )
    from raymerge.runtime.ray_executor import RayExecutor
    from raymerge.runtime.session import ray_session

    with ray_session(address, object_store_bytes) as is_embedded:
        executor = RayExecutor(is_embedded, store)
        with closing(executor.pool):
            yield executor


def has_ray() -> bool:
    return find_spec("ray") is not None


def _uses_ray(address: str | None, needs_ray: bool) -> bool:
    imported = sys.modules.get("ray")
    return needs_ray or bool(address) or bool(imported and imported.is_initialized())
