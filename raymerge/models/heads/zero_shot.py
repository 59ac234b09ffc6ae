"""CLIP's heads: the base's text embeddings of a task's class names."""

import copy
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import AutoModel
from transformers.modeling_outputs import ImageClassifierOutput

from raymerge.errors import RaymergeError
from raymerge.models.checkpoints.checkpoint import Checkpoint, load_tokenizer
from raymerge.storage.files import replacing

ZERO_SHOT = "CLIPZeroShotClassifier"
HEAD_TENSOR = "classifier.weight"


class ZeroShotClassifier(torch.nn.Module):
    def __init__(self, tower: Any, classes: torch.nn.Parameter, config: Any) -> None:
        super().__init__()
        self.base_model, self.classes, self.config = tower, classes, config

    def forward(self, pixel_values: torch.Tensor, **_: Any) -> ImageClassifierOutput:
        embedded = self.base_model(pixel_values=pixel_values).image_embeds
        logits: Any = torch.nn.functional.normalize(embedded, dim=-1) @ self.classes.T
        return ImageClassifierOutput(logits=logits)


class HeadMaker:
    def __init__(self, base: Checkpoint) -> None:
        self._base = base

    @torch.no_grad()
    def make(self, classes: Sequence[str], templates: Sequence[str], folder: Path) -> Checkpoint:
        """Build a zero-shot head. Each class's weight is the mean unit embedding of its prompts."""
        if not Checkpoint(folder).is_whole():
            rows = torch.stack([self._embed(name, templates) for name in classes])
            config = copy.deepcopy(self._base.config)
            config.architectures, config.id2label = [ZERO_SHOT], dict(enumerate(classes))
            config.label2id = {name: index for index, name in enumerate(classes)}
            config.save_pretrained(folder)
            with replacing(folder / "model.safetensors") as scratch:
                save_file({HEAD_TENSOR: rows * self._model.logit_scale.exp()}, scratch)
        return Checkpoint(folder)

    def _embed(self, name: str, templates: Sequence[str]) -> torch.Tensor:
        prompts = [template.replace("{}", name.replace("_", " ")) for template in templates]
        longest = self._model.config.text_config.max_position_embeddings
        inputs = self._tokenizer(
            prompts, padding=True, truncation=True, max_length=longest, return_tensors="pt"
        )
        pooled = self._model.text_model(inputs["input_ids"], inputs["attention_mask"]).pooler_output
        each = torch.nn.functional.normalize(self._model.text_projection(pooled), dim=-1)
        return torch.nn.functional.normalize(each.mean(dim=0), dim=0)

    @cached_property
    def _model(self) -> Any:
        model, loading = AutoModel.from_pretrained(
            self._base.folder, dtype=torch.float32, output_loading_info=True
        )
        if missing := sorted(loading["missing_keys"]):
            raise RaymergeError(f"{self._base} lacks {missing[0]}. Name a whole CLIP as `base`.")
        return model

    @cached_property
    def _tokenizer(self) -> Any:
        if not self._base.has_tokenizer():
            raise RaymergeError(f"{self._base} has no tokenizer. Save one beside it.")
        return load_tokenizer(self._base)
