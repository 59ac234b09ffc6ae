"""What a user might do instead: train one backbone on every task's labelled rows."""

import random
from pathlib import Path

import torch

from raymerge.cli.demo.training import fit, length_sorted_batches
from raymerge.evaluation.engines import choose_engine
from raymerge.models.checkpoints.checkpoint import Checkpoint
from raymerge.models.export.writer import export_model
from raymerge.models.resident import ResidentModel
from raymerge.tasks.plan import Plan
from raymerge.training.trainable import TrainableModel, TrainingExample


def train_jointly(plan: Plan, start: Checkpoint, out: Path, epochs: int = 2) -> None:
    """From `start`, under the experts' heads, with the experts' optimiser and rate."""
    rng = random.Random(0)
    settings, _ = choose_engine(plan.job, plan.layout, False)
    model = ResidentModel(start, plan.layout, settings.device)
    student = TrainableModel(model.take(torch.float32), settings)
    student.load_checkpoint(start)
    student.backbone.requires_grad_().get_input_embeddings().requires_grad_(False)
    rows = [task.examples["validation"] for task in plan.tasks]
    streams = [
        [
            batch
            for _ in range(epochs)
            for batch in length_sorted_batches([len(r.tokens["input_ids"]) for r in row], 16, rng)
        ]
        for row in rows
    ]

    def loss_of(step: list[int]) -> torch.Tensor:
        losses = []
        for task, found, stream in zip(plan.tasks, rows, streams, strict=True):
            batch = [found[row] for row in stream[step[0] % len(stream)]]
            logits = student.logits(
                task.head or plan.base, [TrainingExample(row.tokens) for row in batch]
            )
            labels = torch.tensor([row.answer for row in batch])
            losses.append(torch.nn.functional.cross_entropy(logits, labels))
        return torch.stack(losses).mean()

    weights = [weight for weight in student.backbone.parameters() if weight.requires_grad]
    steps = [[step] for step in range(max(map(len, streams)))]
    fit([{"params": weights, "lr": 1e-4}], steps, loss_of)
    trained = ((name, student.backbone.get_parameter(name).detach()) for name in plan.layout.shapes)
    export_model(out, trained, plan.base, plan.layout, plan.tokenizer, {})
