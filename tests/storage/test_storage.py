"""Runs, statistics and inputs on a real S3-compatible server."""

import os
import shutil
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import yaml
from huggingface_hub import snapshot_download
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load, load_file

import raymerge
from benchmarks.cluster import audit
from raymerge.searching.journal import Journal
from raymerge.storage import copies, driver, lease
from raymerge.storage.appending import join_parts
from raymerge.storage.bucket import S3Path, as_storage_path
from raymerge.storage.downloads import download, lasting_name
from raymerge.storage.output import claim
from raymerge.storage.paths import read_bytes, upload_folder
from raymerge.storage.remote import stamp_of


@given(st.lists(st.text("ab %#?é+.", min_size=1).filter(lambda x: x.strip(".")), max_size=3))
def test_a_uri_survives_a_round_trip(parts):
    uri = "/".join(["s3://my.bucket", *parts])
    assert str(as_storage_path(uri)) == str(as_storage_path(f"{uri}/")) == uri
    assert lasting_name(copies.copies_folder("buckets").joinpath("my.bucket", *parts)) == uri


@pytest.mark.parametrize("uri", ["s3://key:secret@runs/a", "s3://", "s3://a/../b", "gs://secret"])
def test_a_uri_that_cannot_be_used_is_refused_and_not_repeated(uri, text_job):
    with pytest.raises(raymerge.RaymergeError, match="s3://BUCKET/KEY") as refusal:
        raymerge.search(text_job, uri)
    assert "secret" not in str(refusal.value)


def test_a_missing_bucket_and_a_wrong_key_are_named(bucket, text_job, monkeypatch):
    with pytest.raises(raymerge.RaymergeError, match=r"s3://absent/.*Make the bucket"):
        raymerge.search(text_job, "s3://absent/run")
    with pytest.raises(raymerge.RaymergeError, match=r"tasks\.0\.test.*nothing at s3://"):
        raymerge.search(text_job, bucket, overrides={"tasks.low.test": f"{bucket}/none.jsonl"})
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "not-the-secret")
    with pytest.raises(raymerge.RaymergeError, match="the credentials"):
        raymerge.search(text_job, str(bucket))


def test_inputs_statistics_and_results_all_live_in_a_bucket(
    bucket, text_job, tmp_path, monkeypatch
):
    upload_folder(text_job.parent, bucket / "in")
    job = yaml.safe_load(text_job.read_text()) | {"base": f"{bucket}/in/base"}
    for task in job["tasks"]:
        uses = ("expert", "calibration", "validation", "test")
        task |= {use: f"{bucket}/in/{task[use]}" for use in uses}
    out, keys = bucket / "run", {"resources.workers": 1, "resources.cpus": 1}
    monkeypatch.delenv("RAYMERGE_STORE")
    for trials, computed in ((2, 6), (3, 0)):
        # Each start is on a machine that has kept nothing.
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / str(trials)))
        result = raymerge.search(job, str(out), overrides=keys | {"search.trials": trials})
        assert result["statistics"]["computed"] == computed
    audit.require_each_trial_once(out, 3)
    with pytest.raises(raymerge.RaymergeError, match=r"another search\.seed"):
        raymerge.search(job, str(out), overrides={"search.seed": 1})

    recipe = yaml.safe_load(read_bytes(out / "recipe.yaml"))
    assert recipe["base"] == {"checkpoint": job["base"]}
    assert recipe["tasks"][0]["test"] == job["tasks"][0]["test"]
    raymerge.merge(recipe, tmp_path / "again", overrides=keys)
    again = load_file(tmp_path / "again" / "model" / "model.safetensors")
    torch.testing.assert_close(again, load(read_bytes(out / "model/model.safetensors")))


def test_a_download_follows_its_source_and_is_fetched_once(bucket):
    for name in ("config.json", "model.safetensors", "optimizer.pt", "checkpoint-9/config.json"):
        (bucket / name).write(b"old")
    folder = download(bucket, is_model=True)
    assert sorted(os.listdir(folder)) == ["config.json", "model.safetensors"]
    fetched = (folder / "config.json").stat().st_ino
    assert (download(bucket, is_model=True) / "config.json").stat().st_ino == fetched
    nested = download(bucket / "checkpoint-9/config.json")
    (bucket / "config.json").write(b"new")
    (bucket / "model.safetensors").unlink()
    assert sorted(os.listdir(download(bucket, is_model=True))) == ["checkpoint-9", "config.json"]
    assert [file.read_bytes() for file in (folder / "config.json", nested)] == [b"new", b"old"]


def test_a_second_writer_is_refused_and_a_dead_one_is_replaced(bucket, monkeypatch):
    monkeypatch.setattr(lease, "RENEWAL_SECONDS", 0.2)
    second = pytest.raises(raymerge.RaymergeError, match="Another run")
    with claim(bucket), second, claim(bucket):
        pass
    assert bucket.listing() == {}

    # A writer that is paused renews nothing, and later wakes to find that it has been replaced.
    monkeypatch.setattr(lease.Lease, "_keep", lambda _: None)
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 1)
    with claim(bucket) as paused, claim(bucket) as successor:
        (successor.folder / "trials.csv").write_text("the successor's")
        successor.publish("trials.csv")
        with pytest.raises(raymerge.RaymergeError, match="Another run"):
            paused.publish("trials.csv")


def test_of_two_writers_only_one_adds_to_the_journal(bucket):
    place = bucket / "journal.jsonl"
    Journal(place).append("tested")
    first, second = Journal(place), Journal(place)
    first.append("started", format=1)
    with pytest.raises(raymerge.RaymergeError, match="Another run"):
        second.append("tested")
    join_parts(place)
    assert list(bucket.listing()) == ["journal.jsonl"]
    first.append("tested")
    assert [each["event"] for each in audit.records_of(bucket)] == ["tested", "started", "tested"]


def test_a_model_whose_upload_is_cut_short_has_no_config(bucket, monkeypatch):
    upload, sent = S3Path.upload, []

    def upload_two(place, source):
        if len(sent) == 2:
            raise KeyboardInterrupt
        sent.append(upload(place, source))

    (bucket / "model/config.json").write(b"an earlier model's")
    monkeypatch.setattr(S3Path, "upload", upload_two)
    cut_short = pytest.raises(KeyboardInterrupt)
    with claim(bucket) as output, cut_short, output.replacing("model") as folder:
        folder.mkdir(parents=True)
        for name in ("a.safetensors", "config.json", "z.safetensors"):
            (folder / name).write_text(name)
    assert sorted((bucket / "model").listing()) == ["a.safetensors", "z.safetensors"]


def test_the_longest_unread_copies_make_way_on_a_full_disk(tmp_path, monkeypatch):
    monkeypatch.setenv("RAYMERGE_STORE", str(tmp_path))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=1000, free=100))
    (folder := copies.place_for("statistics", "entry")).mkdir(parents=True)
    for name, age in (("oldest", 900), ("old", 800), ("in-use", 1)):
        (folder / name).write_bytes(bytes(10))
        os.utime(folder / name, (time.time() - age,) * 2)
    copies.make_room(10)
    assert sorted(os.listdir(folder)) == ["in-use", "old"]
    copies.make_room(500)
    assert os.listdir(folder) == ["in-use"]


def test_a_node_takes_a_public_model_from_the_hub_itself(tmp_path):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    found = Path(snapshot_download(name, allow_patterns=["config.json"]))
    files = {"config.json": stamp_of(found / "config.json")}
    assert driver._from_hub(tmp_path / found.relative_to(found.parents[2]), files) == found
    assert driver._from_hub(tmp_path / "experts" / "a" / "b", files) is None
