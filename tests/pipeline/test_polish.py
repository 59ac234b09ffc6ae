"""The polish's step sizes, and the step that it keeps."""

from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import yaml

import raymerge
from raymerge.pipeline.stages import finalists
from raymerge.searching.journal import Journal
from raymerge.tasks.outputs import NextTokens, Targets
from raymerge.training import distiller
from raymerge.training.divergence import Divergence
from raymerge.training.group import Group
from raymerge.training.held_out import BestStep
from raymerge.training.step_batches import Batch
from raymerge.training.step_size import StepSize, slope_of_step
from raymerge.training.teacher_outputs import TeacherOutputs
from raymerge.training.whitened_descent import WhitenedDescent
from tests.helpers import ctrl_c_at, plan_of, polish_interrupted_after, weights_of

KEYS = {"method": {"rounds": 1}, "engine": "transformers", "resources.workers": 1}


def merged(job, out, polish):
    keys = KEYS | {"polish": polish, "store": str(out.with_suffix(".store"))}
    return raymerge.merge(job, out, overrides=keys)


def held_out_losses(*losses):
    return mock.patch.object(distiller, "held_out_loss", side_effect=losses)


@pytest.mark.parametrize("form", ["adam", "whitened"])
def test_the_slope_is_that_of_the_step_which_was_taken(form):
    torch.manual_seed(0)
    weight = torch.nn.Parameter(torch.randn(5, 3))
    groups = [{"params": [weight], "rate": 0.3, "lr": 0.03}]
    sides = {"sides": lambda: (torch.rand(5).diag(), torch.rand(3).diag())}
    optimizer = torch.optim.Adam(groups) if form == "adam" else WhitenedDescent([groups[0] | sides])
    for _ in range(3):
        before, weight.grad = weight.detach().clone(), torch.randn(5, 3)
        optimizer.step()
        fall = float(((before - weight.detach()) * weight.grad).sum())
        assert slope_of_step([optimizer], Group(None)) == pytest.approx(10 * fall, abs=1e-4)


def test_a_step_goes_to_a_parabolas_least_value_and_never_past_the_full_rate():
    # The loss is (1 - 8 * factor) ** 2.
    assert StepSize().after(1, 16).factor(is_whitened=True, steps=16) == 1 / 8
    assert StepSize().after(1, 16).factor(is_whitened=True, steps=64) == 1 / 16
    assert StepSize().after(1, 0.5).factor(is_whitened=True, steps=16) == 1
    assert StepSize().after(0, 0).factor(is_whitened=True, steps=16) == 0


@pytest.mark.parametrize("rank", [0, 4])
def test_rates_that_are_far_too_high_do_no_harm(generation_job, tmp_path, monkeypatch, rank):
    def polished(name, **keys):
        keys = {"steps": 20, "keep": "always", "rank": rank, **keys}
        scores = merged(generation_job, tmp_path / name, keys)["scores"]
        return [scores[side]["validation"]["mean"] for side in ("unpolished", "polished")]

    monkeypatch.setattr(distiller, "_RELATIVE_RATE", 10.0)
    start, fixed = polished("fixed", rate_factor=1)
    assert fixed < start < polished("adaptive")[1]


@pytest.mark.parametrize(
    ("losses", "kept"),
    [((0.5, 0.54), 2), ((0.5, 0.6), 1), ((0.98, 1.01), 1), ((1.2, 1.01), 0), ((float("nan"),), 0)],
)
def test_the_last_step_is_kept_unless_it_is_clearly_worse_or_above_the_start(losses, kept):
    best = BestStep(1.0, 1.0)
    for step, loss in enumerate(losses, 1):
        best = best.after(step, loss, is_last=step == len(losses))
    assert best.step == kept


def test_a_polish_that_stalls_ends_with_its_best_step_even_across_a_stop(text_job, tmp_path):
    out, keys = tmp_path / "run", {"steps": 1000}
    with held_out_losses(1, 0.5, 0.6), polish_interrupted_after(40):
        every = {"resources.checkpoint_every": 1e-9, "store": str(tmp_path / "run.store")}
        raymerge.merge(text_job, out, overrides=KEYS | every | {"polish": keys})
    with held_out_losses(0.7) as measure:
        result = merged(text_job, out, keys)
    assert (measure.call_count, result["polish"]["steps"]) == (1, 16)
    assert yaml.safe_load((out / "recipe.yaml").read_text())["polish"]["stop_at"] == 16
    with held_out_losses():
        again = {"store": str(tmp_path / "empty"), "resources.workers": 1}
        raymerge.merge(out / "recipe.yaml", tmp_path / "again", overrides=again)
    torch.testing.assert_close(weights_of(tmp_path / "again"), weights_of(out), atol=0, rtol=0)


def test_a_polish_that_ends_above_its_start_is_dropped_and_not_made_again(text_job, tmp_path):
    keys = KEYS | {"polish.steps": 4, "resources.keep_rounds": True, "store": str(tmp_path / "s")}
    with held_out_losses(1, 1.01):
        result = raymerge.search(text_job, tmp_path / "run", overrides=keys)
        again = raymerge.search(text_job, tmp_path / "run", overrides=keys)
    assert again["scores"] == result["scores"]
    assert result["polish"] == {"kept": False, "steps": 0, "rank": 0}
    assert "didn't help on held-out rows" in (tmp_path / "run/report.html").read_text()
    assert yaml.safe_load((tmp_path / "run/recipe.yaml").read_text())["polish"] is False
    assert not result.get("budget_cuts")


def test_with_few_rows_only_validation_judges_the_polish(text_job, tmp_path):
    keys = KEYS | {"rows.calibration": 20, "polish.steps": 100, "store": str(tmp_path / "store")}
    with held_out_losses():
        result = raymerge.merge(text_job, tmp_path / "run", overrides=keys)
    assert result["polish"] == {"kept": True, "steps": 100, "rank": 0}


@pytest.mark.parametrize(
    ("keys", "has_trials"),
    [({}, True), ({"budget": 600}, False), ({"budget": 600, "objective.floor": 0.9}, True)],
)
def test_a_generators_budget_goes_to_the_polish_unless_it_has_a_floor(
    generation_job, keys, has_trials
):
    plan = plan_of(generation_job, {"method": None, "search": None} | keys, "search")
    assert (plan.job.search.trials != 0, bool(plan.polish.first)) == (has_trials, has_trials)


def test_a_search_that_has_trials_keeps_them_when_it_is_given_a_budget(generation_job, tmp_path):
    keys = KEYS | {"polish.steps": 4, "store": str(tmp_path / "store")}
    raymerge.search(generation_job, tmp_path / "run", overrides=keys | {"search": {"trials": 2}})
    keys |= {"search": None, "budget": 900}
    with ctrl_c_at("trials"), pytest.raises(KeyboardInterrupt):
        raymerge.search(generation_job, tmp_path / "run", overrides=keys)
    assert len(Journal(tmp_path / "run" / "journal.jsonl").ended) == 2


@pytest.mark.parametrize(("stored", "asked", "used"), [(0.9, None, 1), (1, None, 2), (0.9, 2, 2)])
def test_a_teacher_whose_stored_tokens_leave_much_out_has_no_temperature(stored, asked, used):
    torch.manual_seed(0)
    logits, targets = torch.randn(1, 9), Targets(torch.tensor([[0, 1]]), torch.tensor([[0.7, 0.3]]))
    targets = replace(targets, values=(stored * targets.values).log())
    teacher = TeacherOutputs(SimpleNamespace(outputs=NextTokens()), [], [targets], 1)
    with mock.patch.object(TeacherOutputs, "batch", return_value=(logits, targets)):
        loss = Divergence(asked)(None, Batch(teacher, [0], 1))
    assert loss == pytest.approx(float(NextTokens().loss(logits, targets, used)) * 4 / used**2)


def test_the_solution_is_polished_even_if_the_anchor_scores_higher(text_job, tmp_path):
    keys = KEYS | {"polish": {"steps": 4, "keep": "always"}, "search": None}
    with mock.patch.object(finalists, "choose_winner", lambda choices, _: choices[0]):
        raymerge.search(text_job, tmp_path / "run", overrides=keys)
    recipe = yaml.safe_load((tmp_path / "run/recipe.yaml").read_text())
    assert (recipe["method"]["name"], recipe["polish"]["steps"]) == ("two-sided", 4)
