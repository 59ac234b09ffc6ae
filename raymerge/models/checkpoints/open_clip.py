"""A vision tower in OpenCLIP's layout, read under the names that transformers gives it."""

import copy
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from transformers import PretrainedConfig

from raymerge.errors import RaymergeError
from raymerge.models.checkpoints.checkpoint import Checkpoint
from raymerge.models.checkpoints.weight_files import StoredTensor, find_weight_files, list_tensors

OPEN_CLIP_FILES = ("open_clip_model.safetensors", "open_clip_pytorch_model.bin")

_RENAMINGS = {
    r"^class_embedding$": "embeddings.class_embedding",
    r"^positional_embedding$": "embeddings.position_embedding.weight",
    r"^conv1\.": "embeddings.patch_embedding.",
    r"^ln_pre\.": "pre_layrnorm.",
    r"^ln_post\.": "post_layernorm.",
    r"^transformer\.resblocks\.": "encoder.layers.",
    r"\.ln_([12])\.": r".layer_norm\1.",
    r"\.attn\.": ".self_attn.",
    r"\.c_fc\.": ".fc1.",
    r"\.c_proj\.": ".fc2.",
}


@dataclass(frozen=True, kw_only=True)
class OpenClipWeights(Checkpoint):
    """An OpenCLIP state dict, which borrows its base's config. `folder` may be the file itself."""

    base: Checkpoint

    @cached_property
    def config(self) -> PretrainedConfig:
        config = copy.deepcopy(self.base.config)
        if (path := self.files / "open_clip_config.json").is_file():
            is_quick = json.loads(path.read_bytes()).get("model_cfg", {}).get("quick_gelu")
            getattr(config, "vision_config", config).hidden_act = (
                "quick_gelu" if is_quick else "gelu"
            )
        return config

    @cached_property
    def weight_files(self) -> list[Path]:
        return find_weight_files(self.files, OPEN_CLIP_FILES) or [self.files]

    @property
    def content_files(self) -> list[Path]:
        return [self.base.folder / "config.json", *self.weight_files]

    @cached_property
    def tensors(self) -> dict[str, StoredTensor]:
        found = {
            name: part
            for key, stored in list_tensors(self.weight_files).items()
            if (match := re.fullmatch(r"(?:.*\.)?visual\.(.+)", key))
            for name, part in _translated(match[1], stored)
        }
        if not found:
            raise RaymergeError(
                f"{self} has no `visual.` tensors, as OpenCLIP's state dicts have. "
                "Name a save_pretrained() folder."
            )
        return found


def _translated(key: str, stored: StoredTensor) -> Iterator[tuple[str, StoredTensor]]:
    if key == "proj":
        yield "visual_projection.weight", replace(stored, shape=stored.shape[::-1], transposed=True)
        return
    for pattern, replacement in _RENAMINGS.items():
        key = re.sub(pattern, replacement, key)
    if "in_proj_" not in key:
        yield f"vision_model.{key}", stored
        return
    shape = (stored.shape[0] // 3, *stored.shape[1:])
    for index, letter in enumerate("qkv"):
        name = key.replace("in_proj_", f"{letter}_proj.")
        yield f"vision_model.{name}", replace(stored, shape=shape, first_row=index * shape[0])
