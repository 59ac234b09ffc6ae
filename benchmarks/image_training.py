"""Training image classifiers on a task's Parquet file."""

import io
import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pyarrow.parquet
import torch
from PIL import Image
from transformers import AutoImageProcessor, AutoModelForImageClassification

SIDE = 56
_BATCH, _EPOCHS, _RATE, _HEAD_RATE = 32, 2, 3e-5, 2e-3


def read_images(path: Path) -> tuple[list[Any], list[str]]:
    rows = pyarrow.parquet.read_table(path).to_pylist()
    images = [Image.open(io.BytesIO(row["image"]["bytes"])).convert("RGB") for row in rows]
    return images, [str(row["label"]) for row in rows]


def fit(
    model: Any,
    groups: list[dict[str, Any]],
    pixels: torch.Tensor,
    labels: Sequence[int],
    epochs: int,
) -> None:
    rng, targets = random.Random(0), torch.tensor(labels)
    orders = (torch.tensor(rng.sample(range(len(labels)), len(labels))) for _ in range(epochs))
    batches = [batch for order in orders for batch in order.split(_BATCH)]
    optimizer = torch.optim.AdamW(groups)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, [group["lr"] for group in groups], len(batches), pct_start=0.1,
        anneal_strategy="linear",
    )  # fmt: skip
    for batch in batches:
        torch.nn.functional.cross_entropy(model(pixels[batch]).logits, targets[batch]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()


def train_image_classifier(base: str, path: Path, out: Path) -> None:
    torch.manual_seed(0)
    images, labels = read_images(path)
    classes = sorted(set(labels))
    processor = AutoImageProcessor.from_pretrained(
        base, backend="pil", size={"shortest_edge": SIDE}, crop_size={"height": SIDE, "width": SIDE}
    )
    model = AutoModelForImageClassification.from_pretrained(base, id2label=dict(enumerate(classes)))
    groups = [
        {"params": list(model.base_model.parameters()), "lr": _RATE},
        {"params": list(model.classifier.parameters()), "lr": _HEAD_RATE},
    ]
    pixels = processor(images, return_tensors="pt")["pixel_values"]
    fit(model.train(), groups, pixels, list(map(classes.index, labels)), _EPOCHS)
    model.save_pretrained(out)
    processor.save_pretrained(out)
