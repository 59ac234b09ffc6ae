"""SIGTERM, which ends a command as Ctrl-C does."""

import os
import signal
import sys
import time

import psutil
import pytest

import raymerge
from raymerge import cli
from raymerge.searching.journal import Journal
from tests.helpers import COMMAND


def test_sigterm_unwinds_a_command_once_and_exits_with_143(monkeypatch, capsys, request):
    def merge(*_, **__):
        try:
            signal.raise_signal(signal.SIGTERM)
        except KeyboardInterrupt:
            signal.raise_signal(signal.SIGTERM)
            cleaned.append(True)
            raise

    cleaned, earlier = [], signal.getsignal(signal.SIGTERM)
    request.addfinalizer(lambda: signal.signal(signal.SIGTERM, earlier))
    monkeypatch.setattr(raymerge, "merge", merge)
    monkeypatch.setattr(cli, "tune_process", lambda: None)
    monkeypatch.setattr(sys, "argv", ["raymerge", "merge", "job.yaml", "--out", "out"])
    with pytest.raises(SystemExit) as raised:
        cli.main()
    assert (raised.value.code, cleaned) == (143, [True])
    assert capsys.readouterr().err.strip() == "Stopped by SIGTERM."


def is_starting_ray(process, out):
    """Ray's agents outlive a raylet that ends before they have begun to watch it."""
    raylets = [child for child in process.children() if child.name() == "raylet"]
    return any(len(raylet.children()) > 1 for raylet in raylets)


def is_in_trials(process, out):
    return (out / "trials.csv").exists() and (out / "trials.csv").read_text().count("\n") > 1


@pytest.mark.parametrize("is_due", [is_starting_ray, is_in_trials])
def test_sigterm_ends_a_search_on_ray_cleanly(text_job, tmp_path, request, is_due):
    out, log = tmp_path / "run", tmp_path / "log"
    keys = ["search.trials=5000", "method.anchor.scale=1", "resources.workers=1"]
    command = [*COMMAND, "search", str(text_job), f"--out={out}", *(f"--set={x}" for x in keys)]
    # Ray leaves settings in the environment of the process that starts it.
    environment = {key: value for key, value in os.environ.items() if not key.startswith("RAY_")}
    with log.open("w") as file:
        process = psutil.Popen(command, stderr=file, env=environment)
    request.addfinalizer(lambda: process.poll() is None and process.kill())
    while not is_due(process, out):
        assert process.poll() is None, log.read_text()
        time.sleep(0.05)
    family = process.children(recursive=True)
    process.terminate()
    assert process.wait(timeout=120) == 143, log.read_text()
    *_, advice, last = log.read_text().splitlines()
    assert (advice.startswith("The same command goes on."), last) == (True, "Stopped by SIGTERM.")
    assert not any(word in log.read_text() for word in ("Traceback", "SIGTERM received", "PC: @"))
    assert bool(Journal(out / "journal.jsonl").ended) == (is_due is is_in_trials)
    _, alive = psutil.wait_procs(family, timeout=60)
    assert [child for child in alive if child.status() != psutil.STATUS_ZOMBIE] == []
