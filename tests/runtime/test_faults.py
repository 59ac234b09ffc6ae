"""Trials that misbehave, a full disk, and the limit on GPU-hours, on real Ray."""

import json
import math
import os
import signal
import subprocess
import sys
import uuid
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import ray

import raymerge
from benchmarks.cluster import audit
from benchmarks.cluster.nodes import can_hide_folders
from benchmarks.cluster.waiting import WaitingWorker, serving, waiting_problem
from raymerge.evaluation.row_metrics import RowMetrics
from raymerge.pipeline import setting_up
from raymerge.runtime.budget import Budget
from raymerge.runtime.executor import Executor
from raymerge.runtime.tune.trials import run_trials
from raymerge.runtime.worker import Work
from raymerge.searching.dispatcher import TrialBudget
from raymerge.searching.journal import Journal, Trial
from raymerge.searching.rung_timeout import RungTimeout
from raymerge.tasks.example import Prediction
from tests.helpers import on_ray


@dataclass
class Misbehaving(WaitingWorker):
    """Takes each rung's fault from a script. A file counts the rungs, since actors die."""

    script: tuple = ()
    log: Path = Path()

    def score(self, request):
        with self.log.open("a") as file:
            file.write(f"{sum(map(len, request.asked.rows.values()))}\n")
        fault = dict(enumerate(self.script, 1)).get(len(self.log.read_text().split()))
        if fault == "memory":
            raise MemoryError("no room, for hf_" + "a" * 34)
        if fault in ("die", "hang"):
            os.kill(os.getpid(), signal.SIGKILL if fault == "die" else signal.SIGSTOP)
        outcome = super().score(request)
        if fault == "nan":
            outcome.predictions["task-0"][0] = Prediction("True", [math.nan])
        return outcome


def search_with(script, folder, trials, **search):
    worker = Misbehaving(0, script=tuple(script), log=folder / "rungs")
    problem = waiting_problem(tasks=1, rows=16, first_rung=4, **search)
    journal = Journal(folder / "journal.jsonl")
    with serving(worker, 1, folder) as executor:
        run_trials(
            problem, executor, journal, TrialBudget(trials, None), lambda _: None, lambda: None
        )
    return journal


def test_trials_that_hang_run_out_of_memory_or_give_nan_are_recorded(cluster, tmp_path):
    journal = search_with([None, None, "nan", "memory", "hang"], tmp_path, 7, rung_timeout=15)
    first, nan, memory, hang, *rest = journal.trials.values()
    assert "are NaN" in nan.error
    assert memory.error == "MemoryError: no room, for hf_…"
    assert "no result in 15 s" in hang.error
    assert {trial.status for trial in (first, *rest)} <= {"completed", "stopped"}
    assert len(rest) == 3


def test_a_lost_worker_costs_only_its_rung_until_the_trial_has_killed_four(cluster, tmp_path):
    journal = search_with([None, "die", None, *["die"] * 4], tmp_path, 3)
    assert (tmp_path / "rungs").read_text().split()[:8] == ["4", "12", "12", *["4"] * 5]
    assert [len(rung.row_scores["task-0"]) for rung in journal.trials[0].rungs] == [4, 12]
    assert journal.trials[1].error.startswith("4 workers died")
    assert journal.trials[2].status != "failed"
    assert audit.count_of("suggested", tmp_path) == 3


def test_a_search_cut_after_any_record_makes_the_same_decisions(running_ray, tmp_path):
    """The first trials are Sobol points, so a resumed search must repeat them exactly."""

    def outcomes(journal):
        return [(trial.point, trial.status, trial.rungs) for trial in journal.trials.values()]

    with on_ray():
        expected = outcomes(search_with([], tmp_path, 7))
    lines = (tmp_path / "journal.jsonl").read_text().splitlines(keepends=True)
    stop = next(number for number, line in enumerate(lines) if '"stopped"' in line)
    # Between two rungs of a trial, and between ASHA's verdict and the record of it.
    for kept in (2, stop):
        (folder := tmp_path / str(kept)).mkdir()
        (folder / "journal.jsonl").write_text("".join(lines[:kept]))
        # Tune's loop and this process's make the same decisions too.
        with on_ray() if kept == stop else nullcontext():
            assert outcomes(search_with([], folder, 7)) == expected
        unscored = sum('"rung"' in line for line in lines[kept:])
        assert len((folder / "rungs").read_text().split()) == unscored


def test_a_pool_repeats_a_lost_call_but_not_for_ever(cluster, tmp_path):
    def mortal(worker, item):
        name, lives = item
        if len(list(tmp_path.glob(f"{name}-*"))) < lives:
            (tmp_path / f"{name}-{os.getpid()}").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return name

    with serving(WaitingWorker(0), 1, tmp_path) as executor:
        found = executor.map(mortal, [("a", 0), ("b", 1), ("c", 0)], Work.MODEL)
        assert sorted(found) == [(0, "a"), (1, "b"), (2, "c")]
        with pytest.raises(ray.exceptions.RayActorError):
            list(executor.map(mortal, [("d", 99)], Work.MODEL))
    assert len(list(tmp_path.glob("d-*"))) == 4


def test_a_lost_layer_is_made_again_and_a_lost_long_call_starts_again(cluster, tmp_path):
    def make(worker, layer):
        (tmp_path / f"made-{uuid.uuid4()}").touch()
        # Too large for Ray to keep with the driver.
        return np.full(200_000, layer, "int8")

    def steps(worker, _):
        yield "first"
        if not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        yield str([int(layer.max()) for layer in worker.layers])

    with serving(WaitingWorker(0), 1, tmp_path) as executor:
        executor.share_layers(make, [1, 2])
        # One node can't lose an object, so this stands for it. test_cluster.py loses a node's.
        executor._layers[1].reference = ray.remote(max_retries=0, num_cpus=0)(
            lambda: os._exit(1)
        ).remote()
        assert list(executor.stream(steps, [None])) == ["first"] * 3 + ["[1, 2]"]
    assert len(list(tmp_path.glob("made-*"))) == 4


def test_patience_follows_the_slowest_rung_and_its_rows():
    timeout = RungTimeout(None, [10, 30, 120], [Trial(0, {}, "completed", [RowMetrics({})] * 3)])
    assert timeout.limit(0) == 6 * 3600
    timeout.note(0, 100)
    assert [timeout.limit(rung) for rung in range(3)] == [1200, 3000, 12000]
    assert RungTimeout(5, [10], []).limit(0) == 5


def test_the_bill_follows_the_gpus_and_adds_up_over_starts(tmp_path):
    now, gpus, file = [0.0], [2], tmp_path / "bill.json"

    def start():
        return Budget(file, 10, lambda: gpus[0], now[0], lambda: now[0])

    bill = start()
    now[0], gpus[0] = 3600, 4
    bill.update()
    now[0] = 7200
    bill.update()
    assert (bill.hours, bill.seconds_left) == (6, 3.5 * 3600 / 4)
    now[0] = 99_000
    bill = start()
    now[0] += 3600
    with pytest.raises(raymerge.RaymergeError, match="its 10 GPU-hours"):
        bill.update()
    file.write_text('{"format": 2}')
    with pytest.raises(raymerge.RaymergeError, match="Upgrade"):
        start()


def test_gpu_hours_end_the_trials_then_the_polish_then_the_run(text_job, tmp_path, monkeypatch):
    """One imagined GPU, on a clock that moves an hour with each trial that ends."""

    def hours():
        return 3600 * audit.count_of("ended", tmp_path)

    def search(limit):
        keys = {"search.trials": 99, "polish.steps": 4, "method.anchor.scale": 1}
        keys |= {"resources.gpu_hours": limit, "resources.workers": 1, "precision": "auto"}
        # The later starts are on other hardware, and must keep what `auto` chose.
        monkeypatch.setattr("raymerge.evaluation.engines.cpu_has_bfloat16", lambda: limit > 1)
        return raymerge.search(text_job, tmp_path, overrides=keys)

    monkeypatch.setattr(Executor, "gpus", lambda _: 1)
    monkeypatch.setattr(
        setting_up, "Budget", lambda *given, **keys: Budget(*given[:3], hours(), hours, **keys)
    )
    with pytest.raises(raymerge.RaymergeError, match="its 1 GPU-hours"):
        search(1)
    assert not (tmp_path / "model").exists()
    tight = search(2.1)
    assert (tight["search"]["trials"], tight["gpu_hours"], "polish" in tight) == (2, 2, False)
    ample = search(6)
    assert (ample["search"]["trials"], ample["gpu_hours"], "polish" in ample) == (5, 5, True)
    assert ample["precision"] == "float32"


def test_smoke_takes_every_stage_afresh_and_leaves_the_real_run_alone(text_job, tmp_path):
    overrides = {"method": "two-sided", "store": str(tmp_path / "store"), "resources.workers": 1}
    for seed in (0, 1):
        keys = overrides | {"search.seed": seed}
        result = raymerge.search(text_job, tmp_path / "run", overrides=keys, smoke=True)
        assert {"Anchor", "Round 2 of 2", "Trials", "Polish", "Export"} <= result["seconds"].keys()
        assert (result["search"]["trials"], result["smoke"]) == (2, True)
        assert set(result["scores"]["merged"]["test"]["rows"].values()) == {16}
    assert os.listdir(tmp_path / "run") == ["smoke"]
    assert not list((tmp_path / "store").rglob("*.safetensors"))


@pytest.mark.skipif(not can_hide_folders(), reason="needs a mount namespace")
def test_a_full_disk_leaves_no_model_and_the_run_goes_on(cluster, text_job, tmp_path):
    """The first disk fills during the trials, and the second during the export."""
    (disk := tmp_path / "disk").mkdir()
    script = """
        mount -t tmpfs -o size=16k small "$0" || exit
        for size in 16k 96k 9m; do
            mount -o remount,size=$size "$0"
            "$@" 2>&1 | grep -E '^error:|^Model:|Traceback'; ls -A "$0" | grep model; echo
        done
    """
    command = [sys.executable, "-m", "raymerge", "search", str(text_job), f"--out={disk}"]
    command += ["--set=method.anchor.scale=1", "--set=resources.workers=1"]
    environment = os.environ | {
        "RAY_ADDRESS": ray.get_runtime_context().gcs_address,
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }
    inside = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, str(disk)]
    done = subprocess.run([*inside, *command], env=environment, capture_output=True, text=True)
    in_trials, in_export, with_room = done.stdout.strip().split("\n\n")
    full = "its disk is full. Free some of it, and run the command again to go on."
    assert in_trials in [
        f"error: {disk / name}: {full}" for name in ("journal.jsonl", "trials.csv")
    ]
    assert in_export == f"error: {disk / 'model'}: {full}"
    assert with_room == f"Model: {disk / 'model'}\nmodel"


def test_a_last_record_that_was_torn_in_the_middle_is_dropped(tmp_path):
    whole = json.dumps({"event": "tested"}) + "\n"
    (tmp_path / "journal.jsonl").write_text(whole + "\0" * 8 + whole[8:])
    Journal(tmp_path / "journal.jsonl").append("tested")
    assert Journal(tmp_path / "journal.jsonl").test_scorings == 2
