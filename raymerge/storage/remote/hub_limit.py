"""Waiting out the model hub's limit on requests, which many workers at once can reach."""

import logging
import random
import time
from collections.abc import Callable
from typing import TypeVar

from raymerge.errors import RaymergeError

log = logging.getLogger(__name__)
Value = TypeVar("Value")

#: The hub counts requests in windows of five minutes.
WAITS = (10, 20, 40, 80, 160)


class HubLimitError(RaymergeError):
    """The hub has refused for the number of requests, whatever was asked for."""


def retrying_on_429(ask: Callable[[], Value]) -> Value:
    """Call `ask`, and again after a wait whenever the hub answers 429."""
    for seconds in (*WAITS, None):
        try:
            return ask()
        except Exception as error:  # Its clients wrap its errors in their own.
            if not _is_limited(error):
                raise
        if seconds is not None:
            log.info("The hub is limiting requests. Trying again in %d s.", seconds)
            # Apart, or all workers would come back together.
            time.sleep(seconds * random.SystemRandom().uniform(1, 1.2))
    raise HubLimitError(
        "the hub is limiting requests (429). Log in with `hf auth login`, or set HF_TOKEN on "
        "every node, and run the command again."
    )


def _is_limited(error: BaseException | None) -> bool:
    if error is None:
        return False
    status = getattr(getattr(error, "response", None), "status_code", None)
    return status == 429 or _is_limited(error.__cause__ or error.__context__)
