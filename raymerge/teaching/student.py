"""A live model that gradients pass through, under the head of each lesson."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from raymerge.checkpoints.heads import attach_head
from raymerge.checkpoints.layout import Layout
from raymerge.checkpoints.reading import Checkpoint
from raymerge.engines.protocol import EngineSettings
from raymerge.tasks.batches import inputs_for, parted
from raymerge.tasks.example import Tokens


@dataclass(frozen=True)
class Drill:
    """A row, with its answer if it is for a generator."""

    tokens: Tokens
    #: How many of the last positions predict: the answer's tokens and its end, or a class.
    predictions: int = 1


class Student:
    def __init__(
        self, source: Checkpoint, layout: Layout, settings: EngineSettings, trains: bool = False
    ) -> None:
        self._layout, self._settings = layout, settings
        self.device = settings.device
        self.token_budget = settings.training_tokens
        # float16 would flush small gradients to zero, and bfloat16 would lose small updates.
        is_half = settings.on_gpu and layout.dtype == torch.bfloat16 and not trains
        dtype = torch.bfloat16 if is_half and settings.is_reduced else torch.float32
        self.backbone = layout.load(source, dtype).to(self.device)
        self._classifiers: dict[Checkpoint, Any] = {}

    @torch.no_grad()
    def load(self, weights: Iterable[tuple[str, torch.Tensor]]) -> None:
        for name, tensor in weights:
            self.backbone.get_parameter(name).copy_(tensor)

    def model(self, head: Checkpoint) -> Any:
        """The backbone, under `head` if it classifies."""
        if self._layout.generates:
            return self.backbone
        if head not in self._classifiers:
            self._classifiers[head] = attach_head(self.backbone, head, self._layout)
        return self._classifiers[head]

    def linear_modules(self, head: Checkpoint) -> dict[str, torch.nn.Module]:
        """By weight name. A classifier may do without one of the backbone's, such as a pooler."""
        model = self.model(head)
        modules = dict((model if self._layout.generates else model.base_model).named_modules())
        owners = {
            name: name.removesuffix(".weight")
            for layer in self._layout.layers
            for name in layer.matrices
        }
        return {name: modules[owner] for name, owner in owners.items() if owner in modules}

    def logits(self, head: Checkpoint, drills: Sequence[Drill]) -> torch.Tensor:
        """One row for each prediction, in the drills' order."""
        model = self.model(head)
        rows, read = [drill.tokens for drill in drills], "input_ids"
        if self._layout.family == "seq2seq":
            rows = [parted(own.tokens[read], own.predictions - 1, model.config) for own in drills]
            read = "decoder_input_ids"
        inputs = inputs_for(model, rows, self.device)
        with self._arithmetic():
            if not self._layout.generates:
                classes: torch.Tensor = model(**inputs).logits
                return classes.float()
            predicts = torch.zeros_like(inputs[read], dtype=torch.bool)
            for row, drill in enumerate(drills):
                length = len(rows[row][read])
                predicts[row, length - drill.predictions : length] = True
            # Chosen before the output head, since logits for a prompt's tokens would go unused.
            output = model.get_output_embeddings()
            with output.register_forward_pre_hook(lambda _, given: given[0][predicts][None]):
                tokens: torch.Tensor = model(**inputs).logits[0]
            return tokens.float()

    @contextmanager
    def _arithmetic(self) -> Iterator[None]:
        is_mixed = self._settings.is_reduced
        # On a CPU, the fused attention kernel's backward pass is slow in bfloat16.
        is_plain = is_mixed and torch.is_grad_enabled() and not self._settings.on_gpu
        with (
            torch.autocast(self.device.type, torch.bfloat16, enabled=is_mixed),
            sdpa_kernel(SDPBackend.MATH) if is_plain else nullcontext(),
        ):
            yield
