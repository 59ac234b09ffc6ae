"""A run deletes only what it wrote, and its model gives away nothing of the user's."""

from pathlib import Path

import pytest
import torch
import yaml
from typer.testing import CliRunner

import raymerge
from raymerge.cli.commands import app
from raymerge.storage import paths
from raymerge.storage.output import written
from raymerge.storage.output.folder import claim
from tests.helpers import result_of, weights_of

QUICK = {"rows": {"validation": 8, "test": 8}, "resources.workers": 1}


def export(out, files, name="model"):
    with claim(out) as output, output.replacing(name) as folder:
        for file, content in files.items():
            paths.write_bytes(folder / file, content)


def contents(folder):
    return {name: paths.read_bytes(folder / name) for name in paths.files_under(folder)}


@pytest.mark.parametrize("where", ["tmp_path", "bucket"])
def test_added_and_edited_files_outlive_a_new_model_and_ours_do_not(request, where):
    out = request.getfixturevalue(where)
    export(out, {"config.json": b"1", "README.md": b"1", "heads/a/w": b"1", "heads/b/w": b"1"})
    theirs = {"LICENSE": b"mine", "heads/a/notes": b"mine", ".git/HEAD": b"mine"}
    for name, content in (theirs | {"README.md": b"2"}).items():
        paths.write_bytes(out / "model" / name, content)
    new = {"config.json": b"2", "README.md": b"3"}
    for _ in range(2):
        export(out, new)
        assert contents(out / "model") == theirs | new | {"README.md.edited": b"2"}


def test_weights_that_were_trained_further_in_place_are_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(written, "_PIECE_BYTES", 2)
    export(tmp_path, {"model.safetensors": bytes(5000)})
    (tmp_path / "model/model.safetensors").write_bytes(bytes(2500) + b"x" * 2500)
    export(tmp_path, {"model.safetensors": bytes(5000)})
    assert contents(tmp_path / "model")["model.safetensors.edited"].endswith(b"x")


@pytest.mark.parametrize("renames", range(4))
def test_a_kill_at_any_step_of_the_swap_loses_no_file(tmp_path, monkeypatch, renames):
    export(tmp_path, {"config.json": b"1"})
    theirs = {"LICENSE": b"mine", "NOTICE": b"mine"}
    for name, content in theirs.items():
        (tmp_path / "model" / name).write_bytes(content)
    rename, left = Path.rename, iter(range(renames))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):

        def rename_a_few(*paths):
            if next(left, None) is None:
                raise KeyboardInterrupt
            return rename(*paths)

        patch.setattr(Path, "rename", rename_a_few)
        export(tmp_path, {"config.json": b"2"})
    export(tmp_path, {"config.json": b"3"})
    assert contents(tmp_path / "model") == theirs | {"config.json": b"3"}


def test_a_rerun_keeps_what_was_added_to_the_model_and_the_front(text_job, tmp_path):
    keys = QUICK | {"search.trials": 1, "method.anchor.scale": 1}
    raymerge.search(text_job, tmp_path, overrides=keys)
    added = [tmp_path / name for name in ("model/LICENSE", "front/trial-99.yaml", "recipe.yaml")]
    for path in added:
        path.write_text("Mine.")
    raymerge.search(text_job, tmp_path, overrides=keys)
    kept = [*added[:2], tmp_path / "recipe.yaml.edited"]
    assert [path.read_text() for path in kept] == ["Mine."] * 3
    assert (tmp_path / "front/trial-0.yaml").is_file()


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"method": "ties"}, "method"),
        ({"polish.steps": 2}, "polish"),
        ({"export.dtype": "bfloat16"}, "export.dtype"),
        (
            {"tasks.low.expert": "experts/pair", "tasks.low.classes": ["low", "high"]},
            "set of experts",
        ),
    ],
)
def test_another_merge_is_refused_by_name(merged, text_job, change, named):
    before = contents(merged)
    with pytest.raises(raymerge.RaymergeError, match=f"with another .*{named}.*--overwrite"):
        raymerge.merge(text_job, merged, overrides=QUICK | {"method": "average"} | change)
    assert contents(merged) == before


@pytest.fixture(scope="module")
def merged(text_job, tmp_path_factory):
    out = tmp_path_factory.mktemp("merged")
    for _ in range(2):
        raymerge.merge(text_job, out, overrides=QUICK | {"method": "average"})
    return out


def test_overwrite_replaces_a_merge_and_a_plain_search_is_not_replaced(text_job, tmp_path):
    raymerge.merge(text_job, tmp_path / "a", overrides=QUICK | {"method": "average"})
    before = weights_of(tmp_path / "a")
    command = [
        "merge",
        str(text_job),
        f"--out={tmp_path / 'a'}",
        "--set=method=ties",
        "--overwrite",
    ]
    assert CliRunner().invoke(app, command, catch_exceptions=False).exit_code == 0
    assert result_of(tmp_path / "a")["method"] == "ties"
    assert not all(map(torch.equal, before.values(), weights_of(tmp_path / "a").values()))

    raymerge.search(text_job, tmp_path / "b", overrides=QUICK | {"method": "average"})
    with pytest.raises(raymerge.RaymergeError, match=r"holds a search with another .*method\.name"):
        raymerge.search(text_job, tmp_path / "b", overrides=QUICK | {"method": "ties"})


def test_the_model_holds_no_path_and_no_prompt(generation_job, tmp_path):
    suite = generation_job.parent
    keys = {"tasks.first.system": "our secret", "tasks.first.template": "our secret {prompt}"}
    keys |= {"method": {"name": "bmm", "anchor": {"checkpoint": str(suite / "experts/last")}}}
    keys |= {"tokenizer": str(suite / "experts/first"), "engine": "transformers"}
    raymerge.merge(generation_job, tmp_path, overrides=QUICK | keys)
    for name, content in contents(tmp_path / "model").items():
        for private in ("secret", ".jsonl", str(suite.parent), suite.name):
            assert private.encode() not in content, name
    assert "checkpoint: last" in (tmp_path / "model/README.md").read_text()
    assert yaml.safe_load((tmp_path / "recipe.yaml").read_text())["tasks"][0]["system"]
