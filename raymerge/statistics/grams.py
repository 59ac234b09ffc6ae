"""Collecting `Σ x xᵀ` over the inputs of every linear layer, in passes that fit a budget."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch

from raymerge.checkpoints.layout import Layer, Layout
from raymerge.checkpoints.reading import Checkpoint
from raymerge.errors import RaymergeError
from raymerge.tasks.example import Tokens
from raymerge.tasks.task import length_batches, pad

Grams = dict[str, torch.Tensor]

GRAM_TOKENS = 1024


class _AllSeenError(Exception):
    """Ends a forward pass whose later layers nothing reads."""


def plan_passes(layers: Sequence[Layer], budget_bytes: float) -> list[dict[str, str]]:
    """For each pass, its sources, each with a weight that reads it. One alone may overrun."""
    passes: list[dict[str, str]] = []
    held = 0
    for layer in layers:
        for source, name in {m.source: name for name, m in layer.matrices.items()}.items():
            size = 4 * layer.input_width(name) ** 2
            if not passes or held + size > budget_bytes:
                passes.append({})
                held = 0
            passes[-1][source] = name
            held += size
    return passes


def collect_grams(
    expert: Checkpoint,
    layout: Layout,
    layers: Sequence[Layer],
    rows: Sequence[Tokens],
    device: torch.device,
    budget_bytes: float,
    token_budget: int = GRAM_TOKENS,
) -> Iterator[tuple[Layer, Grams]]:
    """Run `expert` on `rows`. Each layer comes, with float32 Grams, as soon as it has them all."""
    # Stored statistics mustn't depend on whether this CPU happens to have bfloat16.
    dtype = layout.dtype if device.type == "cuda" else torch.float32
    model = layout.model_class.from_pretrained(expert.folder, dtype=dtype).to(device)
    model.config.use_cache = False
    batches = [[rows[row] for row in batch] for batch in length_batches(rows, token_budget)]
    waiting: list[tuple[Layer, set[str]]] = [
        (layer, {matrix.source for matrix in layer.matrices.values()}) for layer in layers
    ]
    ready: Grams = {}
    for readers in plan_passes(layers, budget_bytes) or [{}]:
        ready |= _one_pass(model, readers, batches, device) if readers else {}
        for source, name in readers.items():
            if not ready[source].trace().isfinite():
                raise RaymergeError(
                    f"{expert}: the inputs of {name} are NaN or overflow. "
                    "Check its weights, or use `statistics: data-free`."
                )
        while waiting and waiting[0][1] <= ready.keys():
            layer, sources = waiting.pop(0)
            yield layer, {source: ready.pop(source) for source in sources}


@torch.inference_mode()
def _one_pass(
    model: Any,
    readers: Mapping[str, str],
    batches: Sequence[Sequence[Tokens]],
    device: torch.device,
) -> Grams:
    grams: Grams = {}
    unseen: set[str] = set()
    is_token = torch.empty(0, dtype=torch.bool)

    def accumulate(source: str, _: torch.nn.Module, arguments: tuple[torch.Tensor, ...]) -> None:
        inputs = arguments[0].flatten(end_dim=-2)
        # A pooler sees one vector a row, and so no padding.
        if len(inputs) == len(is_token):
            inputs = inputs[is_token]
        inputs = inputs.float()
        if source not in grams:
            grams[source] = inputs.new_zeros(inputs.shape[1], inputs.shape[1])
        grams[source].addmm_(inputs.T, inputs)
        unseen.discard(source)
        if not unseen:
            raise _AllSeenError

    pad_id = getattr(model.config, "pad_token_id", None) or 0
    with ExitStack() as hooks:
        for source, name in readers.items():
            module = model.get_submodule(name.removesuffix(".weight"))
            hooks.enter_context(module.register_forward_pre_hook(partial(accumulate, source)))
        for batch in batches:
            inputs = pad(batch, pad_id, device)
            is_token = inputs["attention_mask"].flatten().bool()
            unseen.update(readers)
            with suppress(_AllSeenError):
                model.base_model(**inputs)
    return {source: gram.cpu() for source, gram in grams.items()}
