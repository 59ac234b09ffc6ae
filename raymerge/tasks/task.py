"""A task as the engines see it: token ids, and the answer that each row expects."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch.nn.utils.rnn import pad_sequence

from raymerge.checkpoints.reading import Checkpoint
from raymerge.job_tasks import Split, TaskSpec
from raymerge.tasks.example import Example, Tokens
from raymerge.tasks.marker import Marker


@dataclass(frozen=True)
class Task:
    spec: TaskSpec
    expert: Checkpoint | None
    head: Checkpoint | None
    examples: dict[Split, list[Example]]
    stop: tuple[str, ...]
    marker: Marker = field(default_factory=Marker)

    @property
    def name(self) -> str:
        return self.spec.name


def length_batches(rows: Sequence[Tokens], token_budget: int) -> Iterator[list[int]]:
    """Row indices, in batches of like length whose padded size is within the budget."""
    batch: list[int] = []
    for index in sorted(range(len(rows)), key=lambda row: len(rows[row]["input_ids"])):
        if batch and (len(batch) + 1) * len(rows[index]["input_ids"]) > token_budget:
            yield batch
            batch = []
        batch.append(index)
    if batch:
        yield batch


def pad(
    rows: Sequence[Tokens], pad_id: int, device: torch.device, side: str = "right"
) -> dict[str, torch.Tensor]:
    def stack(sequences: list[list[int]], filler: int) -> torch.Tensor:
        tensors = [torch.tensor(sequence) for sequence in sequences]
        return pad_sequence(tensors, True, filler, side).to(device)

    inputs = {
        name: stack([row[name] for row in rows], pad_id if name == "input_ids" else 0)
        for name in rows[0]
    }
    return inputs | {"attention_mask": stack([[1] * len(row["input_ids"]) for row in rows], 0)}
