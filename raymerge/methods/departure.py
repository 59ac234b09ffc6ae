"""Measures how far an expert departs from the base on each row, which shows where its field is."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any

import torch
from torch.nn.functional import normalize

from raymerge.methods.grams import GRAM_TOKENS, PassEnded, forward_dtype
from raymerge.models.checkpoints.checkpoint import Checkpoint
from raymerge.models.layout.layers import Layout
from raymerge.models.resident import ResidentModel
from raymerge.tasks.batches import inputs_for, length_batches
from raymerge.tasks.example import Tokens


@torch.no_grad()
def middle_states(
    resident: ResidentModel, checkpoint: Checkpoint, layout: Layout, rows: Sequence[Tokens]
) -> torch.Tensor:
    """Return each row's mean hidden state, halfway through the model.

    That tells an expert's rows from others better than its outputs do, in half a pass.
    """
    live = resident.take(forward_dtype(layout, resident.device))
    live.load_checkpoint(checkpoint)
    model, states, found = live.backbone, list[torch.Tensor](), dict[int, torch.Tensor]()
    middle = next(layer for layer in layout.layers if layer.index == (layout.depth - 1) // 2)
    columns = zip(*(row["input_ids"][:-1] for row in rows), strict=False)
    # The opening of a chat template is the same in every row, and so says nothing of any.
    shared = sum(1 for _ in takewhile(lambda ids: len(set(ids)) == 1, columns))

    def capture(_: object, inputs: object, output: Any) -> None:
        states.append(output[0] if isinstance(output, tuple) else output)
        raise PassEnded

    with model.get_submodule(middle.module).register_forward_hook(capture):
        for batch in length_batches(rows, GRAM_TOKENS):
            inputs = inputs_for(model, [rows[row] for row in batch], resident.device)
            with suppress(PassEnded):
                model.base_model(**inputs)
            # Each at unit length, since a language model has a few tokens with vast activations.
            tokens = normalize(states.pop()[:, shared:].float(), dim=-1)
            mask = inputs["attention_mask"][:, shared:, None]
            found.update(zip(batch, ((tokens * mask).sum(1) / mask.sum(1)).cpu(), strict=True))
    return torch.stack([found[row] for row in range(len(rows))])


def departures(expert: torch.Tensor, base: torch.Tensor) -> torch.Tensor:
    """Return the distance between two models' `middle_states`, as a share of the base's length."""
    distances: torch.Tensor = (expert - base).norm(dim=1) / base.norm(dim=1).clamp(min=1e-9)
    return distances.nan_to_num()
