"""Reading the layers that trials share out of the object store."""

from typing import Any

import ray
from ray.exceptions import GetTimeoutError

from raymerge.errors import RaymergeError
from raymerge.on_demand import OnDemand

# Enough for a layer of 6 GB at 10 MB/s.
PATIENCE_SECONDS = 600


def read_on_demand(references: list[Any]) -> OnDemand[Any]:
    """An object that a worker holds can't be spilled, so each is held only while it is read."""
    return OnDemand(_fetch, references)


def _fetch(reference: Any) -> Any:
    try:
        # When Ray thinks that its disk is full, it tries to restore a spilled object for ever.
        return ray.get(reference, timeout=PATIENCE_SECONDS)
    except GetTimeoutError:
        raise RaymergeError(
            f"Ray's object store gave no layer in {PATIENCE_SECONDS} s. Ray stops reading spilled "
            "layers when the disk of its temporary folder is 95% full. Free some of that disk, or "
            "start Ray with a larger object store, and run the command again."
        ) from None
