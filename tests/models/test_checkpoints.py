"""What the check accepts and refuses, and the export."""

import json
import re
import shutil
from unittest import mock

import pytest
import torch
import yaml
from huggingface_hub.errors import GatedRepoError
from markdown_it import MarkdownIt
from safetensors.torch import load_file, save_file
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
)

import raymerge
from raymerge.cli.demo.preparation import BASE
from raymerge.errors import RaymergeError
from raymerge.methods.assembly.candidate import Candidate
from raymerge.models.checkpoints import finder as finding
from raymerge.models.checkpoints.checkpoint import Checkpoint
from raymerge.models.export import writer as export
from raymerge.models.heads.task_heads import NamedHead, head_for_scoring
from raymerge.report.model_card import model_card
from raymerge.report.recipe import recipe_of, write_recipe
from raymerge.storage.store.artifacts import Store
from tests.helpers import (
    candidate_of,
    exported,
    job_of_rows,
    load_without_warning,
    merged_weights,
    plan_of,
)
from tests.suites import SMOL, make_tokenizer, read_rows, save, write_rows

QUERY = "bert.encoder.layer.0.attention.self.query.weight"


def edit_weights(folder, change):
    tensors = {k: v.clone() for k, v in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.update({QUERY: t[QUERY][:-1]}), r"query.weight has shape \[31, 32\]"),
        (lambda t: t.pop(QUERY), "lacks the base's tensor"),
        (lambda t: t.update({QUERY: torch.randn(32, 32)}), "unrelated to the base's"),
        (lambda t: t[QUERY].fill_diagonal_(torch.nan), "NaN or infinite"),
        (lambda t: t.update({QUERY: t[QUERY].to(torch.int8)}), "query.weight is quantised"),
        (lambda t: t.update({f"{QUERY}_scale_inv": torch.ones(1)}), "is quantised"),
        (lambda t: t.pop("classifier.weight"), "no classification head"),
    ],
)
def test_mismatched_weights_are_refused(own_job, change, message):
    edit_weights(own_job.parent / "experts/third", change)
    with pytest.raises(RaymergeError, match=rf"job.yaml:\d+: tasks.1.expert: .*third.*{message}"):
        plan_of(own_job)


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("config.json", lambda c: c.update(num_attention_heads=4), "num_attention_heads = 4"),
        ("config.json", lambda c: c.update(layer_norm_eps=0.1), "layer_norm_eps = 0.1"),
        ("tokenizer.json", lambda t: t["model"]["vocab"].update(w0=8, w1=7), "gives id 7|id 8"),
    ],
)
def test_mismatched_settings_are_refused(own_job, file, change, message):
    edit_json(own_job.parent / "experts/third" / file, change)
    with pytest.raises(RaymergeError, match=message):
        plan_of(own_job)


def extend_vocabulary(generation_job, tmp_path, **special):
    """One expert gets 8 more rows, and these tokens."""
    job = shutil.copytree(generation_job.parent, tmp_path / "suite") / "job.yaml"
    folder = job.parent / "experts/last"
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), make_tokenizer(encoder=False)
    tokenizer.add_special_tokens(special)
    model.resize_token_embeddings(72, mean_resizing=False)
    save(tmp_path / "padded", model, tokenizer)
    shutil.rmtree(folder)
    shutil.move(tmp_path / "padded", folder)
    return job


def test_rows_of_padding_change_nothing(generation_job, tmp_path):
    job = extend_vocabulary(generation_job, tmp_path, pad_token="<pad>", unk_token="<unk>")
    torch.testing.assert_close(merged_weights(job), merged_weights(generation_job))


def test_an_expert_cut_to_its_tokenizer_takes_the_bases_other_rows(generation_job, tmp_path):
    job = shutil.copytree(generation_job.parent, tmp_path / "suite") / "job.yaml"
    model = AutoModelForCausalLM.from_pretrained(generation_job.parent / "experts/last")
    model.resize_token_embeddings(27)
    model.save_pretrained(job.parent / "experts/last")
    alone = {"tasks": [], "experts": {"last": "experts/last"}, "method": "average"}
    table = merged_weights(job, alone)["model.embed_tokens.weight"]
    base = load_file(job.parent / "base/model.safetensors")["model.embed_tokens.weight"]
    torch.testing.assert_close(table, torch.cat([model.get_input_embeddings().weight, base[27:]]))


def test_two_experts_tokens_in_one_spare_row_get_a_row_each(generation_job, tmp_path):
    job = shutil.copytree(generation_job.parent, tmp_path / "suite") / "job.yaml"
    name, rows = "model.embed_tokens.weight", []
    for expert, token in (("first", "<think>"), ("last", "<tool>")):
        tokenizer = make_tokenizer(encoder=False)
        tokenizer.add_tokens([token])
        tokenizer.save_pretrained(job.parent / "experts" / expert)
        rows.append(load_file(job.parent / "experts" / expert / "model.safetensors")[name][27])
    torch.testing.assert_close(merged_weights(job)[name][27:29], torch.stack(rows))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda whole: whole[:-100], "cut short"),
        (lambda _: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"),
    ],
)
def test_a_damaged_file_is_refused(own_job, damage, message):
    weights = own_job.parent / "experts/low/model.safetensors"
    weights.write_bytes(damage(weights.read_bytes()))
    with pytest.raises(RaymergeError, match=f"low/model.safetensors .*{message}"):
        plan_of(own_job)


def test_a_pickle_of_objects_is_never_run(own_job):
    folder = own_job.parent / "experts/low"
    (folder / "model.safetensors").unlink()
    torch.save(torch.nn.Linear(2, 2), folder / "pytorch_model.bin")
    with pytest.raises(RaymergeError, match="holds Python objects"):
        plan_of(own_job)


def test_a_gated_model_says_how_to_get_access(text_job, monkeypatch):
    def refuse(*_, **__):
        raise GatedRepoError("403", response=mock.Mock(headers={}))

    monkeypatch.setattr(finding, "snapshot_download", refuse)
    with pytest.raises(RaymergeError, match=r"base.*'meta/llama' is gated. Ask for access"):
        plan_of(text_job, {"base": "meta/llama"})


@pytest.mark.parametrize("prefix", ["module.", "_orig_mod.", "model.module."])
def test_a_trainers_prefix_and_another_type_change_nothing(text_job, own_job, prefix):
    def wrap(tensors):
        for key in list(tensors):
            tensors[prefix + key] = tensors.pop(key).double()

    edit_weights(own_job.parent / "experts/third", wrap)
    torch.testing.assert_close(merged_weights(own_job), merged_weights(text_job))


def test_an_expert_that_is_the_base_is_pointed_out(text_job):
    keys = {"experts.idle": "base", "method": {"name": "bmm", "statistics": "data-free"}}
    assert sum("has the base's weights" in each for each in plan_of(text_job, keys).notices) == 1
    assert all(weight.isfinite().all() for weight in merged_weights(text_job, keys).values())


def test_a_base_with_no_pooler_leaves_each_head_its_own(text_job, own_job, tmp_path):
    def strip(tensors):
        del tensors["pooler.dense.weight"], tensors["pooler.dense.bias"]

    edit_weights(own_job.parent / "base", strip)
    task = yaml.safe_load(own_job.read_text())["tasks"][1]
    folder = exported(own_job, tmp_path / "model", {"tasks": [task], "method": "average"})
    whole = load_without_warning(AutoModelForSequenceClassification, folder)
    expert = AutoModelForSequenceClassification.from_pretrained(text_job.parent / "experts/third")
    ids = torch.tensor([[2, 9, 12, 3]])
    for model in (whole, raymerge.load_classifier(folder, "third")):
        torch.testing.assert_close(model(ids).logits, expert(ids).logits)


def test_weights_past_the_bases_type_are_not_exported(text_job, tmp_path):
    plan = plan_of(text_job)
    weights = [(name, (1e6 * each).half()) for name, each in merged_weights(text_job).items()]
    with pytest.raises(RaymergeError, match=r"too large for torch.float16"):
        export.export_model(tmp_path / "model", weights, plan.base, plan.layout, None, {})
    assert not (tmp_path / "model").exists()


def test_activations_that_overflow_are_refused(own_job):
    name = "bert.embeddings.LayerNorm.weight"
    edit_weights(own_job.parent / "experts/third", lambda tensors: tensors[name].mul_(1e30))
    with pytest.raises(RaymergeError, match=r"third: the inputs of .*weight are NaN or overflow"):
        merged_weights(own_job)


def test_the_model_card_holds_its_sources_and_a_method_that_reads_back(own_job):
    shutil.move(own_job.parent / "experts/low", own_job.parent / "a ``` *b*")
    plan = plan_of(own_job, {"tasks.low.expert": "a ``` *b*"})
    recipe = recipe_of(plan, candidate_of(plan), None)
    tokens = MarkdownIt().parse(model_card(plan, recipe, ["low"]))
    (block,) = (token.content for token in tokens if token.type == "fence")
    assert yaml.safe_load(block)["method"] == recipe["method"]
    spans = {
        each.content for token in tokens for each in token.children or [] if each.tag == "code"
    }
    assert spans >= {"base", "a ``` *b*", "third", "pair"}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"tasks.low.expert": "experts/lwo"}, "there is no folder .*lwo"),
        ({"experts.mine": "experts/low", "tasks.low.expert": "mien"}, "Did you mean 'mine'"),
        ({"tasks.low.expert": None}, "takes its head from an `expert`"),
        ({"tasks.low.calibration": None}, "'low' has no calibration rows"),
        ({"tasks.low.columns.label": "gold"}, r"validation.jsonl:1: no column 'gold'"),
        ({"search.blocks": 4}, "4 blocks can't be made of 3 layers"),
        ({"engine": "vllm"}, "generation tasks only"),
    ],
)
def test_an_unworkable_job_is_refused(text_job, overrides, message):
    with pytest.raises(RaymergeError, match=message):
        plan_of(text_job, overrides)


def test_a_head_that_no_argmax_can_score_is_refused_by_name(own_job):
    config = json.loads((path := own_job.parent / "experts/third/config.json").read_text())
    for keys, message in (
        ({"architectures": ["BertForTokenClassification"]}, "Use `kind: token-classification`"),
        ({"problem_type": "regression"}, "tasks.1.expert: .*third has a multi-target head"),
    ):
        path.write_text(json.dumps(config | keys))
        with pytest.raises(RaymergeError, match=message):
            plan_of(own_job)
    tasks = yaml.safe_load(own_job.read_text())["tasks"][::2]
    expert = {"checkpoint": "experts/third", "calibration": "third/train.jsonl"}
    untasked = {"tasks": tasks, "experts.third": expert}
    with pytest.raises(RaymergeError, match="has a multi-target head"):
        plan_of(own_job, untasked | {"method": "two-sided"})
    assert plan_of(own_job, untasked | {"method": None}).job.method.name == "bmm"


def test_classes_cannot_reorder_a_heads_own_names(text_job):
    with pytest.raises(RaymergeError, match="these names in another order"):
        plan_of(text_job, {"tasks.third.classes": ["b", "a", "c"]})


def test_the_default_length_leaves_room_for_the_longest_answer(tmp_path):
    rows = [{"prompt": "Count:", "answer": " ".join(["one"] * count)} for count in (3, 100)]
    job = job_of_rows(tmp_path, SMOL, rows, max_new_tokens=None)
    plan = plan_of(job, command="eval")
    assert (plan.tasks[0].spec.max_new_tokens, plan.notices) == (101, [])
    (notice,) = plan_of(job, {"tasks.task.max_new_tokens": 64}, "eval").notices
    assert "1 answers are longer" in notice


def test_an_unknown_label_is_refused_even_outside_the_rows_that_are_used(own_job):
    path = own_job.parent / "pair/test.jsonl"
    rows = read_rows(path)
    rows[4]["label"] = "evn"
    write_rows(path, rows)
    with pytest.raises(RaymergeError, match=r"test.jsonl:5: the label 'evn' .*mean 'even'"):
        plan_of(own_job, {"rows.test": 1})


def test_long_rows_are_never_cut_in_silence(text_job, generation_job):
    plan = plan_of(text_job, {"tasks.low.max_length": 5})
    assert max(len(row.tokens["input_ids"]) for row in plan.tasks[0].examples["test"]) == 5
    assert any("rows are cut to 5 tokens" in notice for notice in plan.notices)
    with pytest.raises(RaymergeError, match=r"validation.jsonl:\d+: .*exceed the model's 64"):
        plan_of(generation_job, {"tasks.first.max_new_tokens": 58})


def test_a_generation_task_needs_no_expert(generation_job):
    plan = plan_of(generation_job, {"tasks.last.expert": None})
    assert [expert.name for expert in plan.experts] == ["first"]
    assert len(plan.tasks_with("validation")) == 2


def test_shards_and_pickles_merge_the_same(text_job, own_job):
    low, third = (own_job.parent / "experts" / name for name in ("low", "third"))
    model = AutoModelForSequenceClassification.from_pretrained(text_job.parent / "experts/low")
    torch.save(load_file(third / "model.safetensors"), third / "pytorch_model.bin")
    for folder in (low, third):
        (folder / "model.safetensors").unlink()
    model.save_pretrained(low, max_shard_size="20KB")
    torch.testing.assert_close(merged_weights(own_job), merged_weights(text_job))


def test_a_sharded_export_loads_and_a_failed_one_keeps_the_last(text_job, tmp_path, monkeypatch):
    monkeypatch.setattr(export, "SHARD_BYTES", 20_000)
    plan, weights = plan_of(text_job), merged_weights(text_job)

    def failing():
        yield from weights.items()
        raise OSError("No space left on device")

    export.export_model(tmp_path / "model", weights.items(), plan.base, plan.layout, None, {})
    with pytest.raises(RaymergeError, match="its disk is full"):
        export.export_model(tmp_path / "model", failing(), plan.base, plan.layout, None, {})
    assert len(list((tmp_path / "model").glob("*.safetensors"))) > 2
    loaded = dict(AutoModel.from_pretrained(tmp_path / "model").named_parameters())
    torch.testing.assert_close(loaded, weights, atol=0, rtol=0)


def test_eval_uses_a_classifiers_own_head_only_for_its_own_labels(text_job, own_job):
    plan = plan_of(text_job)
    experts = [expert.checkpoint for expert in plan.experts]
    rival = Checkpoint(own_job.parent / "experts/low")
    heads = [
        head_for_scoring(rival, t.name, NamedHead(t.head), experts, plan.layout) for t in plan.tasks
    ]
    assert heads == [rival, *experts[1:]]


def test_the_store_follows_content_and_notices_damage(text_job, own_job, tmp_path):
    store = Store(tmp_path / "store")
    original, copied = (Checkpoint(job.parent / "experts/low") for job in (text_job, own_job))
    assert store.fingerprint(original) == store.fingerprint(copied)
    edit_weights(copied.folder, lambda tensors: tensors[QUERY].mul_(1.01))
    assert store.fingerprint(original) != store.fingerprint(copied)

    artifact = store.artifact("grams", "anything")
    artifact.write("layer-0", {"gram": torch.eye(8)})
    assert artifact.has("layer-0")
    path = artifact.folder / "layer-0.safetensors"
    path.write_bytes(path.read_bytes()[:-1])
    assert not artifact.has("layer-0")


def test_a_recipe_pins_hub_models_to_their_commits(tmp_path):
    plan = plan_of({"base": BASE, "experts": {"same": BASE}, "method": "average"})
    write_recipe(tmp_path / "recipe.yaml", plan, Candidate("average", 1.0), None)
    recipe = yaml.safe_load((tmp_path / "recipe.yaml").read_text())
    for source in (recipe["base"], recipe["experts"]["same"]):
        assert source["checkpoint"] == BASE
        assert re.fullmatch("[0-9a-f]{40}", source["revision"])
    assert plan_of(tmp_path / "recipe.yaml").base == plan.base
