"""Rows in batches, as a transformers model takes them."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from raymerge.tasks.data.pixels import pixel_values
from raymerge.tasks.example import DRAW, Tokens

_MASKS = {"input_ids": "attention_mask", "decoder_input_ids": "decoder_attention_mask"}


def token_count(row: Tokens) -> int:
    if "picture" in row:
        return int(row["picture"].cache.tokens)
    return len(row["input_ids"]) + len(row.get("decoder_input_ids", ()))


def length_batches(
    rows: Sequence[Tokens], token_budget: int, new_tokens: int = 0, cache_budget: float = math.inf
) -> Iterator[list[int]]:
    """Yield row indices, in batches of like length whose padded size is within the budget.

    With `new_tokens` more for each row, it is within `cache_budget` too.
    """
    batch: list[int] = []
    for index in sorted(range(len(rows)), key=lambda row: token_count(rows[row])):
        length = token_count(rows[index])
        most = min(token_budget / max(length, 1), cache_budget / max(length + new_tokens, 1))
        if batch and len(batch) + 1 > most:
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

    if "picture" in rows[0]:
        return {"pixel_values": pixel_values([row["picture"] for row in rows], device)}
    inputs = {
        name: stack([row[name] for row in rows], pad_id if name in _MASKS else 0)
        for name in rows[0]
        if name != DRAW
    }
    for name in _MASKS.keys() & inputs.keys():
        inputs[_MASKS[name]] = stack([[1] * len(row[name]) for row in rows], 0)
    return inputs


def inputs_for(model: Any, rows: Sequence[Tokens], device: torch.device) -> dict[str, torch.Tensor]:
    pad_id = getattr(model.config, "pad_token_id", None) or 0
    return pad(rows, pad_id if pad_id < getattr(model.config, "vocab_size", 0) else 0, device)


def parted(ids: list[int], answer_length: int, config: Any) -> Tokens:
    """Part a prompt and its answer as a sequence-to-sequence model reads them."""
    end = len(ids) - answer_length
    return {"input_ids": ids[:end], "decoder_input_ids": [decoder_start(config), *ids[end:]]}


def decoder_start(config: Any) -> int:
    start = getattr(config, "decoder_start_token_id", None)
    return int(config.pad_token_id if start is None else start)
