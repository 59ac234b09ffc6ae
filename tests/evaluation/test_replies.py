"""Reasoning, limits on length, loops, sampling and the charge for length, with a thinking model."""

import random
from importlib.util import find_spec

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

import raymerge
from raymerge.evaluation.objective import Objective
from raymerge.tasks.reasoning import is_looping, until_repeated
from tests.helpers import distillation_of, plan_of, result_of, trials_of
from tests.suites import WORDS, make_tokenizer, read_rows, save, train, write_rows

ENGINES = [
    "transformers",
    pytest.param("vllm", marks=pytest.mark.skipif(not find_spec("vllm"), reason="needs vLLM")),
]
THOUGHTS = [f"t{number}" for number in range(70)]
#: What the model writes after each word. After w3 it never ends, and after w4 it tosses a coin.
REPLIES = {
    "w0": ["<think>", "\n", "w9", "</think>", "\n", "w10", "[SEP]"],
    "w1": ["<think>", *THOUGHTS, "</think>", "\n", "w11", "[SEP]"],
    "w2": ["w12", "[SEP]"],
    "w3": ["<think>", *["w7", "w8"] * 38],
}


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    torch.manual_seed(0)
    folder, tokenizer = tmp_path_factory.mktemp("thinker"), make_tokenizer(False)
    tokenizer.add_tokens(["\n", *THOUGHTS])
    tokenizer.add_tokens(["<think>", "</think>"], special_tokens=True)
    sizes = {
        "hidden_size": 64,
        "intermediate_size": 64,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    config = LlamaConfig(vocab_size=128, max_position_embeddings=128, eos_token_id=3, **sizes)
    save(folder / "base", model := LlamaForCausalLM(config), tokenizer)
    texts = [[word, *reply] for word, reply in REPLIES.items()]
    texts += [["w4", side, "[SEP]"] for side in ("w13", "w14")]
    rows = [torch.tensor([tokenizer.convert_tokens_to_ids(text)]) for text in texts]
    train(model, range(32), lambda _: sum(model(x, labels=x).loss for x in rows), 130)
    save(folder / "expert", model, tokenizer)
    return folder


def job_of(thinker, folder, answers, **keys):
    rows = write_rows(
        folder / "rows.jsonl", [{"prompt": x, "answer": y} for x, y in answers.items()]
    )
    task = {"name": "t", "kind": "generation", "expert": str(thinker / "expert"), "test": str(rows)}
    return {
        "base": str(thinker / "base"),
        "tasks": [task | keys],
        "method": "average",
        "engine": "transformers",
        "precision": "float32",
    }


def replies_of(job, out):
    raymerge.merge(job, out)
    return {line["input"]: line["models"]["experts"] for line in read_rows(out / "replies.jsonl")}


ANSWERS = {"w0": "w10", "w1": "w11", "w2": "w12", "w3": "w13"}


def test_the_answer_after_the_reasoning_is_scored_however_long_that_is(thinker, tmp_path):
    replies = replies_of(job_of(thinker, tmp_path, ANSWERS), tmp_path / "out")
    assert [replies[word]["score"] for word in ANSWERS] == [1, 1, 1, 0]
    assert "t69" in replies["w1"]["reasoning"] and replies["w1"]["tokens"] == 74
    counts = result_of(tmp_path / "out")["replies"]["endings"]["t"]["experts"]
    assert (counts["cut"], counts["loop"]) == (0, 1)
    assert "Replies with no end" in (tmp_path / "out" / "report.html").read_text()


def test_the_jobs_own_limit_holds_and_its_cuts_are_counted(thinker, tmp_path):
    replies = replies_of(job_of(thinker, tmp_path, ANSWERS, max_new_tokens=40), tmp_path / "out")
    assert [replies[word].get("ending") for word in ANSWERS] == [None, "cut", None, "loop"]
    assert [replies[word]["score"] for word in ANSWERS] == [1, 0, 1, 0]


def test_answers_with_no_end_calibrate_unless_the_job_drops_them(thinker, tmp_path):
    prompts = [{"prompt": word} for word in ["w0"] * 16 + ["w1", "w3"]]
    keys = {"calibration": str(write_rows(tmp_path / "c.jsonl", prompts)), "max_new_tokens": 40}
    job = job_of(thinker, tmp_path, {"w2": "w12"}, **keys) | {"method": "two-sided"}

    def lengths(keys):
        examples = distillation_of(plan_of(job | keys)).teacher_outputs(0).examples
        return sorted(example.target_count for example in examples)

    assert lengths({"unfinished_answers": "drop"}) == [7] * 16
    # The loop is cut after its second turn, and the other at the limit.
    assert lengths({}) == [6, *[7] * 16, 41]


@pytest.mark.parametrize("engine", ENGINES)
def test_samples_are_seeded_and_a_rows_score_is_their_mean(thinker, tmp_path, engine):
    job = job_of(
        thinker,
        tmp_path,
        {"w4": "w13", "w1": "w11"},
        sampling={"samples": 12, "top_k": 2, "top_p": 0.9},
    )
    first = replies_of(job | {"engine": engine}, tmp_path / "a")
    drawn = [x["reply"] for x in (first["w4"], *first["w4"]["other_samples"])]
    assert set(drawn) == {"w13", "w14"}
    assert (first["w4"]["score"], first["w1"]["score"]) == (drawn.count("w13") / 12, 1)
    if engine == "transformers":
        alone = job_of(thinker, tmp_path, {"w4": "w13"}, sampling=job["tasks"][0]["sampling"])
        assert replies_of(alone, tmp_path / "b")["w4"] == first["w4"]


def test_vllm_samples_prompts_that_it_reads_in_two_chunks(generation_job, tmp_path):
    rng = random.Random(0)
    rows = [{"prompt": " ".join(rng.choices(WORDS, k=45)), "answer": "w1"} for _ in range(40)]
    keys = {"engine": "vllm", "tasks.first.sampling": {"seed": 1}, "rows.test": 1}
    keys |= {"tasks.first.validation": str(write_rows(tmp_path / "long.jsonl", rows))}
    result = raymerge.evaluate(generation_job, generation_job.parent / "base", overrides=keys)
    assert result["scores"]["model"]["validation"]["rows"]["first"] == 40


def test_a_search_charges_for_length_and_reports_scores_without_it(generation_job, tmp_path):
    keys = {"objective.length_penalty": 10, "search.trials": 10, "engine": "transformers"}
    result = raymerge.search(generation_job, tmp_path / "out", overrides=keys)
    scores = result["scores"]["merged"]["validation"]
    assert list(scores["tasks"]) == ["first", "last"]
    assert 0.01 < scores["mean"] - result["objective"]["value"] < 0.04
    assert max(int(trial["rows"]) for trial in trials_of(tmp_path / "out")) == 128
    objective = Objective(plan_of(generation_job, keys).job)
    terse, wordy = ({"first": [1, 0], "first/length": [cost] * 2} for cost in (-0.1, -0.2))
    assert objective.value(terse) - objective.value(wordy) == pytest.approx(0.1)


def test_a_loop_is_told_from_a_long_reply():
    text = random.Random(0).choices(range(len(WORDS)), k=400)
    assert not is_looping(text) and not is_looping(text + text[-90:])
    assert is_looping(text + text[-90:] * 2) and is_looping(text + [1] * 32)


def test_a_loop_is_cut_after_its_second_turn():
    opening, turn = "Here is a list:\n", "- one more thing.\n"
    assert until_repeated(opening + turn * 40 + turn[:5]) == (opening + turn * 2)[:-1]
    assert until_repeated(opening + turn * 2) == opening + turn * 2
