"""Fine-tuning, for the experts that the demo and the benchmarks merge."""

import random
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from raymerge.models.device import cpu_has_bfloat16


def length_sorted_batches(
    lengths: Sequence[int], batch_size: int, rng: random.Random
) -> list[list[int]]:
    """Return one epoch of row indices, in batches of like length."""
    order = sorted(range(len(lengths)), key=lambda row: (lengths[row], rng.random()))
    batches = [order[start : start + batch_size] for start in range(0, len(order), batch_size)]
    rng.shuffle(batches)
    return batches


def fit(
    groups: list[dict[str, Any]],
    batches: Sequence[list[int]],
    loss_of: Callable[[list[int]], torch.Tensor],
    after_step: Callable[[int], None] = lambda step: None,
) -> None:
    """Train with AdamW on a one-cycle schedule, in mixed precision where that is faster."""
    optimizer = torch.optim.AdamW(groups, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer,
        max_lr=[group["lr"] for group in groups],
        total_steps=len(batches),
        pct_start=0.1,
        anneal_strategy="linear",
        cycle_momentum=False,
    )
    parameters = [parameter for group in groups for parameter in group["params"]]
    for step, batch in enumerate(batches, start=1):
        with torch.autocast("cpu", torch.bfloat16, enabled=cpu_has_bfloat16()):
            loss = loss_of(batch)
        torch.autograd.backward(loss)
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        after_step(step)


def train_classifier(
    base: str, rows: Sequence[Mapping[str, str]], out: Path, epochs: int = 3, seed: int = 0
) -> None:
    """Tune `base` on rows of `text`, `label` and perhaps `text_pair`, and save it to `out`."""
    torch.manual_seed(seed)
    rng = random.Random(seed)
    labels = sorted({row["label"] for row in rows})
    label_ids = {label: index for index, label in enumerate(labels)}
    tokenizer = AutoTokenizer.from_pretrained(base)
    model = AutoModelForSequenceClassification.from_pretrained(
        base, id2label=dict(enumerate(labels)), label2id=label_ids, dtype=torch.float32
    )
    model.get_input_embeddings().requires_grad_(False)
    encoded = [
        tokenizer(row["text"], row.get("text_pair"), truncation=True, max_length=64) for row in rows
    ]
    lengths = [len(row["input_ids"]) for row in encoded]

    def loss_of(batch: list[int]) -> torch.Tensor:
        inputs = tokenizer.pad([encoded[row] for row in batch], return_tensors="pt")
        targets = torch.tensor([label_ids[rows[row]["label"]] for row in batch])
        return torch.nn.functional.cross_entropy(model(**inputs).logits, targets)

    backbone = [weight for weight in model.base_model.parameters() if weight.requires_grad]
    model.train()
    fit(
        [
            {"params": backbone, "lr": 1e-4},
            {"params": list(model.classifier.parameters()), "lr": 3e-3},
        ],
        [batch for _ in range(epochs) for batch in length_sorted_batches(lengths, 32, rng)],
        loss_of,
    )
    model.save_pretrained(out)
    tokenizer.save_pretrained(out)
