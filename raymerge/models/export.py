"""Writing a standard Hugging Face folder, a shard at a time."""

import copy
import json
import os
import shutil
from collections.abc import Iterator, Mapping
from itertools import chain
from pathlib import Path

import torch
from safetensors.torch import save_file

from raymerge.errors import RaymergeError
from raymerge.models.checkpoint import Checkpoint, load_tokenizer
from raymerge.models.end_tokens import end_tokens
from raymerge.models.heads import HEADS_FOLDER, save_head
from raymerge.models.image_processor import has_image_processor, load_image_processor
from raymerge.models.layout import Layout, Weights
from raymerge.models.weight_files import is_finite
from raymerge.storage.counts import count
from raymerge.storage.files import naming_a_full_disk

SHARD_BYTES = 4 * 10**9


def export_model(
    folder: Path,
    weights: Weights,
    base: Checkpoint,
    layout: Layout,
    tokenizer: Checkpoint | None,
    heads: Mapping[str, Checkpoint],
    card: str | None = None,
) -> None:
    """Write the model beside `folder`, and put it in that folder's place when it is whole.

    `tokenizer` is the source of the tokenizer, or of an image model's processor.
    """
    unfinished = folder.with_name(f".{folder.name}.new")
    shutil.rmtree(unfinished, ignore_errors=True)
    try:
        with naming_a_full_disk(folder):
            unfinished.mkdir(parents=True)
            _write_weights(unfinished, chain(_as_saved(weights, layout), _unmerged(base, layout)))
            _write_settings(unfinished, base, layout)
            if tokenizer:
                _write_preprocessing(unfinished, base, layout, tokenizer)
            if card:
                (unfinished / "README.md").write_text(card, encoding="utf-8")
            for name, head in heads.items():
                save_head(head, layout, unfinished / HEADS_FOLDER / name)
            _flush(unfinished)
    except BaseException:
        shutil.rmtree(unfinished, ignore_errors=True)
        raise
    shutil.rmtree(folder, ignore_errors=True)
    unfinished.rename(folder)


def _flush(folder: Path) -> None:
    """Sync every file, so that a power cut can't leave the folder's name without its content."""
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("r+b") as file:
            os.fsync(file.fileno())


def _as_saved(weights: Weights, layout: Layout) -> Weights:
    for name, tensor in weights:
        if not is_finite(tensor):
            raise RaymergeError(
                f"The merged {name} is NaN, or too large for {tensor.dtype}. Lower the scale."
            )
        yield layout.names.saved(name), tensor


def _unmerged(base: Checkpoint, layout: Layout) -> Weights:
    """Yield the other tensors that the model needs to load with no warning."""
    for name in layout.buffers:
        if base.shape_of(name, layout.names) is not None:
            yield layout.names.saved(name), base.tensor(name, layout.names)
    yield from layout.family.unmerged_tensors(base)
    merged = layout.shapes
    for name, lacking in layout.family.skeleton(base).named_parameters():
        if name not in merged:
            # transformers would fill in a missing pooler at random. This one changes nothing.
            make = torch.eye if lacking.dim() == 2 else torch.zeros
            yield layout.names.saved(name), make(*lacking.shape, dtype=layout.dtype)


def _write_settings(folder: Path, base: Checkpoint, layout: Layout) -> None:
    config = copy.deepcopy(base.config)
    config.architectures = [layout.family.exported_architecture(layout.architecture)]
    config.dtype = layout.dtype
    if layout.unties:
        config.tie_word_embeddings = False
    config.save_pretrained(folder)
    if layout.generates and (settings := base.files / "generation_config.json").is_file():
        shutil.copyfile(settings, folder / settings.name)
    for code in base.files.glob("*.py") if base.trusted else ():
        shutil.copyfile(code, folder / code.name)


def _write_preprocessing(
    folder: Path, base: Checkpoint, layout: Layout, source: Checkpoint
) -> None:
    if layout.sees_images:
        if has_image_processor(source):
            load_image_processor(source).save_pretrained(folder)
        if base.has_tokenizer():
            load_tokenizer(base).save_pretrained(folder)
        return
    tokenizer = load_tokenizer(source)
    tokenizer.save_pretrained(folder)
    if layout.generates and source != base:
        _set_end_tokens(folder, end_tokens(base, source, tokenizer))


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
    count("written", total_size)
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
