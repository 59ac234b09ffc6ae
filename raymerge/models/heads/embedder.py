"""An embedding model's pooling and later modules, as a head on the merged backbone."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch.nn import functional

from raymerge.errors import RaymergeError
from raymerge.models.checkpoints.checkpoint import Checkpoint
from raymerge.models.heads.sentence_modules import (
    INPUT_SETTINGS,
    MODULES,
    PROMPT_SETTINGS,
    Module,
    is_embedder,
    mean_weights,
    merged_settings,
    modules_of,
)

_KNOWN = ("Transformer", "Pooling", "Dense", "Normalize")
_PROMPT_NAMES = {"query": ("query",), "document": ("document", "passage", "corpus")}


@dataclass(frozen=True)
class Embedder(Checkpoint):
    """The pooling and later modules of the merge of `sources`. Its `folder` is the base's."""

    sources: tuple[Checkpoint, ...] = ()

    @cached_property
    def modules(self) -> list[Module]:
        if not self.sources:
            # What sentence-transformers gives a folder that has none.
            modes = ["lasttoken" if self.generates else "mean"]
            return [Module("Pooling", "", {"modes": modes, "include_prompt": True})]
        modules = modules_of(self.sources[0])
        for module in modules:
            if module.kind not in _KNOWN or module.settings.get("use_residual"):
                raise RaymergeError(
                    f"{self.sources[0]} has a {module.kind} module, which no task can run. "
                    "Merge it with no task, by `method: bmm` or a plain merge."
                )
        return modules

    @cached_property
    def settings(self) -> dict[str, Any]:
        merged = merged_settings(self.sources)
        return merged[INPUT_SETTINGS] | merged[PROMPT_SETTINGS]

    @property
    def pools_prompt(self) -> bool:
        return all(module.settings.get("include_prompt", True) for module in self.modules)

    @property
    def content_files(self) -> list[Path]:
        names = (MODULES, PROMPT_SETTINGS, *(f"{x.folder}/*" for x in self.modules if x.folder))
        return [
            path for x in self.sources for name in names for path in sorted(x.folder.glob(name))
        ]

    def prompt(self, side: str | None) -> str:
        """Return the prompt put before a `query`, a `document` or, given None, any other text."""
        prompts = self.settings.get("prompts") or {}
        names = _PROMPT_NAMES[side] if side else (self.settings.get("default_prompt_name"),)
        return next(filter(None, map(prompts.get, names)), "")

    def as_head_of(self, model: object) -> Checkpoint:
        if isinstance(model, Checkpoint) and is_embedder(model):
            return replace(self, sources=(model,))
        return self


class SentenceEncoder(torch.nn.Module):
    def __init__(self, backbone: Any, head: Embedder) -> None:
        super().__init__()
        self.backbone, self.config = backbone, backbone.config
        self._modes = next(x.settings["modes"] for x in head.modules if x.kind == "Pooling")
        self._steps: list[Callable[[torch.Tensor], torch.Tensor]] = []
        for module in head.modules:
            if module.kind == "Normalize":
                self._steps.append(functional.normalize)
            elif module.kind == "Dense":
                held = mean_weights(head.sources, module.folder).items()
                weights = {k.rpartition(".")[2]: x.float().to(backbone.device) for k, x in held}
                name = module.settings.get("activation_function", "Tanh").rpartition(".")[2]
                self._steps += [partial(functional.linear, **weights), getattr(torch.nn, name)()]

    @property
    def base_model(self) -> Any:
        return self.backbone.base_model

    def forward(self, pooled: torch.Tensor | None = None, **inputs: Any) -> SimpleNamespace:
        """Return the embeddings as `logits`. `pooled` masks the tokens to pool, by default all."""
        hidden = self.base_model(**inputs).last_hidden_state.float()
        mask = (inputs["attention_mask"] if pooled is None else pooled)[:, :, None]
        with torch.autocast(hidden.device.type, enabled=False):
            vectors = torch.cat([_pooled(hidden, mask, mode) for mode in self._modes], dim=1)
            for step in self._steps:
                vectors = step(vectors)
        return SimpleNamespace(logits=vectors)


def _pooled(hidden: torch.Tensor, mask: torch.Tensor, mode: str) -> torch.Tensor:
    if mode == "max":
        return hidden.masked_fill(mask == 0, -torch.inf).amax(dim=1)
    counted = mask.cumsum(dim=1)
    weights = {
        "cls": mask * (counted == 1),
        "lasttoken": mask * (counted == counted[:, -1:]),
        "weightedmean": mask * torch.ones_like(mask).cumsum(dim=1),
    }.get(mode, mask)
    total = weights.sum(dim=1).clamp(min=1)
    return (hidden * weights).sum(dim=1) / (
        total.sqrt() if mode == "mean_sqrt_len_tokens" else total
    )
