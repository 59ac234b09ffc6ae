"""Generation on real vLLM and on transformers. These tests fail, not skip, without vLLM."""

import json
import shutil
import subprocess
import sys
from importlib import util

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import raymerge
from raymerge.cluster.answering import complete_answers
from raymerge.cluster.fleet import Fleet
from raymerge.cluster.scorers import ScorerSetup
from raymerge.engines import choose_engine
from raymerge.engines.protocol import EngineSettings
from raymerge.grading import Questionnaire
from raymerge.progress import Progress
from raymerge.scorer import Request, Scorer
from raymerge.sizing import Workers
from tests.local import marks_on_test_rows, plan_of
from tests.suites import SMOL, read_rows, write_rows
from tests.vllm_probe import SHOWN


def probe(*arguments):
    """Each engine gets a process of its own, as it does in a search."""
    command = [sys.executable, "-m", "tests.vllm_probe", *map(str, arguments)]
    finished = subprocess.run(command, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr[-3000:]
    return json.loads(next(line for line in finished.stdout.splitlines() if line.startswith("[{")))


def assert_swap_equals_fresh_engine(job, exported, device, shards=1):
    before, swapped = probe("swap", job, exported, device, shards)
    (fresh,) = probe("fresh", job, exported, device)
    assert swapped["texts"] == fresh["texts"]
    assert swapped["logprobs"] == pytest.approx(fresh["logprobs"], abs=1e-3)
    assert swapped["texts"] != before["texts"]
    assert swapped["logprobs"] != pytest.approx(before["logprobs"], abs=1e-2)
    return swapped


def test_vllm_swaps_in_a_head_that_one_expert_untied(generation_job, tmp_path):
    job = shutil.copytree(generation_job.parent, tmp_path / "suite") / "job.yaml"
    expert = AutoModelForCausalLM.from_pretrained(generation_job.parent / "experts/last")
    expert.lm_head.weight = torch.nn.Parameter(expert.lm_head.weight.roll(1, dims=0))
    expert.config.tie_word_embeddings = False
    expert.save_pretrained(job.parent / "experts/last")
    assert_swap_equals_fresh_engine(job, tmp_path / "model", "cpu")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_swapped_engine_agrees_with_a_fresh_one(tmp_path, device):
    """A published fine-tune, whose tied embeddings differ from the base's."""
    # Longer than a cache block, so that a stale prefix cache would be hit.
    preamble = "Here is a short list of questions and their answers, in plain English. " * 3
    questions = ["Who are you?", "What is 2 + 3?", "Name a colour.", "Why is the sky blue?"]
    rows = [{"prompt": f"{preamble}\nQ: {text}\nA:", "answer": "-"} for text in questions]
    task = {"name": "chat", "kind": "generation", "expert": f"{SMOL}-Instruct", "stop": []}
    task |= {"validation": str(write_rows(tmp_path / "rows.jsonl", rows)), "max_new_tokens": 8}
    method = {"anchor": "average", "statistics": "data-free", "scale": 0.9}
    job = tmp_path / "job.yaml"
    job.write_text(json.dumps({"base": SMOL, "tasks": [task], "method": method}))
    swapped = assert_swap_equals_fresh_engine(job, tmp_path / "model", device)
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "model", dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    expected = likelihood(model, tokenizer, rows[0]["prompt"], SHOWN)
    assert swapped["likelihoods"][0] == pytest.approx(expected, abs=2e-2)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu(count=2))])
def test_an_engine_in_two_shards_takes_a_swap(generation_job, tmp_path, device):
    assert_swap_equals_fresh_engine(generation_job, tmp_path / "model", device, shards=2)


@pytest.mark.gpu(count=2)
def test_a_search_spans_two_gpus(cluster, generation_job, tmp_path):
    overrides = {"resources.gpus": 2, "method": "two-sided", "search.trials": 4}
    result = raymerge.search(generation_job, tmp_path, overrides=overrides)
    assert result["workers"]["gpus"] == 2
    rows = read_rows(generation_job.parent / "first" / "test.jsonl")
    found = result["scores"]["merged"]["test"]["tasks"]["first"]
    assert greedy_accuracy(tmp_path / "model", rows) == pytest.approx(found, abs=0.05)


def likelihood(model, tokenizer, prompt, answer):
    ids = tokenizer(f"{prompt} {answer}")["input_ids"]
    with torch.no_grad():
        predicted = model(torch.tensor([ids])).logits[0].log_softmax(dim=-1)
    start = len(tokenizer(prompt)["input_ids"])
    return [float(predicted[at - 1, ids[at]]) for at in range(start, len(ids))]


def test_the_transformers_engine_gives_the_likelihood_of_an_answer(generation_job):
    plan = plan_of(generation_job)
    scorer = Scorer(plan, EngineSettings("transformers", "float32", False), layers=[])
    folder = plan.experts[1].checkpoint.folder
    rows = read_rows(generation_job.parent / "first" / "test.jsonl")[:5]
    answers = {"first": [row["answer"] for row in rows]}
    asked = Questionnaire("test", {"first": range(5)}, answers)
    replies = scorer.score(Request(plan.experts[1].checkpoint, asked)).replies["first"]
    found = [reply.log_probabilities for reply in replies]
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(folder),
        AutoTokenizer.from_pretrained(folder),
    )
    for row, own in zip(rows, found, strict=True):
        assert own == pytest.approx(likelihood(model, tokenizer, **row), abs=1e-4)


@pytest.fixture(scope="module")
def generation_run(cluster, generation_job, tmp_path_factory):
    out = tmp_path_factory.mktemp("generation-run")
    overrides = {"engine": "vllm", "method.statistics": "mixed", "search.trials": 10}
    return out, raymerge.search(generation_job, out, overrides=overrides)


def test_a_search_uses_one_vllm_engine(generation_run):
    out, result = generation_run
    assert result["engine"] == "vllm"
    assert result["search"]["trials"] == 10
    assert result["search"]["engines_started"] == 1
    assert "mix" in (out / "trials.csv").read_text().splitlines()[0].split(",")


def greedy_accuracy(folder, rows):
    model, loading = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(loading.values())
    tokenizer, right = AutoTokenizer.from_pretrained(folder), 0
    for row in rows:
        inputs = tokenizer(row["prompt"], return_tensors="pt")
        new = model.generate(**inputs, max_new_tokens=6)[0, inputs["input_ids"].shape[1] :]
        right += tokenizer.decode(new, skip_special_tokens=True) == row["answer"]
    return right / len(rows)


def test_vllm_scores_hold_for_the_exported_model_on_transformers(generation_run, generation_job):
    out, result = generation_run
    for task in ("first", "last"):
        rows = read_rows(generation_job.parent / task / "test.jsonl")
        for name, folder in (
            ("merged", out / "model"),
            ("experts", generation_job.parent / "experts" / task),
        ):
            assert greedy_accuracy(folder, rows) == result["scores"][name]["test"]["tasks"][task]
    assert result["scores"]["experts"]["test"]["mean"] > 0.8


@pytest.mark.parametrize("stop", [None, ["w3"]])
def test_the_transformers_engine_scores_as_unbatched_generation_does(generation_job, stop):
    plan = plan_of(generation_job, {"tasks.first.stop": stop})
    scorer = Scorer(plan, EngineSettings("transformers", "float32", False), layers=[])
    rows = read_rows(generation_job.parent / "first" / "test.jsonl")
    expert = plan.experts[0].checkpoint
    marks = marks_on_test_rows(plan, scorer, expert, "first")["first"]
    reachable = [row for row in rows if not stop or "w3" not in row["answer"]]
    assert (len(reachable) < len(rows)) == bool(stop)
    assert sum(marks) == round(greedy_accuracy(expert.folder, reachable) * len(reachable))


@pytest.mark.parametrize("engine", ["transformers", "vllm"])
def test_an_expert_writes_the_answers_that_calibration_rows_lack(
    cluster, generation_job, tmp_path, engine
):
    rows = read_rows(generation_job.parent / "first" / "train.jsonl")
    # One row keeps its answer, one leaves room for two tokens, and one fills the context.
    odd = [{"prompt": "w1", "answer": "w9 w9"}, *({"prompt": "w2 " * n} for n in (62, 64))]
    path = write_rows(tmp_path / "rows.jsonl", [{"prompt": row["prompt"]} for row in rows] + odd)
    whole, partial = (
        plan_of(generation_job, {"method": "two-sided", "rows.calibration": None, **keys})
        for keys in ({}, {"tasks.first.calibration": str(path)})
    )
    fleet = Fleet(Workers(1, 1, 0))
    setup = ScorerSetup.of(partial, EngineSettings(engine, "float32", False), fleet, [])
    written, untouched = complete_answers(partial.lessons, setup, fleet, Progress())
    assert untouched == [row.answer for row in whole.lessons[1].rows]
    prompts = [tuple(row.tokens["input_ids"]) for row in partial.lessons[0].rows]
    by_prompt = dict(zip(prompts, written, strict=True))
    known = whole.lessons[0].rows
    right = sum(by_prompt[tuple(row.tokens["input_ids"])] == row.answer for row in known)
    assert right > 0.9 * len(rows)
    assert (by_prompt[min(prompts, key=len)], by_prompt[max(prompts, key=len)]) == ("w9 w9", "")


def test_without_vllm_auto_uses_transformers_and_says_so(generation_job, monkeypatch):
    plan = plan_of(generation_job)
    assert choose_engine(plan.job, plan.layout, torch.cuda.is_available())[0].name == "vllm"
    find_spec = util.find_spec
    monkeypatch.setattr(util, "find_spec", lambda n, *rest: n != "vllm" and find_spec(n, *rest))
    settings, notice = choose_engine(plan.job, plan.layout, on_gpu=False)
    assert settings.name == "transformers"
    assert "vLLM isn't installed" in notice
    with pytest.raises(raymerge.RaymergeError, match=r"engine.*vLLM isn't installed"):
        plan_of(generation_job, {"engine": "vllm"})
