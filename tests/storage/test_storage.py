"""Runs, statistics and inputs on a real S3-compatible server."""

import json
import os
import shutil
import time
from pathlib import Path
from types import SimpleNamespace

import boto3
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
from raymerge.storage.output.appending import join_parts
from raymerge.storage.output.folder import claim
from raymerge.storage.paths import read_bytes, upload_folder
from raymerge.storage.remote import copies, driver, lease
from raymerge.storage.remote.bucket import BucketPath, as_storage_path
from raymerge.storage.remote.downloads import download, lasting_name
from raymerge.storage.remote.interface import stamp_of


@given(st.lists(st.text("ab %#?é+.", min_size=1).filter(lambda x: x.strip(".")), max_size=3))
def test_a_uri_survives_a_round_trip(parts):
    uri = "/".join(["s3://my.bucket", *parts])
    assert str(as_storage_path(uri)) == str(as_storage_path(f"{uri}/")) == uri
    assert lasting_name(copies.copies_folder("buckets").joinpath("s3", "my.bucket", *parts)) == uri


@pytest.mark.parametrize("uri", ["s3://key:secret@runs/a", "s3://", "s3://a/../b", "ftp://secret"])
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


def test_files_of_any_name_and_size_come_back_whole(any_bucket, tmp_path, monkeypatch):
    monkeypatch.setattr("raymerge.storage.remote.bucket._PIECE_BYTES", 5 * 2**20)
    files = {"empty": b"", "a b/é%20#?+[1]~.json": b"odd", "large": os.urandom(11 * 2**20)}
    for name, content in files.items():
        (tmp_path / "file").write_bytes(content)
        (any_bucket / name).upload(tmp_path / "file")
    assert any_bucket.listing() == {name: (any_bucket / name).stamp() for name in files}
    folder = download(as_storage_path(str(any_bucket)))
    assert {name: (folder / name).read_bytes() for name in files} == files
    assert lasting_name(folder) == str(any_bucket)


def test_what_other_clients_wrote_is_read_and_folder_markers_are_not(bucket):
    for name in ("", "empty/", "full/", "full/a b%20é#[1].txt"):
        boto3.Session().client("s3").put_object(Bucket=bucket.bucket, Key=f"{bucket.key}/{name}")
    assert list(bucket.listing()) == ["full/a b%20é#[1].txt"]
    assert (download(bucket) / "full/a b%20é#[1].txt").is_file()


def test_an_aws_profile_gives_the_endpoint_and_the_keys(bucket, s3, tmp_path, monkeypatch):
    (bucket / "file").write(b"there")
    names = ("AWS_ENDPOINT_URL", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")
    keys = ("endpoint_url", "aws_access_key_id", "aws_secret_access_key")
    lines = [f"{key} = {s3[name]}" for key, name in zip(keys, names, strict=True)]
    (tmp_path / "config").write_text("\n".join(["[profile own]", *lines]))
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_PROFILE", "own")
    for name in names:
        monkeypatch.delenv(name)
    assert read_bytes(bucket / "file") == b"there"


def test_googles_client_reads_by_the_protocol_that_it_shares_with_s3(bucket, s3, monkeypatch):
    (bucket / "folder/file").write(b"there")
    allowed = {"Effect": "Allow", "Principal": "*", "Action": ["s3:GetObject", "s3:ListBucket"]}
    allowed["Resource"] = [f"arn:aws:s3:::{bucket.bucket}{x}" for x in ("", f"/{bucket.key}/*")]
    policy = json.dumps({"Version": "2012-10-17", "Statement": [allowed]})
    boto3.Session().client("s3").put_bucket_policy(Bucket=bucket.bucket, Policy=policy)
    account = {"gcs_base_url": s3["AWS_ENDPOINT_URL"], "disable_oauth": True}
    account |= dict.fromkeys(("client_email", "private_key", "private_key_id"), "")
    monkeypatch.setenv("GOOGLE_SERVICE_ACCOUNT_KEY", json.dumps(account))
    monkeypatch.setenv("GOOGLE_BASE_URL", s3["AWS_ENDPOINT_URL"])
    monkeypatch.setenv("GOOGLE_SKIP_SIGNATURE", "true")
    folder = download(as_storage_path(f"gs://{bucket.bucket}/{bucket.key}/folder"))
    assert (folder / "file").read_bytes() == b"there"


def test_a_merge_writes_its_model_and_its_store_to_azure(azure, text_job, tmp_path, monkeypatch):
    monkeypatch.delenv("RAYMERGE_STORE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    out = as_storage_path("az://runs/merged")
    result = raymerge.merge(text_job, str(out))
    assert json.loads(read_bytes(out / "result.json"))["scores"] == result["scores"]
    assert (out / "model/config.json").stamp() and (out / "store").listing()
    with pytest.raises(raymerge.RaymergeError, match=r"az://absent/.*Make the bucket"):
        raymerge.merge(text_job, "az://absent/run")


def test_a_download_follows_its_source_and_is_fetched_once(any_bucket):
    for name in ("config.json", "model.safetensors", "optimizer.pt", "checkpoint-9/config.json"):
        (any_bucket / name).write(b"old")
    folder = download(any_bucket, is_model=True)
    assert sorted(os.listdir(folder)) == ["config.json", "model.safetensors"]
    fetched = (folder / "config.json").stat().st_ino
    assert (download(any_bucket, is_model=True) / "config.json").stat().st_ino == fetched
    nested = download(any_bucket / "checkpoint-9/config.json")
    (any_bucket / "config.json").write(b"new")
    (any_bucket / "model.safetensors").unlink()
    assert sorted(os.listdir(download(any_bucket, is_model=True))) == [
        "checkpoint-9",
        "config.json",
    ]
    assert [file.read_bytes() for file in (folder / "config.json", nested)] == [b"new", b"old"]


def test_a_second_writer_is_refused_and_a_dead_one_is_replaced(any_bucket, monkeypatch):
    monkeypatch.setattr(lease, "RENEWAL_SECONDS", 0.2)
    second = pytest.raises(raymerge.RaymergeError, match="Another run")
    with claim(any_bucket), second, claim(any_bucket):
        pass
    assert any_bucket.listing() == {}

    # A writer that is paused renews nothing, and later wakes to find that it has been replaced.
    monkeypatch.setattr(lease.Lease, "_keep", lambda _: None)
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 1)
    with claim(any_bucket) as paused, claim(any_bucket) as successor:
        (successor.folder / "trials.csv").write_text("the successor's")
        successor.publish("trials.csv")
        with pytest.raises(raymerge.RaymergeError, match="Another run"):
            paused.publish("trials.csv")


def test_of_two_writers_only_one_adds_to_the_journal(any_bucket):
    place = any_bucket / "journal.jsonl"
    Journal(place).append("tested")
    first, second = Journal(place), Journal(place)
    first.append("started", format=1)
    with pytest.raises(raymerge.RaymergeError, match="Another run"):
        second.append("tested")
    join_parts(place)
    assert list(any_bucket.listing()) == ["journal.jsonl"]
    first.append("tested")
    assert [each["event"] for each in audit.records_of(any_bucket)] == [
        "tested",
        "started",
        "tested",
    ]


@pytest.mark.parametrize("has_earlier", [False, True])
def test_an_upload_cut_short_leaves_the_earlier_model_or_no_config(
    bucket, monkeypatch, has_earlier
):
    upload, sent = BucketPath.upload, []

    def upload_two(place, source):
        if len(sent) == 2:
            raise KeyboardInterrupt
        sent.append(upload(place, source))

    if has_earlier:
        (bucket / "model/config.json").write(b"an earlier model's")
    monkeypatch.setattr(BucketPath, "upload", upload_two)
    cut_short = pytest.raises(KeyboardInterrupt)
    with claim(bucket) as output, cut_short, output.replacing("model") as folder:
        folder.mkdir(parents=True)
        for name in ("a.safetensors", "config.json", "z.safetensors"):
            (folder / name).write_text(name)
    left = ["config.json"] if has_earlier else ["a.safetensors", "z.safetensors"]
    assert sorted((bucket / "model").listing()) == left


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
