"""Waits out the model hub's limit on requests, which many workers at once can reach.

The hub's client waits by itself for a file or a listing, but not when it looks up a repository's
commit, as `snapshot_download`, `dataset_info` and `load_dataset` do.
"""

import logging
import random
import time
from collections.abc import Callable
from itertools import count
from typing import TypeVar

from raymerge.errors import RaymergeError

log = logging.getLogger(__name__)
Value = TypeVar("Value")

#: The hub counts requests in windows of this length.
WINDOW_SECONDS = 300


class HubLimitError(RaymergeError):
    """The hub kept answering 429, which says nothing about the name that was asked for."""


def retrying_on_429(ask: Callable[[], Value]) -> Value:
    """Call `ask`, and again after a wait whenever the hub answers 429, for five minutes."""
    # The client's own waits count, or they would be repeated for half an hour.
    deadline = time.monotonic() + WINDOW_SECONDS
    for seconds in count(10, 10):
        try:
            return ask()
        except Exception as error:  # Its clients wrap its errors in their own.
            if not _is_limited(error):
                raise
        if (left := deadline - time.monotonic()) <= 0:
            break
        log.info("The hub is limiting requests. Trying again in %d s.", min(seconds, left))
        # Apart, or all workers would come back together.
        time.sleep(min(seconds, left) * random.SystemRandom().uniform(1, 1.2))
    raise HubLimitError(
        "the hub is limiting requests (429). Log in with `hf auth login`, or set HF_TOKEN on "
        "every node, and run the command again."
    )


def _is_limited(error: BaseException | None) -> bool:
    if error is None:
        return False
    status = getattr(getattr(error, "response", None), "status_code", None)
    return status == 429 or _is_limited(error.__cause__ or error.__context__)
