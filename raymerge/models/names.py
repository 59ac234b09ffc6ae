"""Finding a model's tensor among a checkpoint's keys, however those are spelt."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from transformers.core_model_loading import revert_weight_conversion

from raymerge.models.routed_experts import RoutedExperts, StackPart
from raymerge.models.weight_files import StoredTensor


@dataclass(frozen=True)
class Names:
    #: What a model with a head puts before the names of its backbone.
    prefix: str
    #: A tensor that every checkpoint has, whose key shows what a trainer put before the others.
    probe: str
    #: Where transformers saves a tensor under another name than it has in the live model.
    saved_as: dict[str, str] = field(default_factory=dict)
    #: The embeddings that stand for an output head, in a checkpoint that ties the two.
    tied_to: dict[str, str] = field(default_factory=dict)
    #: The matrices that are saved in a stack, under one name.
    stacked: dict[str, StackPart] = field(default_factory=dict)

    def saved(self, name: str) -> str:
        return self.saved_as.get(name, name)

    def own_part(self, name: str, stored: StoredTensor) -> StoredTensor:
        """Return what is this tensor's, of what is stored under its key."""
        if not (part := self.stacked.get(name)) or stored.shape[:1] != (part.length,):
            return stored
        shape = stored.shape[1:][:: -1 if part.transposed else 1]
        return replace(stored, shape=shape, index=part.number, transposed=part.transposed)

    def as_saved(
        self, weights: Iterable[tuple[str, torch.Tensor]]
    ) -> Iterator[tuple[str, torch.Tensor]]:
        """Yield tensors by their keys, and each stack once all its matrices have come."""
        waiting: dict[str, dict[int, torch.Tensor]] = {}
        for name, tensor in weights:
            key = self.saved(name)
            if not (part := self.stacked.get(name)):
                yield key, tensor
                continue
            waiting.setdefault(key, {})[part.number] = tensor.T if part.transposed else tensor
            if len(waiting[key]) == part.length:
                yield key, torch.stack([x for _, x in sorted(waiting.pop(key).items())])
        assert not waiting, "A stack is given whole, or not at all."

    def find(self, keys: Collection[str], name: str) -> str | None:
        spellings = self._spellings(name)
        direct = (lead + spelling for spelling in spellings for lead in ("", self.prefix))
        if found := next((key for key in direct if key in keys), None):
            return found
        wrapped = (lead + spelling for lead in self._wrappers(keys) for spelling in spellings)
        return next((key for key in wrapped if key in keys), None)

    def _spellings(self, name: str) -> list[str]:
        whole = [self.saved(name), name]
        return list(
            dict.fromkeys(whole + [spelling.removeprefix(self.prefix) for spelling in whole])
        )

    def _wrappers(self, keys: Collection[str]) -> Iterator[str]:
        """Yield a trainer's key prefixes, such as `module.bert.`, if the file has one model."""
        # CLIP's text tower has the same names inside as its vision tower.
        keys = [key for key in keys if "text_model." not in key]
        for probe in self._spellings(self.probe):
            if leads := [key.removesuffix(probe) for key in keys if key.endswith(f".{probe}")]:
                parts = leads[0].split(".")[:-1] if len(leads) == 1 else []
                yield from (".".join([*parts[:end], ""]) for end in range(len(parts), 0, -1))
                return


def named_weights(model: Any) -> list[tuple[str, Any]]:
    """List each weight once, and a tied one by the name that it has in the backbone."""
    inner = set(model.base_model.parameters())
    every = model.named_parameters(remove_duplicate=False)
    prefix = f"{model.base_model_prefix}."
    own = {x: name for name, x in reversed(list(every)) if x in inner and name.startswith(prefix)}
    return [(own.get(weight, name), weight) for name, weight in model.named_parameters()]


def saved_names(model: Any) -> dict[str, str]:
    """Map live names to saved ones, less any tensors that are split or fused on saving."""
    tensors = {name: tensor.detach() for name, tensor in model.state_dict().items()}
    names = {id(tensor): name for name, tensor in tensors.items()}
    saved = revert_weight_conversion(model, tensors)
    pairs = ((names.get(id(tensor)), key) for key, tensor in saved.items())
    routed = {
        f"{path}.{name}": key
        for path, module in model.named_modules()
        if isinstance(module, RoutedExperts)
        for name, key in module.saved_as.items()
    }
    return {name: key for name, key in (*pairs, *routed.items()) if name and name != key}


def stacked_names(model: Any) -> dict[str, StackPart]:
    return {
        f"{path}.{name}": part
        for path, module in model.named_modules()
        if isinstance(module, RoutedExperts)
        for name, part in module.parts.items()
    }


def modern_name(key: str) -> str:
    return key.replace("LayerNorm.gamma", "LayerNorm.weight").replace(
        "LayerNorm.beta", "LayerNorm.bias"
    )
