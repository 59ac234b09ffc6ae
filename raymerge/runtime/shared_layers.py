"""Reading the layers that trials share out of the object store."""

from typing import Any

import ray
from ray.exceptions import GetTimeoutError

from raymerge.errors import RaymergeError
from raymerge.runtime.losses import LOSSES, LostLayerError
from raymerge.storage.lazy import LazySequence

# Enough for a layer of 6 GB at 10 MB/s.
TIMEOUT_SECONDS = 600


def read_on_demand(references: list[Any]) -> LazySequence[Any]:
    """Fetch each layer only while it is read, since an object that is held can't be spilled."""
    return LazySequence(_fetch, references)


def _fetch(reference: Any) -> Any:
    try:
        # When Ray thinks that its disk is full, it tries to restore a spilled object for ever.
        return ray.get(reference, timeout=TIMEOUT_SECONDS)
    except GetTimeoutError:
        raise RaymergeError(
            f"Ray's object store gave no layer in {TIMEOUT_SECONDS} s. Ray stops reading spilled "
            "layers when the disk of its temporary folder is 95% full. Free some of that disk, or "
            "start Ray with a larger object store, and run the command again."
        ) from None
    except LOSSES:
        raise LostLayerError(reference.hex()) from None
