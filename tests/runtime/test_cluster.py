"""Searches submitted to `ray start` nodes, which share no disk with the driver."""

import ipaddress
import shutil
from contextlib import suppress

import psutil
import pytest
import yaml

from benchmarks.cluster import audit
from benchmarks.cluster.elastic import search_while_nodes_change
from benchmarks.cluster.faults import FaultRun
from benchmarks.cluster.nodes import Cluster, can_hide_folders, wait_for
from raymerge.storage.paths import read_bytes

pytestmark = pytest.mark.skipif(not can_hide_folders(), reason="needs a mount namespace")


def outside_addresses(cluster):
    found = set()
    for process in cluster.processes():
        with suppress(psutil.Error):
            ends = (end for each in process.net_connections() for end in (each.laddr, each.raddr))
            found |= {ipaddress.ip_address(end.ip) for end in ends if end}
    assert found
    return {ip for ip in found if not (getattr(ip, "ipv4_mapped", None) or ip).is_loopback}


def test_a_search_survives_the_loss_of_an_actor_a_node_and_the_driver(s3, bucket, text_job):
    with Cluster(s3, [text_job.parent]) as cluster:
        run = FaultRun(cluster, text_job, bucket, trials=30, seed=0)
        run.run(["statistics", "rounds", "trials"], ["actor", "node", "SIGKILL"])
        assert outside_addresses(cluster) == set()
    recipe = yaml.safe_load(read_bytes(bucket / "recipe.yaml"))
    assert recipe["base"] == {"checkpoint": "./base"}
    assert recipe["tasks"][0]["test"] == "./low/test.jsonl"
    assert not {".lock", "journal.jsonl.parts"} & {key.split("/")[0] for key in bucket.listing()}


@pytest.mark.long
def test_a_lost_nodes_layers_come_back_with_the_store_on_the_drivers_disk(text_job, tmp_path):
    with Cluster({}, [text_job.parent, tmp_path]) as cluster:
        cluster.start_head()
        flags = ["--set=method.anchor.scale=1", f"--set=store={tmp_path / 'store'}"]
        search_while_nodes_change(
            cluster, text_job, tmp_path / "run", 40, flags, adds_a_third=False
        )
        audit.require_true_scores(cluster, text_job, tmp_path / "run", flags)
        base = (text_job.parent / "base" / "model.safetensors").read_bytes()
        for node in ("cache-1", "cache-2"):
            copies = (cluster.folder / node).glob("raymerge/copies/inputs/*/model.safetensors")
            assert [copy.read_bytes() for copy in copies].count(base) == 1
    assert len(list(tmp_path.glob("store/v1/grams/*"))) == 3


@pytest.mark.long
def test_vllm_and_a_hub_model_reach_a_node_that_the_hub_refuses(generation_job, tmp_path):
    """As it refuses a gated model to a node with no login. The base lies as in the hub's cache."""
    folder = shutil.copytree(generation_job.parent, tmp_path / "suite")
    repository, commit = tmp_path / "hub" / "models--someone--gated", "0123456789" * 4
    shutil.move(folder / "base", repository / "snapshots" / commit)
    hub = {"HF_HUB_CACHE": str(repository.parent), "HF_HUB_OFFLINE": "1"}
    base = f"--set=base={{checkpoint: someone/gated, revision: '{commit}'}}"
    with Cluster(hub, [tmp_path]) as cluster:
        cluster.start_head()
        cluster.add_worker(2)
        command = ["raymerge", "search", "job.yaml", "--smoke", "--set=method=two-sided", base]
        refused = cluster.submit(folder, *command, "--out=run")
        wait_for(lambda: cluster.status(refused), "The refusal")
        assert "which Ray deletes" in cluster.log(refused)
        audit.require_success(cluster, cluster.submit(folder, *command, f"--out={tmp_path}/run"))
    result = audit.result_of(tmp_path / "run" / "smoke")
    assert (result["engine"], result["search"]["statuses"].get("failed")) == ("vllm", None)
    assert result["scores"]["experts"]["test"]["mean"] > 0.8


@pytest.mark.long
def test_the_autoscaler_adds_the_allowed_workers_and_drops_them_when_the_driver_dies(
    text_job, tmp_path
):
    def nodes():
        listed = cluster.ask("v0/nodes")["data"]["result"]["result"]
        return sum(node["state"] == "ALIVE" for node in listed) - 1

    def search(workers):
        flags = [f"--set=resources.workers={workers}", "--set=search.trials=5000"]
        return cluster.submit(None, "raymerge", "search", str(text_job), f"--out={out}", *flags)

    def engines(job):
        assert not cluster.status(job), cluster.log(job)
        return {each["engine_id"] for each in audit.records_of(out) if each["event"] == "rung"}

    def kill_driver(job):
        for driver in cluster.processes("/raymerge search"):
            driver.kill()
        wait_for(lambda: cluster.status(job), "The driver's end")

    out = tmp_path / "run"
    with Cluster({}, []) as cluster:
        cluster.start_head(autoscaled=3)
        job = search(workers=1)
        wait_for(lambda: engines(job), "The first result")
        kill_driver(job)
        wait_for(lambda: nodes() == 0, "The end of idle nodes", 300)
        # All else is in the store now, and no earlier stage has work for three.
        job = search(workers=3)
        wait_for(lambda: len(engines(job)) >= 4, "Results from three more workers")
        assert nodes() == 3
        assert outside_addresses(cluster) == set()
        kill_driver(job)
        wait_for(lambda: nodes() == 0, "The end of the request", 300)


@pytest.mark.long
def test_nodes_that_the_polish_cannot_use_go_back_to_the_autoscaler(text_job, tmp_path):
    """A polish of whole weights stays on one node, and here each node has one worker."""

    def nodes():
        assert not cluster.status(job), cluster.log(job)
        listed = cluster.ask("v0/nodes")["data"]["result"]["result"]
        return sum(node["state"] == "ALIVE" for node in listed) - 1

    keys = ["method={rounds: 2, anchor: average}", "polish={steps: 100000}"]
    keys += ["resources={workers: 2, checkpoint_every: 1}"]
    command = ["raymerge", "merge", str(text_job), f"--out={tmp_path / 'run'}"]
    with Cluster({}, []) as cluster:
        cluster.start_head(autoscaled=2)
        job = cluster.submit(None, *command, *(f"--set={key}" for key in keys))
        wait_for(lambda: nodes() == 2, "Both nodes")
        wait_for(lambda: nodes() and "given back" in cluster.log(job), "The giving back")
        wait_for(lambda: nodes() == 1, "The end of the idle node", 300)
        steps = cluster.log(job).count("Polish: ")
        wait_for(lambda: nodes() and cluster.log(job).count("Polish: ") > steps, "More steps")
