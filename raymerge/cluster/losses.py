"""Telling a lost worker from work that failed."""

from ray import exceptions

#: What is raised when a process, its node, or something that it held is gone.
LOSSES = (
    exceptions.RayActorError,
    exceptions.WorkerCrashedError,
    exceptions.NodeDiedError,
    exceptions.LocalRayletDiedError,
    exceptions.ObjectLostError,
    exceptions.OutOfMemoryError,
)
#: One piece of work that has lost this many workers is taken to be what kills them.
MOST_DEATHS = 4
#: Ray counts a task's lost nodes with its crashes, so it gets more tries.
TASK_RETRIES = 10


def is_node_loss(error: BaseException | str) -> bool:
    """Which is no fault of the work, however often it happens."""
    is_gone = isinstance(error, exceptions.NodeDiedError | exceptions.LocalRayletDiedError)
    return is_gone or getattr(error, "preempted", False) or "its node has died" in str(error)
