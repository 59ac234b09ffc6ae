"""RegMean++: each layer is solved on what the merged layers before it give (arXiv 2508.03121)."""

from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch.utils._pytree import tree_map_only

from raymerge.methods.assembly.task_vectors import TaskVectors
from raymerge.methods.grams import GRAM_TOKENS, GramHooks, PassEnded, forward_dtype
from raymerge.methods.rules.regmean import ALPHAS, RegMeanSums, regmean
from raymerge.methods.rules.rule import LayerDeltas, MergeRule, RuleInputs, Survey
from raymerge.methods.sizes import Sizes
from raymerge.models.layout.layers import Layer
from raymerge.models.resident import ResidentModel
from raymerge.tasks.batches import inputs_for, length_batches
from raymerge.tasks.example import Tokens

Tensors = dict[str, torch.Tensor]


class _Batch:
    def __init__(self, rows: Sequence[Tokens]) -> None:
        self.rows = rows
        #: For each stack of layers, the output of its last merged one. Kept off the GPU.
        self.outputs: dict[str, Any] = {}


@torch.no_grad()
def regmean_in_sequence(
    vectors: TaskVectors,
    rows: Sequence[Sequence[Tokens]],
    resident: ResidentModel,
    alpha: float = 0.95,
) -> Iterator[tuple[Layer, Tensors]]:
    layout, device = vectors.layout, resident.device
    live = resident.take(forward_dtype(layout, device))
    live.load_checkpoint(vectors.base)
    model = live.backbone
    batches = [
        [
            _Batch([expert_rows[row] for row in batch])
            for batch in length_batches(expert_rows, GRAM_TOKENS)
        ]
        for expert_rows in rows
    ]

    def load(layer: Layer, deltas: Mapping[str, torch.Tensor]) -> None:
        for name, delta in deltas.items():
            weight = vectors.weight(layer, name, vectors.base).to(device) + delta
            model.get_parameter(name).copy_(layer.orient(name, weight))

    *_, rest = layout.layers
    outside = {name: vectors.unmerged(rest, name, device) for name in rest.shapes}
    load(rest, outside)
    with ExitStack() as skipped:
        runner = _Runner(model, device, skipped)
        for layer in layout.layers:
            merged = outside if layer is rest else {}
            merged |= {
                n: vectors.unmerged(layer, n, device) for n in layer.shapes if n not in merged
            }
            solved = [name for name in layer.matrices if name not in layer.left_out]
            sums = {name: RegMeanSums(merged[name], alpha) for name in solved}
            for index, expert in enumerate(vectors.experts if solved else ()):
                weights = {
                    name: vectors.weight(layer, name, expert).to(device)
                    for name in (solved if layer is rest else layer.shapes)
                }
                for name, weight in weights.items():
                    model.get_parameter(name).copy_(layer.orient(name, weight))
                grams = runner.grams(
                    {n: layer.matrices[n] for n in solved}, batches[index], str(expert)
                )
                for name in solved:
                    delta = weights[name] - vectors.weight(layer, name, vectors.base).to(device)
                    share = vectors.weights(layer, name)[index]
                    sums[name].add(delta, grams[layer.matrices[name].source], share)
            merged |= {name: total.solve() for name, total in sums.items()}
            yield layer, {name: delta.cpu() for name, delta in merged.items()}
            if layer is not rest:
                load(layer, merged)
                runner.pass_through(layer, [batch for of_expert in batches for batch in of_expert])


class _Runner:
    """Runs the whole model, so that it makes its own masks and positions, whatever its kind.

    A layer that has been passed gives its stack's kept output at no cost, so the total cost is
    linear in depth.
    """

    def __init__(self, model: Any, device: torch.device, patches: ExitStack) -> None:
        self._model, self._device, self._patches = model, device, patches
        self._kept: dict[str, Any] = {}

    def grams(self, matrices: Mapping[str, Any], batches: Sequence[_Batch], owner: str) -> Tensors:
        with GramHooks(self._model, matrices) as hooks:
            for batch in batches:
                hooks.run(self._inputs(batch))
        return hooks.finished(owner)

    def pass_through(self, layer: Layer, batches: Sequence[_Batch]) -> None:
        module, stack = self._model.get_submodule(layer.module), layer.module.rpartition(".")[0]

        def keep(batch: _Batch, _: object, __: object, output: Any) -> None:
            batch.outputs[stack] = tree_map_only(torch.Tensor, torch.Tensor.cpu, output)
            raise PassEnded

        for batch in batches:
            with module.register_forward_hook(partial(keep, batch)), suppress(PassEnded):
                self._model.base_model(**self._inputs(batch))
        replay = mock.patch.object(module, "forward", lambda *_, **__: self._kept[stack])
        self._patches.enter_context(replay)

    def _inputs(self, batch: _Batch) -> Tensors:
        self._kept = tree_map_only(
            torch.Tensor, lambda output: output.to(self._device), batch.outputs
        )
        return inputs_for(self._model, batch.rows, self._device)


class _RegMeanPlusPlus(MergeRule):
    is_built_whole = True

    def build(
        self, inputs: RuleInputs, model: ResidentModel, survey: Survey | None
    ) -> Generator[str, None, LayerDeltas]:
        yield from ()
        return regmean_in_sequence(inputs.vectors, inputs.rows, model, **inputs.anchor.options)

    def memory(self, sizes: Sizes) -> tuple[float, float]:
        host, device = super().memory(sizes)
        host += sizes.gram_tokens * sizes.plan.model_config.hidden_size * sizes.gram_itemsize
        device += sizes.parameters * sizes.gram_itemsize + 4 * sizes.layer + 3 * sizes.layer_grams
        return host, device


RULE = _RegMeanPlusPlus(regmean, searched=ALPHAS, copies=(8, 6), calibration_rows=256)
