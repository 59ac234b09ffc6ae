"""Writing a standard Hugging Face folder, a shard at a time."""

import json
import os
import re
import shutil
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from raymerge.errors import RaymergeError
from raymerge.models.checkpoints.checkpoint import Checkpoint
from raymerge.models.checkpoints.names import named_weights
from raymerge.models.checkpoints.sources import Source
from raymerge.models.checkpoints.weight_files import is_finite
from raymerge.models.export.classifiers import with_head, write_classifier, write_classifier_config
from raymerge.models.export.source_files import (
    write_config,
    write_processor,
    write_tokenizer,
)
from raymerge.models.heads.sentence_modules import write_modules
from raymerge.models.heads.task_heads import HEADS_FOLDER, NamedHead, save_head
from raymerge.models.layout.layers import Layout, Weights
from raymerge.storage.counts import count
from raymerge.storage.files import naming_a_full_disk

SHARD_BYTES = 4 * 10**9
# Older versions of transformers stored these, and every version makes them as it loads.
_REMADE_BUFFER = re.compile(r"(position_ids|inv_freq|(attn|attention)\.(masked_)?bias)$")


def export_model(
    folder: Path,
    weights: Weights,
    base: Checkpoint,
    layout: Layout,
    tokenizer: Checkpoint | None,
    heads: Mapping[str, NamedHead],
    card: str | None = None,
    experts: Sequence[Checkpoint] = (),
    modules: Sequence[Checkpoint] = (),
    classifiers: bool | None = None,
) -> None:
    """Write the model beside `folder`, and put it in that folder's place when it is whole.

    `tokenizer` is the source of the tokenizer, or of an image model's processor. `modules` are the
    sources of sentence-transformers' modules. `classifiers` is the job's `export.classifiers`.
    """
    are_trained = classifiers is not False and not layout.family.is_zero_shot
    # A bare backbone would get a random head from `pipeline()`. An embedder needs none.
    first = next(iter(heads.values()), None) if are_trained and not modules else None
    writes_each = classifiers or (are_trained and len(heads) > bool(first))
    unfinished = folder.with_name(f".{folder.name}.new")
    shutil.rmtree(unfinished, ignore_errors=True)
    try:
        with naming_a_full_disk(folder):
            unfinished.mkdir(parents=True)
            saved = chain(_as_saved(weights, base, layout), _left_over(base, layout, experts))
            if first:
                _write_weights(unfinished, with_head(saved, first, layout))
                write_classifier_config(unfinished, first, base, layout)
            else:
                _write_weights(unfinished, saved)
                write_config(unfinished, base, layout, tokenizer)
            if modules:
                write_modules(unfinished, modules)
            if tokenizer or not layout.family.takes_rows:
                _write_preprocessing(unfinished, base, layout, tokenizer or base)
            if card:
                (unfinished / "README.md").write_text(card, encoding="utf-8")
            for name, head in heads.items():
                save_head(head, layout, unfinished / HEADS_FOLDER / name)
                if writes_each:
                    whole = write_classifier(unfinished, name, head, base, layout)
                    _write_preprocessing(whole, base, layout, tokenizer or base)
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


def _as_saved(weights: Weights, base: Checkpoint, layout: Layout) -> Weights:
    """Yield the merged tensors and the rest of the model, under the base's own keys."""
    names, model = layout.names, layout.skeleton(base)
    every = chain(_with_copies(weights, base, layout, model), _unmerged(base, layout, model))
    for key, tensor in names.as_saved(every, partial(_own_source, base, layout)):
        if not is_finite(tensor):
            raise RaymergeError(
                f"The merged {key} is NaN, or too large for {tensor.dtype}. Lower the scale."
            )
        yield key, tensor
    yield from layout.family.unmerged_tensors(base)


def _own_source(base: Checkpoint, layout: Layout, name: str) -> Source | None:
    """Return where the base stores this very tensor, without following weight tying."""
    return layout.names.source_in(base.live_tensors(layout.names), name)


def _with_copies(weights: Weights, base: Checkpoint, layout: Layout, model: Any) -> Weights:
    """Yield a tied tensor under each of the names that the base stores it by."""
    aliases = defaultdict(list)
    for name, weight in model.named_parameters(remove_duplicate=False):
        aliases[weight].append(name)
    for name, tensor in weights:
        stored = [x for x in aliases[model.get_parameter(name)] if _own_source(base, layout, x)]
        first, *others = stored or [name]
        yield first, tensor
        yield from ((other, tensor.clone()) for other in others)


def _unmerged(base: Checkpoint, layout: Layout, model: Any) -> Weights:
    """Yield the other tensors that the model needs to load with no warning."""
    for name in layout.buffers:
        if base.shape_of(name, layout.names) is not None:
            yield name, base.tensor(name, layout.names)
    merged = layout.shapes
    for name, lacking in named_weights(model):
        if name not in merged:
            # transformers would fill in a missing pooler at random. This one changes nothing.
            make = torch.eye if lacking.dim() == 2 else torch.zeros
            yield name, make(*lacking.shape, dtype=layout.dtype)


def _left_over(base: Checkpoint, layout: Layout, experts: Sequence[Checkpoint]) -> Weights:
    """Yield the experts' mean of each tensor that transformers doesn't load, such as `mtp.*`."""
    if base.config.architectures != [layout.architecture]:
        return
    live = (*layout.names.conversions.shapes, *layout.shapes)
    sources = filter(None, (_own_source(base, layout, name) for name in live))
    loaded = {entry.key for source in sources for entry in source.entries}
    for key, stored in base.tensors.items():
        if key not in loaded and stored.dtype and not _REMADE_BUFFER.search(key):
            shaped = (
                x for x in experts if key in x.tensors and x.tensors[key].shape == stored.shape
            )
            holders = list(shaped) or [base]
            total = sum((each.read(key).float() for each in holders), torch.zeros(()))
            is_wide = stored.dtype.itemsize > layout.base_dtype.itemsize
            yield key, (total / len(holders)).to(stored.dtype if is_wide else layout.dtype)


def _write_preprocessing(
    folder: Path, base: Checkpoint, layout: Layout, source: Checkpoint
) -> None:
    # A multimodal model's processor may lie only with the base.
    for each in (source,) if layout.sees_images else (base, source):
        write_processor(folder, each)
    write_tokenizer(folder, base if layout.sees_images else source, base)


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
