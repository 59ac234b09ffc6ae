"""Starting Ray on loopback, or joining a cluster."""

import logging
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import ray
from ray._private import ray_constants
from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled
from ray.exceptions import RayError, RayTaskError

from raymerge.errors import RaymergeError
from raymerge.sizing import Node

LOOPBACK = "127.0.0.1"
QUIET_WANDB = {"WANDB_ERROR_REPORTING": "false"}
# Ray would end a task's process a second after its stage, and the next stage would start another.
_KEEPING_PROCESSES = {"RAY_idle_worker_killing_time_threshold_ms": "3600000"}
_DISK_LIMIT = "RAY_local_fs_capacity_threshold"
# Ray's default of 15 leaves workers a few hundredths of any core that another program wants.
_NICENESS = ray_constants.RAY_WORKER_NICENESS


@contextmanager
def environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Set these variables for the length of a `with` block."""
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)


@contextmanager
def loopback_settings() -> Iterator[dict[str, str]]:
    """Yields the environment in which Ray's own processes stay off the network."""
    with tempfile.TemporaryDirectory(prefix="raymerge-home-") as home:
        # Without this file a head asks the cloud metadata addresses which cloud it is on,
        # even with usage statistics off.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")
        # Ray reads its variable once, at import, which may lie before we are called. In cluster
        # mode it finds its address through a public DNS server, and listens on the result.
        cluster_mode, ray_constants.ENABLE_RAY_CLUSTER = ray_constants.ENABLE_RAY_CLUSTER, False
        try:
            yield {
                "HOME": home,
                "RAY_USAGE_STATS_ENABLED": "0",
                ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0",
                **QUIET_WANDB,
                **_token_location(),
            }
        finally:
            ray_constants.ENABLE_RAY_CLUSTER = cluster_mode


class Room(NamedTuple):
    #: None leaves it to Ray.
    object_store_bytes: int | None = None
    for_idle_processes: bool = True


@contextmanager
def ray_session(address: str | None = None, fit: Callable[[], Room] = Room) -> Iterator[bool]:
    """Use the caller's Ray if it is running, else the cluster that is named, else our own.

    Yields whether it is our own, which no node will ever join. Only for our own is `fit` called.
    """
    embedded = False
    with ExitStack() as stack:
        if not ray.is_initialized():
            # Ray sets RAY_ADDRESS for the programs that `ray job submit` runs.
            address = address or os.environ.get("RAY_ADDRESS")
            if address and address != "local":
                _join(address)
            else:
                room = fit()
                if room.for_idle_processes:
                    stack.enter_context(environment(_KEEPING_PROCESSES))
                _start(stack.enter_context(loopback_settings()), room.object_store_bytes)
                embedded = True
            stack.callback(ray.shutdown)
        try:
            yield embedded
        except RayTaskError as error:
            if isinstance(error.cause, RaymergeError):
                raise error.cause from None
            raise
        except RayError as error:
            raise RaymergeError(
                f"A Ray worker was lost: {str(error).strip().splitlines()[0]} Run the command "
                "again to go on. If memory ran out, lower `resources.workers`."
            ) from error


def keeps_processes() -> bool:
    """Whether a task is likely to get a process that an earlier one has used."""
    return _KEEPING_PROCESSES.items() <= os.environ.items()


def cluster_nodes() -> list[Node]:
    resources = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
    return [
        Node(int(held.get("CPU", 0)), int(held.get("GPU", 0)), int(held.get("memory", 0)), name)
        for name, held in resources.items()
    ]


def _token_location() -> dict[str, str]:
    """Ray's processes and ours have different homes, and must find the same access token."""
    ensure_token_if_auth_enabled()
    token = Path.home() / ".ray" / "auth_token"
    is_used = token.exists() and not {"RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"} & set(os.environ)
    return {"RAY_AUTH_TOKEN_PATH": str(token)} if is_used else {}


def _start(settings: dict[str, str], object_store_bytes: int | None) -> None:
    # The model cache and the user's logins are in the real home.
    worker_environment = {"env_vars": {"HOME": str(Path.home())}}
    # By default Ray neither spills nor restores on a disk that is 95% full, however much is left.
    defaults = {_DISK_LIMIT: "1", _NICENESS: "0"}
    with environment(settings | {key: os.environ.get(key, own) for key, own in defaults.items()}):
        ray.init(
            address="local",
            _node_ip_address=LOOPBACK,
            dashboard_host=LOOPBACK,
            include_dashboard=False,
            object_store_memory=object_store_bytes,
            runtime_env=worker_environment,
            log_to_driver=False,
            logging_level=logging.ERROR,
        )


def _join(address: str) -> None:
    try:
        ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)
    except (ConnectionError, ValueError, RayError) as error:
        raise RaymergeError(
            f"Can't join a Ray cluster at {address}: {error} "
            "Give the head's host:port, or no address to run on this machine."
        ) from None
