"""No row that a model is scored on helps to make it."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from raymerge import RaymergeError
from raymerge.tasks.data.questions import Question
from raymerge.tasks.data.separation import Separation
from tests.helpers import plan_of
from tests.suites import SMOL, make_tokenizer, read_rows, write_lm_eval_task, write_rows
from tests.tasks.test_lm_eval import CHOICE, INSTRUCT, job_of, sums


def ids(rows):
    return {tuple(getattr(row, "tokens", row)["input_ids"]) for row in rows}


def long_rows(numbers, label="low"):
    """Longer than any of the suite's own."""
    return [{"text": f"w{number} " + "w1 " * 8, "label": label} for number in numbers]


@pytest.mark.parametrize("method", ["bmm", "two-sided", "fisher"])
def test_no_tasks_scored_rows_calibrate_and_no_test_row_is_searched(own_job, method):
    folder = own_job.parent
    shouted = [{"text": f" {row['text'].upper()}"} for row in long_rows(range(12))]
    write_rows(folder / "low/train.jsonl", shouted + long_rows(range(12, 20)))
    write_rows(folder / "low/validation.jsonl", long_rows(range(6)))
    write_rows(folder / "low/test.jsonl", long_rows(range(4, 9)))
    write_rows(folder / "third/test.jsonl", long_rows([0, 10, 11, 12], "a"))
    plan = plan_of(own_job, {"method": method})

    def numbers(rows):
        return sorted(each[1] - 7 for each in ids(rows))

    assert numbers(plan.tasks[0].examples["test"]) == [4, 5, 6, 7, 8]
    assert numbers(plan.tasks[0].examples["validation"]) == [1, 2, 3]
    trained = (
        plan.calibration_sets[0].rows if plan.calibration_sets else plan.experts[0].calibration
    )
    assert (len(trained), numbers(trained)[1:]) == (8, list(range(13, 20)))
    said = "\n".join(plan.notices)
    assert "low/train.jsonl: 12 of its calibration rows are left out" in said
    assert "low/validation.jsonl: 3 of its validation rows are left out" in said


@pytest.mark.parametrize(
    ("key", "file"),
    [("calibration", "test"), ("calibration", "validation"), ("validation", "test")],
)
def test_a_use_with_no_rows_left_is_refused(text_job, key, file):
    with pytest.raises(RaymergeError, match=rf"tasks\.0\.{key}.*leaves no {key} rows"):
        plan_of(text_job, {f"tasks.low.{key}": f"low/{file}.jsonl"})


def test_one_file_serves_both_uses_where_validation_takes_a_sample(text_job):
    keys = {
        "tasks.low.validation": "low/train.jsonl",
        "rows": {"validation": 50, "calibration": 99},
    }
    plan = plan_of(text_job, keys)
    validation, calibration = plan.tasks[0].examples["validation"], plan.experts[0].calibration
    assert (len(validation), len(calibration)) == (50, 99)
    assert not ids(validation) & ids(calibration)


def test_an_experts_own_file_and_the_shots_hold_no_scored_prompt(generation_job, tmp_path):
    scored = read_rows(generation_job.parent / "last/test.jsonl")
    path = str(write_rows(tmp_path / "own.jsonl", [*scored, {"prompt": "is is", "answer": "w0"}]))
    keys = {"tasks.first.calibration": None, "tasks.first.shots": {"count": 1, "file": path}}
    keys |= {"experts.own": {"checkpoint": "experts/first", "calibration": path}}
    plan, words = plan_of(generation_job, keys), make_tokenizer(encoder=False)
    assert [words.decode(row["input_ids"]) for row in plan.experts[0].calibration] == ["is is w0"]
    prompts = map(words.decode, map(list, ids(plan.tasks[0].examples["test"])))
    assert all(prompt.startswith("is is w0 first") for prompt in prompts)


def test_questions_that_differ_in_their_choices_are_not_twins(generation_job, tmp_path):
    rows = [{"prompt": "first is", "choices": [f"w{n}", "last"], "answer": 0} for n in range(9)]
    parts = {"calibration": rows[:4], "validation": rows[3:7], "test": rows[6:]}
    keys = {
        f"tasks.first.{u}": str(write_rows(tmp_path / f"{u}.jsonl", x)) for u, x in parts.items()
    }
    plan = plan_of(generation_job, keys | {"tasks.first.scorer": "multiple-choice"})
    assert len(plan.experts[0].calibration) == len(plan.tasks[0].examples["validation"]) == 3


@pytest.mark.parametrize("has_train", [True, False])
def test_lm_eval_shows_and_calibrates_on_no_scored_row(tmp_path, has_train):
    """With no training split, lm-eval alone would take its shots from the test rows."""
    rows = sums(40)
    splits = {"test": rows[:24]} | ({"train": rows[12:]} if has_train else {})
    file = write_lm_eval_task(tmp_path, "sums", splits, **CHOICE, num_fewshot=2)
    plan = plan_of(job_of({"lm_eval": str(file), "expert": INSTRUCT}, base=SMOL))
    words = AutoTokenizer.from_pretrained(SMOL)

    def asked(rows):
        prompts = (words.decode(row.tokens["input_ids"]) for row in rows)
        return [[line.split(" =")[0] for line in prompt.split("\n\n")] for prompt in prompts]

    scored = asked(row for example in plan.tasks[0].examples.values() for row in example)
    seen = {shot for each in scored for shot in each[:-1]}.union(
        *asked(plan.calibration_sets[0].rows)
    )
    assert {len(each) for each in scored} == {3}
    assert len(scored) == (24 if has_train else 18)
    assert not seen & {each[-1] for each in scored}


@given(st.integers(1, 30), st.sets(st.integers(1, 30)), st.none() | st.integers(1, 30))
def test_a_sample_is_as_full_as_the_barred_rows_allow(count, barred, limit):
    separation, given = (
        Separation(),
        ("calibration", "file", count, list, lambda x: Question(str(x))),
    )
    unbarred = separation.choose(*given, limit)
    separation.barred["calibration"].update(Question(str(number)) for number in barred)
    chosen = separation.choose(*given, limit)
    allowed = set(range(count)) - barred
    assert set(unbarred) - barred <= set(chosen) <= allowed
    assert len(chosen) == min(len(allowed), limit or count)
    assert bool(separation.notices) == (chosen != unbarred)
