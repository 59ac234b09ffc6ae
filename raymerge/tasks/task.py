"""A task as the engines see it: token ids, and the answer that each row expects."""

from dataclasses import dataclass, field

from raymerge.checkpoints.reading import Checkpoint
from raymerge.job_tasks import Split, TaskSpec
from raymerge.tasks.example import Example
from raymerge.tasks.marker import Marker


@dataclass(frozen=True)
class Task:
    spec: TaskSpec
    expert: Checkpoint | None
    head: Checkpoint | None
    examples: dict[Split, list[Example]]
    stop: tuple[str, ...]
    marker: Marker = field(default_factory=Marker)

    @property
    def name(self) -> str:
        return self.spec.name
