"""The rounds and the polish on two workers of a real Ray, against one, and after a loss."""

import os
import re
import signal
import subprocess
import sys
import time
import weakref
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import ray
import torch
from torch import distributed
from torch.distributed.fsdp._fully_shard import _fsdp_param_group

import raymerge
from benchmarks.cluster.nodes import can_hide_folders, wait_for
from benchmarks.cluster.waiting import WaitingWorker, serving
from raymerge.models.memory import FreeMemory
from raymerge.pipeline.polishing import setup
from raymerge.runtime.interfaces import choose_nccl_interface
from raymerge.runtime.losses import LostLayerError
from raymerge.runtime.pool import WorkerPool
from raymerge.training.arrangement import Arrangement, Parallelism
from raymerge.training.distiller import Distiller
from raymerge.training.group import Group, Step
from raymerge.training.parallel import parallel_student
from tests.helpers import (
    CPU,
    ON_CPU,
    arranged_as,
    assert_alike,
    distillation_of,
    on_ray,
    plan_of,
    polish_interrupted_after,
    resident,
    weights_of,
)

# SIOCSIFFLAGS with IFF_UP, as `ip link set lo up` sends.
LOOPBACK_UP = """
import fcntl, socket, struct
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 1))
"""
KEYS = {
    "method": {"name": "two-sided", "rounds": 2, "anchor": {"name": "average", "scale": 1}},
    "polish": {"steps": 6, "keep": "always"},
    "engine": "transformers",
    "precision": "float32",
    "resources.cpus": 1,
}


@dataclass(frozen=True)
class Crowded(Distiller):
    """Its second worker's GPU is full once, after two steps, while the first waits for it."""

    folder: Path = Path()

    def polish(self, model, weights, place, group, *others):
        for step in super().polish(model, weights, place, group, *others):
            yield step
            if group.rank == 1 and step.done == 2 and not (self.folder / "full").exists():
                (self.folder / "full").touch()
                raise torch.OutOfMemoryError


@dataclass(frozen=True)
class Dying(Distiller):
    """Its second worker dies once after each of two steps. Files count that, since actors die."""

    folder: Path = Path()

    def polish(self, model, weights, place, group, *others):
        for step in super().polish(model, weights, place, group, *others):
            yield step
            mark = self.folder / f"died-{step.done}"
            if group.rank == 1 and step.done in (2, 4) and not mark.exists():
                mark.touch()
                os.kill(os.getpid(), signal.SIGKILL)


@dataclass(frozen=True)
class Failing(Distiller):
    """Its second worker raises after a step, while the first waits for it. Each leaves its id."""

    folder: Path = Path()

    def polish(self, model, weights, place, group, *others):
        (self.folder / f"pid-{os.getpid()}").write_text(os.environ["NCCL_SOCKET_IFNAME"])
        # As under NCCL, where leaving a group waits for its other members.
        distributed.destroy_process_group = lambda: time.sleep(10**6)
        for step in super().polish(model, weights, place, group, *others):
            yield step
            if group.rank == 1:
                raise raymerge.RaymergeError("One member has failed.")


class Forgetting(Distiller):
    """Its weights are spoilt after step 18, so an earlier step is its best."""

    def _train(self, student, groups, *others):
        for step in super()._train(student, groups, *others):
            yield step
            for each in groups.values() if step.done == 18 else ():
                each["params"][0].data.mul_(0.5)


class BareWorker(WaitingWorker):
    """Has only what joining a group takes."""

    settings, device = ON_CPU, CPU

    def free(self):
        pass


def merged(job, out, workers, keys=None):
    own = {"resources.workers": workers, "store": out.with_suffix(".store")}
    raymerge.merge(job, out, overrides=KEYS | own | (keys or {}))
    return out


def log_of(run):
    return "".join(path.read_text() for path in run.rglob("*.log"))


@pytest.mark.parametrize(
    ("way", "keys"),
    [
        (Parallelism.REPLICAS, {}),
        (Parallelism.RECOMPUTING, {"method.moments": "compact", "method.rank": 8}),
        (Parallelism.SHARDS, {}),
        (Parallelism.OFFLOADED, {"polish.rank": 4, "method.moments": "compact", "method.rank": 8}),
    ],
)
def test_two_workers_make_the_model_that_one_does(running_ray, generation_job, tmp_path, way, keys):
    alone = merged(generation_job, tmp_path / "one", 1, keys)
    # In batches so small that the two workers have different numbers of them.
    with on_ray(), arranged_as(way, 0.04):
        together = merged(generation_job, tmp_path / "two", 2, keys)
    assert log_of(together).count("A group of 2.") == 2
    assert log_of(together).count(f"The polish has {way.value}, in batches") == 2
    of_rounds = Parallelism.OFFLOADED if way == Parallelism.SHARDS else way
    assert log_of(together).count(f"The rounds have {of_rounds.value}, in batches") == 2
    assert_alike(together, alone, generation_job)


def test_two_workers_polish_classifiers_as_one_does(running_ray, text_job, tmp_path):
    alone = merged(text_job, tmp_path / "one", 1)
    with on_ray():
        assert_alike(merged(text_job, tmp_path / "two", 2), alone, text_job)


@pytest.mark.parametrize("way", [Parallelism.REPLICAS, Parallelism.SHARDS])
def test_two_workers_go_back_to_the_step_that_one_does(
    running_ray, generation_job, tmp_path, monkeypatch, way
):
    monkeypatch.setattr(setup, "Distiller", Forgetting)
    keys = {"polish": {"steps": 20}}
    alone = merged(generation_job, tmp_path / "one", 1, keys)
    with on_ray(), arranged_as(way, 0.04 if way == Parallelism.SHARDS else 1):
        together = merged(generation_job, tmp_path / "two", 2, keys)
    assert "stop_at: 16" in (together / "recipe.yaml").read_text()
    assert_alike(together, alone, generation_job)


def test_workers_whose_vllm_has_run_form_a_group_and_then_score(cluster, generation_job, tmp_path):
    keys = KEYS | {"engine": "vllm", "resources.workers": 2, "search.trials": 2}
    result = raymerge.search(generation_job, tmp_path, overrides=keys)
    assert log_of(tmp_path).count("A group of 2.") == 2
    assert log_of(tmp_path).count("Starting the vllm engine.") == 2
    assert result["scores"]["merged"]["test"]["mean"] > result["scores"]["base"]["test"]["mean"]


def test_the_polish_goes_on_from_its_checkpoint_when_a_worker_dies(
    running_ray, generation_job, tmp_path, monkeypatch
):
    alone = merged(generation_job, tmp_path / "one", 1)
    monkeypatch.setattr(setup, "Distiller", lambda *given: Dying(*given, folder=tmp_path))
    with on_ray():
        killed = merged(generation_job, tmp_path / "two", 2, {"resources.checkpoint_every": 1e-9})
    assert re.findall(r"goes on from step (\d+)", log_of(killed)) == ["2", "4"]
    assert_alike(killed, alone, generation_job)


def test_a_group_goes_on_from_its_checkpoint_when_one_gpu_is_full(
    running_ray, generation_job, tmp_path, monkeypatch
):
    alone = merged(generation_job, tmp_path / "one", 1)
    monkeypatch.setattr(setup, "Distiller", lambda *given: Crowded(*given, folder=tmp_path))
    with on_ray():
        full = merged(generation_job, tmp_path / "two", 2, {"resources.checkpoint_every": 1e-9})
    assert log_of(full).count("The GPU ran out of memory.") == 1
    assert re.findall(r"goes on from step (\d+)", log_of(full)) == ["2"]
    assert_alike(full, alone, generation_job)


def test_one_members_error_ends_the_run_and_every_member(
    cluster, generation_job, tmp_path, monkeypatch
):
    monkeypatch.setattr(setup, "Distiller", lambda *given: Failing(*given, folder=tmp_path))
    # So that it isn't the end of the run that ends them.
    monkeypatch.setattr(WorkerPool, "close", lambda pool: None)
    with pytest.raises(raymerge.RaymergeError, match="One member has failed"):
        merged(generation_job, tmp_path / "two", 2, {"method": "bmm"})
    marks = {int(path.name[4:]): path.read_text() for path in tmp_path.glob("pid-*")}
    assert list(marks.values()) == ["lo", "lo"]
    wait_for(lambda: not any(map(psutil.pid_exists, marks)), "The members' end", 60)


def test_a_layer_that_a_group_finds_lost_is_made_again_by_a_new_member(cluster, tmp_path):
    def make(worker, layer):
        return os.getpid()

    def begin():
        lost = executor._layers[0].reference.hex() if not begun else None
        begun.append(True)

        def work(worker, group):
            if lost:
                raise LostLayerError(lost)
            yield Step(os.getpid())

        return work

    begun = []
    with serving(BareWorker(0), 1, tmp_path) as executor:
        executor.share_layers(make, ["layer"])
        first_maker = ray.get(executor._layers[0].reference)
        (step,) = executor.in_group(begin, 1)
        assert ray.get(executor._layers[0].reference) == step.done != first_maker


def test_nccl_gets_the_nodes_interface_unless_the_user_has_named_one(monkeypatch):
    held = {"lo": "127.0.0.1", "eth1": "192.0.2.7"}
    found = {name: [SimpleNamespace(address=address)] for name, address in held.items()}
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: found)
    for given, expected in (("", "eth1"), ("ib0", "ib0")):
        monkeypatch.setenv("NCCL_SOCKET_IFNAME", given)
        choose_nccl_interface("192.0.2.7")
        assert os.environ["NCCL_SOCKET_IFNAME"] == expected


def test_a_sharded_backward_pass_holds_one_layers_whole_gradient_at_a_time(
    generation_job, tmp_path, monkeypatch
):
    plan = plan_of(generation_job, {"method": "two-sided", "engine": "transformers"})
    data, whole_gradients, held = distillation_of(plan), [], []
    reduce = _fsdp_param_group.foreach_reduce

    def watched(*given):
        held.append(sum(each() is not None for each in whole_gradients))
        whole_gradients.append(weakref.ref((results := reduce(*given))[0]))
        return results

    monkeypatch.setattr(_fsdp_param_group, "foreach_reduce", watched)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = distributed.FileStore(str(tmp_path / "rendezvous"), 1)
    distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        group = Group(FreeMemory(None, 0))
        sharded = Arrangement(Parallelism.SHARDS)
        with parallel_student(data, resident(plan), sharded, group, trains=True) as student:
            student.load_checkpoint(plan.base)
            student.backbone.requires_grad_()
            ((logits, _),) = data.teacher_outputs(0).batches(student, [0, 1])
            logits.sum().backward()
    finally:
        distributed.destroy_process_group()
    assert plan.layout.depth > 1
    assert held == [0] * plan.layout.depth


@pytest.mark.parametrize("keys", [{}, {"polish.rank": 4}, {"method": "bmm"}])
def test_a_polish_that_was_stopped_ends_in_the_same_bits(generation_job, tmp_path, keys):
    keys = keys | {"resources.checkpoint_every": 1e-9}
    whole = merged(generation_job, tmp_path / "whole", 1, keys)
    with polish_interrupted_after(3):
        merged(generation_job, tmp_path / "cut", 1, keys)
    resumed = merged(generation_job, tmp_path / "cut", 1, keys)
    torch.testing.assert_close(weights_of(resumed), weights_of(whole), rtol=0, atol=0)
    assert not list(tmp_path.glob("cut.store/*/polish-checkpoints/*/*"))


@pytest.mark.parametrize("room", [0, 3e5])
def test_rounds_that_lack_memory_give_the_same_bits(generation_job, tmp_path, monkeypatch, room):
    keys = {"polish": False}
    roomy = merged(generation_job, tmp_path / "roomy", 1, keys)
    monkeypatch.setattr(FreeMemory, "less", lambda self, *taken: FreeMemory(None, room))
    # Smaller batches would round otherwise, so only the caches are short of room.
    with arranged_as(Parallelism.REPLICAS):
        tight = merged(generation_job, tmp_path / "tight", 1, keys)
    torch.testing.assert_close(weights_of(tight), weights_of(roomy), rtol=0, atol=0)


def test_a_group_meets_at_an_address_and_listens_on_no_other():
    """In a network namespace with only loopback, since torch's store asks the DNS for names."""
    program = """
import os, psutil, torch
from raymerge.runtime.process_group import Membership, joined, open_rendezvous
connections = lambda: psutil.Process().net_connections()
rendezvous = open_rendezvous("127.0.0.1")
rank = int(os.fork() == 0)
with joined(Membership(rank, 2, rendezvous, "127.0.0.1", 0, 2), torch.device("cpu")):
    torch.distributed.all_reduce(total := torch.tensor(rank + 1))
    bound = {each.laddr.ip.removeprefix("::ffff:") for each in connections()}
    torch.distributed.barrier()
if not rank:
    print(int(total), *bound)
"""
    if not can_hide_folders():
        pytest.skip("needs `unshare`")
    command = ["unshare", "-rn", sys.executable, "-c", LOOPBACK_UP + program]
    finished = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert finished.stdout.split() == ["3", "127.0.0.1"], finished.stderr
