"""Real TensorBoard, Weights & Biases and MLflow clients, each writing to a local folder."""

import struct

import pytest
from tensorboardX.proto.event_pb2 import Event

import raymerge
from raymerge.config.job import Trackers
from raymerge.report.logs import log_to_console
from raymerge.runtime.tune.trackers import TrackerRelay
from raymerge.searching.journal import Journal
from tests.helpers import trials_of


def scalars_in(folder, tag):
    (file,) = folder.glob("events.out.tfevents.*")
    content, found = file.read_bytes(), []
    while content:
        (length,) = struct.unpack("<Q", content[:8])
        values = Event.FromString(content[12 : 12 + length]).summary.value
        found += [value.simple_value for value in values if value.tag == tag]
        content = content[16 + length :]
    return found


def test_each_tracker_gets_every_trial(cluster, text_job, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("WANDB_MODE", "offline")
    uri, out = (tmp_path / "mlflow").as_uri(), tmp_path / "run"
    trackers = {"tensorboard": None, "mlflow": {"tracking_uri": uri}, "wandb": {"mode": "offline"}}
    keys = {"search.trials": 2, "method": None, "resources.workers": 1}
    # The first trial then has its scores from the polish, and never passes through Tune.
    keys |= {"search.blocks": 1, "polish.steps": 2}
    raymerge.search(text_job, out, overrides=keys | {"trackers": trackers})

    from mlflow import MlflowClient

    client = MlflowClient(uri)
    runs = client.search_runs([client.get_experiment_by_name("run").experiment_id])
    runs = {run.info.run_name: run for run in runs}
    assert sorted(runs) == ["trial-0", "trial-1"]
    for row in trials_of(out):
        name, score = f"trial-{row['trial']}", pytest.approx(float(row["score"]))
        assert scalars_in(out / "trackers" / name, "ray/tune/score")[-1] == score
        assert (runs[name].info.status, runs[name].data.metrics["score"]) == ("FINISHED", score)
        assert runs[name].data.params["scale.0"] == row["scale.0"]
        (record,) = (out / "trackers" / name).glob("wandb/offline-run-*/*.wandb")
        assert row["score"].encode() in record.read_bytes()


def test_a_tracker_that_fails_is_dropped_and_named(tmp_path, capsys):
    log_to_console()
    trackers = Trackers.model_validate({"tensorboard": {"colour": 1}})
    TrackerRelay(trackers, tmp_path, Journal(tmp_path / "journal.jsonl"), None).setup()
    said = capsys.readouterr().err.splitlines()
    assert len(said) == 1
    assert "without tensorboard" in said[0]
    assert "colour" in said[0]
