"""The store: its keys, runs that share it, entries that were cut short, and freeing it."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
from typer.testing import CliRunner

import raymerge
from raymerge.cli.commands import app
from raymerge.storage import paths
from raymerge.storage.remote import lease
from raymerge.storage.store.artifacts import Store
from raymerge.storage.store.holds import Hold
from raymerge.storage.store.inventory import take_inventory
from tests.helpers import result_of, weights_of
from tests.models.test_checkpoints import edit_weights
from tests.suites import make_tokenizer, read_rows, write_rows

QUICK = {
    "method": {"name": "two-sided", "anchor": "average", "rounds": 1},
    "polish": {"steps": 2, "keep": "always"},
    "rows": {"calibration": 16, "validation": 8, "test": 8},
    "resources": {"workers": 1, "cpus": 1, "gpus": 0},
    "engine": "transformers",
}


def outcome_of(run):
    weights = {name: each.tolist() for name, each in weights_of(run).items()}
    return result_of(run)["scores"], weights


def edit_json(path, **keys):
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))


def make_words_special(folder):
    tokenizer = make_tokenizer(encoder=False)
    tokenizer.add_special_tokens({"additional_special_tokens": ["w14", "w15", "w16", "w17"]})
    tokenizer.save_pretrained(folder / "base")


def scale_weights(folder):
    edit_weights(folder, lambda tensors: tensors["model.layers.0.mlp.up_proj.weight"].mul_(0.7))


def reverse_rows(path):
    write_rows(path, read_rows(path)[::-1])


#: Each changes the files of a job, or gives keys to set.
CHANGES = {
    "end token": lambda at: edit_json(at / "base/generation_config.json", eos_token_id=[3, 9, 12]),
    "tokenizer": make_words_special,
    "expert": lambda at: scale_weights(at / "experts/first"),
    "base": lambda at: scale_weights(at / "base"),
    "calibration rows": lambda at: reverse_rows(at / "first/train.jsonl"),
    "test rows": lambda at: reverse_rows(at / "last/test.jsonl"),
    "template": lambda _: {"tasks.first.template": "w3 {prompt}"},
    "stop": lambda _: {"tasks.last.stop": ["w1"]},
    "length": lambda _: {"tasks.first.max_new_tokens": 1},
    "weight": lambda _: {"tasks.first.weight": 3},
    "ridge": lambda _: {"method.ridge": 10},
    "part": lambda _: {"only.components": "mlp"},
    "seed": lambda _: {"search.seed": 1},
    "type": lambda _: {"export.dtype": "bfloat16"},
    "precision": lambda _: {"precision": "bfloat16"},
}


@pytest.fixture(scope="module")
def warm(generation_job, tmp_path_factory):
    """A suite whose experts write their own answers, and its run beside the store that it left."""
    folder = shutil.copytree(generation_job.parent, tmp_path_factory.mktemp("warm") / "suite")
    for path in folder.glob("*/train.jsonl"):
        write_rows(path, [{"prompt": row["prompt"]} for row in read_rows(path)])
    keys = QUICK | {"store": "store", "resources.keep_rounds": True}
    raymerge.merge(folder / "job.yaml", folder / "run", overrides=keys)
    return folder


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_input_gives_what_it_gives_on_an_empty_store(warm, tmp_path, change):
    folder = shutil.copytree(warm, tmp_path / "suite")
    keys = QUICK | (CHANGES[change](folder) or {})
    for store in ("store", "empty"):
        raymerge.merge(folder / "job.yaml", tmp_path / store, overrides=keys | {"store": store})
    assert (
        outcome_of(tmp_path / "store") == outcome_of(tmp_path / "empty") != outcome_of(warm / "run")
    )


def test_a_search_does_not_go_on_with_trials_from_another_end_token(warm, tmp_path):
    folder = shutil.copytree(warm, tmp_path / "suite")
    keys = QUICK | {"store": "store", "search.trials": 1, "method.anchor.scale": 1, "polish": False}
    raymerge.search(folder / "job.yaml", tmp_path / "run", overrides=keys)
    CHANGES["end token"](folder)
    with pytest.raises(raymerge.RaymergeError, match="another tokenizer or end token"):
        raymerge.search(folder / "job.yaml", tmp_path / "run", overrides=keys)


@pytest.mark.parametrize(
    "cut", ["polished/*/model.safetensors", "polished/*/config.json", "**/*.*"]
)
def test_entries_that_were_cut_short_are_made_again(warm, tmp_path, cut):
    folder = shutil.copytree(warm, tmp_path / "suite")
    files = list((folder / "store" / "v1").glob(cut))
    for path in files:
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    raymerge.merge(folder / "job.yaml", tmp_path / "run", overrides=QUICK | {"store": "store"})
    assert files
    assert outcome_of(tmp_path / "run") == outcome_of(warm / "run")


def test_two_runs_at_once_on_one_store_end_as_one_does_alone(text_job, tmp_path):
    keys = QUICK | {"method.rounds": 6}
    raymerge.merge(text_job, tmp_path / "alone", overrides=keys | {"store": str(tmp_path / "own")})
    program = (
        f"import raymerge, sys; raymerge.merge({str(text_job)!r}, sys.argv[1], overrides={keys})"
    )
    environment = os.environ | {"RAYMERGE_STORE": str(tmp_path / "shared")}
    runs = [
        subprocess.Popen([sys.executable, "-c", program, tmp_path / name], env=environment)
        for name in "ab"
    ]
    assert [run.wait(600) for run in runs] == [0, 0]
    for name in "ab":
        assert outcome_of(tmp_path / name) == outcome_of(tmp_path / "alone")
    kinds = {item.name.split("/")[0] for item in take_inventory(Store(tmp_path / "own").place)}
    assert kinds == {"anchors", "outputs", "hashes", "makings", "replies", "rounds", "steps"}


@pytest.mark.parametrize("where", ["tmp_path", "bucket"])
def test_cleaning_and_finishing_free_only_what_no_live_run_holds(request, where, monkeypatch):
    monkeypatch.setattr(lease, "RENEWAL_SECONDS", 0.1)
    store = Store(request.getfixturevalue(where))
    shared, found, idle = artifacts = [store.artifact("solutions", number) for number in range(3)]
    for size, artifact in enumerate(artifacts, start=1):
        artifact.write("layer-0", {"delta": torch.ones(1000 * size)})
    paths.write_bytes(notes := store.place / "solutions" / "notes.txt", b"Mine.")

    def left():
        return [artifact for artifact in artifacts if artifact.has("layer-0")]

    with Hold(store, "long").living() as long:
        take_inventory(store.place, clean=True)
        assert left() == artifacts
        long.add([shared.name])
        with Hold(store, "short").living() as short:
            short.add([shared.name, found.name])
            short.drop([shared, found])
        assert left() == [shared, idle]
        listed = take_inventory(store.place, clean=True)
        assert [(x.name, x.is_held) for x in listed] == [(idle.name, False), (shared.name, True)]
        assert left() == [shared]
    (item,) = take_inventory(store.place, clean=True)
    assert (item.used_by, item.size // 1000, left()) == ("long", 4, [])
    assert paths.read_bytes(notes) == b"Mine."


def test_the_command_lists_a_real_store_and_frees_what_a_killed_run_held(warm, tmp_path):
    root = shutil.copytree(warm / "store", tmp_path / "store")
    for record in root.glob("v1/runs/*.json"):
        record.with_suffix(".lock").touch()

    def store(*flags):
        return CliRunner().invoke(app, ["store", str(root), *flags], catch_exceptions=False).output

    sizes = [item.size for item in take_inventory(root / "v1")]
    assert sizes == sorted(sizes, reverse=True)
    assert all(word in store() for word in ("Last used", "polished/", "would free"))
    assert "Live runs hold 0 bytes" in store("--clean")
    assert [path for path in root.rglob("*") if path.is_file() and path.stat().st_size] == []
