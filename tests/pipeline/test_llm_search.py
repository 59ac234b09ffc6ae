"""One search on vLLM over tasks of every sort, and the scorers that need a live model."""

import math

import pytest
import torch
import yaml
from transformers import AutoModelForCausalLM, AutoTokenizer

import raymerge
from benchmarks.staging import worker_with
from raymerge.evaluation.grading import EvalRequest, Grader, ScoreRequest
from tests.helpers import ON_CPU, job_of_rows, plan_of
from tests.suites import WORDS, read_rows, write_lm_eval_task, write_rows


def with_choices(rows):
    return [row | {"choices": sorted([row["answer"], *WORDS[:2]])} for row in rows]


@pytest.fixture(scope="module")
def mixed_job(generation_job, tmp_path_factory):
    folder, suite = tmp_path_factory.mktemp("mixed"), generation_job.parent
    (folder / "own.py").write_text(
        "def mark(reply, row):\n    return reply.split()[:1] == row['answer'].split()[:1]\n"
    )
    last = {s: read_rows(suite / "last" / f"{s}.jsonl") for s in ("train", "validation", "test")}
    harness = write_lm_eval_task(
        folder,
        "harness",
        last,
        doc_to_text="prompt",
        doc_to_target="answer",
        generation_kwargs={"max_gen_toks": 6},
        metric_list=[{"metric": "exact_match"}],
    )
    job = yaml.safe_load(generation_job.read_text())
    first = {key: str(suite / job["tasks"][0][key]) for key in ("expert", "validation", "test")}
    first |= {"kind": "generation", "max_new_tokens": 6}
    chosen = {s: str(write_rows(folder / f"{s}.jsonl", with_choices(last[s]))) for s in last}
    found = {"name": "python", "function": "own.py:mark"}
    job["tasks"] = [
        {"name": "own", **first, "scorer": found, "calibration": str(suite / "first/train.jsonl")},
        {"name": "perplexity", **first, "scorer": "perplexity"},
        {"name": "harness", "expert": str(suite / "experts/last"), "lm_eval": harness.name},
        {"name": "choice", "kind": "generation", "scorer": "multiple-choice"}
        | {"expert": str(suite / "experts/last"), "calibration": chosen.pop("train"), **chosen},
    ]
    job |= {"base": str(suite / "base"), "engine": "vllm", "polish": {"steps": 8}}
    job["method"], job["search"]["trials"] = {"rounds": 2, "anchor": "tsv"}, 5
    (folder / "job.yaml").write_text(yaml.safe_dump(job))
    return folder / "job.yaml"


@pytest.fixture(scope="module")
def mixed_run(mixed_job):
    return raymerge.search(mixed_job, mixed_job.parent / "run")


def test_a_search_improves_on_its_anchor_over_mixed_scorers(mixed_run):
    scores = {name: each["test"] for name, each in mixed_run["scores"].items()}
    assert mixed_run["search"]["statuses"].keys() == {"completed", "stopped"}
    assert min(scores["experts"]["tasks"].values()) > 0.5
    assert scores["merged"]["mean"] > scores["anchor"]["mean"]


def test_its_recipe_keeps_every_tasks_keys(mixed_run, mixed_job):
    recipe = mixed_job.parent / "run" / "recipe.yaml"
    for original, again in zip(plan_of(mixed_job).tasks, plan_of(recipe).tasks, strict=True):
        assert (again.examples, again.stop) == (original.examples, original.stop)
        assert again.scorer.identity() == original.scorer.identity()
        assert again.spec.max_new_tokens == original.spec.max_new_tokens


def test_a_changed_scorer_stops_a_resume(mixed_run, mixed_job):
    file = mixed_job.parent / "own.py"
    source = file.read_text()
    file.write_text(source.replace("[:1]", "[:2]"))
    with pytest.raises(raymerge.RaymergeError, match="tasks"):
        raymerge.search(mixed_job, mixed_job.parent / "run")
    file.write_text(source)


def test_perplexity_is_that_of_transformers_loss(mixed_run, mixed_job, generation_job):
    folder = mixed_job.parent / "run" / "model"
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(folder),
        AutoTokenizer.from_pretrained(folder),
    )
    row_scores = []
    for row in read_rows(generation_job.parent / "first" / "test.jsonl"):
        ids = tokenizer(f"{row['prompt']} {row['answer']}", return_tensors="pt")["input_ids"]
        labels = ids.masked_fill(torch.arange(ids.shape[1]) < len(row["prompt"].split()), -100)
        row_scores.append(math.exp(-model(ids, labels=labels).loss.item()))
    found = mixed_run["scores"]["merged"]["test"]["tasks"]["perplexity"]
    assert found == pytest.approx(sum(row_scores) / len(row_scores), abs=1e-3)


def test_a_rung_of_all_tasks_is_one_call_to_the_engine(mixed_job):
    plan = plan_of(mixed_job)
    worker, calls = worker_with(plan, ON_CPU), []
    answer = worker.runner.engine.answer
    worker.runner.engine.answer = lambda *given: calls.append(given) or answer(*given)
    asked = EvalRequest("validation", {task.name: range(3) for task in plan.tasks})
    worker.score(ScoreRequest(plan.base, asked))
    ((questions, requests),) = calls
    assert (sum(len(rows) for _, rows in questions), len(requests)) == (2 * 3, 3 + 3 * 3)


@pytest.mark.parametrize("name", ["refusal", "over-refusal"])
def test_the_judge_reads_each_reply(generation_job, tmp_path, name):
    """This expert counts on from the last word, so as a judge it gives the word after a reply."""
    counter = generation_job.parent / "experts" / "first"
    judge = {"checkpoint": str(counter), "question": "first {reply} is"}
    judge |= {"refused": "w3", "complied": "w8"}
    rows = [{"prompt": "first w9 w0 is"}, {"prompt": "first w9 w5 is"}]
    job = job_of_rows(tmp_path, counter, rows, scorer={"name": name, "judge": judge})
    plan = plan_of(job, command="eval")
    asked = EvalRequest("validation", {"task": range(2)})
    predictions = worker_with(plan, ON_CPU).score(ScoreRequest(plan.base, asked)).predictions
    row_scores = Grader({"task": plan.tasks[0]}, False).grade(asked, predictions).row_scores["task"]
    assert row_scores == ([1, 0] if name == "refusal" else [0, 1])
