"""Finding a model's tensor among a checkpoint's keys, however those are spelt."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

from transformers.core_model_loading import revert_weight_conversion

from raymerge.models.routed_experts import RoutedExperts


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

    def saved(self, name: str) -> str:
        return self.saved_as.get(name, name)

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


def modern_name(key: str) -> str:
    return key.replace("LayerNorm.gamma", "LayerNorm.weight").replace(
        "LayerNorm.beta", "LayerNorm.bias"
    )
