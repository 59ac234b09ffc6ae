"""Asking Ray's autoscaler for workers that no task or actor is waiting for yet."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import ray
from ray.autoscaler.sdk import request_resources
from ray.exceptions import RayError

from raymerge.cluster.depot import on_this_node

_RENEWAL_SECONDS, _EXPIRY_SECONDS = 2, 20
_NAME = "raymerge-requests"


class _Requests:
    """A request outlives its maker, and would keep paid nodes up after the driver was killed.

    So this actor makes it, for as long as a driver renews it. A cluster has only one request,
    which is the sum of all runs'.
    """

    def __init__(self) -> None:
        self._held: dict[str, tuple[float, list[dict[str, float]]]] = {}
        self._changing = threading.Lock()
        threading.Thread(target=self._expire, daemon=True).start()

    def hold(self, run: str, bundles: list[dict[str, float]]) -> None:
        with self._changing:
            self._held[run] = (time.monotonic() + _EXPIRY_SECONDS, bundles)
            self._request()

    def _expire(self) -> None:
        actor = ray.get_runtime_context().current_actor
        while True:
            time.sleep(_RENEWAL_SECONDS)
            with self._changing:
                now = time.monotonic()
                self._held = {run: own for run, own in self._held.items() if own[0] > now}
                self._request()
                if not self._held:
                    ray.kill(actor)

    def _request(self) -> None:
        bundles: Any = [bundle for _, own in self._held.values() for bundle in own]
        request_resources(bundles=bundles)


@contextmanager
def asking_for(count: int, cpus: int, gpus: float) -> Iterator[None]:
    bundles = [{"CPU": cpus, **({"GPU": gpus} if gpus else {})}] * count
    run, ended = ray.get_runtime_context().get_job_id(), threading.Event()
    remote_class: Any = ray.remote(_Requests)
    requests = remote_class.options(
        name=_NAME,
        namespace=_NAME,
        get_if_exists=True,
        lifetime="detached",
        num_cpus=0,
        scheduling_strategy=on_this_node(),
    )

    def hold(wanted: list[dict[str, float]]) -> None:
        # If the actor was lost, the next renewal makes another.
        with suppress(RayError, ValueError):
            if ray.is_initialized():
                ray.get(requests.remote().hold.remote(run, wanted), timeout=_EXPIRY_SECONDS)

    def renew() -> None:
        hold(bundles)
        while not ended.wait(_RENEWAL_SECONDS):
            hold(bundles)
        hold([])

    renewer = threading.Thread(target=renew, daemon=True)
    renewer.start()
    try:
        yield
    finally:
        ended.set()
        renewer.join(_EXPIRY_SECONDS)
