"""Reading a job's tasks and calibration files, each by its kind."""

from dataclasses import dataclass, replace

from raymerge.config.job_file import KeyPath
from raymerge.config.tasks import TaskSpec
from raymerge.config.values import DataSource
from raymerge.models.checkpoint import Checkpoint
from raymerge.tasks.example import Example, Tokens
from raymerge.tasks.kinds import default_kind, kind_named, kind_of
from raymerge.tasks.kinds.kind import TaskKind, TaskSources
from raymerge.tasks.task import Task


@dataclass(frozen=True)
class CalibrationFile:
    #: None for an lm-eval task's own rows.
    path: DataSource | None
    place: KeyPath
    teacher: Checkpoint
    #: None if the file is an expert's own.
    spec: TaskSpec | None


@dataclass(frozen=True)
class TaskReader:
    sources: TaskSources

    def task(self, index: int, expert: Checkpoint | None) -> Task:
        task = kind_of(self.sources.file.job.tasks[index]).load(self.sources, index, expert)
        return replace(
            task, examples={split: rows for split, rows in task.examples.items() if rows}
        )

    def gram_rows(self, file: CalibrationFile, limit: int) -> list[Tokens]:
        return self.kind(file).gram_rows(self.sources, file.path, file.spec, limit)

    def calibration_examples(self, file: CalibrationFile, limit: int) -> list[Example]:
        return self.kind(file).calibration_examples(self.sources, file.path, file.spec, limit)

    def kind(self, file: CalibrationFile) -> TaskKind:
        if file.spec:
            return kind_of(file.spec)
        return kind_named(default_kind(self.sources.layout.family, file.teacher))
