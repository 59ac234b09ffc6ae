"""Starting Ray on loopback, or joining a cluster."""

import logging
import os
import signal
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from unittest import mock

import psutil
import ray
from ray._private import ray_constants
from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled
from ray.exceptions import RayError, RayTaskError

from raymerge.config.environment import environment
from raymerge.errors import RaymergeError
from raymerge.models.device import gpus_have_bfloat16
from raymerge.runtime.machine import usable_cpus
from raymerge.runtime.sizing import Node

LOOPBACK = "127.0.0.1"
QUIET_WANDB = {"WANDB_ERROR_REPORTING": "false"}
_DISK_LIMIT = "RAY_local_fs_capacity_threshold"
# Ray's default of 15 leaves workers a few hundredths of any core that another program wants.
_NICENESS = ray_constants.RAY_WORKER_NICENESS
# The clouds' GPUs from before Ampere, as Ray names them.
_OLD_GPUS = {f"accelerator_type:{name}" for name in ("T4", "T4G", "V100", "V100S", "P100", "P4")}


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


@contextmanager
def ray_session(
    address: str | None = None, object_store_bytes: Callable[[], int | None] = lambda: None
) -> Iterator[bool]:
    """Use the caller's Ray if it is running, else the cluster that is named, else our own.

    Yields whether it is our own, which no node will ever join. Only that one is given a size.
    """
    is_embedded = False
    with ExitStack() as stack:
        if not ray.is_initialized():
            stack.enter_context(_keeping_sigterm_handler())
            if address and address != "local":
                start = partial(_join, address)
            else:
                size, is_embedded = object_store_bytes(), True
                start = partial(_start, stack.enter_context(loopback_settings()), size)
            # Before the start, which a signal may cut short with some of Ray's processes running.
            stack.callback(ray.shutdown)
            start()
        with explaining_ray_errors():
            yield is_embedded


@contextmanager
def _keeping_sigterm_handler() -> Iterator[None]:
    """Keep Ray from replacing a program's own SIGTERM handler with a native stack dump."""
    if not callable(signal.getsignal(signal.SIGTERM)):
        yield
        return
    with (
        mock.patch.object(ray._private.utils, "set_sigterm_handler", lambda _: None),
        mock.patch.object(ray_constants, "RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True),
    ):
        yield


@contextmanager
def explaining_ray_errors() -> Iterator[None]:
    try:
        yield
    except RayTaskError as error:
        if isinstance(error.cause, RaymergeError):
            raise error.cause from None
        raise
    except RayError as error:
        raise RaymergeError(
            f"A Ray worker was lost: {str(error).strip().splitlines()[0]} Run the command "
            "again to go on. If memory ran out, lower `resources.workers`."
        ) from error


def cluster_nodes() -> list[Node]:
    resources = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
    here = ray.get_runtime_context().get_node_id()
    return [
        Node(
            int(held.get("CPU", 0)),
            int(held.get("GPU", 0)),
            int(held.get("memory", 0)),
            name,
            gpus_have_bfloat16() if name == here else _OLD_GPUS.isdisjoint(held),
            int(held.get("object_store_memory", 0)),
        )
        for name, held in resources.items()
    ]


def _token_location() -> dict[str, str]:
    """Return the variables that lead Ray's processes, whose home differs, to our access token."""
    ensure_token_if_auth_enabled()
    token = Path.home() / ".ray" / "auth_token"
    is_used = token.exists() and not {"RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"} & set(os.environ)
    return {"RAY_AUTH_TOKEN_PATH": str(token)} if is_used else {}


@contextmanager
def _ending_new_processes_on_failure() -> Iterator[None]:
    """Kill what the block has started if it is cut short.

    Ray would end only the raylet, whose agents outlive it until they have begun to watch it.
    """
    earlier = set(psutil.Process().children())
    try:
        yield
    except BaseException:
        for child in set(psutil.Process().children()) - earlier:
            with suppress(psutil.NoSuchProcess):
                # So that it starts no more.
                child.suspend()
                for process in (*child.children(recursive=True), child):
                    with suppress(psutil.NoSuchProcess):
                        process.kill()
        raise


def _start(settings: dict[str, str], object_store_bytes: int | None) -> None:
    # The model cache and the user's logins are in the real home.
    worker_environment = {"env_vars": {"HOME": str(Path.home())}}
    # By default Ray neither spills nor restores on a disk that is 95% full, however much is left.
    defaults = {_DISK_LIMIT: "1", _NICENESS: "0"}
    settings = settings | {key: os.environ.get(key, value) for key, value in defaults.items()}
    with environment(settings), _ending_new_processes_on_failure():
        ray.init(
            address="local",
            _node_ip_address=LOOPBACK,
            dashboard_host=LOOPBACK,
            include_dashboard=False,
            num_cpus=usable_cpus(),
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
