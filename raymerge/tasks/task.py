"""A task as the engines see it: token ids, and the answer that each row expects."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from raymerge.config.tasks import Sampling, Split, TaskSpec
from raymerge.models.checkpoints.checkpoint import Checkpoint
from raymerge.tasks.example import Example, Limits
from raymerge.tasks.kinds import kind_of
from raymerge.tasks.metrics.metric import Metric
from raymerge.tasks.outputs import Outputs
from raymerge.tasks.scorers.scorer import Scorer

if TYPE_CHECKING:
    from raymerge.tasks.kinds.kind import TaskKind


@dataclass(frozen=True)
class Task:
    spec: TaskSpec
    expert: Checkpoint | None
    head: Checkpoint | None
    examples: dict[Split, list[Example]]
    stop: tuple[str, ...]
    scorer: Scorer = field(default_factory=Scorer)
    limits: Limits = field(default_factory=Limits)
    #: How many more rows each split has, where `examples` are only a sample.
    unread: Mapping[Split, int] = field(default_factory=dict)
    #: If it scores agreement on held-out calibration rows, the task or the expert that they are of.
    stands_for: str | None = None

    def row_count(self, split: Split) -> int:
        return len(self.examples.get(split, ())) + self.unread.get(split, 0)

    @property
    def name(self) -> str:
        return self.spec.name

    @property
    def kind(self) -> "TaskKind":
        return kind_of(self.spec)

    @property
    def metric(self) -> Metric:
        return Metric() if self.stands_for else self.kind.metric(self.spec)

    @property
    def outputs(self) -> Outputs:
        return self.kind.outputs

    @property
    def max_new_tokens(self) -> int:
        return self.spec.max_new_tokens

    @property
    def sampling(self) -> Sampling | None:
        return self.spec.sampling


def task_shares(tasks: Sequence[TaskSpec]) -> dict[str, float]:
    """Return each task's share of their mean, weighted within groups and then across them.

    A named group counts once. A task with no group stands alone, with its own weight.
    """
    group_weights: dict[str | None, float] = defaultdict(float)
    for task in tasks:
        group_weights[task.group] += task.weight
    raw = {
        task.name: task.weight / (group_weights[task.group] if task.group else 1) for task in tasks
    }
    total = sum(raw.values())
    return {name: weight / total for name, weight in raw.items()}
