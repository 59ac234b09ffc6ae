"""What transformers computes on one row, which another engine must match before it scores."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice
from typing import Any, Self

import torch
from torch.utils._pytree import tree_map_only

from raymerge.errors import RaymergeError
from raymerge.models.device import DeviceSettings
from raymerge.models.layout.layers import Weights
from raymerge.tasks.example import LoglikelihoodRequest
from raymerge.tasks.plan import Plan

ROW_TOKENS = 64
# Not the base's own weights, which would pass if a swap changed nothing after loading the base.
_MATRIX_SCALE = 0.9
# In nats: what two float32 kernels may differ by. A half-size type adds a multiple of its rounding.
_LEAST_TOLERANCE, _ROUNDINGS = 0.01, 5


@dataclass(frozen=True)
class Reference:
    """The log-probabilities of one row's tokens under `reference_weights`."""

    request: LoglikelihoodRequest
    by_token: list[float]
    tolerance: float

    @classmethod
    def of(cls, plan: Plan, settings: DeviceSettings) -> Self:
        ids = _row(plan)
        exact = _log_probabilities(plan, settings, ids, torch.float32)
        rounding = 0.0
        if settings.dtype != torch.float32:
            rounding = _distance(exact, _log_probabilities(plan, settings, ids, settings.dtype))
        tolerance = _LEAST_TOLERANCE + _ROUNDINGS * rounding
        return cls(LoglikelihoodRequest(ids, len(ids) - 1), exact, tolerance)

    def require_match(self, by_token: Sequence[float], whose: str) -> None:
        if not (distance := _distance(self.by_token, by_token)) <= self.tolerance:
            raise RaymergeError(
                f"{whose} differ from transformers' by {distance:.3f} a token, and rounding "
                f"explains {self.tolerance:.3f}. Its scores would be wrong. Set "
                "`engine: transformers`, or in float16 try `precision: float32`."
            )


def reference_weights(plan: Plan, names: Iterable[str]) -> Weights:
    """Yield the base's tensors of these names, with each matrix slightly shrunk."""
    for name in names:
        tensor = plan.layout.read(plan.base, name, plan.base)
        yield name, _MATRIX_SCALE * tensor if tensor.dim() > 1 else tensor


def stored_buffers(plan: Plan) -> Weights:
    """Yield the base's untrained state, such as a router's bias, which all its models share."""
    base, names = plan.base, plan.layout.names
    held = (name for name in plan.layout.buffers if base.shape_of(name, names) is not None)
    return ((name, base.tensor(name, names)) for name in held)


def _distance(first: Sequence[float], second: Sequence[float]) -> float:
    # The upper quartile. Rounding can send a few tokens to other routed experts, and a row's
    # repeated tokens are certain under any weights.
    gaps = (torch.tensor(first) - torch.tensor(second)).abs()
    return float(gaps.quantile(0.75))


def _row(plan: Plan) -> list[int]:
    """Join the job's first rows, since a short one would say little."""
    splits = [split for task in plan.tasks for split in task.examples.values()]
    splits += [each.rows for each in plan.calibration_sets]
    tokens = (token for split in splits for row in split for token in row.tokens["input_ids"])
    length = min(ROW_TOKENS, plan.base.positions - 1)
    return list(islice(cycle(list(islice(tokens, length)) or [0, 1]), length))


@torch.no_grad()
def _log_probabilities(
    plan: Plan, settings: DeviceSettings, ids: list[int], rounding: torch.dtype
) -> list[float]:
    """Run the model in float32, one layer at a time, and round each module's output."""
    layout, device = plan.layout, settings.device
    model = _without_weights(plan, device)
    places: dict[torch.Tensor, list[tuple[Any, str]]] = {}
    for name, weight in model.named_parameters(remove_duplicate=False):
        owner, _, leaf = name.rpartition(".")
        places.setdefault(weight, []).append((model.get_submodule(owner), leaf))
    empty = {name: model.get_parameter(name) for name in layout.shapes}

    def fill(names: Iterable[str], *_: object) -> None:
        for name, tensor in reference_weights(plan, names):
            weight = torch.nn.Parameter(tensor.to(device, settings.dtype).float(), False)
            for module, leaf in places[empty[name]]:
                setattr(module, leaf, weight)

    def free(names: Iterable[str], *_: object) -> None:
        for name in names:
            for module, leaf in places[empty[name]]:
                setattr(module, leaf, empty[name])

    def rounded(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(rounding).float() if tensor.dtype == torch.float32 else tensor

    *layers, rest = layout.layers
    for layer in layers:
        model.get_submodule(layer.module).register_forward_pre_hook(partial(fill, layer.shapes))
        model.get_submodule(layer.module).register_forward_hook(partial(free, layer.shapes))
    for module in model.modules() if rounding != torch.float32 else ():
        module.register_forward_hook(lambda _, __, x: tree_map_only(torch.Tensor, rounded, x))
    fill(rest.shapes)
    row = torch.tensor([ids]).to(device)
    logits = model(input_ids=row, use_cache=False).logits[0, :-1]
    free(rest.shapes)
    by_token: list[float] = logits.log_softmax(dim=-1).gather(1, row[0, 1:, None])[:, 0].tolist()
    return by_token


def _without_weights(plan: Plan, device: torch.device) -> Any:
    """Build the model with real buffers, as `from_pretrained` does before it reads any weight."""
    model = plan.layout.skeleton(plan.base).float().eval()
    if getattr(model.config, "attn_logit_softcapping", None):
        # The default attention leaves the cap out.
        model.set_attn_implementation("eager")
    buffers = [(x, *each) for x in model.modules() for each in x.named_buffers(recurse=False)]
    for module, name, buffer in buffers:
        setattr(module, name, torch.zeros_like(buffer, device="cpu"))
    model.initialize_weights()
    for name, tensor in stored_buffers(plan):
        model.get_buffer(name).copy_(tensor)
    for module, name, _ in buffers:
        setattr(module, name, getattr(module, name).to(device))
    return model
