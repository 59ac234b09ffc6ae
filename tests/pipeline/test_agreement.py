"""Tasks and experts with only calibration rows have a say, by agreement with their teachers."""

import math

import pytest
import torch
import yaml
from transformers import AutoModelForCausalLM

import raymerge
from raymerge.config.job_file import load_job
from raymerge.pipeline.check import check_job
from raymerge.tasks.example import Prediction
from raymerge.tasks.outputs import Classes, Embeddings, Labels, NextTokens, Tags, Values
from tests.helpers import plan_of
from tests.pipeline.test_budget import assert_recipe_gives_the_model
from tests.suites import write_rows

ONE = {"resources": {"gpus": 0, "workers": 1}, "engine": "transformers"}
USES = ("calibration", "validation", "test")


def tasks_of(job):
    tasks = yaml.safe_load(job.read_text())["tasks"]
    return [
        task | {key: str(job.parent / task[key]) for key in ("expert", *USES)} for task in tasks
    ]


def without(task, *keys):
    return {key: value for key, value in task.items() if key not in keys}


def job_with(job, *tasks, **keys):
    return {"base": str(job.parent / "base"), "tasks": list(tasks), **ONE, **keys}


@pytest.fixture
def guarded(generation_job, tmp_path):
    """A base with one skill, a fine-tune that has traded it for another, and a task to guard it."""
    first, last = tasks_of(generation_job)
    guard = without(first, "expert", "validation")
    return job_with(generation_job, guard, last, base=first["expert"])


def test_a_guard_keeps_the_search_from_exporting_a_model_that_has_forgotten(guarded, tmp_path):
    """The polish repairs the base's skill, at a cost to the only task that has validation rows."""
    keys = {"method": {"name": "average", "scale": 1}, "polish.steps": 24, "search.first_rung": 16}
    heard = raymerge.search(guarded, tmp_path / "run", overrides=keys)
    deaf = raymerge.search(guarded, tmp_path / "deaf", overrides=keys | {"hold_out": 0})

    kept, lost = (x["scores"]["merged"]["test"]["tasks"]["first"] for x in (heard, deaf))
    assert (heard["polish"]["kept"], deaf["polish"]["kept"]) == (True, False) and kept > lost
    assert heard["agreement"] == {"first (agreement)": "first"}
    scores = {
        k: x["validation"]["tasks"].get("first (agreement)") for k, x in heard["scores"].items()
    }
    assert scores["base"] == 1 > scores["merged"] > scores["anchor"]
    report = (tmp_path / "run" / "report.html").read_text()
    assert "not accuracy: first (agreement)" in report and "had no say" not in report
    assert_recipe_gives_the_model(tmp_path / "run", tmp_path / "again")
    again = raymerge.evaluate(guarded, tmp_path / "run" / "model", overrides=keys)
    assert again["scores"]["model"] == heard["scores"]["merged"]


def test_a_generators_agreement_is_what_transformers_gives(guarded):
    held = plan_of(guarded, command="eval").tasks[-1]
    student = guarded["tasks"][1]["expert"]
    models = [AutoModelForCausalLM.from_pretrained(x) for x in (guarded["base"], student)]
    shares = []
    for row in held.examples["validation"]:
        prompt = torch.tensor([row.tokens["input_ids"]])
        whole = models[0].generate(prompt, max_new_tokens=6, do_sample=False)
        theirs, ours = (
            x(whole).logits[0, :-1].softmax(-1).gather(1, whole[0, 1:, None]) for x in models
        )
        shares.append((ours / theirs)[prompt.shape[1] - 1 :].clamp(max=1).log().mean().exp().item())
    found = raymerge.evaluate(guarded, student)["scores"]["model"]["validation"]["tasks"]
    assert found[held.name] == pytest.approx(sum(shares) / len(shares), abs=2e-3)


@pytest.mark.parametrize("method", ["two-sided", "bmm"])
@pytest.mark.parametrize("rows", [8, 64, 1024])
def test_the_same_rows_are_held_out_at_any_limit_and_calibrate_nothing(text_job, method, rows):
    low, third, pair = tasks_of(text_job)
    own = {"own": {"checkpoint": pair["expert"], "calibration": pair["calibration"]}}
    job = job_with(text_job, low, without(third, "validation"), experts=own, method=method)
    plan, other = (plan_of(job, {"rows.calibration": x}, "search") for x in (rows, 100))

    assert [task.name for task in plan.tasks[2:]] == ["third (agreement)", "own (agreement)"]
    assert [task.examples for task in plan.tasks] == [task.examples for task in other.tasks]
    held = [row.tokens for task in plan.tasks[2:] for row in task.examples["validation"]]
    used = [[x.tokens for x in each.rows] for each in plan.calibration_sets]
    used = used or [expert.calibration for expert in plan.experts]
    assert len(held) == pytest.approx(2 * 256 / 5, abs=3)
    assert not any(row in held for some in used for row in some)
    # Another task's file may have a few of the same texts.
    assert all(min(rows - 2, 195) <= len(some) <= rows for some in used)


def test_a_single_row_is_not_held_out_and_the_user_hears_so(text_job, tmp_path):
    low, third, _ = tasks_of(text_job)
    one = {"calibration": str(write_rows(tmp_path / "one.jsonl", [{"text": "w1 w1 w1 w1"}]))}
    plan = plan_of(job_with(text_job, low, without(third, "validation") | one), command="search")
    assert len(plan.tasks) == 2 and any("too few others" in notice for notice in plan.notices)


def test_a_task_may_not_take_the_name_of_anothers_agreement(text_job):
    low, third, _ = tasks_of(text_job)
    job = job_with(text_job, low | {"name": "third (agreement)"}, without(third, "validation"))
    with pytest.raises(raymerge.RaymergeError, match="the held-out rows of third"):
        plan_of(job, command="search")


def test_a_merge_that_chooses_nothing_holds_nothing_out(text_job):
    low, third, _ = tasks_of(text_job)
    plan = plan_of(job_with(text_job, low, without(third, "validation"), polish=False))
    assert len(plan.tasks) == 2 and len(plan.calibration_sets[1].rows) == 256


def test_an_expert_with_no_validation_rows_counts_when_the_polish_is_judged(text_job, tmp_path):
    low, third, _ = tasks_of(text_job)
    result = raymerge.search(job_with(text_job, low, without(third, "validation")), tmp_path)
    assert result["polish"]["kept"] and result["scores"]["merged"]["test"]["tasks"]["third"] > 0.9
    assert result["heads"] == result["tasks"] == ["low", "third"]


def logs(*chances):
    return Prediction(0, [math.log(x) for x in chances])


@pytest.mark.parametrize(
    ("outputs", "given", "teacher", "expected"),
    [
        (Classes(), logs(0.2, 0.8), logs(0.7, 0.3), 0.5),
        (NextTokens(), logs(0.9, 0.1), logs(0.5, 0.4), (1 * 0.25) ** 0.5),
        (Labels(), logs(0.9, 0.1), logs(0.6, 0.3), 0.7 / 1.2),
        (Tags(), Prediction([1, 2, 0]), Prediction([1, 0, 4, 4]), 0.5),
        (Embeddings(), Prediction([3.0, 4.0]), Prediction([1.0, 0.0]), 0.6),
        (Values(), Prediction(1.0), Prediction(2.0), math.exp(-0.5)),
    ],
)
def test_each_kind_of_output_has_an_agreement(outputs, given, teacher, expected):
    row, others = {"input_ids": [5, 6]}, [Prediction(0.0), Prediction(2.0)]
    assert outputs.agreement(row, given, teacher, others) == pytest.approx(expected, abs=1e-4)
    assert outputs.agreement(row, teacher, teacher, others) == pytest.approx(1)


def test_a_task_with_no_rows_is_not_ready(generation_job):
    first, last = tasks_of(generation_job)
    job = job_with(generation_job, without(first, *USES), last, method="average")
    *_, line = check_job(load_job(job, None), "job", False, {})
    assert "ready" not in line and "no rows for first" in line
    with pytest.raises(raymerge.RaymergeError, match="no expert and no rows"):
        plan_of(job_with(generation_job, without(first, "expert", *USES), last))
