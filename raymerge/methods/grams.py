"""Collecting `Σ x xᵀ` over the inputs of every linear layer, in passes that fit a budget."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch

from raymerge.errors import RaymergeError
from raymerge.models.checkpoints.checkpoint import Checkpoint
from raymerge.models.device import exact_tf32
from raymerge.models.layout.layers import Layer, Layout
from raymerge.models.layout.linear_map import LinearMap
from raymerge.models.layout.routed_experts import RoutedLinear
from raymerge.models.resident import LiveModel
from raymerge.tasks.batches import inputs_for, length_batches
from raymerge.tasks.example import Tokens

Grams = dict[str, torch.Tensor]

GRAM_TOKENS = 1024
_MIN_BAND, _MAX_BANDS = 192, 8


class PassEnded(Exception):
    """Ends a forward pass whose later layers nothing reads."""


def forward_dtype(layout: Layout, device: torch.device) -> torch.dtype:
    """Return the type that Grams are collected in, which on any CPU is float32."""
    return torch.float32 if device.type == "cpu" else layout.dtype


def plan_passes(layers: Sequence[Layer], budget_bytes: float) -> list[dict[str, str]]:
    """Divide the Grams into passes within a budget, naming a weight that reads each source."""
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
    live: LiveModel,
    expert: Checkpoint,
    layers: Sequence[Layer],
    rows: Sequence[Tokens],
    budget_bytes: float,
    token_budget: int = GRAM_TOKENS,
) -> Iterator[tuple[Layer, Grams]]:
    """Run `expert` on `rows`, and yield each layer with its float32 Grams once it has them all."""
    live.load_checkpoint(expert)
    model = live.backbone
    device = next(weight.device for weight in model.parameters() if not weight.is_meta)
    batches = [[rows[row] for row in batch] for batch in length_batches(rows, token_budget)]
    matrices = {name: matrix for layer in layers for name, matrix in layer.matrices.items()}
    waiting: list[tuple[Layer, set[str]]] = [
        (layer, {matrix.source for matrix in layer.matrices.values()}) for layer in layers
    ]
    ready: Grams = {}
    for readers in plan_passes(layers, budget_bytes) or [{}]:
        with GramHooks(model, {name: matrices[name] for name in readers.values()}) as hooks:
            for batch in batches if readers else ():
                hooks.run(inputs_for(model, batch, device))
        ready |= {source: gram.cpu() for source, gram in hooks.finished(str(expert)).items()}
        while waiting and waiting[0][1] <= ready.keys():
            layer, sources = waiting.pop(0)
            yield layer, {source: ready.pop(source) for source in sources}


class GramHooks(ExitStack):
    """Sums the inputs of these matrices, by source, over the batches that are run."""

    def __init__(self, model: Any, matrices: Mapping[str, LinearMap]) -> None:
        super().__init__()
        self._model = model
        self._readers = {matrix.source: name for name, matrix in matrices.items()}
        self._grams: Grams = {}
        self._unseen: set[str] = set()
        self._inputs: Mapping[str, torch.Tensor] = {}
        for name in self._readers.values():
            module = model.get_submodule(name.removesuffix(".weight"))
            self.enter_context(module.register_forward_pre_hook(partial(self._add, matrices[name])))

    @torch.no_grad()
    def run(self, inputs: Mapping[str, torch.Tensor]) -> None:
        self._inputs, self._unseen = inputs, set(self._readers)
        with suppress(PassEnded):
            self._model.base_model(**inputs)

    def finished(self, owner: str) -> Grams:
        grams, self._grams = self._grams, {}
        for source, name in self._readers.items():
            if source not in grams:
                raise RaymergeError(f"{owner} never runs {name}. Use a method with no Grams.")
            if not grams[source].trace().isfinite():
                raise RaymergeError(
                    f"{owner}: the inputs of {name} are NaN or overflow. Check its weights, save a "
                    "float16 base in bfloat16, or use `method: {name: bmm, statistics: data-free}`."
                )
            for rows in _bands(len(grams[source])):
                grams[source][: rows.start, rows] = grams[source][rows, : rows.start].T
        return grams

    def _add(
        self, matrix: LinearMap, module: torch.nn.Module, arguments: tuple[torch.Tensor, ...]
    ) -> None:
        inputs = arguments[0].flatten(end_dim=-2)
        mask = self._inputs.get(f"{'decoder_' * matrix.reads_decoder}attention_mask")
        if mask is not None and isinstance(module, RoutedLinear):
            mask = mask.flatten()[module.token_rows]
        # A pooler sees one vector a row, and so no padding.
        if mask is not None and len(inputs) == mask.numel():
            inputs = inputs[mask.flatten().bool()]
        inputs, width = inputs.float(), inputs.shape[1]
        if matrix.source not in self._grams:
            self._grams[matrix.source] = inputs.new_zeros(width, width)
        # A Gram is symmetric, so only the bands up to its diagonal are summed.
        with exact_tf32(arguments[0]):
            for rows in _bands(width):
                band = self._grams[matrix.source][rows, : rows.stop]
                band.addmm_(inputs[:, rows].T, inputs[:, : rows.stop])
        self._unseen.discard(matrix.source)
        if not self._unseen:
            raise PassEnded


def _bands(width: int) -> list[slice]:
    step = max(_MIN_BAND, width // _MAX_BANDS)
    return [slice(first, min(first + step, width)) for first in range(0, width, step)]
