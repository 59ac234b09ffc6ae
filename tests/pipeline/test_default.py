"""What a job with no method gets, on real Ray and real vLLM."""

import re
import shutil

import pytest
import torch
import yaml

import raymerge
from raymerge.searching.journal import Journal
from tests.helpers import greedy_accuracy, on_ray, result_of, trials_of, weights_of
from tests.suites import read_rows, write_rows

# One worker, since most of such a small run's time is the start of its processes.
KEYS = {"method": None, "resources.workers": 1, "resources.cpus": 1, "objective.floor": 0.9}


@pytest.fixture(scope="module")
def default_run(running_ray, text_job, tmp_path_factory):
    out = tmp_path_factory.mktemp("default") / "run"
    with on_ray():
        raymerge.search(text_job, out, overrides=KEYS | {"resources.keep_rounds": True})
    return out


def test_each_stage_improves_on_the_last(default_run):
    result = result_of(default_run)
    scores = result["scores"]
    anchor, unpolished, polished = (
        scores[name]["test"]["mean"] for name in ("anchor", "unpolished", "polished")
    )
    assert result["method"] == "two-sided"
    assert anchor < unpolished < polished
    assert result["polish"]["kept"]
    assert scores["merged"]["validation"]["mean"] >= scores["polished"]["validation"]["mean"]
    assert result["objective"]["broken_floors"] == []


def test_one_process_loads_the_model_once_and_the_log_has_its_lines(default_run):
    lines, result = (default_run / "run.log").read_text(), result_of(default_run)
    assert len(re.findall(r"worker \d+: \S+ Process \d+", lines)) == 1
    assert len(re.findall(r"worker 1: \S+ Loading ", lines)) == 1
    assert f"torch {torch.__version__}" in lines
    timed = set(re.findall(r"Stage (\w+) took", lines))
    assert (
        timed
        == result["stage_seconds"].keys()
        >= {"check", "anchors", "rounds", "trials", "polish", "export", "scores"}
    )


def test_eval_gives_the_reported_scores_from_the_same_job(default_run, text_job):
    scores = raymerge.evaluate(text_job, default_run / "model", overrides=KEYS)["scores"]
    assert scores["model"] == result_of(default_run)["scores"]["merged"]


def test_the_recipe_gives_the_polished_model_from_an_empty_store(default_run, tmp_path):
    resources = {"workers": 1, "cpus": 1, "gpus": 0}
    overrides = {"store": str(tmp_path / "store"), "resources": resources}
    result = raymerge.merge(default_run / "recipe.yaml", tmp_path / "again", overrides=overrides)
    assert result["statistics"] == {"computed": 3 + 1, "reused": 0}
    torch.testing.assert_close(
        weights_of(tmp_path / "again"), weights_of(default_run), atol=0, rtol=0
    )
    # A recipe applies the winning trial to both sides of its polish, and the search to neither.
    searched = result_of(default_run)["scores"]
    sides = {"polished": searched["merged"], "unpolished": result["scores"]["unpolished"]}
    assert result["scores"] == searched | sides
    for kind in ("two-sided-moments", "solutions", "polished"):
        assert not list((tmp_path / "store" / "v1" / kind).iterdir())


def test_a_trial_on_the_front_is_exported_and_a_harmful_polish_is_dropped(default_run, tmp_path):
    front = result_of(default_run)["search"]["front"]
    flagged = [int(row["trial"]) for row in trials_of(default_run) if row["on_front"] == "1"]
    assert [entry["trial"] for entry in front] == flagged
    recipe = default_run / front[-1]["recipe"]
    overrides = {"resources.workers": 1, "resources.keep_rounds": True}
    result = raymerge.merge(recipe, tmp_path / "trial", overrides=overrides)
    assert result["scores"]["merged"]["validation"] == front[-1]["validation"]
    overrides["polish"] = {"steps": 2, "learning_rate": 1}
    result = raymerge.merge(recipe, tmp_path / "harmed", overrides=overrides)
    assert result["statistics"]["computed"] == 0
    assert not result["polish"]["kept"]
    assert result["scores"]["merged"] == result["scores"]["unpolished"]
    assert yaml.safe_load((tmp_path / "harmed/recipe.yaml").read_text())["polish"] is False


def test_generation_needs_no_labels_and_guards_a_task_with_no_expert(
    cluster, generation_job, tmp_path
):
    folder = shutil.copytree(generation_job.parent, tmp_path / "suite")
    job = yaml.safe_load((folder / "job.yaml").read_text())
    for path in (*folder.glob("*/train.jsonl"), *folder.glob("*/validation.jsonl")):
        write_rows(path, [{"prompt": row["prompt"]} for row in read_rows(path)])
    others = [{"prompt": f"is w{n} w{other}"} for n in range(20) for other in range(7)]
    write_rows(folder / "other.jsonl", others)
    split = {"calibration": 0.6, "validation": 0.4, "test": 0}
    guard = {"data": "other.jsonl", "split": split, "max_new_tokens": 1}
    job["tasks"].append({"name": "guard", "kind": "generation", **guard})
    job |= {"method": {"moments": "compact"}, "objective": "label-free", "engine": "vllm"}
    job |= {"polish": {"steps": 100}, "search": {"trials": 4, "first_rung": 16}}
    (folder / "job.yaml").write_text(yaml.safe_dump(job))
    result = raymerge.search(folder / "job.yaml", tmp_path / "run")
    merged, anchor = result["scores"]["merged"], result["scores"]["anchor"]
    assert result["scores"]["experts"]["validation"]["tasks"] == {"first": 1, "last": 1}
    assert merged["validation"]["tasks"]["guard"] > anchor["validation"]["tasks"]["guard"]
    assert merged["test"]["mean"] > anchor["test"]["mean"]
    rows = read_rows(folder / "first" / "test.jsonl")
    assert greedy_accuracy(tmp_path / "run" / "model", rows) == merged["test"]["tasks"]["first"]
    lines = (tmp_path / "run" / "run.log").read_text()
    assert lines.count("Starting the vllm engine.") == lines.count(" in torch.float32.") == 1
    assert len(re.findall(r"\d Process \d", lines)) == 1
    first = Journal(tmp_path / "run" / "journal.jsonl").trials[0]
    assert [bool(rung.proxy_score) for rung in first.rungs] == [True, False]


def test_the_papers_preset_scores_every_trial_on_all_rows(text_job, tmp_path):
    overrides = {"method": None, "preset": "paper", "search.trials": 4, "resources.workers": 1}
    result = raymerge.search(text_job, tmp_path, overrides=overrides)
    scores = [float(row["score"]) for row in trials_of(tmp_path)]
    assert (result["method"], result["anchor"]) == ("bmm", "tsv")
    assert result["search"]["statuses"] == {"completed": 4}
    best = max(*scores, result["scores"]["anchor"]["validation"]["mean"])
    assert result["scores"]["merged"]["validation"]["mean"] == best
