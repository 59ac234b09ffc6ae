"""A run keeps its best model, however it is stopped, cleaned, extended or given less time."""

import json
import random
from contextlib import nullcontext, suppress
from functools import partial
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

import raymerge
from raymerge.models.export import writer as export
from raymerge.pipeline.costs.budgeting import Forecast
from raymerge.report.summary import show
from raymerge.storage.output.written import WrittenFiles
from raymerge.storage.remote.bucket import BucketPath
from raymerge.storage.store.artifacts import Store
from raymerge.storage.store.inventory import take_inventory
from raymerge.tasks.kinds.with_head import KindWithHead
from raymerge.training import distiller
from tests.helpers import ctrl_c_at, polish_interrupted_after, result_of, weights_of
from tests.models.test_checkpoints import edit_weights
from tests.pipeline.test_budget import (  # noqa: F401
    KEYS,
    assert_recipe_gives_the_model,
    slow_machine,
)
from tests.suites import read_rows, write_rows

POLISHED = {"polish.steps": 8}
WITH_TRIALS = POLISHED | {"search.trials": 3, "search.blocks": 1}
STAGES = ("rounds", "trials", "finalists", "validation", "export", "pareto_front", "scores")


@pytest.fixture
def search(own_job, tmp_path):
    def start(keys=(), finish=False):
        overrides = KEYS | {"store": str(tmp_path / "store")} | dict(keys)
        return raymerge.search(own_job, tmp_path / "run", overrides=overrides, finish=finish)

    return start


@pytest.fixture
def clean(tmp_path):
    return partial(take_inventory, Store(tmp_path / "store").place, True)


def files_of(run):
    kept = ("model", "front", "recipe.yaml", "result.json", "replies.jsonl")
    found = (x for name in kept for x in (run / name, *(run / name).rglob("*")) if x.is_file())
    return {path: path.read_bytes() for path in found}


def mean(result, model="merged"):
    return result["scores"][model]["validation"]["mean"]


@pytest.mark.parametrize("keys", [POLISHED, WITH_TRIALS])
def test_finishing_a_finished_search_changes_nothing(search, tmp_path, keys):
    result, before = search(keys), files_of(tmp_path / "run")
    assert mean(result) > mean(result, "anchor")
    assert search(keys, finish=True) == json.loads(json.dumps(result))
    assert files_of(tmp_path / "run") == before


def test_trials_on_a_polish_that_is_gone_elect_nothing(search, tmp_path):
    search(WITH_TRIALS)
    before, more = files_of(tmp_path / "run"), WITH_TRIALS | {"search.trials": 5}
    with polish_interrupted_after(2):
        search(more)
    search(more, finish=True)
    assert files_of(tmp_path / "run") == before


def test_finishing_makes_again_what_its_scored_trials_need(search, clean, tmp_path):
    with ctrl_c_at("finalists"), pytest.raises(KeyboardInterrupt):
        search(WITH_TRIALS)
    clean()
    result = search(WITH_TRIALS, finish=True)
    assert result["polish"] == {"kept": True, "steps": 8, "rank": 0}
    assert result["search"]["trials"] == 3
    assert_recipe_gives_the_model(tmp_path / "run", tmp_path / "again")


def test_a_model_whose_result_was_never_written_is_kept_and_reported(search, clean, tmp_path):
    with ctrl_c_at("scores"), pytest.raises(KeyboardInterrupt):
        search(POLISHED)
    before = weights_of(tmp_path / "run")
    clean()
    result = search(POLISHED, finish=True)
    torch.testing.assert_close(weights_of(tmp_path / "run"), before, atol=0, rtol=0)
    assert (result["search"]["winner"], result["method"]) == ("earlier", "two-sided")
    assert result["polish"] == {"kept": True, "steps": 8, "rank": 0}
    assert "that of an earlier start" in (tmp_path / "run" / "report.html").read_text()


@pytest.mark.parametrize("failing", [(export, "_flush"), (WrittenFiles, "replace")])
def test_a_failed_export_leaves_the_earlier_model_with_its_result(search, tmp_path, failing):
    with ctrl_c_at("rounds"), pytest.raises(KeyboardInterrupt):
        search({"polish": False, "search.trials": 0})
    anchor = search({"polish": False, "search.trials": 0}, finish=True)
    before = files_of(tmp_path / "run")
    with (
        mock.patch.object(*failing, side_effect=OSError("No room")),
        pytest.raises(Exception, match="No room"),
    ):
        search({"polish": False, "search.trials": 0})
    assert files_of(tmp_path / "run") == before and (tmp_path / "run" / "report.html").exists()
    assert mean(search({"polish": False, "search.trials": 0})) > mean(anchor)


def test_a_bucket_keeps_its_model_through_a_failed_upload_and_a_finish(
    own_job, any_bucket, tmp_path
):
    keys = KEYS | POLISHED | {"store": str(tmp_path / "store")}
    search = partial(raymerge.search, own_job, str(any_bucket), overrides=keys)
    result, upload = search(), BucketPath.upload
    before = (any_bucket / "model").listing()

    def failing(place, source):
        if place.name == "model.safetensors":
            raise raymerge.RaymergeError("The storage is away.")
        upload(place, source)

    with mock.patch.object(BucketPath, "upload", failing), pytest.raises(raymerge.RaymergeError):
        search()
    assert (any_bucket / "model").listing() == before and (any_bucket / "result.json").exists()
    assert search(finish=True)["weights"] == result["weights"]
    assert search()["weights"] == result["weights"]
    assert (any_bucket / "model").listing().keys() == before.keys()
    assert not [name for name in any_bucket.listing() if ".new/" in name]


def test_a_model_that_a_kill_left_aside_is_brought_back(search, clean, tmp_path):
    result = search(POLISHED)
    (tmp_path / "run" / "model").rename(tmp_path / "run" / ".model.old")
    clean()
    assert search(POLISHED, finish=True)["weights"] == result["weights"]
    assert (tmp_path / "run" / "model" / "model.safetensors").is_file()


@pytest.mark.parametrize(
    "lost", ["model/config.json", "model/heads/third/config.json", "recipe.yaml"]
)
def test_a_lost_file_is_written_again_around_the_same_weights(search, tmp_path, lost):
    result, before = search(POLISHED), (tmp_path / "run" / lost).read_bytes()
    (tmp_path / "run" / lost).unlink()
    assert search(POLISHED, finish=True)["weights"] == result["weights"]
    assert (tmp_path / "run" / lost).read_bytes() == before


def test_a_mistyped_config_costs_no_weights(search, tmp_path):
    result, config = search(POLISHED), tmp_path / "run" / "model" / "config.json"
    config.write_text(config.read_text().replace("}", ",}"))
    assert search({"polish": False, "search.trials": 0})["weights"] == result["weights"]
    assert json.loads(config.read_text()) and config.with_name("config.json.edited").exists()


def test_the_recipe_of_a_model_that_stays_follows_its_inputs(search, own_job, tmp_path):
    result = search(POLISHED)
    job = own_job.parent.rename(tmp_path / "moved") / own_job.name
    keys = KEYS | {"polish.steps": 1, "store": str(tmp_path / "store")}
    assert raymerge.search(job, tmp_path / "run", overrides=keys)["weights"] == result["weights"]
    assert_recipe_gives_the_model(tmp_path / "run", tmp_path / "again")


def test_a_model_that_the_user_has_trained_on_is_not_taken_for_the_runs(search, tmp_path):
    result = search(POLISHED)
    edit_weights(tmp_path / "run" / "model", lambda held: held["classifier.bias"].add_(0.01))
    assert search(POLISHED)["weights"] == result["weights"]
    assert (tmp_path / "run" / "model" / "model.safetensors.edited").is_file()


def test_overwriting_a_merge_gives_the_new_jobs_model_though_it_is_worse(own_job, tmp_path):
    merge = partial(raymerge.merge, own_job, tmp_path / "run")
    good = merge(overrides={"method": "task-arithmetic"})
    poor = {"method": {"name": "task-arithmetic", "scale": -1}}
    with ctrl_c_at("export"), pytest.raises(KeyboardInterrupt):
        merge(overrides=poor, overwrite=True)
    assert mean(merge(overrides=poor)) < mean(good)


@pytest.mark.usefixtures("slow_machine")
@pytest.mark.parametrize("seed", range(4))
def test_no_sequence_of_starts_lowers_the_exported_models_score(
    search, clean, own_job, tmp_path, seed
):
    rng, best, trials = random.Random(seed), 0, 2 * (seed % 2)
    # No budget takes fewer rows than these, so every start is judged on the same ones.
    fixed = {"rows.validation": 16, "rows.test": 16, "search.blocks": 1, "method.rounds": 1}
    for _ in range(8):
        trials += bool(trials) * rng.randrange(2)
        keys = fixed | {"budget": rng.choice([None, 45, 90, 250]), "search.trials": trials}
        keys |= {"polish.steps": 6}
        finishes = (tmp_path / "run" / "journal.jsonl").exists() and rng.random() < 0.4
        stop = ctrl_c_at(rng.choice(STAGES)) if rng.random() < 0.4 else nullcontext()
        result = None
        with stop, suppress(KeyboardInterrupt):
            result = search(keys, finishes)
        if rng.random() < 0.4:
            clean()
        if (model := tmp_path / "run" / "model").exists():
            score = mean(raymerge.evaluate(own_job, model, overrides=KEYS | fixed), "model")
            assert score >= best
            best = score
        else:
            assert not best and not result
        if (tmp_path / "run" / "result.json").exists():
            assert mean(result_of(tmp_path / "run")) == best
    search(keys, finish=True)
    assert_recipe_gives_the_model(tmp_path / "run", tmp_path / "again")


@pytest.mark.usefixtures("slow_machine")
def test_a_budget_that_is_dropped_holds_nothing_back(search):
    def least(self, budget):
        return list(self._allocations({"validation": 16, "test": 16}))[-1]

    with mock.patch.object(Forecast, "fit", least):
        assert search({"budget": 20})["budget_cuts"]
    assert search(finish=True)["scores"]["merged"]["test"]["rows"]["low"] == 16
    result = search()
    assert (result["method"], result["scores"]["merged"]["test"]["rows"]["low"]) == (
        "two-sided", 48,
    )  # fmt: skip


@pytest.mark.usefixtures("slow_machine")
def test_a_budget_is_planned_before_a_large_file_is_tokenized(search, own_job, tmp_path):
    rows = read_rows(path := own_job.parent / "low" / "test.jsonl")
    write_rows(path, rows * 500)
    encode = KindWithHead.encode
    with mock.patch.object(KindWithHead, "encode", autospec=True, side_effect=encode) as spy:
        result = search({"budget": 120})
    assert sum(len(call.args[3]) for call in spy.call_args_list) < len(rows) * 500 / 4
    assert 48 < result["scores"]["merged"]["test"]["rows"]["low"] < 2048


@pytest.mark.usefixtures("slow_machine")
def test_a_large_budget_scores_more_rows_than_it_was_planned_from(search, own_job):
    rows = read_rows(path := own_job.parent / "low" / "test.jsonl")
    write_rows(path, rows * 50)
    result = search({"budget": 10**5, "method": "average", "search.trials": 0})
    assert result["scores"]["merged"]["test"]["rows"]["low"] == 2400


def test_cleaning_spares_the_polish_that_a_live_run_has_stopped(search, clean):
    keys = {"polish.steps": 10, "resources.checkpoint_every": 1e-9}
    with polish_interrupted_after(4):
        search(keys)
    write = distiller.export_model
    with mock.patch.object(distiller, "export_model", lambda *given: (write(*given), clean())):
        assert search(keys, finish=True)["polish"] == {"kept": True, "steps": 4, "rank": 0}


def test_the_base_is_exported_if_it_beats_every_merge(search, own_job, tmp_path, capsys):
    """The base here is a good merge already, from which the experts have been pushed away."""
    raymerge.merge(own_job, tmp_path / "first", overrides=KEYS)
    torch.manual_seed(0)
    good = weights_of(tmp_path / "first")
    edit_weights(own_job.parent / "base", lambda held: held.update(good))
    for expert in (own_job.parent / "experts").iterdir():
        spoilt = {f"bert.{k}": x + 0.5 * x.std() * torch.randn_like(x) for k, x in good.items()}
        edit_weights(expert, lambda held, spoilt=spoilt: held.update(spoilt))

    result = search({"method": {"name": "task-arithmetic", "scale": 1}})

    assert (result["method"], result["search"]["winner"]) == ("base", "base")
    assert mean(result) == mean(result, "base") > mean(result, "anchor")
    base = load_file(own_job.parent / "base" / "model.safetensors")
    torch.testing.assert_close(weights_of(tmp_path / "run"), base, atol=0, rtol=0)
    assert_recipe_gives_the_model(tmp_path / "run", tmp_path / "again")
    assert any("and the base" in notice for notice in result["notices"])
    show(result, tmp_path / "run")
    verdict = "No. The base beat every merge on validation rows"
    assert verdict in capsys.readouterr().out.splitlines()[-1]
    report = (tmp_path / "run" / "report.html").read_text()
    assert verdict in report and "Yes." not in report


def test_test_rows_may_not_change_on_a_resume_whichever_side_keeps_shared_rows(search, own_job):
    keys = {"method": "average", "shared_rows": "train"}
    search(keys)
    write_rows(path := own_job.parent / "low" / "test.jsonl", read_rows(path)[:20])
    with pytest.raises(raymerge.RaymergeError, match=r"another tasks\.low\.test"):
        search(keys)
