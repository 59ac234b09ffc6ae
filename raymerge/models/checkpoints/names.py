"""Finding a model's tensor among a checkpoint's keys, however those are spelt."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from raymerge.models.checkpoints.conversions import Conversions
from raymerge.models.checkpoints.sources import Keyed, Source, Waiting


@dataclass(frozen=True)
class Names:
    #: A tensor that every checkpoint has, whose key shows what a trainer put before the others.
    probe: str
    conversions: Conversions = field(compare=False)
    #: The embeddings that stand for an output head, in a checkpoint that ties the two.
    tied_to: dict[str, str] = field(default_factory=dict)

    @property
    def prefix(self) -> str:
        """The prefix, such as `bert.`, that a model with a head puts on its backbone's names."""
        return self.conversions.prefix

    def source_in(self, sources: Mapping[str, Source], name: str) -> Source | None:
        """Look a tensor up in `sources`, under any spelling of its name."""
        return sources[key] if (key := self.find(sources, name)) else None

    def usual(self, name: str) -> Source:
        """Return where a standard release of this architecture stores a tensor."""
        return self.conversions.usual[self.find(self.conversions.usual, name) or name]

    def saved(self, name: str) -> str:
        """Return a tensor's key in a standard release, or that of the fused tensor holding it."""
        entries = self.usual(name).entries
        return entries[0].key if len(entries) == 1 else name

    def as_saved(
        self,
        weights: Iterable[tuple[str, torch.Tensor]],
        source_of: Callable[[str], Source | None] = lambda _: None,
    ) -> Keyed:
        """Yield tensors as they are saved: as `source_of` says, or as in a standard release."""
        waiting: Waiting = {}
        for name, tensor in weights:
            yield from (source_of(name) or self.usual(name)).written(tensor, waiting)
        assert not waiting, "What is stored as one tensor is given whole, or not at all."

    def find(self, keys: Collection[str], name: str) -> str | None:
        spellings = self._spellings(name)
        direct = (lead + spelling for spelling in spellings for lead in ("", self.prefix))
        if found := next((key for key in direct if key in keys), None):
            return found
        wrapped = (lead + spelling for lead in self._wrappers(keys) for spelling in spellings)
        return next((key for key in wrapped if key in keys), None)

    def _spellings(self, name: str) -> list[str]:
        return list(dict.fromkeys([name, name.removeprefix(self.prefix)]))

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


def modern_name(key: str) -> str:
    return key.replace("LayerNorm.gamma", "LayerNorm.weight").replace(
        "LayerNorm.beta", "LayerNorm.bias"
    )
