"""Telling a lost worker or layer from work that failed."""

from dataclasses import dataclass
from typing import Self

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
MAX_DEATHS = 4


class LostLayerError(Exception):
    """A shared layer has gone with its node. The message is its reference, in hex."""


@dataclass(frozen=True)
class Fault:
    """Why a call on a worker gave no result."""

    text: str
    #: Whether the work itself raised, so that another worker would do no better.
    was_raised: bool = False
    #: This is no fault of the work, however often it happens.
    is_node_loss: bool = False
    is_out_of_memory: bool = False
    lost_layer: str | None = None

    @classmethod
    def of(cls, error: Exception) -> Self:
        cause = error.cause if isinstance(error, exceptions.RayTaskError) else error
        if isinstance(cause, LostLayerError):
            return cls("A layer was lost.", lost_layer=cause.args[0])
        if not isinstance(cause, LOSSES):
            return cls(f"{type(cause).__name__}: {cause}", was_raised=True)
        is_gone = isinstance(cause, exceptions.NodeDiedError | exceptions.LocalRayletDiedError)
        is_gone |= getattr(cause, "preempted", False) or "its node has died" in str(cause)
        text = "\n".join(str(cause).strip().splitlines()[-2:])
        return cls(text, False, is_gone, "node running low on memory" in str(cause))
