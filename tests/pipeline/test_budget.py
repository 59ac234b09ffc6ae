"""A budget for the whole run, on a clock that the tests move, and what a search spends it on."""

import itertools
import re
from functools import partial
from unittest import mock

import pytest
import torch
import yaml
from torch.utils.flop_counter import FlopCounterMode

import raymerge
from raymerge.config.job_file import load_job
from raymerge.pipeline.check import check_job
from raymerge.pipeline.costs import rates as estimate
from raymerge.pipeline.costs.budgeting import Allocation, Forecast
from raymerge.pipeline.costs.rates import Rates
from raymerge.pipeline.stages import polish
from raymerge.runtime.sizing import Workers
from raymerge.solvers.two_sided import forms, rounds_member
from tests.helpers import ON_CPU, plan_of, polish_interrupted_after, trials_of, weights_of
from tests.simulated_clock import RATE, SimulatedClock

KEYS = {"method": None, "search.trials": None, "rows": None, "resources.workers": 1}


@pytest.fixture
def slow_machine(monkeypatch):
    return SimulatedClock().install(monkeypatch)


def forecast_of(job, keys):
    plan = plan_of(job, KEYS | {"budget": 1} | keys, "search")
    return Forecast(plan, ON_CPU, 1, Rates(2 * RATE, 2 * RATE), 25)


def assert_recipe_gives_the_model(run, out, **keys):
    raymerge.merge(
        run / "recipe.yaml",
        out,
        overrides={"store": str(out / "store"), "resources.workers": 1} | keys,
    )
    torch.testing.assert_close(weights_of(out), weights_of(run), atol=1e-6, rtol=0)


def test_a_models_rate_counts_the_work_between_its_products(text_job, monkeypatch):
    def seconds(work):
        """Each entry of the output takes as long as 2,000 operations of a product."""
        with FlopCounterMode(display=False) as counter:
            entries = work().numel()
        return (counter.get_total_flops() + 2000 * entries) / RATE

    monkeypatch.setattr(estimate, "_least_seconds", seconds)
    for cached in ("product_rate", "_layer_rate"):
        monkeypatch.setattr(estimate, cached, getattr(estimate, cached).__wrapped__)
    plan = plan_of(text_job, KEYS)
    products = 24 * plan.model_config.hidden_size
    rates = Rates.measure(plan.layout, ON_CPU, Workers(2, 1, 0))
    pace = estimate._LAYER_EFFICIENCY * RATE / 2 * products / (products + 2000)
    assert rates.model == pytest.approx(rates.with_scoring(pace, False).model, rel=0.1)


def test_a_plan_fits_its_budget_and_grows_with_it(text_job):
    forecast = forecast_of(text_job, {})
    with pytest.raises(raymerge.RaymergeError, match="too little") as raised:
        forecast.fit(20)
    least = int(re.search(r"about (\d+) s", str(raised.value))[1])
    assert "only for the anchor" in forecast.describe(forecast.fit(least / 1.14), least / 1.14)
    allocations = {budget: forecast.fit(budget) for budget in (100, 300, 3000)}
    for budget, allocation in allocations.items():
        assert sum(forecast.allocated(allocation).values()) <= budget
    for less, more in itertools.pairwise(allocations.values()):
        assert less.steps < more.steps and less.rows["calibration"] <= more.rows["calibration"]


def test_a_round_and_the_trials_shrink_with_their_allocation(text_job):
    small, large = (
        forecast_of(text_job, {"objective.floor": 0.9}).allocated(
            Allocation({"calibration": rows, "validation": None, "test": None}, steps)
        )
        for rows, steps in ((16, 4), (256, 32))
    )
    assert small["rounds"] < large["rounds"] / 2 and small["trials"] < large["trials"] / 4


def test_check_prints_the_plan_or_the_least_budget(text_job, slow_machine):
    def check(budget):
        return "\n".join(check_job(load_job(text_job, KEYS | {"budget": budget}), "job", False, {}))

    assert re.search(
        r"Budget: 3 min. A task's rows: .*\d+ calibration.*\n(.*\n)*  Polish +\d", check("3m")
    )
    with pytest.raises(raymerge.RaymergeError, match=r"budget.*The least that would do") as raised:
        check(5)
    tight = check(int(re.search(r"about (\d+) s", str(raised.value))[1]) / 1.14)
    assert "only for the anchor" in tight and not re.search(r"\d+ steps|polish: about", tight)


def test_a_larger_budget_goes_on_and_a_smaller_one_loses_nothing(text_job, tmp_path, slow_machine):
    def search(budget):
        return raymerge.search(text_job, tmp_path / "run", overrides=KEYS | {"budget": budget})

    small = search(80)
    assert_recipe_gives_the_model(tmp_path / "run", tmp_path / "again")
    # The longer polish needn't win, and the result would then still be the first one's.
    with mock.patch.object(polish, "train", wraps=polish.train) as train:
        large = search(250)
    assert train.call_args.args[1].schedule.steps > small["polish"]["steps"]
    before, after = (x["scores"]["merged"]["validation"]["mean"] for x in (small, large))
    assert after >= before
    again = search(60)
    assert (again["scores"], again["weights"]) == (large["scores"], large["weights"])
    with pytest.raises(raymerge.RaymergeError, match="another objective"):
        raymerge.search(
            text_job, tmp_path / "run", overrides=KEYS | {"budget": 900, "objective": "normalised"}
        )


def test_a_resume_keeps_its_plan_however_fast_the_machine_now_is(
    text_job, tmp_path, slow_machine, monkeypatch
):
    keys = KEYS | {"budget": 80, "store": str(tmp_path / "store")}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(polish, "train", mock.Mock(side_effect=KeyboardInterrupt))
        raymerge.search(text_job, tmp_path / "run", overrides=keys)
    slow_machine.changes_at, slow_machine.factor = 0, 9
    result = raymerge.search(text_job, tmp_path / "run", overrides=keys)
    assert result["statistics"]["computed"] == 0


def test_the_jobs_own_steps_are_cut_for_one_run_and_never_passed(text_job, tmp_path, slow_machine):
    keys = KEYS | {"polish": {"steps": 120, "rate_factor": 1}, "store": str(tmp_path / "store")}
    search = partial(raymerge.search, text_job, overrides=keys | {"budget": 80})
    late = search(tmp_path / "run")
    assert f"The polish made {late['polish']['steps']} of 120 steps." in late["budget_cuts"]
    assert_recipe_gives_the_model(tmp_path / "run", tmp_path / "again")
    assert search(tmp_path / "run")["scores"] == late["scores"]
    assert search(tmp_path / "other", overrides=keys | {"budget": 3000})["polish"]["steps"] == 120


@pytest.mark.parametrize("finishes", [False, True])
def test_a_polish_that_was_revised_and_interrupted_has_a_true_recipe(
    text_job, tmp_path, slow_machine, finishes
):
    keys = KEYS | {"budget": 100, "resources.checkpoint_every": 1e-9, "store": str(tmp_path / "s")}
    slow_machine.changes_at, slow_machine.factor = 20, 3
    with polish_interrupted_after(9):
        raymerge.search(text_job, tmp_path / "run", overrides=keys)
    slow_machine.factor = 1
    result = raymerge.search(text_job, tmp_path / "run", overrides=keys, finish=finishes)
    assert (result["polish"]["steps"] == 9) == finishes
    assert (
        min(yaml.safe_load((tmp_path / "run" / "recipe.yaml").read_text())["polish"]["replanned"])
        < 9
    )
    assert_recipe_gives_the_model(tmp_path / "run", tmp_path / "again")


@pytest.mark.parametrize(("stage", "winner"), [("Rounds", "anchor"), ("Polishing", "solution")])
def test_a_stopped_search_exports_its_best_model_so_far(
    text_job, tmp_path, monkeypatch, stage, winner
):
    def interrupt(*_):
        raise KeyboardInterrupt

    search = partial(
        raymerge.search, text_job, tmp_path / "run", overrides=KEYS | {"store": str(tmp_path)}
    )
    with pytest.raises(raymerge.RaymergeError, match="holds no search"):
        search(finish=True)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(
            *((rounds_member, "best_step") if stage == "Rounds" else (polish, "train")),
            interrupt,
        )
        search()
    early = search(finish=True)
    assert (early["search"]["winner"], "polish" in early) == (winner, False)
    assert_recipe_gives_the_model(tmp_path / "run", tmp_path / "again")
    whole = search()
    assert whole["polish"]["kept"] and whole["search"]["trials"] == 0


def test_a_stopped_polish_is_exported_from_its_checkpoint_and_can_still_go_on(text_job, tmp_path):
    keys = KEYS | {"polish.steps": 12, "resources.checkpoint_every": 1e-9, "store": str(tmp_path)}
    search = partial(raymerge.search, text_job, tmp_path / "run", overrides=keys)
    with polish_interrupted_after(9):
        search()
    assert search(finish=True)["polish"] == {"kept": True, "steps": 9, "rank": 0}
    # This store has the checkpoint, which is too late for a recipe that stops sooner.
    for out, store in (("shared", tmp_path), ("alone", tmp_path / "other")):
        sooner = {"polish.stop_at": 5, "store": str(store), "resources.workers": 1}
        raymerge.merge(tmp_path / "run" / "recipe.yaml", tmp_path / out, overrides=sooner)
    torch.testing.assert_close(weights_of(tmp_path / "shared"), weights_of(tmp_path / "alone"))
    assert_recipe_gives_the_model(tmp_path / "run", tmp_path / "again")
    assert search()["polish"]["steps"] == 12


def test_the_first_trial_is_not_scored_twice_and_the_next_favour_a_task_under_its_floor(
    text_job, tmp_path
):
    keys = {"search.trials": 3, "search.blocks": 1, "polish.steps": 4, "tasks.third.floor": 1}
    result = raymerge.search(text_job, tmp_path, overrides=KEYS | keys)
    first, *others = trials = trials_of(tmp_path)
    assert (first["status"], float(first["scoring_seconds"])) == ("completed", 0)
    assert float(first["score"]) == pytest.approx(
        result["scores"]["polished"]["validation"]["mean"], abs=1e-4
    )
    assert all(float(trial["scoring_seconds"]) for trial in others)
    assert [(float(x["emphasis.third"]), float(x["emphasis.low"])) for x in trials] == [
        (0, 0), (1, 0), (2, 0),
    ]  # fmt: skip


def test_rounds_stop_once_one_gains_little(text_job, tmp_path):
    keys = KEYS | {"polish": False, "search.trials": 3, "method.emphasis.low": 0.5}
    raymerge.search(text_job, tmp_path / "run", overrides=keys)
    assert (
        1 < yaml.safe_load((tmp_path / "run" / "recipe.yaml").read_text())["method"]["rounds"] < 8
    )
    assert_recipe_gives_the_model(tmp_path / "run", tmp_path / "again")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_emphasis_is_searched_after_the_polish_at_any_size(text_job, tmp_path, monkeypatch, dtype):
    monkeypatch.setattr(forms, "_MAX_RESPONSE_BYTES", 0)
    monkeypatch.setattr(forms, "_RESPONSE_RANK", 4)
    keys = KEYS | {
        "objective.floor": 0.9,
        "search.trials": 6,
        "polish.steps": 6,
        "export.dtype": dtype,
    }
    result = raymerge.search(
        text_job, tmp_path / "run", overrides=keys | {"method.emphasis.third": 1}
    )
    assert len({trial["emphasis.third"] for trial in trials_of(tmp_path / "run")}) > 2
    assert list(result["stage_seconds"]).index("polish") < list(result["stage_seconds"]).index(
        "trials"
    )
    assert yaml.safe_load((tmp_path / "run" / "recipe.yaml").read_text())["polish"]["first"]
    assert_recipe_gives_the_model(tmp_path / "run", tmp_path / "again")
    with pytest.raises(raymerge.RaymergeError, match="another polish before its trials"):
        raymerge.search(
            text_job,
            tmp_path / "run",
            overrides=keys | {"method.emphasis.third": 1, "polish.steps": 7},
        )


@pytest.mark.parametrize(
    "method", ["task-arithmetic", {"name": "ties", "weights": {"low": [1, 2]}}]
)
def test_a_plain_methods_weights_are_searched(text_job, tmp_path, method):
    keys = {"method": method, "search.trials": 14, "search.blocks": 2, "search.options": {}}
    result = raymerge.search(text_job, tmp_path / "run", overrides=keys | {"resources.workers": 1})
    assert "weight.pair.1" in trials_of(tmp_path / "run")[0]
    best = max(result["search"]["front"], key=lambda entry: entry["trial"])
    merged = raymerge.merge(tmp_path / "run" / best["recipe"], tmp_path / "trial")
    assert best["trial"] and merged["scores"]["merged"]["validation"] == best["validation"]
    assert_recipe_gives_the_model(tmp_path / "run", tmp_path / "again")


def test_a_plain_methods_first_trials_favour_the_expert_whose_floor_is_broken(text_job, tmp_path):
    keys = {"method": {"name": "task-arithmetic", "scale": 0.1}, "tasks.third.floor": 1}
    keys |= {"search.trials": 3, "search.blocks": 2, "resources.workers": 1}
    raymerge.search(text_job, tmp_path, overrides=keys)
    names = "weight.third.0", "weight.third.1", "weight.low.0"
    assert [[float(trial[x]) for x in names] for trial in trials_of(tmp_path)] == [
        [1, 1, 1], [1.5, 1.5, 1], [2, 2, 1],
    ]  # fmt: skip
