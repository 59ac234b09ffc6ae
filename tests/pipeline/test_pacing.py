"""Whole searches on a simulated clock, which must spend their budgets and not pass them."""

import random
import shutil
from itertools import count

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

import raymerge
from raymerge.evaluation.grading import EvalRequest
from raymerge.pipeline.costs.pace import Pace, scoring_operations
from raymerge.pipeline.costs.rates import Rates
from raymerge.report.summary import show
from raymerge.training import schedule as schedules
from raymerge.training.schedule import Schedule, StepTimer
from tests.helpers import plan_of
from tests.pipeline.test_budget import KEYS, assert_recipe_gives_the_model
from tests.simulated_clock import SimulatedClock
from tests.suites import WORDS, classification_row, write_rows

BUDGET, RATE = 600, 1.25e7


@pytest.fixture(scope="module")
def large_job(text_job, tmp_path_factory):
    """The text suite with more rows than the budget has time for."""
    folder = shutil.copytree(text_job.parent, tmp_path_factory.mktemp("large") / "suite")
    rng = random.Random(0)
    for task in ("low", "third", "pair"):
        for split, size in (("train", 800), ("validation", 400), ("test", 400)):
            rows = [classification_row(task, rng) for _ in range(size)]
            for row in rows:
                row["text"] += "".join(f" {word}" for word in rng.choices(WORDS, k=3))
            write_rows(folder / task / f"{split}.jsonl", rows)
    return folder / "job.yaml"


def search(job, folder, keys=(), budget=BUDGET):
    overrides = KEYS | {"budget": budget, "store": str(folder / "store")} | dict(keys)
    return raymerge.search(job, folder / "run", overrides=overrides)


@pytest.mark.parametrize("factor", [3, 1 / 3])
@pytest.mark.parametrize("share", [0.03, 0.15, 0.3, 0.6, 0.82, 0.93])
def test_a_budget_is_spent_though_the_machine_changes(
    large_job, tmp_path, monkeypatch, share, factor
):
    clock = SimulatedClock(RATE, changes_at=share * BUDGET, factor=factor).install(monkeypatch)
    result = search(large_job, tmp_path)
    assert 0.85 * BUDGET <= clock.now <= 1.05 * BUDGET, result["stage_seconds"]


def test_short_polishes_leave_the_full_one_its_share(large_job, tmp_path, monkeypatch):
    clock = SimulatedClock(RATE).install(monkeypatch)
    result = search(large_job, tmp_path, {"polish.tune": True, "rows.validation": 32})
    seconds = result["stage_seconds"]
    assert 0.85 * BUDGET <= clock.now <= 1.05 * BUDGET, seconds
    assert result["search"]["trials"] > 1 and seconds["polish"] > seconds["trials"]


@pytest.mark.parametrize(("share", "factor"), [(0.3, 1 / 3), (0.5, 3), (0.75, 1 / 3)])
def test_trials_spend_what_the_polish_leaves(large_job, tmp_path, monkeypatch, share, factor):
    clock = SimulatedClock(RATE, changes_at=share * BUDGET, factor=factor).install(monkeypatch)
    result = search(
        large_job, tmp_path, {"objective": "worst", "search.first_rung": 64, "search.reduction": 2}
    )
    assert 0.85 * BUDGET <= clock.now <= 1.05 * BUDGET, result["stage_seconds"]


def test_a_plan_goes_by_scored_rows_and_its_recipe_repeats_the_revised_polish(
    large_job, tmp_path, monkeypatch
):
    with monkeypatch.context() as patch:
        clock = SimulatedClock(RATE, changes_at=BUDGET / 2, factor=3, pessimism=5).install(patch)
        result = search(large_job, tmp_path)
        assert clock.now >= 0.85 * BUDGET and result["polish"]["kept"]
        assert search(large_job, tmp_path)["weights"] == result["weights"]
    polish = yaml.safe_load((tmp_path / "run" / "recipe.yaml").read_text())["polish"]
    assert list(polish["replanned"].values())[-1] == result["polish"]["steps"] > polish["steps"]
    assert_recipe_gives_the_model(tmp_path / "run", tmp_path / "again")


def test_a_run_with_time_only_for_the_anchor_says_what_was_cut(
    large_job, tmp_path, monkeypatch, capsys
):
    clock = SimulatedClock(RATE, changes_at=0.25 * BUDGET, factor=1 / 30).install(monkeypatch)
    show(result := search(large_job, tmp_path), tmp_path / "run")
    report = (tmp_path / "run" / "report.html").read_text()
    assert result["search"]["winner"] == "anchor"
    assert "nothing else was tried" in report and "beat the anchor" not in report
    for text in (report, capsys.readouterr().out):
        assert "There was no time to" in text and "validation rows, of up to" in text
    clock.factor = 1
    assert search(large_job, tmp_path)["polish"]["kept"]


@given(st.integers(1, 300), st.floats(0.05, 3), st.floats(0, 100), st.sampled_from([3, 1 / 3]))
def test_steps_are_revised_to_end_at_their_deadline(planned, each, changes_at, factor):
    with pytest.MonkeyPatch.context() as patch:
        now, rates = 0.0, []
        patch.setattr(schedules.time, "monotonic", lambda: now)
        timer, schedule = StepTimer(100, 10**6), Schedule(planned + 1)
        for done in count(1):
            rates.append(schedule.rate(done - 1))
            now += each * (factor if now >= changes_at else 1)
            schedule = timer.revised(schedule, done, 1)
            timer.restart()
            if done >= schedule.last_step:
                break
    assert abs(now - 100) <= 2 + 3 * each
    assert all(0 < rate <= 1 for rate in rates)
    assert rates == [schedule.rate(step) for step in range(schedule.last_step)]


@pytest.mark.parametrize(("suite", "speeds_up"), [("generation_job", False), ("text_job", True)])
def test_only_a_classifiers_scoring_shows_how_fast_training_will_be(suite, speeds_up, request):
    plan = plan_of(request.getfixturevalue(suite))
    asked = EvalRequest("validation", {plan.tasks[0].name: range(8)})
    first = Rates(1e6, 1e6, scoring_operations(plan, asked) / 100)
    pace = Pace(100, first, 1, 0)
    pace.note_scoring(plan, asked, 25)
    assert pace.rates.scoring == pytest.approx(4 * first.scoring)
    assert pace.rates.model == pytest.approx(4e6 if speeds_up else 1e6)
