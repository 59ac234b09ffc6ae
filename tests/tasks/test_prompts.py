"""Chat templates, system prompts, shots and lengths, on a real tokenizer."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from raymerge import RaymergeError
from raymerge.tasks.prompts import fill
from tests.helpers import job_of_rows, plan_of
from tests.suites import SMOL, write_rows

INSTRUCT = f"{SMOL}-Instruct"
ROW = {"prompt": "Name a colour.", "answer": "Blue"}
TWIN = ROW | {"prompt": "Name a shade."}
SHOT = {"prompt": "Name a {prompt}.", "answer": "Pear"}


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(INSTRUCT)


@pytest.fixture
def job(tmp_path):
    return job_of_rows(
        tmp_path,
        SMOL,
        [ROW],
        expert=INSTRUCT,
        calibration=str(write_rows(tmp_path / "train.jsonl", [TWIN])),
        system="Be brief.",
        template="Q: {prompt}\nA:",
        shots={"count": 1, "file": str(write_rows(tmp_path / "shots.jsonl", [SHOT]))},
    )


def test_a_plain_prompt_is_system_shots_and_question(job, tokenizer):
    (row,) = plan_of(job).tasks[0].examples["validation"]
    expected = "Be brief.\n\nQ: Name a {prompt}.\nA: Pear\n\nQ: Name a colour.\nA:"
    assert tokenizer.decode(row.tokens["input_ids"]) == expected


def test_a_chat_takes_the_experts_template_where_the_base_has_none(job, tokenizer):
    plan = plan_of(job, {"tasks.task.chat": True, "tasks.task.template": None})
    turns = {"system": "Be brief.", "user": SHOT["prompt"], "assistant": "Pear"}
    messages = [{"role": r, "content": t} for r, t in (*turns.items(), ("user", ROW["prompt"]))]
    expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert plan.tasks[0].examples["validation"][0].tokens["input_ids"] == expected
    assert str(plan.tokenizer) == INSTRUCT


@pytest.mark.parametrize(("chat", "response"), [(False, " Blue"), (True, "Blue")])
def test_calibration_is_formatted_as_scoring_is(job, tokenizer, chat, response):
    two_sided, bmm = (
        plan_of(job, {"tasks.task.chat": chat, "method": method}) for method in ("two-sided", "bmm")
    )
    twin = {"tasks.task.validation": job["tasks"][0]["calibration"], "tasks.task.chat": chat}
    scored = plan_of(job, twin, "eval").tasks[0].examples["validation"][0].tokens
    (taught,), (calibrated,) = two_sided.calibration_sets[0].rows, bmm.experts[0].calibration
    assert (taught.tokens, taught.answer) == (scored, "Blue")
    assert calibrated["input_ids"] == scored["input_ids"] + tokenizer(response)["input_ids"]


def test_a_chat_needs_a_template(tmp_path):
    with pytest.raises(RaymergeError, match=r"chat.*no checkpoint of the job has a chat template"):
        plan_of(job_of_rows(tmp_path, SMOL, [ROW], chat=True), command="eval")


def test_an_overlong_prompt_is_reported_and_never_cut(generation_job, tmp_path):
    rows = [{"prompt": "w1 " * words, "answer": "w2"} for words in (58, 59, 3)]
    job = job_of_rows(tmp_path, generation_job.parent / "base", rows)
    with pytest.raises(RaymergeError, match=r"v\.jsonl:2: 59 tokens and 6 new ones exceed.* 64"):
        plan_of(job, command="eval")
    plan = plan_of(job, {"tasks.task.overlong": "skip"}, "eval")
    assert [len(row.tokens["input_ids"]) for row in plan.tasks[0].examples["validation"]] == [58, 3]
    (notice,) = plan.notices
    assert "1 of 3 validation rows are left out" in notice and "v.jsonl:2" in notice


def test_shots_cannot_come_from_the_scored_rows(job):
    with pytest.raises(RaymergeError, match="give away answers"):
        plan_of(job, {"tasks.task.shots.file": job["tasks"][0]["validation"]})


@given(*[st.lists(st.sampled_from(["{reply}", "{prompt}", "{", "\\1", "a"])).map("".join)] * 2)
def test_a_users_text_stays_text_in_a_template(prompt, prediction):
    assert (
        fill("{prompt}|{x}|{reply}", prompt=prompt, reply=prediction)
        == f"{prompt}|{{x}}|{prediction}"
    )
