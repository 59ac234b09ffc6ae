"""Reads a PEFT LoRA adapter as a whole model, by folding it into its base's weights."""

import copy
import json
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from transformers import PretrainedConfig

from raymerge.errors import RaymergeError
from raymerge.models.checkpoints.checkpoint import ADAPTER_CONFIG, Checkpoint
from raymerge.models.checkpoints.lora_change import LoraChange
from raymerge.models.checkpoints.names import Names
from raymerge.models.checkpoints.sources import Source
from raymerge.models.checkpoints.weight_files import (
    Shape,
    StoredTensor,
    find_weight_files,
    list_tensors,
)
from raymerge.storage.text import read_text

_FACTOR = re.compile(r"(.+)\.lora_(?:(?:embedding_)?([AB])|(magnitude)_vector)(?:\.weight)?")
_WRAPPING = re.compile(
    r"^base_model\.model\.|\.(modules_to_save|token_adapter|default)(?=\.|$)"
    r"|\.base_layer(?=\.|$)(?!(\.base_layer)*\.lora_)"
)
_ROWS = ".trainable_tokens_delta"
_LAST_HEAD_LAYERS = ("classifier.out_proj.weight", "classifier.weight", "score.weight")
_UNFOLDABLE_OPTIONS = (
    "alora_invocation_tokens", "layer_replication", "lora_bias", "use_bdlora", "use_qalora",
)  # fmt: skip
# These subtract the adapter's start from the base, so the stored base isn't the one it needs.
_REBASING_STARTS = ("pissa", "olora", "corda", "loftq", "lora_ga", "astra")
_FOLD = "Fold it into its base with PEFT's merge_and_unload(), and name the saved result."


def adapter_settings(folder: Path) -> dict[str, Any]:
    path = folder / ADAPTER_CONFIG
    try:
        settings = dict(json.loads(read_text(path)))
    except (ValueError, TypeError):
        raise RaymergeError(f"{path} is damaged. Copy it again.") from None
    if settings.get("peft_type") != "LORA":
        raise RaymergeError(f"{path}: only LoRA is read, not {settings.get('peft_type')}. {_FOLD}")
    unfoldable = [key for key in _UNFOLDABLE_OPTIONS if settings.get(key)]
    if str(settings.get("init_lora_weights")).lower().startswith(_REBASING_STARTS):
        unfoldable.append("init_lora_weights")
    if unfoldable:
        key = unfoldable[0]
        raise RaymergeError(f"{path}: {key} = {settings[key]} isn't read. {_FOLD}")
    return settings


@dataclass(frozen=True, kw_only=True)
class Adapter(Checkpoint):
    #: The model that it changes, which need not be the job's base.
    base: Checkpoint
    #: The model that it was trained on, if that is an ancestor of `base`.
    ancestor: Checkpoint | None = None

    @cached_property
    def settings(self) -> dict[str, Any]:
        return adapter_settings(self.files)

    @cached_property
    def config(self) -> PretrainedConfig:
        """The base's config, with the head's size read from the weights, since PEFT saves none."""
        is_saved = (self.files / "config.json").is_file()
        config = (Checkpoint(self.folder, None, self.trusted) if is_saved else self.base).config
        config = copy.deepcopy(config)
        if is_saved and self.ancestor:
            # All but the head's settings are those of the model that it has left.
            saved, config = config, copy.deepcopy(self.base.config)
            for key in ("architectures", "id2label", "label2id", "problem_type"):
                setattr(config, key, getattr(saved, key))
        held = self.tensors if find_weight_files(self.files, self._file_names) else {}
        count = next((held[key].shape[0] for key in _LAST_HEAD_LAYERS if key in held), None)
        if count and count != config.num_labels:
            config.num_labels = count
        if count or self.settings.get("task_type") == "SEQ_CLS":
            kind = "Image" if hasattr(config, "patch_size") else "Sequence"
            kind = "Token" if self.settings.get("task_type") == "TOKEN_CLS" else kind
            config.architectures = [f"AutoModelFor{kind}Classification"]
        return config

    @cached_property
    def weight_files(self) -> list[Path]:
        if files := find_weight_files(self.files, self._file_names):
            return files
        raise RaymergeError(f"{self} has no adapter_model.safetensors. Copy it again.")

    @property
    def content_files(self) -> list[Path]:
        configs = [self.folder / ADAPTER_CONFIG, *self.folder.glob("config.json")]
        ancestors = self.ancestor.content_files if self.ancestor else []
        return [*configs, *self.weight_files, *self.base.content_files, *ancestors]

    @cached_property
    def tensors(self) -> dict[str, StoredTensor]:
        """The tensors that the adapter holds whole, such as its `modules_to_save`."""
        held = self._stored.items()
        return {key: x for key, x in held if not _FACTOR.fullmatch(key) and not key.endswith(_ROWS)}

    @cached_property
    def trained_rows(self) -> dict[str, StoredTensor]:
        """The embedding rows trained through `trainable_token_indices`, by their table's name."""
        held = self._stored.items()
        return {key.replace(_ROWS, ".weight"): x for key, x in held if key.endswith(_ROWS)}

    @cached_property
    def factors(self) -> dict[str, dict[str, StoredTensor]]:
        """The `A`, `B` and any DoRA `magnitude` of each weight that the adapter changes."""
        found: dict[str, dict[str, StoredTensor]] = {}
        for key, stored in self._stored.items():
            if match := _FACTOR.fullmatch(key):
                found.setdefault(f"{match[1]}.weight", {})[match[2] or match[3]] = stored
        return found

    def alpha_of(self, key: str) -> float:
        """Return the `lora_alpha` of a weight that the adapter changes."""
        module, patterns = key.removesuffix(".weight"), self.settings.get("alpha_pattern") or {}
        own = (x for name, x in patterns.items() if re.fullmatch(rf"(.*\.)?({name})", module))
        return float(next(own, self.settings.get("lora_alpha", 8)) or 0)

    def changes(self, names: Names) -> dict[str, Source]:
        """Return the low-rank change to each weight, by the loaded model's tensor names."""
        return self._resolve("changes", names, lambda: dict(self._changes(names)))

    def row_sources(self, names: Names) -> dict[str, Source]:
        return self._resolve("rows", names, lambda: self.trained_rows)

    def shape_of(self, name: str, names: Names) -> Shape | None:
        source = self._whole(name, names)
        return source.shape if source else self.base.shape_of(name, names)

    def dtype_of(self, name: str, names: Names) -> torch.dtype | None:
        return self.base.dtype_of(name, names)

    def tensor(self, name: str, names: Names) -> torch.Tensor:
        whole, change = self._whole(name, names), names.source_in(self.changes(names), name)
        table = self._trained_table(name, names)
        start = self.ancestor if self.ancestor and (whole or change or table) else self.base
        weight = whole.read() if whole else start.tensor(name, names)
        if table:
            weight = weight.to(torch.float32, copy=True)
            weight[self._trained_indices(table.entries[0].key)] = table.read().float()
        if change:
            # In float32, since rounding to a half-size type would lose much of a small change.
            weight = self._folded(name, change, weight.float(), names)
        return weight if start is self.base else self._moved_to_base(weight, start, name, names)

    def _trained_table(self, name: str, names: Names) -> Source | None:
        """Return an embedding table's trained rows, or those of the table that it is tied to."""
        is_tied = getattr(self.base.config, "tie_word_embeddings", False)
        twin, rows = names.tied_to.get(name, name) if is_tied else name, self.row_sources(names)
        return names.source_in(rows, name) or names.source_in(rows, twin)

    def _trained_indices(self, key: str) -> list[int]:
        given, module = self.settings["trainable_token_indices"], key.removesuffix(".weight")
        if not isinstance(given, dict):
            return list(given)
        # A tied head has its embeddings' rows, and no entry of its own.
        own = [rows for ending, rows in given.items() if module.endswith(ending)]
        return list((own or list(given.values()))[0])

    def _moved_to_base(
        self, weight: torch.Tensor, start: Checkpoint, name: str, names: Names
    ) -> torch.Tensor:
        """Return `weight + (base − start)`. Rows or tensors that those two lack are unchanged."""
        if start.shape_of(name, names) is None or self.base.shape_of(name, names) is None:
            return weight
        before, now = (each.tensor(name, names).float() for each in (start, self.base))
        rows = min(len(weight), len(before), len(now))
        moved = now[:rows] + (weight[:rows].float() - before[:rows])
        return torch.cat([moved, max(weight, now, key=len)[rows:].float()])

    def may_untie(self, head: str, names: Names) -> bool:
        held = {*self.live_tensors(names), *self.changes(names)}
        ends = (names.find(held, name) for name in (head, names.tied_to[head]))
        return any(ends) or self.base.may_untie(head, names)

    def _whole(self, name: str, names: Names) -> Source | None:
        held, table = self.live_tensors(names), names.tied_to.get(name)
        is_tied = getattr(self.base.config, "tie_word_embeddings", False)
        source = names.source_in(held, name)
        if source or not table or not is_tied or not (source := names.source_in(held, table)):
            return source
        # A tied head follows its resized or wrapped embeddings, but not a copy that was trained.
        module = source.entries[0].key.removesuffix(".weight")
        is_copy = any(
            module.endswith(saved) for saved in self.settings.get("modules_to_save") or []
        )
        return source if self.settings.get("ensure_weight_tying") or not is_copy else None

    def _changes(self, names: Names) -> Iterator[tuple[str, LoraChange]]:
        by_module = defaultdict(list)
        # PEFT wraps a module once for each stack that it adapts, with the first innermost.
        for key in sorted(self.factors, key=len, reverse=True):
            if not self.factors[key].keys() >= {"A", "B"}:
                raise RaymergeError(f"{self} lacks a LoRA factor of {key}. Copy it again.")
            by_module[key.replace(".base_layer", "").removesuffix(".weight")].append(key)
        targets = [f".{name}" for name in self.settings.get("target_parameters") or ()]
        for module, keys in by_module.items():
            stacks = {
                name: stack
                for leaf, stack in (names.conversions.stacks_of(module) if targets else {}).items()
                if f".{(name := f'{module}.{leaf}')}".endswith(tuple(targets))
            }
            if len(stacks) != len(keys):
                for key in keys:
                    is_table = "lora_embedding" in self.factors[key]["A"].key
                    yield key, self._change(key, key, is_table or self._is_conv1d(module))
                continue
            for key, (name, (shape, transposed)) in zip(keys, stacks.items(), strict=True):
                change = replace(self._change(key, name, transposed), experts=shape[0])
                # Earlier versions of PEFT took every stack to have its inputs first.
                yield name, replace(change, transposed=transposed or change.shape != shape)

    def _change(self, key: str, name: str, transposed: bool) -> LoraChange:
        parts, is_stabilised = self.factors[key], bool(self.settings.get("use_rslora"))
        return LoraChange(parts["A"], parts["B"], self.alpha_of(name), is_stabilised, transposed)

    def _folded(
        self, name: str, change: Source, weight: torch.Tensor, names: Names
    ) -> torch.Tensor:
        if weight.shape != change.shape:
            raise RaymergeError(
                f"{self}: its change to {name} has shape {list(change.shape)}, but that of "
                f"{self.base} is {list(weight.shape)}. Use the base that it was trained on."
            )
        folded, entry = change.read().add_(weight), change.entries[0]
        magnitudes = self._resolve("magnitudes", names, self._magnitudes)
        if magnitude := names.source_in(magnitudes, name):
            is_turned = isinstance(entry.tensor, LoraChange) and entry.tensor.transposed
            rows = folded.T if is_turned else folded.flatten(1)
            rows *= (magnitude.read().float().flatten() / rows.norm(dim=1))[:, None]
        return folded

    def _magnitudes(self) -> dict[str, StoredTensor]:
        return {key: x["magnitude"] for key, x in self.factors.items() if "magnitude" in x}

    def _is_conv1d(self, module: str) -> bool:
        # Not by `fan_in_fan_out`, which PEFT overrules for each module.
        is_gpt = self.config.model_type in ("gpt2", "openai-gpt", "imagegpt")
        return is_gpt and module.endswith(("c_attn", "q_attn", "c_proj", "c_fc"))

    @cached_property
    def _stored(self) -> dict[str, StoredTensor]:
        held = list_tensors(self.weight_files)
        empty = next((key for key, stored in held.items() if 0 in stored.shape), None)
        if empty or not held:
            fault = f": {empty} is empty" if empty else " holds no tensors"
            raise RaymergeError(
                f"{self.weight_files[0]}{fault}. A trainer writes that when it doesn't gather "
                "ZeRO-3's or FSDP's shards. Gather them, and save the adapter again."
            )
        return {_WRAPPING.sub("", key): stored for key, stored in held.items()}

    _file_names = ("adapter_model.safetensors", "adapter_model.bin")
