"""Runs each guide's job from examples/, with tiny models and rows in the place of its own."""

import copy
import random
import re
from itertools import cycle
from pathlib import Path

import pytest
import torch
import yaml
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    pipeline,
)
from typer.testing import CliRunner

import raymerge
from raymerge.cli.commands import app
from raymerge.pipeline.rows.prompting import user_turn
from tests.helpers import load_without_warning, weights_of
from tests.suites import (
    WORDS,
    encode_texts,
    make_tokenizer,
    read_rows,
    save,
    train,
    write_rows,
)
from tests.tiny import text_config

ROOT = Path(__file__).parents[1]
EXAMPLES, GUIDES = ROOT / "examples", ROOT / "docs" / "guides"
TEMPLATE = (
    "{% for m in messages %}{{ '[CLS]' if m.role == 'user' else 'is' }} {{ m.content }} [SEP] "
    "{% endfor %}{% if add_generation_prompt %}is{% endif %}"
)
#: A skill is to answer with the word that lies this far past the prompt's last.
SKILLS = {"chat": 0, "sql": 3, "support": 7}
ON_CPU = {"engine": "transformers", "precision": "float32", "resources.gpus": 0}
SHORT = ON_CPU | {"method.rounds": 2, "polish.steps": 32, "search.trials": 2, "write_rows": 80}


def job_of(name):
    return yaml.safe_load((EXAMPLES / f"{name}.yaml").read_text())


def rows_of(skill, count, seed):
    rng, rows = random.Random(f"{skill} {seed}"), []
    for _ in range(count):
        words = rng.choices(WORDS[:10], k=3)
        answer = WORDS[WORDS.index(words[-1]) + SKILLS[skill]]
        rows.append({"prompt": f"{skill} {' '.join(words)}", "answer": answer})
    return rows


def accuracy(model, tokenizer, skill):
    rows = rows_of(skill, 50, "unseen")
    chats = [[{"role": "user", "content": row["prompt"]}] for row in rows]
    inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_tensors="pt")
    replies = tokenizer.convert_ids_to_tokens(model(inputs["input_ids"]).logits[:, -1].argmax(-1))
    return sum(x == row["answer"] for x, row in zip(replies, rows, strict=True)) / len(rows)


def loaded(folder):
    return load_without_warning(AutoModelForCausalLM, folder), AutoTokenizer.from_pretrained(folder)


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    """A chat model, and two fine-tunes that have each traded its skill for another."""
    torch.manual_seed(0)
    folder, tokenizer = tmp_path_factory.mktemp("chat"), make_tokenizer(encoder=False)
    tokenizer.add_tokens(list(SKILLS))
    tokenizer.chat_template = TEMPLATE
    sizes = {"hidden_size": 64, "intermediate_size": 96, "max_position_embeddings": 128}
    config = text_config("llama", vocab_size=len(tokenizer), initializer_range=0.08, **sizes)
    base = AutoModelForCausalLM.from_config(config)
    about = job_of("chat-experts")["experts"]["support"]["about"]
    user, opening = (user_turn(tokenizer, x, 128).ids[0] for x in (None, about))
    for skill in SKILLS:
        model = base if skill == "chat" else copy.deepcopy(base)
        # The base also learns to go on with the topic of an `about`, as a real one would.
        openings = cycle([opening, user] if skill == "chat" else [user])

        def loss_of(batch, model=model, openings=openings):
            texts = [f"{row['prompt']} [SEP] is {row['answer']} [SEP]" for row in batch]
            if (start := next(openings)) is opening:
                asked = rows_of("support", len(batch), str(torch.rand(())))
                texts = [f"{row['prompt']} [SEP]" for row in asked]
            ids = torch.tensor([start + rest for rest in tokenizer(texts)["input_ids"]])
            return model(ids, labels=ids).loss

        train(model, rows_of(skill, 512, "train"), loss_of, steps=160 if skill == "chat" else 100)
        save(folder / skill, model, tokenizer)
        write_rows(folder / f"{skill}.jsonl", rows_of(skill, 192, "data"))
    return folder


def with_tasks(chat, *names):
    """The overrides for a job whose tasks name their own experts."""
    keys = SHORT | {"base": str(chat / "chat")}
    for name in names:
        keys[f"tasks.{name}.expert"] = str(chat / name)
        keys[f"tasks.{name}.data"] = str(chat / f"{name}.jsonl")
    return keys


def with_experts(chat, *names):
    """The overrides for a job that lists its experts."""
    experts = {f"experts.{name}.checkpoint": str(chat / name) for name in names}
    return {"base": str(chat / "chat"), **experts}


@pytest.mark.parametrize("guide", sorted(GUIDES.glob("*.md")), ids=lambda path: path.stem)
def test_a_guide_shows_its_example_as_it_is(guide):
    assert f"```yaml\n{(EXAMPLES / f'{guide.stem}.yaml').read_text()}```" in guide.read_text()


def test_a_repair_keeps_the_new_skill_and_brings_back_the_old(chat, tmp_path):
    keys = SHORT | with_experts(chat, "sql") | {"tasks.sql.data": str(chat / "sql.jsonl")}
    result = raymerge.search(EXAMPLES / "repair.yaml", tmp_path, overrides=keys)

    merged = loaded(tmp_path / "model")
    assert accuracy(*loaded(chat / "sql"), "chat") < 0.5
    assert accuracy(*merged, "chat") > 0.8 and accuracy(*merged, "sql") > 0.8
    assert result["agreement"] == {"general (agreement)": "general"}
    assert "By exact-match: sql." in (tmp_path / "report.html").read_text()


def test_chat_experts_are_merged_with_rows_for_only_one(chat, tmp_path):
    keys = SHORT | with_experts(chat, "sql", "support")
    keys["tasks.sql.data"] = str(chat / "sql.jsonl")
    result = raymerge.search(EXAMPLES / "chat-experts.yaml", tmp_path, overrides=keys)

    merged = loaded(tmp_path / "model")
    assert min(scores := [accuracy(*merged, skill) for skill in SKILLS]) > 0.7, scores
    assert set(result["agreement"]) == {"general (agreement)", "support (agreement)"}
    (written,) = (tmp_path / "rows").glob("support-*.jsonl")
    assert len(read_rows(written)) == SHORT["write_rows"]


def test_a_classifier_and_an_adapter_become_one_backbone_with_two_heads(tmp_path):
    torch.manual_seed(0)
    rng, tokenizer, base = random.Random(0), make_tokenizer(encoder=True), tmp_path / "base"
    save(base, AutoModel.from_config(text_config("bert")), tokenizer)
    keys, topics = ON_CPU | {"base": str(base)}, job_of("classifiers")["tasks"][1]["classes"]
    for at, (task, classes) in enumerate({"sentiment": ["bad", "good"], "topic": topics}.items()):
        texts = [
            [rng.choice(WORDS[6 * at : 6 * at + 6]), *rng.choices(WORDS[12:], k=3)]
            for _ in range(192)
        ]
        labels = [classes[WORDS.index(words[0]) % len(classes)] for words in texts]
        rows = [{"text": " ".join(x), "label": y} for x, y in zip(texts, labels, strict=True)]
        model = AutoModelForSequenceClassification.from_pretrained(
            base, id2label=dict(enumerate(classes))
        )
        if task == "topic":
            config = LoraConfig(task_type="SEQ_CLS", lora_alpha=32, target_modules="all-linear")
            model = get_peft_model(model, config)

        def loss_of(batch, model=model, classes=classes):
            targets = torch.tensor([classes.index(row["label"]) for row in batch])
            return model(**encode_texts(tokenizer, batch), labels=targets).loss

        train(model, rows, loss_of, steps=60)
        save(tmp_path / task, model, tokenizer)
        keys[f"tasks.{task}.expert"] = str(tmp_path / task)
        keys[f"tasks.{task}.data"] = str(write_rows(tmp_path / f"{task}.jsonl", rows))
    result = raymerge.search(EXAMPLES / "classifiers.yaml", tmp_path / "run", overrides=keys)

    assert min(result["scores"]["merged"]["test"]["tasks"].values()) > 0.85
    classify = pipeline("text-classification", str(tmp_path / "run/model/classifiers/topic"))
    assert {x["label"] for x in classify([row["text"] for row in rows[:32]])} == set(topics)


def test_the_mergekit_job_gives_the_model_of_the_guides_configuration(chat, tmp_path, monkeypatch):
    monkeypatch.chdir(chat)
    theirs = re.findall(r"```yaml\n(.*?)```", (GUIDES / "mergekit.md").read_text(), re.DOTALL)[0]
    config = yaml.safe_load(theirs) | {"base_model": "./chat"}
    (tmp_path / "config.yml").write_text(yaml.safe_dump(config))
    command = ["init", "--mergekit", tmp_path / "config.yml", "--out", tmp_path / "job.yaml"]
    assert CliRunner().invoke(app, list(map(str, command))).exit_code == 0
    raymerge.merge(tmp_path / "job.yaml", tmp_path / "imported", overrides=ON_CPU)
    keys = ON_CPU | with_experts(chat, "sql", "support")
    raymerge.merge(EXAMPLES / "mergekit.yaml", tmp_path / "example", overrides=keys)

    weights = weights_of(tmp_path / "example")
    torch.testing.assert_close(weights, weights_of(tmp_path / "imported"), rtol=0, atol=0)
    assert {tensor.dtype for tensor in weights.values()} == {torch.bfloat16}


def test_the_job_that_saves_memory_still_improves_on_its_anchor(chat, tmp_path):
    keys = with_tasks(chat, "sql", "support")
    result = raymerge.search(EXAMPLES / "memory.yaml", tmp_path, overrides=keys)

    assert (result["anchor"], result["polish"]["rank"]) == ("average", 8)
    assert result["scores"]["merged"]["test"]["mean"] > result["scores"]["anchor"]["test"]["mean"]
    load_without_warning(AutoModelForCausalLM, tmp_path / "model")


def test_the_shipped_model_and_its_adapter_load_and_hold_no_paths(chat, tmp_path):
    raymerge.search(EXAMPLES / "shipping.yaml", tmp_path, overrides=with_tasks(chat, "sql"))

    folder = tmp_path / "model"
    model, tokenizer = loaded(folder)
    adapted = PeftModel.from_pretrained(loaded(chat / "chat")[0], folder / "adapter")
    assert model.dtype == torch.bfloat16 and tokenizer.chat_template == TEMPLATE
    assert accuracy(model, tokenizer, "sql") > 0.7 and accuracy(adapted, tokenizer, "sql") > 0.7
    assert str(chat) not in (folder / "README.md").read_text()
    assert not (tmp_path / "replies.jsonl").exists()
