"""Tiny models, really trained, with their data and jobs."""

import copy
import json
import random
from itertools import islice

import torch
import yaml
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import (
    AutoModelForSequenceClassification,
    BertConfig,
    BertModel,
    LlamaConfig,
    LlamaForCausalLM,
    PreTrainedTokenizerFast,
)

SMOL = "HuggingFaceTB/SmolLM2-135M"
WORDS = [f"w{number}" for number in range(20)]
ROWS = {"train": 256, "validation": 64, "test": 48}


def make_tokenizer(encoder):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "first", "last", "is", *WORDS]
    backend = Tokenizer(models.WordLevel({w: i for i, w in enumerate(words)}, unk_token="[UNK]"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    names = ["input_ids", "attention_mask"]
    if encoder:
        names.append("token_type_ids")
        backend.post_processor = processors.TemplateProcessing(
            single="[CLS] $A [SEP]",
            pair="[CLS] $A [SEP] $B:1 [SEP]:1",
            special_tokens=[("[CLS]", 2), ("[SEP]", 3)],
        )
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token="[PAD]",
        unk_token="[UNK]",
        eos_token="[SEP]",
        model_input_names=names,
    )


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def sentence(rng):
    return rng.choices(WORDS, k=rng.randint(2, 7))


def classification_row(task, rng):
    words, others = sentence(rng), sentence(rng)
    if task == "low":
        return {"text": " ".join(words), "label": "low" if WORDS.index(words[0]) < 10 else "high"}
    if task == "third":
        return {"text": " ".join(words), "label": "abc"[WORDS.index(words[1]) % 3]}
    label = "odd" if WORDS.index(others[0]) % 2 else "even"
    return {"text": " ".join(words[:2]), "text_pair": " ".join(others), "label": label}


def generation_row(task, rng):
    words = sentence(rng)
    start = WORDS.index(words[-1])
    steps = (1, 2) if task == "first" else (7, 4, 9)
    answer = " ".join(WORDS[(start + step) % 20] for step in steps)
    return {"prompt": f"{task} {' '.join(words)} is", "answer": answer}


def train(model, rows, loss_of, steps):
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
    rng = random.Random(0)
    for _ in range(steps):
        loss_of(rng.sample(rows, 32)).backward()
        optimizer.step()
        optimizer.zero_grad()


def encode_texts(tokenizer, rows):
    pairs = [row["text_pair"] for row in rows] if "text_pair" in rows[0] else None
    return tokenizer([row["text"] for row in rows], pairs, padding=True, return_tensors="pt")


def save(folder, *parts):
    for part in parts:
        part.save_pretrained(folder)


def question(row):
    return row.get("text"), row.get("text_pair"), row.get("prompt")


def write_task(folder, task, others, kind, make_row, **keys):
    """No validation or test row is among those of another split, in this task or the others."""

    def stream(name):
        rng = random.Random(name)
        return iter(lambda: make_row(name, rng), None)

    taken = {question(row) for name in others for row in islice(stream(name), ROWS["train"])}
    taken |= {question(row) for path in folder.glob("*/*.jsonl") for row in read_rows(path)}
    rows = stream(task)
    for split, count in ROWS.items():
        found = list(islice(rows, count))
        write_rows(folder / task / f"{split}.jsonl", found)
        taken |= set(map(question, found))
        rows = (row for row in rows if question(row) not in taken)
    return {
        "name": task,
        "expert": f"experts/{task}",
        "kind": kind,
        "calibration": f"{task}/train.jsonl",
        "validation": f"{task}/validation.jsonl",
        "test": f"{task}/test.jsonl",
        **keys,
    }


def write_lm_eval_task(folder, name, splits, **keys):
    files = {s: str(write_rows(folder / f"{name}-{s}.jsonl", rows)) for s, rows in splits.items()}
    roles = {"train": "training_split", "validation": "validation_split", "test": "test_split"}
    task = {"task": name, "dataset_path": "json", "dataset_kwargs": {"data_files": files}}
    task |= {roles[split]: split for split in splits}
    (folder / f"{name}.yaml").write_text(yaml.safe_dump(task | keys))
    return folder / f"{name}.yaml"


def write_job(folder, tasks, **keys):
    job = {
        "base": "base",
        "precision": "float32",
        "tasks": tasks,
        "rows": {"calibration": ROWS["train"]},
        "method": {"name": "bmm", "anchor": "average", "statistics": "activations"},
        "search": {"trials": 12, "first_rung": 8, "reduction": 3},
        "resources": {"gpus": 0},
        **keys,
    }
    (folder / "job.yaml").write_text(yaml.safe_dump(job, sort_keys=False))
    return folder / "job.yaml"


def build_classification(folder):
    torch.manual_seed(0)
    tokenizer = make_tokenizer(encoder=True)
    config = BertConfig(
        vocab_size=len(tokenizer),
        hidden_size=32,
        num_hidden_layers=3,
        num_attention_heads=2,
        intermediate_size=48,
        max_position_embeddings=24,
        initializer_range=0.1,
    )
    save(folder / "base", BertModel(config), tokenizer)
    tasks = []
    for task in (names := ("low", "third", "pair")):
        tasks.append(write_task(folder, task, names, "text-classification", classification_row))
        rows = read_rows(folder / task / "train.jsonl")
        labels = sorted({row["label"] for row in rows})
        model = AutoModelForSequenceClassification.from_pretrained(
            folder / "base", id2label=dict(enumerate(labels))
        )

        def loss_of(batch, model=model, labels=labels):
            targets = torch.tensor([labels.index(row["label"]) for row in batch])
            return model(**encode_texts(tokenizer, batch), labels=targets).loss

        train(model, rows, loss_of, steps=70)
        save(folder / "experts" / task, model, tokenizer)
    return write_job(folder, tasks)


def build_generation(folder):
    torch.manual_seed(0)
    tokenizer = make_tokenizer(encoder=False)
    config = LlamaConfig(
        vocab_size=64,
        hidden_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=1,
        intermediate_size=96,
        max_position_embeddings=64,
        initializer_range=0.08,
        tie_word_embeddings=True,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
    )
    base = LlamaForCausalLM(config)
    save(folder / "base", base, tokenizer)
    tasks = []
    for task in ("first", "last"):
        tasks.append(write_task(folder, task, (), "generation", generation_row, max_new_tokens=6))
        model = copy.deepcopy(base)

        def loss_of(batch, model=model):
            texts = [f"{row['prompt']} {row['answer']} [SEP]" for row in batch]
            inputs = tokenizer(texts, padding=True, return_tensors="pt")
            labels = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
            for index, row in enumerate(batch):
                labels[index, : len(row["prompt"].split())] = -100
            return model(**inputs, labels=labels).loss

        train(model, read_rows(folder / task / "train.jsonl"), loss_of, steps=150)
        save(folder / "experts" / task, model, tokenizer)
    return write_job(folder, tasks, resources={"gpus": 0, "workers": 1})


def calibration(job):
    tasks = yaml.safe_load(job.read_text())["tasks"]
    return {job.parent / t["expert"]: read_rows(job.parent / t["calibration"]) for t in tasks}
