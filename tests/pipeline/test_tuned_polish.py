"""A search whose trials are short polishes."""

import csv
from statistics import fmean
from unittest import mock

import pytest
import torch
import yaml

import raymerge
from raymerge.pipeline.stages import polish, tuned_polish
from raymerge.searching.journal import Journal
from raymerge.training.distiller import Distiller
from tests.helpers import ctrl_c_at, plan_of, polish_interrupted_after, weights_of

KEYS = {
    "method": {"rounds": 1},
    "engine": "transformers",
    "resources.workers": 1,
    "polish": {"tune": True, "steps": 32},
    "search": {"trials": 5, "first_rung": 8, "reduction": 2},
}


def searched(job, folder, keys=None, **options):
    keys = KEYS | {"store": str(folder / "store")} | (keys or {})
    return raymerge.search(job, folder / "run", overrides=keys, **options)


def trials_of(folder):
    return Journal(folder / "run/journal.jsonl").ended


@pytest.mark.parametrize(("suite", "rank"), [("text_job", 0), ("generation_job", 4)])
def test_the_winner_is_polished_in_full_and_its_recipe_gives_the_same_model(
    suite, rank, request, tmp_path
):
    job, alone = request.getfixturevalue(suite), Distiller.polished_alone

    def spoiling(self, *given):
        """Ruin the job's own settings, so that another trial has to win."""
        is_own = self.tuning.to_keys() == {"step_factor": 0.5}
        return {name: x * (not is_own) for name, x in alone(self, *given).items()}

    keys = {"polish.step_factor": 0.5, "polish.rank": rank, "polish.keep": "always"}
    with mock.patch.object(Distiller, "polished_alone", autospec=True, side_effect=spoiling) as spy:
        result = searched(job, tmp_path, keys)
    trials, made = trials_of(tmp_path), [call.args[0] for call in spy.call_args_list]
    assert len(made) == sum(len(trial.rungs) for trial in trials)
    assert {trial.status for trial in trials} == {"completed", "stopped"}
    first = [each.schedule.steps for each in made[: len(trials[0].rungs)]]
    assert first[-2:] == [4, 8]

    point = trials[result["search"]["winner"]].point
    recipe = yaml.safe_load((tmp_path / "run/recipe.yaml").read_text())
    assert result["search"]["winner"] != 0 and result["polish"]["steps"] == 32
    assert recipe["polish"]["step_factor"] == pytest.approx(0.5 * point["step_factor"])
    assert (
        recipe["polish"]["balance"].items()
        <= {name.removeprefix("balance."): value for name, value in point.items()}.items()
    )
    assert recipe["method"]["reach"] == [point["reach.0"]]
    table = csv.DictReader((tmp_path / "run/trials.csv").read_text().splitlines())
    assert all(float(row["training_seconds"]) > 0 for row in table)
    assert not result["search"]["front"]

    again = {"store": str(tmp_path / "empty"), "resources.workers": 1}
    raymerge.merge(tmp_path / "run/recipe.yaml", tmp_path / "again", overrides=again)
    made_again, exported = (weights_of(tmp_path / name) for name in ("again", "run"))
    torch.testing.assert_close(made_again, exported, atol=0, rtol=0)


def test_workers_on_ray_train_beside_their_vllm(generation_job, tmp_path, cluster):
    keys = {"engine": "vllm", "resources.workers": 2, "resources.cpus": 1, "search.trials": 4}
    result = searched(generation_job, tmp_path, keys)
    assert all(trial.rungs and not trial.error for trial in trials_of(tmp_path))
    assert result["search"]["trials"] == 4 and result["search"]["engines_started"] <= 2
    scores = {name: each["validation"]["mean"] for name, each in result["scores"].items()}
    assert result["polish"]["kept"] and scores["merged"] > scores["anchor"]


def test_a_stopped_polish_goes_on_with_the_same_winner(text_job, tmp_path):
    keys = {"resources.checkpoint_every": 1e-9}
    with polish_interrupted_after(9):
        searched(text_job, tmp_path, keys)
    with mock.patch.object(Distiller, "polished_alone", side_effect=AssertionError):
        stopped = searched(text_job, tmp_path, keys, finish=True)
        assert stopped["polish"]["steps"] == 9
        searched(text_job, tmp_path, keys)
    assert len(trials_of(tmp_path)) == 5
    searched(text_job, tmp_path, {"search.trials": 6})
    assert len(trials_of(tmp_path)) == 6
    with pytest.raises(raymerge.RaymergeError, match="another polish for its trials"):
        searched(text_job, tmp_path, {"polish.steps": 64})
    with pytest.raises(raymerge.RaymergeError, match="polish for its trials"):
        searched(text_job, tmp_path, {"polish.tune": False})


@pytest.mark.parametrize("cause", ["finish", "budget"])
def test_with_no_time_for_more_the_winners_short_polish_is_exported(
    generation_job, tmp_path, monkeypatch, cause
):
    if cause == "finish":
        with ctrl_c_at("finalists"), pytest.raises(KeyboardInterrupt):
            searched(generation_job, tmp_path)
        result = searched(generation_job, tmp_path, finish=True)
    else:
        for stage in (polish, tuned_polish):
            monkeypatch.setattr(stage, "spare_seconds", lambda *_: 0)
        result = searched(generation_job, tmp_path, {"budget": 3600})
    assert result["polish"] == {"kept": True, "steps": 8, "rank": 0}
    won = trials_of(tmp_path)[result["search"]["winner"]].rungs[-1].row_scores
    last_rung = fmean(map(fmean, won.values()))
    assert result["scores"]["merged"]["validation"]["mean"] == pytest.approx(last_rung, abs=0.1)


def test_an_expert_that_counts_more_is_followed_more_closely(generation_job, tmp_path):
    def scores(name):
        asked = {"steps": 12, "keep": "always", "balance": {name: 1000}}
        keys = KEYS | {"polish": asked, "method": {"name": "average", "scale": 1}, "search": None}
        result = raymerge.merge(generation_job, tmp_path / name, overrides=keys)
        return result["scores"]["merged"]["validation"]["tasks"]

    one, other = (task.name for task in plan_of(generation_job, {}).tasks)
    for_one, for_other = scores(one), scores(other)
    assert for_one[one] > for_other[one] and for_other[other] > for_one[other]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"polish.first": True}, "Remove one"),
        ({"method": "ties"}, "belongs to two-sided"),
        ({"polish.balance": {"lwo": 2}}, "no expert is named 'lwo'"),
    ],
)
def test_keys_that_cannot_hold_are_refused(text_job, keys, message):
    with pytest.raises(raymerge.RaymergeError, match=message):
        plan_of(text_job, KEYS | keys, "search")
