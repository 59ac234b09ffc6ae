"""The pooling, prompts and similarity that a merge of embedders is scored and exported with."""

import json
from itertools import permutations

import pytest
from transformers import AutoModel, AutoModelForSequenceClassification

import raymerge
from raymerge.errors import RaymergeError
from raymerge.models.heads.sentence_modules import INPUT_SETTINGS, PROMPT_SETTINGS, merged_settings
from tests.helpers import plan_of
from tests.suites import make_tokenizer, save, write_rows
from tests.tiny import nudged, text_config

PROMPTS = {"prompts": {"query": "w1 ", "document": "w2 "}}


@pytest.fixture
def folder(tmp_path):
    model = AutoModel.from_config(text_config("bert"))
    save(tmp_path / "base", model, make_tokenizer(encoder=True))
    for name in "abc":
        nudged(model, tmp_path / name, make_tokenizer(encoder=True))
    return tmp_path


def give_modules(folder, pooling="cls", **settings):
    kinds = {"": "Transformer", "1_Pooling": "Pooling"}
    modules = [{"path": x, "type": f"sentence_transformers.models.{y}"} for x, y in kinds.items()]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text(json.dumps({"pooling_mode": pooling}))
    name = INPUT_SETTINGS if "do_lower_case" in settings else PROMPT_SETTINGS
    (folder / name).write_text(json.dumps(settings))


def job_in(folder, names="ab", **keys):
    experts = {name: str(folder / name) for name in names}
    return {"base": str(folder / "base"), "experts": experts, "method": "average", **keys}


def settings_of(job):
    return merged_settings(plan_of(job).embedders)[PROMPT_SETTINGS]


def test_the_bases_pooling_holds_where_no_expert_has_modules(folder):
    give_modules(folder / "base")
    rows = [{"query": f"w{n}", "positive": f"w{n} w1"} for n in range(8)]
    task = {"name": "t", "kind": "retrieval", "test": str(write_rows(folder / "t.jsonl", rows))}
    job = job_in(folder, tasks=[task | {"expert": "a"}])
    assert plan_of(job).tasks[0].head.modules[-1].settings["modes"] == ["cls"]
    raymerge.merge(job, folder / "out")
    exported = json.loads((folder / "out/model/1_Pooling/config.json").read_text())
    assert exported == {"pooling_mode": "cls"}
    give_modules(folder / "b", "mean")
    assert plan_of(job).tasks[0].head.modules[-1].settings["modes"] == ["mean"]


def test_classifiers_dont_take_their_bases_pooling(folder):
    give_modules(folder / "base")
    save(folder / "head", AutoModelForSequenceClassification.from_pretrained(folder / "a"))
    assert plan_of(job_in(folder, ["head"])).embedders == []


def test_what_only_one_expert_sets_holds_in_either_order(folder):
    give_modules(folder / "a", default_prompt_name=None, similarity_fn_name="dot")
    give_modules(folder / "b", **PROMPTS, default_prompt_name="query")
    expected = PROMPTS | {"default_prompt_name": "query", "similarity_fn_name": "dot"}
    assert [settings_of(job_in(folder, names)) for names in ("ab", "ba")] == [expected] * 2


@pytest.mark.parametrize(
    ("key", "values"),
    [
        ("default_prompt_name", ("query", "document")),
        ("similarity_fn_name", ("cosine", "dot")),
        ("do_lower_case", (True, False)),
    ],
)
def test_experts_that_differ_are_refused_until_one_is_named(folder, key, values):
    for name, value in zip("ab", values, strict=True):
        give_modules(folder / name, **PROMPTS, **{key: value})
    for names in ("ab", "ba"):
        with pytest.raises(RaymergeError, match=rf"json has {key} = .*`tokenizer`"):
            plan_of(job_in(folder, names))
        merged = merged_settings(plan_of(job_in(folder, names, tokenizer="b")).embedders)
        assert (merged[INPUT_SETTINGS] | merged[PROMPT_SETTINGS])[key] == values[1]


def test_order_doesnt_settle_what_the_named_expert_leaves_open(folder):
    give_modules(folder / "a")
    for name, text, similarity in (("b", "w1 ", "dot"), ("c", "w2 ", "cosine")):
        give_modules(folder / name, prompts={"query": text}, similarity_fn_name=similarity)
    for names in permutations("abc"):
        assert settings_of(job_in(folder, names, tokenizer="a")) == {"prompts": {}}
