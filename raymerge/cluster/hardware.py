"""The workers and the engine that a plan gets on this cluster."""

from raymerge.capacity.memory_plan import fit_workers
from raymerge.cluster.session import cluster_nodes
from raymerge.engines.protocol import EngineSettings
from raymerge.errors import RaymergeError
from raymerge.plan import Plan
from raymerge.progress import Progress
from raymerge.sizing import Workers


def choose_hardware(
    plan: Plan, progress: Progress, embedded: bool
) -> tuple[Workers, EngineSettings]:
    nodes = cluster_nodes()
    workers, settings, notice = fit_workers(plan, nodes)
    if not any(node.cpus >= workers.cpus and node.gpus >= workers.gpus for node in nodes):
        shortage = f"No node has room for a worker of {workers.cpus} CPU and {workers.gpus} GPU."
        if embedded:
            raise RaymergeError(f"{shortage} Lower `resources.cpus` or `resources.gpus`.")
        progress.say(f"{shortage} Waiting for the cluster to add one.")
    if notice:
        progress.say(notice)
    progress.say(f"Workers: {workers}. Engine: {settings.name}, {settings.precision}.")
    return workers, settings
