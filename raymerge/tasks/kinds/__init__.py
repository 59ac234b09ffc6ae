"""Task kinds. Each entry of the job's `KINDS` has a module here that defines a `KIND`."""

from importlib import import_module
from typing import TYPE_CHECKING

from raymerge.config.tasks import KINDS, TaskSpec
from raymerge.models.checkpoints.checkpoint import Checkpoint
from raymerge.models.families.family import ModelFamily

if TYPE_CHECKING:
    from raymerge.tasks.kinds.kind import TaskKind


def kind_named(name: str) -> "TaskKind":
    kind: TaskKind = import_module(f"{__name__}.{name.replace('-', '_')}").KIND
    return kind


def kind_of(spec: TaskSpec) -> "TaskKind":
    return kind_named(spec.kind)


def default_kind(family: ModelFamily, head: Checkpoint) -> str:
    """Name the kind that suits a checkpoint which has no task to say."""
    kinds = {name: kind for name in KINDS if (kind := kind_named(name)).suits_family(family)}
    return next((name for name in kinds if kinds[name].suits_head(head)), next(iter(kinds)))
