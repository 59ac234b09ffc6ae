"""The experts' mean, which is kept in the store and stands in for a base that is unknown."""

import math
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from raymerge.errors import RaymergeError
from raymerge.models.checkpoints.adapter import Adapter
from raymerge.models.checkpoints.checkpoint import Checkpoint, load_tokenizer, text_config
from raymerge.models.checkpoints.runs import run_with_tokenizer
from raymerge.models.export.writer import export_model
from raymerge.models.layout.layers import Layout, Weights
from raymerge.storage.locks import locked
from raymerge.storage.store.artifacts import LOCKS, Store, digest

MEANS = "means"


@dataclass(frozen=True)
class ExpertMean(Checkpoint):
    def __str__(self) -> str:
        return "the experts' mean"


def reference_among(experts: Sequence[Checkpoint]) -> Checkpoint:
    """Return the expert with the fewest tokens, whose shapes and settings the mean takes."""

    def distance(model: Checkpoint) -> tuple[int, float, int]:
        rows = getattr(text_config(model.config), "vocab_size", 0)
        tokens = len(load_tokenizer(model)) if model.has_tokenizer() else math.inf
        # One with more tensors has a pooler or a tower that the others were saved without.
        return rows, tokens, -len(model.tensors)

    return min(map(whole_model, experts), key=distance)


def whole_model(expert: Checkpoint) -> Checkpoint:
    return expert.base if isinstance(expert, Adapter) else expert


def stored_mean(
    experts: Sequence[Checkpoint], reference: Checkpoint, layout: Layout, store: Store
) -> ExpertMean:
    """Return the experts' mean as a checkpoint, computing it unless the store has it."""
    source = reference if layout.sees_images else _tokenizer_source(experts, reference)
    store.hash_ahead(experts)
    fingerprints = [store.fingerprint(each) for each in (reference, *experts)]
    key = digest(layout.key, fingerprints, source and store.tokenizer_fingerprint(source))
    folder = store.folder / MEANS / key

    def mean(name: str) -> torch.Tensor:
        total = layout.read(experts[0], name, reference).to(torch.float32, copy=True)
        for expert in experts[1:]:
            total += layout.read(expert, name, reference)
        return total.div_(len(experts)).to(layout.dtype_of(name))

    with locked(store.folder / LOCKS / key):
        if not Checkpoint(folder, None, reference.trusted).is_whole():
            if source and not layout.sees_images:
                _require_shared_tokens(source, experts)
            weights = ((name, mean(name)) for name in layout.shapes)
            _write(folder, weights, reference, layout, source, experts)
    return ExpertMean(folder, None, reference.trusted)


def _write(
    folder: Path,
    weights: Weights,
    reference: Checkpoint,
    layout: Layout,
    source: Checkpoint | None,
    experts: Sequence[Checkpoint],
) -> None:
    if not source or source in (reference, *experts):
        export_model(folder, weights, reference, layout, source, {}, experts=experts)
        return
    # A run's own folder may have no config, which the export asks of a tokenizer's source.
    unfinished = folder.with_name(f".{folder.name}.part")
    export_model(unfinished, weights, reference, layout, None, {}, experts=experts)
    for file in source.tokenizer_files:
        shutil.copyfile(file, unfinished / file.name)
    shutil.rmtree(folder, ignore_errors=True)
    unfinished.rename(folder)


def _tokenizer_source(experts: Sequence[Checkpoint], reference: Checkpoint) -> Checkpoint | None:
    runs = filter(None, map(run_with_tokenizer, experts))
    return next((each for each in (reference, *experts, *runs) if each.has_tokenizer()), None)


def _require_shared_tokens(source: Checkpoint, experts: Sequence[Checkpoint]) -> None:
    shared = load_tokenizer(source).get_vocab()
    for expert in (each for each in experts if each.has_tokenizer() and each != source):
        if odd := shared.items() - load_tokenizer(expert).get_vocab().items():
            token, index = min(odd, key=lambda pair: pair[1])
            raise RaymergeError(
                f"{source} gives id {index} to {token!r} and {expert} doesn't, so their embeddings "
                "have no mean. If both have added tokens to one model's, name that as `base`."
            )
