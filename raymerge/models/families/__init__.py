"""The kinds of model that can be merged. Each module named here defines a `FAMILY`."""

from collections.abc import Sequence
from importlib import import_module

from raymerge.models.checkpoints.checkpoint import Checkpoint
from raymerge.models.families.family import ModelFamily
from raymerge.models.families.other import FAMILY as OTHER

#: The first that matches a model is its family.
FAMILIES = [
    "seq2seq",
    "multimodal",
    "decoder",
    "clip",
    "vision",
    "scorer",
    "masked_lm",
    "encoder",
]


def family_named(name: str) -> ModelFamily:
    family: ModelFamily = import_module(f"{__name__}.{name}").FAMILY
    return family


def family_of(
    base: Checkpoint, generates: bool, others: Sequence[Checkpoint] = (), shares_head: bool = False
) -> ModelFamily:
    """Find the family for merging `others` into `base`. `shares_head` lets a head be merged too."""
    families = (x for x in map(family_named, FAMILIES) if shares_head or not x.merges_head)
    fitting = (x for x in families if x.generates == generates and x.matches(base.config))
    usual = next(family for family in fitting if family.suits([base, *others]))
    return OTHER if OTHER.replaces(usual, [base, *others]) else usual


def parameters_of(generator: Checkpoint) -> int:
    """Count a language model's parameters from its config, whatever its architecture."""
    return int(family_of(generator, True).skeleton(generator).num_parameters())
