"""On every path through a search, the recipe gives the model that was exported and scored."""

import pytest
import torch
import yaml

import raymerge
from raymerge.report.recipe import as_yaml, recipe_of
from tests.helpers import anchor_of, plan_of, weights_of

ONE_CORE = {"resources": {"workers": 1, "cpus": 1, "gpus": 0}}
# These scales ruin every trial.
ANCHOR_WINS = {"search": {"trials": 1, "scale": [40, 50]}, "rows.calibration": 32}
POLISH = {"polish": {"steps": 4, "keep": "always"}}
AVERAGE = {"name": "average", "scale": 1}


@pytest.mark.parametrize(
    ("keys", "name"),
    [
        ({"method": {"anchor": AVERAGE, "rounds": 1, "scale": 40}, **POLISH}, "average"),
        ({"method": {"anchor": {"checkpoint": "experts/low"}, "rounds": 1}, **POLISH}, "bmm"),
        ({"method.anchor": AVERAGE, "posterior": True}, "average"),
    ],
)
def test_where_the_anchor_wins(text_job, tmp_path, keys, name):
    run, again = tmp_path / "run", tmp_path / "again"
    result = raymerge.search(text_job, run, overrides=ONE_CORE | ANCHOR_WINS | keys)
    store = {"store": str(tmp_path / "empty")}
    remade = raymerge.merge(run / "recipe.yaml", again, overrides=ONE_CORE | store)
    assert result["search"]["winner"] == "anchor"
    torch.testing.assert_close(weights_of(again), weights_of(run), atol=0, rtol=0)
    assert remade["scores"]["merged"] == result["scores"]["merged"]
    assert result["method"] == name
    assert f"by `{name}`" in (run / "model/README.md").read_text()
    assert f"merged by {name}" in (run / "report.html").read_text()


def test_it_keeps_a_named_tokenizer_and_every_name_of_an_expert(generation_job):
    experts = {
        name: {"checkpoint": "experts/first", "calibration": f"{task}/train.jsonl"}
        for name, task in (("one", "first"), ("other", "last"))
    }
    plan = plan_of(generation_job, {"tokenizer": "base", "experts": experts})
    recipe = yaml.safe_load(as_yaml(recipe_of(plan, anchor_of(plan), None)))
    assert recipe["tokenizer"] == recipe["base"]
    assert plan_of(recipe, {"method": "bmm"}).experts == plan.experts
