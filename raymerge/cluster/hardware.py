"""The workers and the engine that a plan gets on this cluster."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import ray

from raymerge.capacity.memory_plan import fit_workers
from raymerge.capacity.needs import cpu_worker_bytes
from raymerge.cluster.depot import enter_site, serving_files
from raymerge.cluster.fleet import Fleet
from raymerge.cluster.session import cluster_nodes
from raymerge.engines.protocol import EngineSettings
from raymerge.errors import RaymergeError
from raymerge.plan import Plan
from raymerge.progress import Progress
from raymerge.sizing import Workers, slots
from raymerge.statistics.store import Store


@contextmanager
def hardware_for(
    plan: Plan, progress: Progress, embedded: bool
) -> Iterator[tuple[Fleet, EngineSettings]]:
    asked = plan.job.resources
    _require_room(Workers(1, asked.cpus or 1, asked.gpus or 0), progress, embedded)
    workers, settings, notice = fit_workers(plan, cluster_nodes())
    _require_room(workers, progress, embedded)
    if notice:
        progress.say(notice)
    progress.say(f"Workers: {workers}. Engine: {settings.name}, {settings.precision}.")
    enter_site(None)
    with ExitStack() as stack:
        if embedded:
            yield Fleet(workers), settings
            return
        site = stack.enter_context(serving_files(Store(plan.job.store).folder))
        bytes_each = None if asked.workers else cpu_worker_bytes(plan, settings)
        yield Fleet(workers, site, bytes_each=bytes_each), settings


def _require_room(worker: Workers, progress: Progress, embedded: bool) -> None:
    """A cluster that starts from no workers shows only with its first what they are like."""
    if any(slots(worker, node) for node in cluster_nodes()):
        return
    shortage = f"No node has room for a worker of {worker.cpus} CPU and {worker.gpus} GPU."
    if embedded:
        raise RaymergeError(f"{shortage} Lower `resources.cpus` or `resources.gpus`.")
    progress.say(f"{shortage} Waiting for the cluster to add one.")
    task: Any = ray.remote(num_cpus=worker.cpus, num_gpus=worker.gpus)(lambda: None)
    ray.get(task.remote())
