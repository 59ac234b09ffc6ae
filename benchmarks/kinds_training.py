"""The recipes for taggers, multi-label classifiers, LoRA classifiers and embedders."""

import random
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from torch.nn import functional
from transformers import (
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
    AutoTokenizer,
)

from raymerge.cli.demo.training import fit, length_sorted_batches

Rows = Sequence[Mapping[str, Any]]


def train_tagger(base: str, rows: Rows, out: Path) -> None:
    names = sorted({tag for row in rows for tag in row["tags"]})
    tokenizer = AutoTokenizer.from_pretrained(base)
    model = _with_head(AutoModelForTokenClassification, base, names)

    def loss_of(batch: Rows) -> torch.Tensor:
        words = [row["tokens"] for row in batch]
        inputs = tokenizer(words, is_split_into_words=True, padding=True, return_tensors="pt")
        labels = torch.full_like(inputs["input_ids"], -100)
        for at, row in enumerate(batch):
            for word, tag in enumerate(row["tags"]):
                if span := inputs.word_to_tokens(at, word):
                    labels[at, span.start] = names.index(tag)
        return torch.as_tensor(model(**inputs, labels=labels).loss)

    _train(model, rows, [len(row["tokens"]) for row in rows], loss_of, 16, 5, 2e-4)
    model.save_pretrained(out)
    tokenizer.save_pretrained(out)


def train_labeller(base: str, rows: Rows, out: Path) -> None:
    names = sorted({label for row in rows for label in row["label"]})
    tokenizer = AutoTokenizer.from_pretrained(base)
    model = _with_head(AutoModelForSequenceClassification, base, names)
    # From even odds, the backbone would spend itself on saying that most labels are absent.
    shares = [sum(name in row["label"] for row in rows) / len(rows) for name in names]
    model.classifier.bias.data = torch.tensor(shares).logit()

    def loss_of(batch: Rows) -> torch.Tensor:
        texts = [row["text"] for row in batch]
        inputs = tokenizer(texts, padding=True, truncation=True, max_length=64, return_tensors="pt")
        labels = torch.tensor([[float(name in row["label"]) for name in names] for row in batch])
        return torch.as_tensor(model(**inputs, labels=labels).loss)

    _train(model, rows, [len(row["text"]) for row in rows], loss_of, 32, 4, 2e-4)
    model.save_pretrained(out)
    tokenizer.save_pretrained(out)


def train_lora_classifier(base: str, rows: Rows, out: Path, targets: list[str]) -> None:
    """Train a LoRA of rank 8 and a head, at PEFT's usual rate, and save them as PEFT does."""
    names, rng = sorted({row["label"] for row in rows}), random.Random(0)
    tokenizer = AutoTokenizer.from_pretrained(base)
    config = LoraConfig(task_type="SEQ_CLS", r=8, lora_alpha=32, target_modules=targets)
    model: Any = get_peft_model(_with_head(AutoModelForSequenceClassification, base, names), config)

    def loss_of(batch: list[int]) -> torch.Tensor:
        texts = [rows[row]["text"] for row in batch]
        inputs = tokenizer(texts, padding=True, truncation=True, max_length=64, return_tensors="pt")
        labels = torch.tensor([names.index(rows[row]["label"]) for row in batch])
        return torch.as_tensor(model(**inputs, labels=labels).loss)

    lengths = [len(row["text"]) for row in rows]
    fit(
        [{"params": [x for x in model.train().parameters() if x.requires_grad], "lr": 1e-3}],
        [batch for _ in range(2) for batch in length_sorted_batches(lengths, 32, rng)],
        loss_of,
    )
    model.save_pretrained(str(out))
    model.config.save_pretrained(out)


def train_embedder(base: str, rows: Rows, out: Path) -> None:
    """Fit cosines to labels from 0 to 5 or, with no labels, rank each batch's second texts."""
    from sentence_transformers import SentenceTransformer

    torch.manual_seed(0)
    model: Any = SentenceTransformer(base, device="cpu")

    def loss_of(batch: Rows) -> torch.Tensor:
        first, second = (
            model(model.preprocess([row[column] for row in batch]))["sentence_embedding"]
            for column in ("text", "text_pair")
        )
        if "label" not in batch[0]:
            return functional.cross_entropy(20 * first @ second.T, torch.arange(len(batch)))
        labels = torch.tensor([row["label"] / 5 for row in batch])
        return functional.mse_loss((first * second).sum(dim=1), labels)

    lengths = [len(row["text"]) * ("label" in row) for row in rows]
    _train(model, rows, lengths, loss_of, 16, 1, 5e-5)
    model.save(str(out), create_model_card=False)


def _with_head(auto_class: Any, base: str, names: list[str]) -> Any:
    torch.manual_seed(0)
    return auto_class.from_pretrained(base, id2label=dict(enumerate(names)), dtype=torch.float32)


def _train(
    model: Any,
    rows: Rows,
    lengths: Sequence[int],
    loss_of: Callable[[Rows], torch.Tensor],
    size: int,
    epochs: int,
    rate: float,
) -> None:
    rng, named = random.Random(0), dict(model.train().named_parameters())
    head = [named.pop(name) for name in list(named) if name.startswith("classifier.")]
    body = [
        x for name, x in named.items() if x.requires_grad_("word_emb" not in name).requires_grad
    ]
    fit(
        [{"params": body, "lr": rate}, {"params": head, "lr": 5e-3}],
        [batch for _ in range(epochs) for batch in length_sorted_batches(lengths, size, rng)],
        lambda batch: loss_of([rows[row] for row in batch]),
    )
