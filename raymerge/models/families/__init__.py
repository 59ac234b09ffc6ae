"""The kinds of model that can be merged. Each module named here defines a `FAMILY`."""

from importlib import import_module

from raymerge.models.checkpoint import Checkpoint
from raymerge.models.families.family import ModelFamily

#: The first that matches a model is its family.
FAMILIES = [
    "seq2seq",
    "decoder",
    "clip",
    "vision",
    "encoder",
]


def family_named(name: str) -> ModelFamily:
    family: ModelFamily = import_module(f"{__name__}.{name}").FAMILY
    return family


def family_of(base: Checkpoint, generates: bool) -> ModelFamily:
    families = (family for family in map(family_named, FAMILIES) if family.generates == generates)
    return next(family for family in families if family.matches(base.config))


def parameters_of(generator: Checkpoint) -> int:
    """Count a language model's parameters from its config, whatever its architecture."""
    return int(family_of(generator, True).skeleton(generator).num_parameters())
