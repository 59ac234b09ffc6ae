"""What the releases stored and promised. tests/fixtures/README.md describes their runs."""

import inspect
import json
import shutil
import tarfile
from importlib.metadata import EntryPoint
from pathlib import Path
from unittest import mock

import pytest
import torch
import typer
from safetensors.torch import load_file

import raymerge
from raymerge.cli.commands import app
from raymerge.config.schema import job_schema
from raymerge.methods.rules.plug_ins import installed_method
from raymerge.pipeline.stages import polish
from raymerge.report.page import write_report
from raymerge.searching.journal import Journal
from tests.helpers import result_of, weights_of
from tests.suites import read_rows, write_rows

ONE_CORE = {"resources": {"gpus": 0, "workers": 1, "cpus": 1}}
COMMANDS = {
    "check": "job --set --configs-only --gpus --gpu-gb --memory-gb --disk-gb --budget",
    "compare": "job --out --method --set --address",
    "demo": "--out --set",
    "eval": "job --model --set --address --json",
    "init": "base experts --mergekit --out --trust-remote-code",
    "merge": "job --out --set --address --overwrite --budget --verbose",
    "report": "out",
    "schema": "",
    "search": "job --out --set --address --smoke --budget --finish --verbose",
    "store": "folder --clean",
    "doctor": "--wide --verbose",
}
FUNCTIONS = {
    "search": "job out overrides address smoke finish",
    "merge": "job out overrides address overwrite",
    "evaluate": "job model overrides address",
    "load_classifier": "model task trust_remote_code",
}


def unpacked(name, folder):
    with tarfile.open(Path(__file__).parents[1] / "fixtures" / f"{name}.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    for recipe in folder.rglob("*.yaml"):
        recipe.write_text(recipe.read_text().replace(f"/{name}", str(folder / name)))
    return folder / name


@pytest.fixture
def released(tmp_path):
    """The runs of 0.1.0."""
    return unpacked("format-1", tmp_path)


@pytest.fixture
def second(tmp_path):
    """The runs of 0.2.0."""
    return unpacked("format-2", tmp_path)


def distance(folder, run, other):
    """Between two models, as a share of the second's from the base. CPUs differ by rounding."""
    base = load_file(folder / "base" / "model.safetensors")
    ours, theirs = weights_of(run), weights_of(other)
    assert ours.keys() == theirs.keys()
    norms = (
        torch.cat([(each[name] - theirs[name]).flatten() for name in theirs]).norm()
        for each in (ours, base)
    )
    return float(next(norms) / next(norms))


def test_its_runs_are_reported_on(released):
    finished = write_report(released / "two-sided" / "run").read_text()
    assert "It scores 76.2 on 52 test rows" in finished
    assert "merged by two-sided" in finished
    assert "<h2>Was the solve" in write_report(released / "two-sided" / "merged").read_text()
    interrupted = write_report(released / "bmm" / "run").read_text()
    assert "The run hasn't finished" in interrupted
    assert "of 4 trials early" in interrupted


def test_its_finished_search_is_extended_from_its_store_and_tested_on_unseen_rows(
    cluster, released
):
    folder = released / "two-sided"
    before = Journal(folder / "run" / "journal.jsonl").trials
    (folder / "run" / "model" / "LICENSE").write_text("Mine.")

    result = raymerge.search(folder / "job.yaml", folder / "run", overrides={"search.trials": 6})

    after = Journal(folder / "run" / "journal.jsonl")
    assert [after.trials[number] for number in before] == list(before.values())
    assert (len(after.ended), result["test_scorings"]) == (6, 2)
    assert result["statistics"] == {"computed": 0, "reused": 4}
    seen = {
        row["text"]
        for path in (*folder.glob("*/train.jsonl"), *folder.glob("*/validation.jsonl"))
        for row in read_rows(path)
    }
    unseen = sum(row["text"] not in seen for row in read_rows(folder / "low" / "test.jsonl"))
    assert result["scores"]["merged"]["test"]["rows"]["low"] == unseen <= 24
    assert (folder / "run" / "model" / "LICENSE").read_text() == "Mine."
    assert not list((folder / "run").rglob("*.edited"))


def test_its_interrupted_search_goes_on_and_its_recipe_gives_its_model(released):
    folder = released / "bmm"
    before = Journal(folder / "run" / "journal.jsonl")
    with pytest.raises(raymerge.RaymergeError, match=r"another export\.dtype"):
        raymerge.search(folder / "job.yaml", folder / "run", overrides={"export.dtype": "auto"})

    result = raymerge.search(folder / "job.yaml", folder / "run", overrides={"search.trials": 6})

    after = Journal(folder / "run" / "journal.jsonl")
    assert (len(before.ended), len(after.ended)) == (4, 6)
    assert after.ended[:4] == before.ended
    assert after.trials[4].point == before.trials[4].point
    assert result["statistics"] == {"computed": 0, "reused": 3}
    assert {each.dtype for each in weights_of(folder / "run").values()} == {torch.bfloat16}
    keys = ONE_CORE | {"store": str(released / "store")}
    raymerge.merge(folder / "run" / "recipe.yaml", folder / "again", overrides=keys)
    torch.testing.assert_close(weights_of(folder / "again"), weights_of(folder / "run"))


@pytest.mark.parametrize(("recipe", "run"), [("recipe", "run"), ("front/trial-0", "merged")])
def test_its_recipes_give_its_models_from_an_empty_store(released, recipe, run):
    folder, keys = released / "two-sided", ONE_CORE | {"store": str(released / "empty")}
    result = raymerge.merge(folder / "run" / f"{recipe}.yaml", folder / "again", overrides=keys)
    # The release itself is 1% from these models on another CPU, and they are 38% from each other.
    assert distance(folder, folder / "again", folder / run) < 0.05
    assert distance(folder, folder / "run", folder / "merged") > 0.3
    assert result.keys() >= result_of(folder / "merged").keys()
    assert raymerge.load_classifier(folder / run / "model", "third").config.num_labels == 3


def test_its_merge_is_replaced_only_by_the_same_job(released):
    folder, keys = released / "two-sided", ONE_CORE | {"store": str(released / "store")}
    recipe = folder / "run" / "front" / "trial-0.yaml"
    with pytest.raises(raymerge.RaymergeError, match=r"another polish\.steps"):
        raymerge.merge(recipe, folder / "merged", overrides=keys | {"polish": True})
    assert raymerge.merge(recipe, folder / "merged", overrides=keys)["test_scorings"] == 2


def test_its_test_rows_are_fixed_from_its_first_resume_on(released):
    folder = released / "two-sided"
    raymerge.search(folder / "job.yaml", folder / "run", finish=True)
    write_rows(path := folder / "low" / "test.jsonl", read_rows(path)[:10])
    with pytest.raises(raymerge.RaymergeError, match=r"another tasks\.low\.test"):
        raymerge.search(folder / "job.yaml", folder / "run")


@pytest.mark.parametrize(("name", "score"), [("budgeted", "70.8"), ("generation", "89.6")])
def test_0_2_0s_runs_are_reported_on_and_finishing_keeps_their_models(second, name, score):
    run = second / name / "run"
    assert f"It scores {score} on 96 test rows" in write_report(run).read_text()
    before, weights = result_of(run), weights_of(run)
    shutil.rmtree(second / "store")
    assert raymerge.search(second / name / "job.yaml", run, finish=True) == before
    torch.testing.assert_close(weights_of(run), weights, atol=0, rtol=0)


@pytest.mark.parametrize("name", ["budgeted", "generation"])
def test_0_2_0s_recipes_give_its_models_from_an_empty_store(second, name):
    folder, keys = second / name, ONE_CORE | {"store": str(second / "empty")}
    raymerge.merge(folder / "run" / "recipe.yaml", folder / "again", overrides=keys)
    assert distance(folder, folder / "again", folder / "run") < 0.05
    ours, theirs = (load_file(folder / x / "model/model.safetensors") for x in ("again", "run"))
    assert ours.keys() == theirs.keys()


def test_0_2_0s_budgeted_search_keeps_its_plan_and_takes_a_larger_budget(second):
    job, run = second / "budgeted" / "job.yaml", second / "budgeted" / "run"
    before = result_of(run)["scores"]["merged"]["validation"]
    assert raymerge.search(job, run)["statistics"]["computed"] == 0
    larger = raymerge.search(job, run, overrides={"budget": 600})
    assert Journal(run / "journal.jsonl").header["budget"]["limits"] == [600, None]
    assert larger["scores"]["merged"]["validation"]["mean"] >= before["mean"]


def test_0_2_0s_trials_are_extended_on_their_polish(second):
    job, run = second / "generation" / "job.yaml", second / "generation" / "run"
    before, earlier = Journal(run / "journal.jsonl").trials, result_of(run)["scores"]["merged"]
    result = raymerge.search(job, run, overrides={"search.trials": 6})
    after = Journal(run / "journal.jsonl")
    assert [after.trials[number] for number in before] == list(before.values())
    assert (result["search"]["trials"], after.polished_steps) == (6, 16)
    assert result["scores"]["merged"]["validation"]["mean"] >= earlier["validation"]["mean"] - 0.02


def test_0_2_0s_polish_is_made_again_at_its_fixed_rates_from_its_anchor(second):
    job, run = second / "generation" / "job.yaml", second / "generation" / "run"
    shutil.rmtree(second / "store")
    with mock.patch.object(polish, "train", wraps=polish.train) as train:
        result = raymerge.search(job, run, overrides={"search.trials": 6})
    distiller = train.call_args.args[1]
    assert (result["anchor"], distiller.adapts, distiller.schedule.last_step) == ("tsv", False, 16)
    assert distiller.loss.temperature == 2
    assert not any(each.keeps_unfinished for each in distiller.distillation.calibration_sets)


def test_its_commands_and_flags_are_all_there():
    commands = typer.main.get_command(app).commands
    for name, promised in COMMANDS.items():
        given = [flag for parameter in commands[name].params for flag in parameter.opts]
        assert [flag for flag in given if flag in promised.split()] == promised.split()


def test_its_python_names_are_all_there():
    assert sorted(raymerge.__all__) == sorted([*FUNCTIONS, "RaymergeError"])
    for name, promised in FUNCTIONS.items():
        parameters = inspect.signature(getattr(raymerge, name)).parameters
        assert list(parameters)[: len(promised.split())] == promised.split()
        assert all(
            parameter.default is not parameter.empty for parameter in list(parameters.values())[2:]
        )


@pytest.mark.parametrize(
    ("name", "changed"),
    [
        # It now depends on the task's kind, and is the same for the kind that had it.
        ("format-1", (".tasks.correlation", "default", "pearson")),
        ("format-2", (".export.classifiers", "default", "False")),
    ],
)
def test_their_job_keys_values_and_defaults_are_all_there(tmp_path, name, changed):
    def promises(schema, root, path=""):
        """By dotted key, so that a section's class may be renamed."""
        if "$ref" in schema:
            yield from promises(root["$defs"][schema["$ref"].rpartition("/")[2]], root, path)
        yield from (
            (path, "takes", each) for each in schema.get("enum", [schema.get("type")]) if each
        )
        yield from [(path, "default", str(schema["default"]))] if "default" in schema else ()
        inner = [*schema.get("anyOf", ()), schema.get("items"), schema.get("additionalProperties")]
        for found in filter(lambda each: isinstance(each, dict), inner):
            yield from promises(found, root, path)
        for key, found in schema.get("properties", {}).items():
            yield from promises(found, root, f"{path}.{key}")

    first = json.loads((unpacked(name, tmp_path) / "schema.json").read_text())
    today = json.loads(job_schema())
    promised = set(promises(first, first))
    assert (".search.reduction", "default", "4") in promised
    # It is still 0.6 wherever that fits.
    share = ".resources.gpu_memory_share", "default", "0.6"
    assert promised - set(promises(today, today)) == {changed, share}


def own_rule(deltas, grams, floor=0.5):
    return deltas[0]


own_rule.usual_scale, own_rule.scales = 0.7, [0.7, 0.9]
own_rule.searched, own_rule.tensors = {"floor": [0.1]}, "all"


def test_a_plug_ins_attributes_are_read():
    method = installed_method(EntryPoint("own", f"{__name__}:own_rule", "raymerge.methods"))
    assert (method.default_scale, method.scales, method.tensors) == (0.7, [0.7, 0.9], "all")
    assert (method.searched, method.defaults) == ({"floor": [0.1]}, {"floor": 0.5})
    assert method.needs_grams
