"""The kinds of model that can be merged. Each module named here defines a `FAMILY`."""

from collections.abc import Sequence
from importlib import import_module

from raymerge.models.checkpoint import Checkpoint
from raymerge.models.families.family import ModelFamily

#: The first that matches a model is its family.
FAMILIES = [
    "seq2seq",
    "multimodal",
    "decoder",
    "clip",
    "vision",
    "masked_lm",
    "encoder",
]


def family_named(name: str) -> ModelFamily:
    family: ModelFamily = import_module(f"{__name__}.{name}").FAMILY
    return family


def family_of(base: Checkpoint, generates: bool, others: Sequence[Checkpoint] = ()) -> ModelFamily:
    families = (family for family in map(family_named, FAMILIES) if family.generates == generates)
    return next(x for x in families if x.matches(base.config) and x.suits([base, *others]))


def parameters_of(generator: Checkpoint) -> int:
    """Count a language model's parameters from its config, whatever its architecture."""
    return int(family_of(generator, True).skeleton(generator).num_parameters())
