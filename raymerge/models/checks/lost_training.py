"""Refusing an expert whose training was lost on its way to disk, and which would add nothing."""

import re
from pathlib import Path

from raymerge.errors import RaymergeError
from raymerge.models.checkpoints.adapter import Adapter
from raymerge.models.checkpoints.checkpoint import ADAPTER_CONFIG, Checkpoint, nested_adapters
from raymerge.models.checks.compatibility import is_the_base, is_unchanged
from raymerge.models.layout.layers import Layout

_FACTOR = re.compile(r"\.lora_(embedding_)?(a|b|up|down)\b", re.IGNORECASE)
# What trainers other than PEFT call an adapter's weights.
_ADAPTER_FILE = re.compile(r".*(adapter|lora).*\.(safetensors|bin|pt|pth|npz)", re.IGNORECASE)
# verl's name for it. The weights that it saves beside that folder never have the adapter folded in.
_VERL_ADAPTER = "lora_adapter"
_FOLD = "Fold it in before saving, as PEFT's merge_and_unload() does, or save it as PEFT's adapter."


def require_no_wrapped_layers(expert: Checkpoint, base: Checkpoint) -> None:
    """Refuse a state dict that was saved with PEFT's wrappers still around its layers."""
    if isinstance(expert, Adapter) or not (factor := _own_factor(expert, base)):
        return
    if any(".base_layer." in key for key in expert.tensors):
        raise RaymergeError(f"{expert} was saved with its adapter unfolded, as {factor}. {_FOLD}")


def require_training(expert: Checkpoint, base: Checkpoint, layout: Layout) -> list[str]:
    """Refuse an expert whose training would be left out of the merge, and return any notices."""
    if isinstance(expert, Adapter):
        _require_live_factors(expert, layout)
    is_whole = not isinstance(expert, Adapter) and expert.folder.resolve() != base.folder.resolve()
    if not is_the_base(expert, base, layout):
        if is_whole and (inside := expert.folder / _VERL_ADAPTER) in nested_adapters(expert.folder):
            return [f"{inside} isn't merged. Name it as the expert, unless it was folded in."]
        return []
    if is_whole:
        _require_no_adapter_beside(expert, base)
    return [f"{expert} has the base's weights, so it adds nothing."]


def _require_live_factors(adapter: Adapter, layout: Layout) -> None:
    if adapter.factors and not any(map(adapter.alpha_of, adapter.factors)):
        raise RaymergeError(
            f"{adapter.folder / ADAPTER_CONFIG}: lora_alpha is 0, so the adapter changes nothing. "
            "verl's model merger writes that. Put in the value that it was trained with."
        )
    for parts in adapter.factors.values():
        if all(parts[part].read().any() for part in parts.keys() & {"A", "B"}):
            return
    whole = {*adapter.live_tensors(layout.names), *adapter.row_sources(layout.names)}
    saved = (name for name in layout.shapes if whole and layout.names.find(whole, name))
    if all(is_unchanged(adapter, adapter.base, layout, name) for name in saved):
        fault = "a factor of zeros in every LoRA pair" if adapter.factors else "no LoRA factors"
        raise RaymergeError(
            f"{adapter.weight_files[0]} has {fault}, so it changes no layer. It was saved before "
            "training, with its factors frozen, or without gathering ZeRO-3's or FSDP's shards. "
            "Save the trained adapter again, or leave this expert out."
        )


def _require_no_adapter_beside(expert: Checkpoint, base: Checkpoint) -> None:
    """Refuse a copy of the base's weights that comes with an adapter."""
    said = f"{expert} has the base's weights, and its training seems to lie in"
    if folders := [*_verl_sibling(expert.folder), *nested_adapters(expert.folder)]:
        raise RaymergeError(f"{said} the adapter {folders[-1]}. Name that folder as the expert.")
    files = sorted(x for x in expert.folder.rglob("*") if _ADAPTER_FILE.fullmatch(x.name))
    if unfolded := _own_factor(expert, base) or next(iter(files), None):
        raise RaymergeError(f"{said} {unfolded}, an adapter that isn't in PEFT's form. {_FOLD}")


def _verl_sibling(folder: Path) -> list[Path]:
    """List the adapter beside a verl checkpoint's `huggingface/`, which has the frozen weights."""
    sibling = folder.parent / _VERL_ADAPTER
    return [sibling] if folder.name == "huggingface" and sibling.is_dir() else []


def _own_factor(expert: Checkpoint, base: Checkpoint) -> str | None:
    return next((x for x in expert.tensors if _FACTOR.search(x) and x not in base.tensors), None)
