"""Writing a standard Hugging Face folder, a shard at a time."""

import copy
import json
import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoTokenizer

from raymerge.checkpoints.end_tokens import end_tokens
from raymerge.checkpoints.heads import HEADS_FOLDER, save_head
from raymerge.checkpoints.layout import Layout
from raymerge.checkpoints.reading import Checkpoint

Weights = Iterable[tuple[str, torch.Tensor]]
SHARD_BYTES = 4 * 10**9


def export_model(
    folder: Path,
    weights: Weights,
    base: Checkpoint,
    layout: Layout,
    tokenizer: Checkpoint | None,
    heads: Mapping[str, Checkpoint],
) -> None:
    """Write the model beside `folder`, and move it there only when it is whole."""
    unfinished, previous = (folder.with_name(f".{folder.name}.{end}") for end in ("new", "old"))
    for leftover in (unfinished, previous):
        shutil.rmtree(leftover, ignore_errors=True)
    unfinished.mkdir(parents=True)
    _write_weights(unfinished, weights)
    config = copy.deepcopy(base.config)
    config.architectures, config.dtype = [layout.architecture], layout.dtype
    config.save_pretrained(unfinished)
    if layout.generates and (settings := base.folder / "generation_config.json").is_file():
        shutil.copyfile(settings, unfinished / settings.name)
    if tokenizer:
        loaded = AutoTokenizer.from_pretrained(tokenizer.folder)
        loaded.save_pretrained(unfinished)
        if layout.generates and tokenizer != base:
            _set_end_tokens(unfinished, end_tokens(base, tokenizer, loaded))
    for name, head in heads.items():
        save_head(head, layout, unfinished / HEADS_FOLDER / name)
    if folder.exists():
        folder.rename(previous)
    unfinished.rename(folder)
    shutil.rmtree(previous, ignore_errors=True)


def _set_end_tokens(folder: Path, ids: list[int]) -> None:
    path = folder / "generation_config.json"
    settings = json.loads(path.read_bytes()) if path.is_file() else {}
    # With this mark, transformers would take the settings from config.json again.
    settings.pop("_from_model_config", None)
    path.write_text(json.dumps(settings | {"eos_token_id": ids}, indent=2))


def _shards(weights: Weights) -> Iterator[dict[str, torch.Tensor]]:
    shard: dict[str, torch.Tensor] = {}
    size = 0
    for name, tensor in weights:
        if shard and size + tensor.nbytes > SHARD_BYTES:
            yield shard
            shard, size = {}, 0
        shard[name] = tensor.contiguous()
        size += tensor.nbytes
    yield shard


def _write_weights(folder: Path, weights: Weights) -> None:
    contents, total_size = [], 0
    for number, shard in enumerate(_shards(weights)):
        save_file(shard, folder / str(number), {"format": "pt"})
        contents.append(list(shard))
        total_size += sum(tensor.nbytes for tensor in shard.values())
        # Or it would stay while the next one fills.
        shard.clear()
    if len(contents) == 1:
        (folder / "0").rename(folder / "model.safetensors")
        return
    weight_map: dict[str, str] = {}
    for number, names in enumerate(contents):
        file = f"model-{number + 1:05}-of-{len(contents):05}.safetensors"
        (folder / str(number)).rename(folder / file)
        weight_map |= dict.fromkeys(names, file)
    index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
