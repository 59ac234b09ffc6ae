"""`raymerge doctor`, and through it every stage and method on a strict second device."""

import os
import re
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest import mock

import pytest

from raymerge.cli.doctor import examination
from raymerge.cli.doctor.isolation import in_new_process
from raymerge.cli.doctor.random_llama import SMALL
from raymerge.config.anchor import METHOD_OPTIONS
from raymerge.errors import RaymergeError
from raymerge.evaluation import runner

# What a lent machine lacks. A module that is None can't be imported or found.
WITHOUT_RAY = (
    "import sys; sys.modules.update(dict.fromkeys(['ray', 'vllm', 'botorch', 'gpytorch']))"
)


def on_simulated_device(program):
    start = "from tests import simulated_device as device"
    command = [sys.executable, "-c", f"{start}\n{program}"]
    return subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])


def test_every_stage_and_method_gives_the_cpus_model_on_a_strict_device():
    finished = on_simulated_device(
        "import sys; sys.modules['vllm'] = None; sys.argv[1:] = ['doctor']\n"
        "from raymerge.cli import main\n"
        "try: main()\n"
        "finally: print(device.counts.operations)"
    )
    *lines, verdict, operations = finished.stdout.splitlines()
    assert (finished.returncode, verdict) == (0, "Every check passed."), finished.stdout
    assert "GPU 0: Simulated" in finished.stdout
    assert int(operations) > 50_000
    for name in (*METHOD_OPTIONS, "bmm", "two-sided, with a polish"):
        assert f"ok      {name}: weights differ by 0.0" in finished.stdout
    assert lines[-1].startswith("ok      the default method: on transformers in bfloat16")


def test_the_strict_device_refuses_a_tensor_that_was_left_on_the_cpu():
    finished = on_simulated_device(
        "import torch; torch.ones(2, device=device.NAME) + torch.ones(2)"
    )
    assert "tensors on both the CPU and the device" in finished.stderr


def test_only_trials_and_several_workers_need_ray(text_job, tmp_path):
    keys = {"method": {"rounds": 1}, "polish": {"steps": 2, "keep": "always"}}
    program = f"""{WITHOUT_RAY}
import raymerge
job, out = sys.argv[1:]
merged = raymerge.merge(job, out, overrides={keys})
assert merged["polish"]["kept"]
assert raymerge.evaluate(job, out + "/model")["scores"]["model"] == merged["scores"]["merged"]
alone = {keys} | {{"search.trials": 0, "resources.workers": 1}}
assert raymerge.search(job, out + "-alone", overrides=alone)["polish"]["kept"]
print("searched")
raymerge.search(job, out + "-search")
"""
    command = [sys.executable, "-c", program, text_job, tmp_path / "out"]
    finished = subprocess.run(command, capture_output=True, text=True)
    assert finished.stdout == "searched\n", finished.stderr
    assert "RaymergeError: Trials, several workers and clusters need Ray" in finished.stderr, (
        finished.stderr
    )


def test_a_device_that_disagrees_is_a_failure(monkeypatch, capsys):
    def checks(bench):
        yield "near", lambda: examination._agreement(weights=0.01)
        yield "far", lambda: examination._agreement(weights=0.2)
        yield "broken", lambda: examination._agreement(weights=float("nan"))

    monkeypatch.setattr(examination, "_checks", checks)
    assert not examination.examine(is_wide=False, is_verbose=False)
    said = capsys.readouterr().out
    assert "FAILED  far: weights differ by 20.00%" in said
    assert said.endswith("2 check(s) failed.\n")


def test_wide_times_each_stage(monkeypatch, capsys):
    narrowed = replace(examination.WIDE, hidden=64, intermediate=96, heads=2, rows=SMALL.rows)
    monkeypatch.setattr(examination, "WIDE", narrowed)
    monkeypatch.setattr(runner, "start_engine", started := mock.Mock())
    assert examination.examine(is_wide=True, is_verbose=False)
    # Each of the two searches has started its engine in a process of its own.
    assert not started.called
    said = capsys.readouterr().out
    for stage in ("grams", "sums", "rounds", "trials", "polish"):
        assert re.search(
            rf"^  {stage} +[\d.]+ +[\d.]+ GB +[\d.]+%( +[\d.]+){{4}}$", said, re.MULTILINE
        ), said


def test_a_trial_uploads_nothing_that_has_room_to_stay_and_factors_nothing(generation_job):
    finished = on_simulated_device(
        f"from tests.resident_probe import main; main({str(generation_job)!r})"
    )
    assert finished.stdout.split() == ["checked"], finished.stderr[-3000:]


@pytest.mark.parametrize(
    ("check", "said"),
    [(partial(int, "x"), "Traceback(?s:.*)ValueError"), (partial(os._exit, 9), "with status 9")],
)
def test_a_check_that_fails_in_its_own_process_says_why(check, said):
    with pytest.raises(RaymergeError, match=said):
        in_new_process(check)


def test_timing_a_gpu_gives_its_memory_back(generation_job):
    finished = on_simulated_device(f"""
from raymerge.models.device import DeviceSettings, accelerator
from raymerge.pipeline.costs import rates as estimate
from raymerge.runtime.sizing import Workers
from tests.helpers import plan_of
estimate.product_rate = estimate._layer_rate = lambda *_: print("timed") or 1.0
accelerator().empty_cache = lambda: print("freed")
settings = DeviceSettings("transformers", "float32", True)
estimate.Rates.measure(plan_of({str(generation_job)!r}).layout, settings, Workers(1, 1, 1))
""")
    assert finished.stdout.split() == ["timed", "timed", "freed"], finished.stderr[-3000:]
