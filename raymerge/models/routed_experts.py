"""A mixture's routed experts as linear modules, each of which sees its own tokens.

transformers runs them as stacks. A checkpoint holds them apart, or as gpt-oss does, in stacks too.
"""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from transformers.core_model_loading import revert_weight_conversion

_ROLES = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
_SAVED = re.compile(rf"\.(\d+)\.({'|'.join([*_ROLES, *_ROLES.values()])})\.weight$")
_LIVE = re.compile(r"\.\d+\.(gate|up|gate_up|down)_proj\.weight$")
_STACKS = ("gate_up_proj", "down_proj")
_BIASES = tuple(f"{stack}_bias" for stack in _STACKS)


class StackPart(NamedTuple):
    """Where one routed expert's matrix lies in a stored stack."""

    number: int
    length: int
    transposed: bool


class RoutedLinear(torch.nn.Linear):
    #: Which of the batch's tokens it was last given.
    token_rows: torch.Tensor

    def __init__(self, weight: torch.Tensor) -> None:
        super().__init__(weight.shape[1], len(weight), bias=False, device="meta")
        self.weight = torch.nn.Parameter(weight.detach())


class RoutedExpert(torch.nn.Module):
    def __init__(self, gate_up: torch.Tensor, down: torch.Tensor, parts_gate: bool) -> None:
        super().__init__()
        if parts_gate:
            self.gate_proj, self.up_proj = map(RoutedLinear, gate_up.chunk(2))
        else:
            self.gate_up_proj = RoutedLinear(gate_up)
        self.down_proj = RoutedLinear(down)

    def forward(
        self, tokens: torch.Tensor, rows: torch.Tensor, gate: Callable[..., Any], bias: Any
    ) -> Any:
        *first, _ = linears = list[Any](self.children())
        for linear in linears:
            linear.token_rows = rows
        return self.down_proj(gate(torch.cat([linear(tokens) for linear in first], -1) + bias))


class RoutedExperts(torch.nn.ModuleList):
    def __init__(self, fused: Any, saved_as: dict[str, str], is_stacked: bool) -> None:
        stacks = (
            getattr(fused, x).mT if fused.is_transposed else getattr(fused, x) for x in _STACKS
        )
        super().__init__(RoutedExpert(x, y, not is_stacked) for x, y in zip(*stacks, strict=True))
        #: The checkpoint's key for each of its weights, and their places if those are stacks.
        self.saved_as = saved_as
        self.parts = {
            name: StackPart(int(name.partition(".")[0]), len(self), fused.is_transposed)
            for name in saved_as
            if is_stacked
        }
        for name in _BIASES:
            self.register_parameter(name, getattr(fused, name, None))
        self._gate = fused._apply_gate
        del fused.gate_up_proj, fused.down_proj

    def forward(
        self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        total = torch.zeros_like(hidden_states)
        # Even one with no tokens, so that every worker of a group has a gradient for it.
        for number, expert in enumerate(self):
            rows, choices = torch.where(top_k_index == number)
            inner, outer = (0 if (x := getattr(self, n)) is None else x[number] for n in _BIASES)
            output = expert(hidden_states[rows], rows, self._gate, inner) + outer
            total.index_add_(0, rows, (output * top_k_weights[rows, choices, None]).to(total.dtype))
        return total


def is_routed(name: str) -> bool:
    return bool(_LIVE.search(name))


def unfuse_experts(model: Any) -> Any:
    """Replace each stack of routed experts whose matrices can be found in a checkpoint."""
    for name, module in list(model.named_modules()):
        own = dict(module.named_parameters(recurse=False))
        if own.keys() - {*_BIASES} != {*_STACKS} or not hasattr(module, "_apply_gate"):
            continue
        live = {stack: own[stack].to("meta") for stack in _STACKS}
        saved = revert_weight_conversion(model, {f"{name}.{k}": x for k, x in live.items()})
        numbers = range(len(module.down_proj))
        apart = {
            f"{found[1]}.{_ROLES.get(found[2], found[2])}.weight": key
            for key in saved
            if (found := _SAVED.search(key))
        }
        stacked = {
            f"{number}.{stack}.weight": key
            for key, tensor in saved.items()
            for stack in _STACKS
            for number in numbers
            if tensor is live[stack]
        }
        if len(stacked) == 2 * len(numbers):
            model.set_submodule(name, RoutedExperts(module, stacked, True))
        elif len(apart) == 3 * len(numbers) and not module.is_transposed:
            model.set_submodule(name, RoutedExperts(module, apart, False))
    return model
