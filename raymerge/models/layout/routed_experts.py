"""A mixture's routed experts as linear modules, each of which sees its own tokens.

transformers runs them as stacks. A checkpoint holds them apart, or in stacks too.
"""

import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from transformers.core_model_loading import revert_weight_conversion

_ROLES = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
_SAVED = re.compile(rf"\.(\d+)\.({'|'.join([*_ROLES, *_ROLES.values()])})\.weight$")
_LIVE = re.compile(r"\.\d+\.(gate|up|gate_up|down)_proj\.weight$")
_STACKS = ("gate_up_proj", "down_proj")
_BIASES = tuple(f"{stack}_bias" for stack in _STACKS)


class StackPart(NamedTuple):
    """The place of one routed expert's matrix within transformers' fused 3-D tensor."""

    stack: str
    number: int
    #: Which of the equal runs of that expert's outputs it is, and how many there are.
    run: int
    runs: int
    #: Whether the stack has the inputs before the outputs.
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
    def __init__(self, fused: Any, parts_gate: bool) -> None:
        stacks = (
            getattr(fused, x).mT if fused.is_transposed else getattr(fused, x) for x in _STACKS
        )
        super().__init__(RoutedExpert(x, y, parts_gate) for x, y in zip(*stacks, strict=True))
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


def name_apart(stack: str, key: str) -> str | None:
    """Return our name for a routed expert's matrix that is stored unfused, under `key`."""
    found, module = _SAVED.search(key), stack.rpartition(".")[0]
    return found and f"{module}.{found[1]}.{_ROLES.get(found[2], found[2])}.weight"


def stack_parts(model: Any) -> dict[str, StackPart]:
    """Map each weight that `unfuse_experts` would create to its place in a fused tensor."""
    return {
        f"{name}.{number}.{role}.weight": StackPart(
            f"{name}.{stack}", number, run, len(roles), module.is_transposed
        )
        for name, module, parts_gate in _stacked_modules(model)
        for stack in _STACKS
        for roles in [("gate_proj", "up_proj") if parts_gate and stack == _STACKS[0] else (stack,)]
        for number in range(len(module.down_proj))
        for run, role in enumerate(roles)
    }


def unfuse_experts(model: Any) -> Any:
    for name, module, parts_gate in list(_stacked_modules(model)):
        model.set_submodule(name, RoutedExperts(module, parts_gate))
    return model


def _stacked_modules(model: Any) -> Iterator[tuple[str, Any, bool]]:
    """Yield each module of fused experts, and whether gate and up matrices are saved apart."""
    # A loaded model would save in its checkpoint's form, and the names mustn't depend on that.
    vars(model).pop("_weight_conversions", None)
    for name, module in model.named_modules():
        own = dict(module.named_parameters(recurse=False))
        if own.keys() - {*_BIASES} == {*_STACKS} and hasattr(module, "_apply_gate"):
            saved = revert_weight_conversion(
                model, {f"{name}.{x}": own[x].to("meta") for x in _STACKS}
            )
            is_apart = sum(map(bool, map(_SAVED.search, saved))) == 3 * len(module.down_proj)
            yield name, module, is_apart and not module.is_transposed
