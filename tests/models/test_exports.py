"""An export behaves as its experts do, and loads wherever they did."""

import json
import os
import subprocess

import pytest
import torch
from safetensors.torch import load_file
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForMaskedLM,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
    AutoTokenizer,
    pipeline,
)

import raymerge
from raymerge.errors import RaymergeError
from raymerge.storage.store.artifacts import Store
from raymerge.storage.store.inventory import take_inventory
from tests.helpers import ctrl_c_at, load_without_warning, plan_of
from tests.models.test_checkpoints import edit_json, edit_weights
from tests.suites import SMOL, make_tokenizer, read_rows, save, write_rows
from tests.tiny import nudged, text_config

IDS = torch.tensor([[2, 9, 12, 3, 20, 7]])
TABLE = "model.embed_tokens.weight"
TEMPLATE = "{% for each in messages %}{{ each.content }} <stop> {% endfor %}"


@pytest.fixture
def llama(tmp_path):
    """A base whose table has a row for each token and no more, and two experts."""
    torch.manual_seed(0)
    base = AutoModelForCausalLM.from_config(text_config("llama", vocab_size=27, head_dim=32))
    save(tmp_path / "base", base, make_tokenizer(encoder=False))
    for name in "ab":
        nudged(base, tmp_path / name)
        make_tokenizer(encoder=False).save_pretrained(tmp_path / name)
    return tmp_path


def job_in(folder, experts="ab", **keys):
    named = {name: str(folder / name) for name in experts}
    method = {"name": "task-arithmetic", "scale": 0.7}
    return {"base": str(folder / "base"), "experts": named, "method": method} | keys


def merged(folder, experts="ab", **keys):
    raymerge.merge(job_in(folder, experts, **keys), folder / "out", overwrite=True)
    return folder / "out/model"


def add_tokens(folder, tokens, **settings):
    """Give an expert these tokens, and return its rows for them."""
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), make_tokenizer(encoder=False)
    tokenizer.add_tokens(tokens, special_tokens=True)
    for key, value in settings.items():
        setattr(tokenizer, key, value)
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    save(folder.with_name("new"), model, tokenizer)
    for file in folder.with_name("new").iterdir():
        file.replace(folder / file.name)
    return dict(zip(tokens, model.get_parameter(TABLE)[27:].detach(), strict=True))


def test_a_published_chat_model_keeps_its_template_and_its_end(tmp_path):
    job = {"base": SMOL, "experts": {"chat": f"{SMOL}-Instruct"}, "method": "average"}
    raymerge.merge(job, tmp_path)
    messages, replies = [{"role": "user", "content": "Say hello."}], []
    for source in (tmp_path / "model", f"{SMOL}-Instruct"):
        chat = pipeline("text-generation", str(source), dtype=torch.float32)
        replies.append(chat(messages, max_new_tokens=24, do_sample=False)[0]["generated_text"])
    assert replies[0] == replies[1]


def test_new_tokens_are_aligned_by_name_and_come_from_those_that_have_them(llama):
    first, second = add_tokens(llama / "a", ["<x>", "<y>"]), add_tokens(llama / "b", ["<z>", "<x>"])
    folder = merged(llama)
    table = load_without_warning(AutoModelForCausalLM, folder).get_parameter(TABLE)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    expected = {
        "<x>": (first["<x>"] + second["<x>"]) / 2,
        "<y>": first["<y>"],
        "<z>": second["<z>"],
    }
    assert len(table) == len(tokenizer) == 30
    for token, row in expected.items():
        (index,) = tokenizer(token)["input_ids"]
        torch.testing.assert_close(table[index], row)
    base, a, b = (load_file(llama / x / "model.safetensors")[TABLE][:27] for x in ("base", *"ab"))
    torch.testing.assert_close(table[:27], base + 0.7 * (a + b - 2 * base))


@pytest.mark.parametrize("engine", ["transformers", "vllm"])
def test_a_search_scores_with_the_tokens_and_settings_that_it_exports(llama, engine):
    add_tokens(llama / "a", ["<x>"])
    add_tokens(llama / "b", ["<y>", "<x>"])
    for name in "ab":
        edit_json(
            llama / name / "config.json", lambda x: x["rope_parameters"].update(rope_theta=3.0)
        )
    rows = [{"prompt": f"w{n} <x> w{n // 2} <y>", "answer": f"<y> w{n}"} for n in range(20)]
    task = {"kind": "generation", "scorer": "perplexity", "max_new_tokens": 4}
    task["data"] = str(write_rows(llama / "rows.jsonl", rows))
    keys = {"tasks": [task | {"name": name, "expert": name} for name in "ab"], "engine": engine}
    keys |= {"method": {"rounds": 1, "anchor": "average"}, "polish": {"steps": 2, "keep": "always"}}
    job = job_in(llama, precision="float32", **keys)
    result = raymerge.merge(job, llama / "out")
    # The export as a base of its own has nothing to take from any expert.
    alone = {"base": str(llama / "out/model"), "tasks": [task | {"name": "a"}]}
    again = raymerge.evaluate(
        alone | {"engine": "transformers", "precision": "float32"}, llama / "out/model"
    )
    assert result["scores"]["merged"]["test"]["perplexity"]["a"] == pytest.approx(
        again["scores"]["model"]["test"]["perplexity"]["a"], rel=1e-3
    )
    assert raymerge.evaluate(job, llama / "out/model")["scores"]["model"]["test"]["mean"] == (
        pytest.approx(result["scores"]["merged"]["test"]["mean"], rel=1e-3)
    )


def test_the_experts_template_and_every_end_token_are_kept(llama):
    add_tokens(llama / "a", ["<other>"], eos_token="<other>")
    add_tokens(llama / "b", ["<stop>"], eos_token="<stop>", chat_template=TEMPLATE)
    folder = merged(llama)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    ends = json.loads((folder / "generation_config.json").read_text())["eos_token_id"]
    assert tokenizer.chat_template == TEMPLATE
    assert {"[SEP]", "<stop>", "<other>"} <= set(tokenizer.convert_ids_to_tokens(ends))


def test_experts_that_disagree_are_settled_by_the_jobs_tokenizer(llama):
    add_tokens(llama / "a", ["<stop>"], chat_template="{{ messages }}")
    add_tokens(llama / "b", ["<stop>"], chat_template=TEMPLATE)
    with pytest.raises(RaymergeError, match=r"different chat templates.*`tokenizer`"):
        merged(llama)
    (llama / "a/chat_template.jinja").unlink()
    edit_json(llama / "b/config.json", lambda x: x["rope_parameters"].update(rope_theta=5e5))
    with pytest.raises(RaymergeError, match=r"b has rope_parameters = .*500000.*`tokenizer`"):
        merged(llama)
    config = AutoModelForCausalLM.from_pretrained(merged(llama, tokenizer="b")).config
    assert config.rope_parameters["rope_theta"] == 5e5
    plans = (plan_of(job_in(llama, tokenizer=name)) for name in "ab")
    assert len({Store(llama / "store").fingerprint(plan.base) for plan in plans}) == 2


def spell_as_version_4(folder, theta):
    def respell(config):
        del config["rope_parameters"]
        config |= {"rope_theta": theta, "torch_dtype": config.pop("dtype"), "own_key": 1}
        config |= {"_name_or_path": str(folder), "quantization_config": {"load_in_4bit": True}}

    edit_json(folder / "config.json", respell)
    classic = {"tokenizer_class": "PreTrainedTokenizerFast", "name_or_path": str(folder)}
    edit_json(folder / "tokenizer_config.json", lambda settings: settings.update(classic))


def test_the_sources_own_files_are_kept_without_their_paths(llama):
    for name, theta in (("base", 5e5), ("a", 7.0), ("b", 7.0)):
        spell_as_version_4(llama / name, theta)
    edit_json(llama / "base/config.json", lambda x: x.update(auto_map={"AutoModel": "own.Model"}))
    files = {"own.py": "from .used import it\n", "used.py": "it = 1\n", "train.py": "secret = 1\n"}
    for name, code in files.items():
        (llama / "base" / name).write_text(code)
    folder = merged(llama)
    config = json.loads((folder / "config.json").read_text())
    assert (config["rope_theta"], config["torch_dtype"], config["own_key"]) == (7, "float32", 1)
    assert "quantization_config" not in config
    assert {file.name for file in folder.glob("*.py")} == {"own.py", "used.py"}
    assert not any(str(llama).encode() in file.read_bytes() for file in folder.iterdir())
    assert (folder / "tokenizer.json").read_bytes() == (llama / "base/tokenizer.json").read_bytes()


@pytest.mark.skipif("OLD_PYTHON" not in os.environ, reason="needs a Python with transformers 4")
def test_transformers_4_gives_the_export_the_same_outputs(llama):
    add_tokens(llama / "b", ["<x>"])
    for name, theta in (("base", 5e5), ("a", 7.0), ("b", 7.0)):
        spell_as_version_4(llama / name, theta)
    folder = merged(llama)
    program = f"""
import transformers
assert transformers.__version__.startswith("4.")
ids = transformers.AutoTokenizer.from_pretrained("{folder}")("w1 <x> w2 w3", return_tensors="pt")
print(transformers.AutoModelForCausalLM.from_pretrained("{folder}")(ids.input_ids).logits.tolist())
"""
    printed = subprocess.check_output([os.environ["OLD_PYTHON"], "-c", program])
    ids = AutoTokenizer.from_pretrained(folder)("w1 <x> w2 w3", return_tensors="pt").input_ids
    expected = AutoModelForCausalLM.from_pretrained(folder)(ids).logits
    torch.testing.assert_close(torch.tensor(json.loads(printed)), expected)


def test_tensors_that_transformers_leaves_unloaded_are_kept(llama):
    edit_weights(
        llama / "base", lambda x: x.update({"mtp.a": torch.ones(2), "mtp.b": torch.ones(2)})
    )
    edit_weights(llama / "a", lambda x: x.update({"mtp.a": torch.zeros(2)}))
    held = load_file(merged(llama) / "model.safetensors")
    assert (held["mtp.a"].tolist(), held["mtp.b"].tolist()) == ([0, 0], [1, 1])


def bert(folder, auto_class, experts="ab"):
    torch.manual_seed(0)
    base = auto_class.from_config(text_config("bert"))
    save(folder / "base", base, make_tokenizer(encoder=True))
    return [nudged(base, folder / name) for name in experts]


def test_a_masked_lm_head_is_merged(tmp_path):
    (expert,) = bert(tmp_path, AutoModelForMaskedLM, "a")
    model = load_without_warning(AutoModelForMaskedLM, merged(tmp_path, "a", method="average"))
    torch.testing.assert_close(model(IDS).logits, expert(IDS).logits)


@pytest.mark.parametrize(
    "auto_class", [AutoModelForSequenceClassification, AutoModelForTokenClassification]
)
def test_each_classifier_loads_with_transformers_alone(tmp_path, auto_class):
    (expert,) = bert(tmp_path, auto_class, "a")
    folder = merged(tmp_path, "a", method="average", export={"classifiers": True})
    model = load_without_warning(auto_class, folder / "classifiers/a")
    torch.testing.assert_close(model(IDS).logits, expert(IDS).logits)
    task = "token" if auto_class is AutoModelForTokenClassification else "text"
    assert pipeline(f"{task}-classification", str(folder / "classifiers/a"))("w1 w2")


def test_an_embedder_keeps_its_pooling_and_takes_the_mean_projection(tmp_path):
    bert(tmp_path, AutoModel)
    kinds = {"": "Transformer", "1_Pooling": "Pooling", "2_Dense": "Dense"}
    modules = [
        {"path": path, "type": f"sentence_transformers.models.{x}"} for path, x in kinds.items()
    ]
    for value, name in enumerate("ab"):
        (tmp_path / name / "modules.json").write_text(json.dumps(modules))
        for path in filter(None, kinds):
            (tmp_path / name / path).mkdir()
            (tmp_path / name / path / "config.json").write_text('{"pooling_mode_cls_token": true}')
        weights = {"linear.weight": torch.full((2, 2), float(value))}
        torch.save(weights, tmp_path / name / "2_Dense/pytorch_model.bin")
    folder = merged(tmp_path)
    assert json.loads((folder / "modules.json").read_text()) == modules
    assert json.loads((folder / "1_Pooling/config.json").read_text())["pooling_mode_cls_token"]
    assert load_file(folder / "2_Dense/model.safetensors")["linear.weight"].unique() == 0.5
    (tmp_path / "b/1_Pooling/config.json").write_text('{"pooling_mode_mean_tokens": true}')
    with pytest.raises(RaymergeError, match="pool or project their embeddings differently"):
        merged(tmp_path)


def test_a_trainers_folder_is_refused_with_its_latest_checkpoint(llama):
    for step in (900, 1000):
        (llama / f"run/checkpoint-{step}").mkdir(parents=True)
    with pytest.raises(RaymergeError, match=r"such as .*checkpoint-1000"):
        merged(llama, ["run"])


def test_a_classifiers_folder_works_in_a_pipeline_with_the_jobs_classes(own_job, tmp_path):
    for task in ("low", "third"):
        config = own_job.parent / "experts" / task / "config.json"
        edit_json(config, lambda x: x.update(id2label={at: f"LABEL_{at}" for at in x["id2label"]}))
    keys = {"tasks.low.classes": ["high", "low"], "tasks.third.classes": list("abc")}
    scores = raymerge.merge(own_job, tmp_path / "run", overrides=keys)["scores"]["merged"]
    model = tmp_path / "run" / "model"
    for task, folder in (("low", model), ("third", model / "classifiers" / "third")):
        rows = read_rows(own_job.parent / task / "test.jsonl")
        load_without_warning(AutoModelForSequenceClassification, folder)
        given = pipeline("text-classification", str(folder))([row["text"] for row in rows])
        right = sum(x["label"] == row["label"] for x, row in zip(given, rows, strict=True))
        assert right / len(rows) == scores["test"]["tasks"][task]
    assert raymerge.load_classifier(model, "third").config.id2label == dict(enumerate("abc"))
    assert raymerge.evaluate(own_job, model, overrides=keys)["scores"]["model"] == scores
    raymerge.merge(own_job, tmp_path / "bare", overrides=keys | {"export.classifiers": False})
    load_without_warning(AutoModel, tmp_path / "bare" / "model")
    assert not (tmp_path / "bare" / "model" / "classifiers").exists()


def test_an_adapter_of_full_rank_is_the_model_that_was_solved_for(generation_job, tmp_path):
    from peft import PeftModel

    keys = {"method": {"rounds": 2}, "polish.steps": 48, "export.lora": 64, "budget": 600}
    keys |= {"engine": "transformers", "store": str(tmp_path / "store")}
    result = raymerge.merge(generation_job, tmp_path / "run", overrides=keys)
    merged, adapter = (result["scores"][name]["test"]["mean"] for name in ("merged", "adapter"))
    assert adapter == merged > 0.85
    assert any("embeddings" in notice for notice in result["notices"])
    base = AutoModelForCausalLM.from_pretrained(generation_job.parent / "base")
    served = PeftModel.from_pretrained(base, tmp_path / "run" / "model" / "adapter")
    whole = AutoModelForCausalLM.from_pretrained(tmp_path / "run" / "model")
    torch.testing.assert_close(served(IDS).logits, whole(IDS).logits, atol=1e-3, rtol=0)
    assert not list((tmp_path / "store").glob("*/adapters/*"))


def test_cleaning_frees_the_adapter_of_a_run_that_was_stopped(generation_job, tmp_path):
    keys = {"method": "average", "export.lora": 4, "engine": "transformers", "store": str(tmp_path)}
    with ctrl_c_at("export"), pytest.raises(KeyboardInterrupt):
        raymerge.merge(generation_job, tmp_path / "run", overrides=keys)
    assert list(tmp_path.glob("*/adapters/*"))
    take_inventory(Store(tmp_path).place, clean=True)
    assert not list(tmp_path.rglob("*.safetensors"))
