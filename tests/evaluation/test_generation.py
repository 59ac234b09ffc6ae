"""Generation on real vLLM and on transformers. These tests fail, not skip, without vLLM."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from importlib import util

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import raymerge
from benchmarks.staging import run_until, worker_with
from raymerge.evaluation.engines import choose_engine
from raymerge.evaluation.grading import EvalRequest, ScoreRequest
from raymerge.models.device import DeviceSettings
from raymerge.runtime.machine import usable_cpus
from raymerge.tasks.batches import length_batches
from raymerge.tasks.example import LoglikelihoodRequest
from tests import vllm_probe
from tests.helpers import ON_CPU, greedy_accuracy, job_of_rows, plan_of, scores_on_test_rows
from tests.suites import SMOL, make_tokenizer, read_rows, save, write_rows
from tests.tiny import nudged, text_config
from tests.vllm_probe import SHOWN


def probe(mode, job, model, device, shards=1):
    if shards == 1:
        return vllm_probe.main(mode, job, model, device)
    # The shards' processes are forked, which a process that has used threads can't do safely.
    arguments = mode, job, model, device, shards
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
    worker = worker_with(plan, ON_CPU)
    folder = plan.experts[1].checkpoint.folder
    rows = read_rows(generation_job.parent / "first" / "test.jsonl")[:5]
    answers = {"first": [row["answer"] for row in rows]}
    asked = EvalRequest("test", {"first": range(5)}, answers)
    predictions = worker.score(ScoreRequest(plan.experts[1].checkpoint, asked)).predictions["first"]
    found = [prediction.log_probabilities for prediction in predictions]
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(folder),
        AutoTokenizer.from_pretrained(folder),
    )
    for row, given in zip(rows, found, strict=True):
        assert given == pytest.approx(likelihood(model, tokenizer, **row), abs=1e-4)


@pytest.fixture(scope="module")
def generation_run(generation_job, tmp_path_factory):
    out = tmp_path_factory.mktemp("generation-run")
    overrides = {"engine": "vllm", "method.statistics": "mixed", "search.trials": 10}
    return out, raymerge.search(generation_job, out, overrides=overrides)


def test_a_search_uses_one_vllm_engine(generation_run):
    out, result = generation_run
    assert result["engine"] == "vllm"
    assert result["search"]["trials"] == 10
    assert result["search"]["engines_started"] == 1
    assert "mix" in (out / "trials.csv").read_text().splitlines()[0].split(",")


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
    worker = worker_with(plan, ON_CPU)
    rows = read_rows(generation_job.parent / "first" / "test.jsonl")
    expert = plan.experts[0].checkpoint
    row_scores = scores_on_test_rows(plan, worker, expert, "first")["first"]
    reachable = [row for row in rows if not stop or "w3" not in row["answer"]]
    assert (len(reachable) < len(rows)) == bool(stop)
    assert sum(row_scores) == round(greedy_accuracy(expert.folder, reachable) * len(reachable))


@pytest.mark.parametrize("engine", ["transformers", "vllm"])
def test_an_expert_writes_the_answers_that_calibration_rows_lack(generation_job, tmp_path, engine):
    rows = read_rows(generation_job.parent / "first" / "train.jsonl")
    # One row keeps its answer, one leaves room for two tokens, and one fills the context.
    odd = [{"prompt": "w1", "answer": "w9 w9"}, *({"prompt": "w2 " * n} for n in (62, 64))]
    path = write_rows(tmp_path / "rows.jsonl", [{"prompt": row["prompt"]} for row in rows] + odd)
    whole, partial = (
        plan_of(generation_job, {"method": "two-sided", "rows.calibration": None, **keys})
        for keys in ({}, {"tasks.first.calibration": str(path)})
    )
    settings = DeviceSettings(engine, "float32", False)
    data = run_until(partial, "teacher_outputs", settings)[0].distillation
    decode = AutoTokenizer.from_pretrained(partial.base.folder).decode
    written, untouched = (
        [decode(example.tokens["input_ids"]) for example in data.teacher_outputs(index).examples]
        for index in range(2)
    )
    first, second = (
        [f"{decode(row.tokens['input_ids'])} {row.answer}" for row in each.rows]
        for each in whole.calibration_sets
    )
    assert untouched == second
    assert sum(text in written for text in first) > 0.9 * len(rows)
    assert min(written, key=len).endswith("w1 w9 w9")
    # An answer that the context cut off is kept. The row with no room has only its prompt.
    assert sorted(text.count("w2") for text in written if text.count("w2") >= 62) == [62, 64]


def test_an_engine_in_this_process_leaves_it_as_it_was(generation_job):
    """vLLM would fix the thread count, on which the bits of the rounds depend."""
    variables, threads = dict(os.environ), torch.get_num_threads()
    result = raymerge.evaluate(
        generation_job, generation_job.parent / "base", overrides={"engine": "vllm"}
    )
    assert (result["engine"], dict(os.environ)) == ("vllm", variables)
    for count in (threads + 1, threads):
        torch.set_num_threads(count)
        assert torch.get_num_threads() == count


@pytest.mark.skipif(usable_cpus() < 2, reason="needs two cores")
def test_vllm_scores_alike_at_each_thread_count_that_a_process_uses(tmp_path):
    torch.manual_seed(0)
    base = AutoModelForCausalLM.from_config(text_config("llama", hidden_size=64))
    save(tmp_path / "base", base, make_tokenizer(encoder=False))
    nudged(base, tmp_path / "expert", size=0.1)
    rows = [{"prompt": f"w{n} w{n // 2} is", "answer": f"w{n // 3} w1"} for n in range(20)]
    job = job_of_rows(tmp_path, tmp_path / "base", rows, scorer="perplexity")

    def perplexity(engine, cpus):
        keys = {"engine": engine, "precision": "float32", "resources": {"workers": 1, "cpus": cpus}}
        scores = raymerge.evaluate(job | keys, tmp_path / "expert")["scores"]
        return scores["model"]["validation"]["perplexity"]["task"]

    found = [perplexity("vllm", cpus) for cpus in (2, 1)]
    assert found == pytest.approx([perplexity("transformers", 1)] * 2, rel=1e-3)


def test_without_vllm_auto_uses_transformers_and_says_so(generation_job, monkeypatch):
    plan = plan_of(generation_job)
    assert choose_engine(plan.job, plan.layout, torch.cuda.is_available())[0].uses_vllm
    find_spec = util.find_spec
    monkeypatch.setattr(util, "find_spec", lambda n, *rest: n != "vllm" and find_spec(n, *rest))
    settings, notice = choose_engine(plan.job, plan.layout, on_gpu=False)
    assert settings.engine == "transformers"
    assert "vLLM isn't installed" in notice
    with pytest.raises(raymerge.RaymergeError, match=r"engine.*vLLM isn't installed"):
        plan_of(generation_job, {"engine": "vllm"})


def test_choices_are_read_from_the_prefix_cache_with_the_likelihoods_of_transformers(tmp_path):
    prompt = "Here is a short list of questions and their answers, in plain English. " * 8
    plan = plan_of(job_of_rows(tmp_path, SMOL, [{"prompt": prompt, "answer": "-"}]), command="eval")
    ids = plan.tasks[0].examples["validation"][0].tokens["input_ids"][:-4]
    # More single tokens than vLLM takes in one request, two short answers and a long one.
    endings = [[token] for token in range(140)] + [[260, 7], [260, 9]]
    requests = [LoglikelihoodRequest(ids + ending, len(ending)) for ending in endings]
    requests += [LoglikelihoodRequest(ids, scored) for scored in (1, 2, 50)]
    with closing(worker_with(plan, ON_CPU)) as worker:
        worker.load(plan.base)
        expected = worker.runner.engine.answer([], requests).likelihoods
    with closing(worker_with(plan, replace(ON_CPU, engine="vllm"))) as worker:
        worker.load(plan.base)
        llm, results = worker.runner.engine._llm, []
        generate = llm.generate
        llm.generate = lambda *x, **y: results.append(generate(*x, **y)) or results[-1]
        found = worker.runner.engine.answer([], requests).likelihoods
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.by_token == pytest.approx(theirs.by_token, abs=2e-2)
        assert ours.is_greedy == theirs.is_greedy
    assert any(each.is_greedy for each in found)
    computed = sum(len(x.prompt_token_ids) - x.num_cached_tokens for each in results for x in each)
    assert computed < 3.5 * len(ids)


def test_a_batch_leaves_room_for_its_answers():
    rows = [{"input_ids": [0] * 10}] * 100
    assert max(map(len, length_batches(rows, 1000))) == 100
    assert max(map(len, length_batches(rows, 1000, 190, 4000))) == 20


@pytest.mark.parametrize("family", ["qwen3", "mixtral", "qwen3_moe"])
def test_vllm_takes_each_familys_weights_and_scores_them_as_transformers_does(tmp_path, family):
    torch.manual_seed(0)
    sizes = {
        "hidden_size": 64,
        "head_dim": 32,
        "intermediate_size": 64,
        "moe_intermediate_size": 32,
    }
    base = AutoModelForCausalLM.from_config(text_config(family, **sizes))
    save(tmp_path / "base", base, make_tokenizer(encoder=False))
    nudged(base, tmp_path / "expert", size=0.1)
    rows = [{"prompt": f"w{n} w{n // 2} is", "answer": f"w{n // 3} w1"} for n in range(20)]
    job = job_of_rows(tmp_path, tmp_path / "base", rows, scorer="perplexity")
    found, expected, unswapped = (
        raymerge.evaluate(job | {"engine": engine, "precision": "float32"}, tmp_path / model)[
            "scores"
        ]["model"]["validation"]["perplexity"]["task"]
        for engine, model in (
            ("vllm", "expert"),
            ("transformers", "expert"),
            ("transformers", "base"),
        )
    )
    assert found == pytest.approx(expected, rel=1e-3)
    assert found != pytest.approx(unswapped, rel=1e-2)
