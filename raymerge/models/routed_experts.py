"""A mixture's routed experts as linear modules, each of which sees its own tokens.

transformers fuses them into stacks as it loads. Most checkpoints hold them apart, as they are here.
"""

import re
from collections.abc import Callable
from typing import Any

import torch
from transformers.core_model_loading import revert_weight_conversion

_ROLES = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
_SAVED = re.compile(rf"\.(\d+)\.({'|'.join([*_ROLES, *_ROLES.values()])})\.weight$")


class RoutedLinear(torch.nn.Linear):
    #: Which of the batch's tokens it was last given.
    token_rows: torch.Tensor

    def __init__(self, weight: torch.Tensor) -> None:
        super().__init__(weight.shape[1], len(weight), bias=False, device="meta")
        self.weight = torch.nn.Parameter(weight.detach())


class RoutedExpert(torch.nn.Module):
    def __init__(self, gate_up: torch.Tensor, down: torch.Tensor) -> None:
        super().__init__()
        self.gate_proj, self.up_proj = map(RoutedLinear, gate_up.chunk(2))
        self.down_proj = RoutedLinear(down)

    def forward(self, tokens: torch.Tensor, rows: torch.Tensor, gate: Callable[..., Any]) -> Any:
        self.gate_proj.token_rows = self.up_proj.token_rows = self.down_proj.token_rows = rows
        return self.down_proj(gate(torch.cat([self.gate_proj(tokens), self.up_proj(tokens)], -1)))


class RoutedExperts(torch.nn.ModuleList):
    def __init__(self, fused: Any, saved_as: dict[str, str]) -> None:
        super().__init__(map(RoutedExpert, fused.gate_up_proj, fused.down_proj))
        #: The checkpoint's key for each of its weights.
        self.saved_as = saved_as
        self._gate = fused._apply_gate
        del fused.gate_up_proj, fused.down_proj

    def forward(
        self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        total = torch.zeros_like(hidden_states)
        # Even one with no tokens, so that every worker of a group has a gradient for it.
        for number, expert in enumerate(self):
            rows, choices = torch.where(top_k_index == number)
            output = expert(hidden_states[rows], rows, self._gate)
            total.index_add_(0, rows, (output * top_k_weights[rows, choices, None]).to(total.dtype))
        return total


def is_routed(name: str) -> bool:
    return bool(_SAVED.search(name))


def unfuse_experts(model: Any) -> Any:
    """Replace each stack of routed experts that a checkpoint holds as separate matrices."""
    for name, module in list(model.named_modules()):
        own = dict(module.named_parameters(name, recurse=False))
        is_stack = own.keys() == {f"{name}.gate_up_proj", f"{name}.down_proj"}
        if is_stack and hasattr(module, "_apply_gate") and not module.is_transposed:
            keys = revert_weight_conversion(model, {k: x.to("meta") for k, x in own.items()})
            saved_as = {
                f"{found[1]}.{_ROLES.get(found[2], found[2])}.weight": key
                for key in keys
                if (found := _SAVED.search(key))
            }
            if len(saved_as) == 3 * len(module.down_proj):
                model.set_submodule(name, RoutedExperts(module, saved_as))
    return model
