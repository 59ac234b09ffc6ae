"""The interface of a model family, with the behaviour that most families share."""

import copy
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, ClassVar

import torch
import transformers
from transformers.pytorch_utils import Conv1D

from raymerge.config.values import Role
from raymerge.errors import RaymergeError
from raymerge.models.checkpoints.checkpoint import Checkpoint, text_config
from raymerge.models.layout.linear_map import DEFAULT_ROLES, LinearMap, is_linear
from raymerge.models.layout.routed_experts import unfuse_experts

_SUPPORTED = "docs/models.md lists the models that can be merged."


@dataclass(frozen=True)
class ModelFamily:
    """How to build one kind of model, and how to find its layers and linear maps."""

    generates: ClassVar[bool] = False
    sees_images: ClassVar[bool] = False
    is_seq2seq: ClassVar[bool] = False
    #: Whether its heads are made from the names of the classes, and not trained.
    is_zero_shot: ClassVar[bool] = False
    runs_on_vllm: ClassVar[bool] = False
    #: Whether the head is merged with the rest, so that no task brings its own.
    merges_head: ClassVar[bool] = False
    #: Whether any task's rows can be run through it.
    takes_rows: ClassVar[bool] = True
    #: The transformers classes that load an export, and a checkpoint with a trained head.
    loader: ClassVar[str] = "AutoModel"
    classifier: ClassVar[str] = "AutoModelForSequenceClassification"
    roles: ClassVar[Mapping[Role, str]] = DEFAULT_ROLES

    @property
    def name(self) -> str:
        return type(self).__module__.rpartition(".")[2]

    def matches(self, config: Any) -> bool:
        return True

    def suits(self, checkpoints: Sequence[Checkpoint]) -> bool:
        """Whether this family can merge all these checkpoints, given that it matches the first."""
        return True

    def can_build(self, base: Checkpoint) -> bool:
        config, auto_class = base.config, getattr(transformers, self.loader)
        is_remote = base.trusted and self.loader in getattr(config, "auto_map", {})
        is_known = is_remote or type(config) in auto_class._model_mapping
        return is_known and config.is_encoder_decoder == self.is_seq2seq

    def merged_config(self, checkpoint: Checkpoint) -> Any:
        """Return the config of the part of a checkpoint that is merged."""
        return text_config(checkpoint.config)

    def skeleton(self, base: Checkpoint, unties: bool = False) -> Any:
        """Build the model's modules, with no weights."""
        model = unfuse_experts(self.fused_skeleton(base))
        return _untied(model) if unties else model

    def fused_skeleton(self, base: Checkpoint) -> Any:
        """Build the modules as transformers runs them, with routed experts in their stacks."""
        with torch.device("meta"):
            return self._from_config(base)

    def text_prefixes(self, model: Any) -> dict[str, str]:
        """Map the key prefixes of a text-only checkpoint to those of the multimodal model."""
        return {}

    def load(self, base: Checkpoint, dtype: torch.dtype, unties: bool = False) -> Any:
        """Load a frozen model on the CPU."""
        model_class, config = self._class_and_config(base)
        model = model_class.from_pretrained(
            base.files,
            config=config,
            dtype=dtype,
            trust_remote_code=base.trusted,
            # Such as a table with new rows, or packed weights. The check has seen to the others.
            ignore_mismatched_sizes=True,
        )
        unfuse_experts(model)
        model.config.use_cache = False
        return (_untied(model) if unties else model).requires_grad_(False)

    def layers(self, model: Any, base: Checkpoint) -> list[str]:
        """Name the layers' modules in the order that they run."""
        measured, lists = set(self.measured_part(model).modules()), dict[str, int]()
        for name, module in model.named_modules():
            is_stack = isinstance(module, torch.nn.ModuleList) and module in measured
            # I-BERT's linear modules are of its own class.
            if is_stack and any(
                is_linear(x) or "Linear" in type(x).__name__ for x in module.modules()
            ):
                lists[name] = len(module)
        stacks: dict[str, int] = {}
        for name, length in lists.items():
            is_outermost = not any(name.startswith(f"{stack}.") for stack in stacks)
            if is_outermost and self._is_next_stack(base, length, len(stacks)):
                stacks[name] = length
        # Such as ALBERT's, whose layers share their weights.
        stacks = stacks or dict(islice(lists.items(), 1))
        if not stacks:
            raise RaymergeError(
                f"{base}: a {type(model).__name__} has no list of transformer layers. {_SUPPORTED}"
            )
        return [f"{stack}.{index}" for stack, count in stacks.items() for index in range(count)]

    def measured_part(self, model: Any) -> Any:
        """Return the modules that calibration rows run through, whose matrices can be solved."""
        return model.base_model

    def role_of(self, module_name: str) -> Role | None:
        """Return a linear module's role, such as `mlp_in`, or None if its name doesn't show one."""
        if "cross" in module_name:
            return None
        patterns = self.roles.items()
        return next((role for role, x in patterns if re.search(rf"\.({x})$", module_name)), None)

    def linear_map(self, name: str, module: torch.nn.Module, role: Role | None) -> LinearMap:
        shares_input = role in ("attention_in", "mlp_in")
        source = f"{name.rpartition('.')[0]}:{role}" if shares_input else f"{name}.weight"
        return LinearMap(source, role, isinstance(module, Conv1D))

    def backbone_prefix(self, model: Any) -> str:
        """Return what a checkpoint with a head puts before the backbone's tensor names."""
        return f"{model.base_model_prefix}."

    def exported_architecture(self, merged: str) -> str:
        return merged

    def unmerged_tensors(self, base: Checkpoint) -> Iterable[tuple[str, torch.Tensor]]:
        """Return the base's tensors that lie outside the merged part, for the export."""
        return ()

    def _is_next_stack(self, base: Checkpoint, length: int, found: int) -> bool:
        return not found and length == getattr(self.merged_config(base), "num_hidden_layers", None)

    def _from_config(self, base: Checkpoint) -> Any:
        model_class, config = self._class_and_config(base)
        return model_class.from_config(config, trust_remote_code=base.trusted)

    def _class_and_config(self, base: Checkpoint) -> tuple[Any, Any]:
        auto_class, config = getattr(transformers, self.loader), copy.deepcopy(base.config)
        if not self.can_build(base):
            raise RaymergeError(
                f"{base} is a {config.model_type} model. Use an encoder or a decoder for "
                "classification, or a language model for generation."
            )
        return auto_class, config


def _untied(model: Any) -> Any:
    # Not by the config, where T5's setting would untie its encoder's embeddings too.
    head = model.get_output_embeddings()
    head.weight = torch.nn.Parameter(head.weight.detach().clone())
    return model
