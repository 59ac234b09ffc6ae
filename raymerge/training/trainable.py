"""A live model that gradients pass through, under the head of each teacher."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from raymerge.models.checkpoints.checkpoint import Checkpoint
from raymerge.models.device import DeviceSettings
from raymerge.models.layout.layers import Layout
from raymerge.models.resident import LiveModel
from raymerge.tasks.batches import inputs_for, parted
from raymerge.tasks.example import Tokens


@dataclass(frozen=True)
class TrainingExample:
    """A row, with its answer if it is for a generator."""

    tokens: Tokens
    #: How many of the last positions predict: an answer's tokens and its end, a class, or all.
    target_count: int = 1


def student_dtype(layout: Layout, settings: DeviceSettings, trains: bool) -> torch.dtype:
    # float16 would flush small gradients to zero, and bfloat16 would lose small updates.
    is_half = settings.on_gpu and layout.dtype == torch.bfloat16 and not trains
    return torch.bfloat16 if is_half and settings.mixes_precision else torch.float32


class TrainableModel:
    def __init__(
        self,
        live: LiveModel,
        settings: DeviceSettings,
        batch_share: float = 1,
        is_in_lockstep: bool = False,
    ) -> None:
        self._live, self._layout, self._settings = live, live.layout, settings
        self.device, self.weight = settings.device, live.weight
        self.token_budget = int(batch_share * settings.training_tokens)
        #: Whether a group's members exchange tensors in each pass, and so must make as many.
        self.is_in_lockstep = is_in_lockstep
        self.backbone = self._live.backbone
        self.load, self.load_checkpoint = self._live.load, self._live.load_checkpoint

    def modules(self, head: Checkpoint) -> dict[str, torch.nn.Module]:
        """Return the backbone's modules by name, as this head runs them."""
        model = self._live.with_head(head)
        return dict((model if self._layout.is_whole else model.base_model).named_modules())

    def linear_modules(self, head: Checkpoint) -> dict[str, torch.nn.Module]:
        """Return the linear modules by weight name. A classifier may lack one, such as a pooler."""
        modules = self.modules(head)
        owners = {
            name: name.removesuffix(".weight")
            for layer in self._layout.layers
            for name in layer.matrices
        }
        return {name: modules[owner] for name, owner in owners.items() if owner in modules}

    def logits(self, head: Checkpoint, examples: Sequence[TrainingExample]) -> torch.Tensor:
        """Return one row of logits for each prediction, in the examples' order.

        A generator's may be of half size, since they are the largest tensor of its pass.
        """
        model = self._live.with_head(head)
        rows, read = [example.tokens for example in examples], "input_ids"
        if self._layout.family.is_seq2seq:
            rows = [
                parted(example.tokens[read], example.target_count - 1, model.config)
                for example in examples
            ]
            read = "decoder_input_ids"
        inputs: dict[str, Any] = inputs_for(model, rows, self.device)
        if self._layout.generates or getattr(model.config, "use_cache", False):
            # Nothing would read it, and a layer that is run again would add to it again.
            inputs["use_cache"] = False
        with self.arithmetic(torch.is_grad_enabled()):
            if not self._layout.generates:
                classes: torch.Tensor = model(**inputs).logits
                is_by_token = classes.dim() == 3
                return (classes[inputs["attention_mask"] == 1] if is_by_token else classes).float()
            predicts = torch.zeros_like(inputs[read], dtype=torch.bool)
            for row, example in enumerate(examples):
                length = len(rows[row][read])
                predicts[row, length - example.target_count : length] = True
            # Chosen before the output head, since logits for a prompt's tokens would go unused.
            output = model.get_output_embeddings()
            with output.register_forward_pre_hook(lambda _, given: given[0][predicts][None]):
                tokens: torch.Tensor = model(**inputs).logits[0]
            return tokens

    @contextmanager
    def arithmetic(self, has_backward: bool = True) -> Iterator[None]:
        is_mixed = self._settings.mixes_precision
        # On a CPU, the fused attention kernel's backward pass is slow in bfloat16.
        is_plain = is_mixed and has_backward and not self._settings.on_gpu
        with (
            torch.autocast(self.device.type, torch.bfloat16, enabled=is_mixed),
            sdpa_kernel(SDPBackend.MATH) if is_plain else nullcontext(),
        ):
            yield
