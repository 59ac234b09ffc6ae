"""LoRA adapters, against what PEFT makes of them."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

import raymerge
from raymerge.cli.first_job import write_first_job
from raymerge.cli.mergekit import import_mergekit
from raymerge.errors import RaymergeError
from raymerge.methods.linalg.truncation import truncated
from raymerge.models.checkpoints.checkpoint import Checkpoint
from raymerge.models.checkpoints.finder import Finder
from raymerge.models.checks.lineage import lineage_of
from raymerge.models.layout.discovery import find_layout
from raymerge.report.recipe import recipe_of
from raymerge.storage.store.artifacts import Store
from tests.helpers import anchor_of, exported, load_without_warning, merged_weights, plan_of
from tests.suites import SMOL, make_tokenizer, save
from tests.tiny import nudged, text_config

IDS = torch.tensor([[2, 9, 12, 3]])
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def adapt(model, folder, **options):
    torch.manual_seed(0)
    adapted = get_peft_model(model, LoraConfig(r=2, lora_alpha=6, **options))
    for weight in adapted.parameters():
        if weight.requires_grad:
            weight.data += 0.05 * torch.randn_like(weight)
    adapted.save_pretrained(folder)
    return adapted.eval()


def job_of(folder, **experts):
    return {
        "base": str(folder),
        "experts": {k: str(v) for k, v in experts.items()},
        "method": "average",
    }


@pytest.mark.parametrize("is_tied", [True, False])
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"target_modules": "all-linear", "use_rslora": True}),
        ("llama", {"rank_pattern": {"q_proj": 4}, "alpha_pattern": {"layers.1.*v_proj": 20}}),
        ("llama", {"use_dora": True}),
        ("llama", {"target_modules": ["embed_tokens", "o_proj"]}),
        ("llama", {"target_modules": ["lm_head", "o_proj"]}),
        ("llama", {"modules_to_save": ["lm_head", "norm"]}),
        ("llama", {"modules_to_save": ["embed_tokens"]}),
        ("llama", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        ("llama", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
        ("llama", {"trainable_token_indices": [2, 9]}),
        ("llama", {"trainable_token_indices": {"embed_tokens": [12]}}),
        ("gpt2", {"target_modules": ["c_attn", "c_proj"], "bias": "all"}),
    ],
)
def test_a_merge_of_one_adapter_computes_what_peft_does(tmp_path, family, options, is_tied):
    config = text_config(family, tie_word_embeddings=is_tied)
    save(tmp_path / "base", AutoModelForCausalLM.from_config(config))
    base = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    adapted = adapt(base, tmp_path / "lora", task_type="CAUSAL_LM", **options)
    folder = exported(job_of(tmp_path / "base", lora=tmp_path / "lora"), tmp_path / "model")
    model = load_without_warning(AutoModelForCausalLM, folder)
    torch.testing.assert_close(model(IDS).logits, adapted(IDS).logits, atol=1e-4, rtol=0)


@pytest.fixture
def mixed_job(own_job):
    """`third` is an adapter, and `folded` is what PEFT makes of it."""
    folder = own_job.parent
    start = AutoModelForSequenceClassification.from_pretrained(
        folder / "base", id2label=dict(enumerate("abc"))
    )
    shutil.rmtree(folder / "experts/third")
    adapt(start, folder / "experts/third", task_type="SEQ_CLS").merge_and_unload().save_pretrained(
        folder / "folded"
    )
    job = yaml.safe_load(own_job.read_text())
    job["tasks"][1]["classes"] = list("abc")
    own_job.write_text(yaml.safe_dump(job))
    return own_job


@pytest.mark.parametrize(
    "method",
    [{"name": "bmm"}, {"name": "bmm", "statistics": "data-free"}, "iso-cts", "ace", "regmean++"],
)
def test_an_adapter_among_fine_tunes_merges_as_its_folded_model_does(mixed_job, method):
    folded = merged_weights(mixed_job, {"method": method, "tasks.third.expert": "folded"})
    torch.testing.assert_close(
        merged_weights(mixed_job, {"method": method}), folded, atol=1e-4, rtol=0
    )


def test_an_adapters_head_is_exported(mixed_job, tmp_path):
    task = yaml.safe_load(mixed_job.read_text())["tasks"][1]
    folder = exported(mixed_job, tmp_path / "model", {"tasks": [task], "method": "average"})
    folded = AutoModelForSequenceClassification.from_pretrained(mixed_job.parent / "folded")
    torch.testing.assert_close(
        raymerge.load_classifier(folder, "third")(IDS).logits, folded(IDS).logits
    )
    with pytest.raises(RaymergeError, match="list them in order, as the task's `classes`"):
        plan_of(mixed_job, {"tasks.third.classes": None})


def edit_settings(folder, **keys):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"peft_type": "IA3"}, "only LoRA is read"),
        ({"init_lora_weights": "pissa_niter_4"}, "init_lora_weights = pissa_niter_4"),
        ({"base_model_name_or_path": "/gone/instruct"}, "trained on '/gone/instruct'"),
    ],
)
def test_an_adapter_that_would_be_misread_is_refused(mixed_job, keys, message):
    edit_settings(mixed_job.parent / "experts/third", **keys)
    with pytest.raises(RaymergeError, match=f"tasks.1.expert: .*third.*{message}"):
        plan_of(mixed_job)


def test_an_adapter_follows_a_base_that_moved_and_its_settings_count(mixed_job, tmp_path):
    def fingerprint():
        return Store(tmp_path).fingerprint(plan_of(mixed_job).experts[1].checkpoint)

    edit_settings(mixed_job.parent / "experts/third", base_model_name_or_path="C:\\models\\base")
    before = fingerprint()
    edit_settings(mixed_job.parent / "experts/third", lora_alpha=7)
    assert fingerprint() != before


def test_an_adapter_is_applied_to_the_model_that_it_was_trained_on(tmp_path):
    torch.manual_seed(0)
    base = AutoModelForCausalLM.from_config(text_config("llama"))
    save(tmp_path / "base", base)
    nudged(base, tmp_path / "instruct")
    adapt(AutoModelForCausalLM.from_pretrained(tmp_path / "instruct"), tmp_path / "lora")
    folder = exported(job_of(tmp_path / "base", lora=tmp_path / "lora"), tmp_path / "model")
    instruct = AutoModelForCausalLM.from_pretrained(tmp_path / "instruct")
    expected = PeftModel.from_pretrained(instruct, tmp_path / "lora")(IDS).logits
    model = AutoModelForCausalLM.from_pretrained(folder)
    torch.testing.assert_close(model(IDS).logits, expected, atol=1e-4, rtol=0)


@pytest.fixture
def lineage(tmp_path):
    """`instruct` is a fine-tune of `base`."""
    torch.manual_seed(0)
    base = AutoModelForCausalLM.from_config(text_config("llama", num_hidden_layers=4))
    save(tmp_path / "base", base)
    nudged(base, tmp_path / "instruct")
    return lambda name: AutoModelForCausalLM.from_pretrained(tmp_path / name)


@pytest.mark.parametrize(
    "options", [{}, {"use_dora": True}, {"modules_to_save": ["lm_head", "norm"]}]
)
def test_an_adapter_on_an_ancestor_of_the_base_adds_only_its_own_change(lineage, tmp_path, options):
    folded = adapt(lineage("base"), tmp_path / "lora", **options).merge_and_unload().state_dict()
    job = job_of(tmp_path / "instruct", lora=tmp_path / "lora")
    start, instruct = (lineage(name).state_dict() for name in ("base", "instruct"))
    expected = {name: each + folded[name] - start[name] for name, each in instruct.items()}
    torch.testing.assert_close(merged_weights(job), expected, atol=1e-5, rtol=0)
    plan = plan_of(job)
    assert recipe_of(plan, anchor_of(plan), None)["experts"]["lora"]["trained_on"] == "ancestor"


def test_where_the_weights_do_not_show_which_came_first_the_job_is_asked(lineage, tmp_path):
    nudged(lineage("base"), tmp_path / "sibling")
    folded = adapt(lineage("sibling"), tmp_path / "lora").merge_and_unload().state_dict()
    job, name = job_of(tmp_path / "instruct", lora=tmp_path / "lora"), "model.norm.weight"
    with pytest.raises(RaymergeError, match=r"experts.lora: .*`trained_on: ancestor`"):
        plan_of(job)
    for answer, norm in (("fine-tune", folded), ("ancestor", lineage("instruct").state_dict())):
        merged = merged_weights(job, {"experts.lora.trained_on": answer})
        torch.testing.assert_close(merged[name], norm[name])


def test_a_published_instruct_model_is_told_from_its_base_even_after_weight_decay(tmp_path):
    base, instruct = (Finder(tmp_path).find(name, None) for name in (SMOL, f"{SMOL}-Instruct"))
    model = AutoModelForCausalLM.from_pretrained(instruct.folder, dtype=torch.float32)
    for weight in model.parameters():
        # As much as makes the plain inner products point the wrong way.
        weight.data *= 1 - 0.076**2
    save(tmp_path / "decayed", model)
    layout = find_layout(base, generates=True)
    for later in (instruct, Checkpoint(tmp_path / "decayed")):
        assert lineage_of(base, later, layout) == "ancestor"
        assert lineage_of(later, base, layout) == "fine-tune"


def test_an_adapter_of_modules_that_the_base_lacks_is_refused(tmp_path):
    save(tmp_path / "base", AutoModelForCausalLM.from_config(text_config("llama")))
    deeper = AutoModelForCausalLM.from_config(text_config("llama", num_hidden_layers=3))
    adapt(deeper, tmp_path / "lora")
    with pytest.raises(RaymergeError, match=r"lora changes model.layers.2.self_attn.q_proj"):
        plan_of(job_of(tmp_path / "base", lora=tmp_path / "lora"))


@pytest.mark.parametrize("named", ["unsloth/Meta-Base-bnb-4bit", "unsloth/base-unsloth-bnb-4bit"])
def test_an_adapter_that_names_a_4_bit_copy_of_the_base_is_folded_into_the_base(tmp_path, named):
    save(tmp_path / "base", AutoModelForCausalLM.from_config(text_config("llama")))
    adapted = adapt(AutoModelForCausalLM.from_pretrained(tmp_path / "base"), tmp_path / "lora")
    path = tmp_path / "lora/adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"base_model_name_or_path": named}))
    folder = exported(job_of(tmp_path / "base", lora=tmp_path / "lora"), tmp_path / "model")
    model = load_without_warning(AutoModelForCausalLM, folder)
    torch.testing.assert_close(model(IDS).logits, adapted(IDS).logits, atol=1e-4, rtol=0)


def test_mergekits_model_plus_adapter_folds_it_into_that_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(tmp_path / "base", base := AutoModelForCausalLM.from_config(text_config("llama")))
    make_tokenizer(encoder=False).save_pretrained("base")
    nudged(base, tmp_path / "tuned")
    adapt(AutoModelForCausalLM.from_pretrained("base"), tmp_path / "lora")
    models = "[{model: tuned+lora, parameters: {weight: 1}}]"
    Path("theirs.yml").write_text(
        f"{{merge_method: task_arithmetic, base_model: base, models: {models}}}"
    )
    write_first_job(import_mergekit(Path("theirs.yml"), None), Path("job.yaml"), False)
    raymerge.merge("job.yaml", "first")
    raymerge.merge("first/recipe.yaml", "again")
    expected = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained("tuned"), "lora")
    found = AutoModelForCausalLM.from_pretrained("again/model")
    torch.testing.assert_close(found(IDS).logits, expected(IDS).logits, atol=1e-4, rtol=0)


def test_a_merge_of_adapters_comes_out_whole_as_an_adapter_of_their_ranks(tmp_path):
    save(tmp_path / "base", AutoModelForCausalLM.from_config(text_config("llama")))
    for name, modules in (("a", ["q_proj", "up_proj"]), ("b", ["q_proj", "o_proj"])):
        base = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
        adapt(base, tmp_path / name, target_modules=modules)
    job = job_of(tmp_path / "base", a=tmp_path / "a", b=tmp_path / "b") | {"export": {"lora": 4}}
    raymerge.merge(job, tmp_path / "out")
    base = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    adapted = PeftModel.from_pretrained(base, tmp_path / "out/model/adapter")
    whole = AutoModelForCausalLM.from_pretrained(tmp_path / "out/model")
    torch.testing.assert_close(adapted(IDS).logits, whole(IDS).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("method", ["bmm", {"rounds": 1}])
def test_an_exported_adapter_has_its_own_score(generation_job, tmp_path, method):
    keys = {"method": method, "polish": False, "engine": "transformers", "export.lora": 2}
    scores = raymerge.merge(generation_job, tmp_path, overrides=keys)["scores"]
    again = raymerge.evaluate(generation_job, tmp_path / "model/adapter", overrides=keys)
    assert scores["adapter"] == again["scores"]["model"] != scores["merged"]
    assert "Adapter" in (tmp_path / "report.html").read_text()


def test_a_gram_keeps_the_directions_that_inputs_take():
    delta = torch.diag(torch.tensor([3.0, 1.0]))
    for gram, kept in ((None, [3, 0]), (torch.diag(torch.tensor([0.0, 1.0])), [0, 1])):
        up, down = truncated(delta, 1, gram)
        torch.testing.assert_close(up @ down, torch.diag(torch.tensor(kept, dtype=torch.float32)))
