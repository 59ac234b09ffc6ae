"""A Ray cluster of `ray start` nodes on loopback, whose workers don't see the driver's files."""

import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self, TypeVar

import psutil
import requests

LOOPBACK = "127.0.0.1"
_RAY = str(Path(sys.executable).with_name("ray"))
# `ray start` takes the setting that keeps Ray on loopback to mean that no worker may join. Here
# the command's own check sees it on, and all that looks up an address still sees it off.
_RAY_ON_LOOPBACK = (
    "from types import SimpleNamespace; from ray.scripts import scripts; "
    "settings = vars(scripts.ray_constants) | {'ENABLE_RAY_CLUSTER': True}; "
    "scripts.ray_constants = SimpleNamespace(**settings); scripts.main()"
)
_LAUNCHER_STEPS = (
    "initialization",
    "setup",
    "head_setup",
    "worker_setup",
    "head_start_ray",
    "worker_start_ray",
)
_RUNTIME_ENV = Path(__file__).parents[2] / "deploy" / "runtime-env.yaml"
_FAKE_HEAD = "f" * 51 + "00000"
# Each folder gets an empty one mounted over it, and then the command runs.
_HIDE = 'while [ "$1" != -- ]; do mount -t tmpfs hidden "$1" || exit; shift; done; shift; exec "$@"'
_IN_A_NAMESPACE = ["unshare", "--map-root-user", "--mount", "sh", "-c", _HIDE, "sh"]

Found = TypeVar("Found")


def can_hide_folders() -> bool:
    command = [*_IN_A_NAMESPACE, tempfile.gettempdir(), "--", "true"]
    return bool(shutil.which("unshare")) and subprocess.run(command).returncode == 0


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        return int(probe.getsockname()[1])


def wait_for(look: Callable[[], Found | None], what: str, seconds: float = 900) -> Found:
    deadline = time.monotonic() + seconds
    while not (found := look()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"{what} didn't happen in {seconds} s")
        time.sleep(0.5)
    return found


def family_of(process: psutil.Process) -> list[psutil.Process]:
    with suppress(psutil.NoSuchProcess):
        return [process, *process.children(recursive=True)]
    return []


def kill_family(process: psutil.Process) -> None:
    """As a machine that loses its power: none of them gets to say goodbye."""
    family = family_of(process)
    for end in (psutil.Process.suspend, psutil.Process.kill):
        for member in family:
            with suppress(psutil.NoSuchProcess):
                end(member)
    psutil.wait_procs(family[:1], timeout=30)


class Cluster:
    """The head has no CPUs for work. Each node has a cache of its own, which is lost with it."""

    def __init__(self, variables: Mapping[str, str], hidden: Sequence[Path]) -> None:
        # Not under a test's folder, whose path is too long for Ray's sockets.
        self.folder = Path(tempfile.mkdtemp(prefix="rm-"))
        self.token, self._hidden = secrets.token_hex(32), list(hidden)
        self.head: psutil.Process | None = None
        self.workers: list[psutil.Process] = []
        self._variables, self._started = dict(variables), 0
        self._head_cache, self.address, self.url = self.folder, "", ""
        # Without this file, a head asks the cloud metadata addresses which cloud it is on.
        (self.folder / "ray_bootstrap_config.yaml").write_text("{}\n")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill_all()
        shutil.rmtree(self.folder, ignore_errors=True)

    def start_head(self, *flags: str, autoscaled: int = 0, **variables: str) -> None:
        """With `autoscaled`, Ray's test provider adds up to that many nodes of one CPU."""
        port, dashboard = free_port(), free_port()
        self.address, self.url = f"{LOOPBACK}:{port}", f"http://{LOOPBACK}:{dashboard}"
        found = ["--head", f"--port={port}", f"--dashboard-port={dashboard}", "--num-cpus=0"]
        found += [f"--dashboard-host={LOOPBACK}", f"--ray-client-server-port={free_port()}"]
        found += [f"--temp-dir={self.folder / 'ray'}", "--disable-usage-stats"]
        if autoscaled:
            found.append(f"--autoscaling-config={self._autoscaling_config(autoscaled)}")
            variables |= {"RAY_FAKE_CLUSTER": "1", "AUTOSCALER_UPDATE_INTERVAL_S": "1"}
            variables |= {"RAY_CLOUD_INSTANCE_ID": _FAKE_HEAD, "RAY_enable_autoscaler_v2": "1"}
            variables |= {"RAY_OVERRIDE_NODE_ID_FOR_TESTING": _FAKE_HEAD}
        self._head_cache = self.next_cache()
        self.head = self._start([], [*found, *flags], variables)

    def add_worker(self, cpus: int = 1, *flags: str, **variables: str) -> psutil.Process:
        working_directories = self.folder / "ray" / "session_latest" / "runtime_resources"
        hidden = map(str, [*self._hidden, self._head_cache, working_directories])
        found = [f"--address={self.address}", f"--num-cpus={cpus}", *flags]
        self.workers.append(self._start([*_IN_A_NAMESPACE, *hidden, "--"], found, variables))
        return self.workers[-1]

    def kill_worker(self, worker: psutil.Process) -> None:
        kill_family(worker)
        self.workers.remove(worker)

    def kill_all(self) -> None:
        for node in filter(None, [self.head, *self.workers]):
            kill_family(node)
        self.head, self.workers = None, []

    def processes(self, title: str = "") -> list[psutil.Process]:
        """Of all nodes, those whose command line has `title`."""
        found = []
        for node in filter(None, [self.head, *self.workers]):
            for member in family_of(node):
                with suppress(psutil.Error):
                    found += [member] if title in " ".join(member.cmdline()) else []
        return found

    def submit(self, working_directory: Path | None, *command: str) -> str:
        """By `ray job submit`, as the manual gives it. Gives the job's id."""
        job = f"job-{secrets.token_hex(4)}"
        flags = ["--no-wait", f"--submission-id={job}", f"--address={self.url}"]
        flags += [f"--runtime-env={_RUNTIME_ENV}"] if working_directory else []
        done = subprocess.run(
            [_RAY, "job", "submit", *flags, "--", *command],
            cwd=working_directory,
            env=self.environment(),
            capture_output=True,
            text=True,
        )
        if done.returncode:
            raise RuntimeError(done.stdout + done.stderr)
        return job

    def status(self, job: str) -> str | None:
        """None while it is pending or running."""
        status = str(self.ask(f"jobs/{job}")["status"])
        return None if status in ("PENDING", "RUNNING") else status

    def log(self, job: str) -> str:
        return str(self.ask(f"jobs/{job}/logs")["logs"])

    def ask(self, route: str) -> Any:
        with requests.Session() as session:
            session.trust_env = False
            headers = {"Authorization": f"Bearer {self.token}"}
            return session.get(f"{self.url}/api/{route}", headers=headers, timeout=60).json()

    def next_cache(self) -> Path:
        return self.folder / f"cache-{self._started}"

    def environment(self) -> dict[str, str]:
        inherited = {k: each for k, each in os.environ.items() if not k.startswith(("RAY", "AWS"))}
        return inherited | {
            "HOME": str(self.folder),
            "HF_HOME": os.environ.get("HF_HOME") or str(Path.home() / ".cache" / "huggingface"),
            "XDG_CACHE_HOME": str(self._head_cache),
            "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
            "PYTHONUNBUFFERED": "1",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": self.token,
            "RAY_local_fs_capacity_threshold": "1",
            "RAY_worker_niceness": "0",
            "RAY_health_check_initial_delay_ms": "1000",
            "RAY_health_check_period_ms": "1000",
            # A tiny model's layers would otherwise travel in messages, and never be lost.
            "RAY_max_direct_call_object_size": "4096",
            **self._variables,
        }

    def _start(
        self, prefix: list[str], flags: list[str], variables: Mapping[str, str]
    ) -> psutil.Process:
        cache, log = self.next_cache(), self.folder / f"node-{self._started}.log"
        self._started += 1
        cache.mkdir()
        command = [*prefix, sys.executable, "-c", _RAY_ON_LOOPBACK, "start", "--block"]
        command += [f"--node-ip-address={LOOPBACK}"]
        command += ["--object-store-memory=1500000000", "--dashboard-agent-listen-port=0"]
        command += ["--min-worker-port=0", "--max-worker-port=0", *flags]
        environment = self.environment() | {"XDG_CACHE_HOME": str(cache), **variables}
        with log.open("w") as file:
            node = psutil.Popen(command, env=environment, stdout=file, stderr=file, cwd=self.folder)
        wait_for(lambda: node.poll() is not None or "--block" in log.read_text(), "A node's start")
        if node.poll() is not None:
            raise RuntimeError(log.read_text())
        return node

    def _autoscaling_config(self, maximum: int) -> Path:
        # As an external one, since Ray's wheel lacks the defaults that go with its own name.
        provider = {
            "type": "external",
            "module": "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider",
            "gcs_address": self.address,
            "launch_multiple": True,
            "use_node_id_as_ip": True,
            "disable_node_updaters": True,
            "disable_launch_config_check": True,
        }
        worker = {
            "resources": {"CPU": 1, "object_store_memory": 200_000_000},
            "max_workers": maximum,
        }
        config = {
            "cluster_name": "test",
            "provider": provider,
            "auth": {},
            "max_workers": maximum,
            "idle_timeout_minutes": 0.1,
            "head_node_type": "ray.head.default",
            "available_node_types": {
                "ray.head.default": {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
                "worker": worker | {"node_config": {}, "min_workers": 0},
            },
            "file_mounts": {},
            "cluster_synced_files": [],
            **{f"{launcher_step}_commands": [] for launcher_step in _LAUNCHER_STEPS},
        }
        path = self.folder / "autoscaling.yaml"
        path.write_text(json.dumps(config))
        return path
