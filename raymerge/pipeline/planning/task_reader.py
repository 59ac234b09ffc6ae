"""Reading a job's tasks and calibration files, each by its kind."""

import hashlib
from dataclasses import dataclass, field, replace

import torch

from raymerge.config.job_file import KeyPath
from raymerge.config.tasks import TaskSpec
from raymerge.config.values import DataSource
from raymerge.models.checkpoints.checkpoint import Checkpoint
from raymerge.storage.store.artifacts import digest
from raymerge.tasks.data.pixels import pixel_values
from raymerge.tasks.data.splitting import sample
from raymerge.tasks.example import Example, Tokens
from raymerge.tasks.kinds import default_kind, kind_named, kind_of
from raymerge.tasks.kinds.kind import TaskKind, TaskSources
from raymerge.tasks.task import Task

# A fixed number, so that the same rows are held out whatever a budget allows.
_ROWS_TO_HOLD_OUT_FROM = 320
# So that a very small sample isn't all held out by chance.
_SPARE_ROWS = 16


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
    #: By a file's place in the job, the greatest key of a row that is held out of it.
    _cuts: dict[KeyPath, str] = field(default_factory=dict)
    _held: set[str] = field(default_factory=set)

    def task(self, index: int, expert: Checkpoint | None) -> Task:
        task = kind_of(self.sources.file.job.tasks[index]).load(self.sources, index, expert)
        return replace(
            task, examples={split: rows for split, rows in task.examples.items() if rows}
        )

    def gram_rows(self, file: CalibrationFile, limit: int) -> list[Tokens]:
        count = self._rows_to_read(file, limit)
        rows = self.kind(file).gram_rows(self.sources, file.path, file.spec, count)
        if not self._held:
            return rows
        pairs = zip(rows, self._read(file, count), strict=True)
        return sample([row for row, example in pairs if self._calibrates(file, example)], limit)

    def calibration_examples(self, file: CalibrationFile, limit: int) -> list[Example]:
        rows = self._read(file, self._rows_to_read(file, limit))
        return sample([x for x in rows if self._calibrates(file, x)], limit) if self._held else rows

    def hold_out(self, file: CalibrationFile, share: float) -> list[Example]:
        """Return a share of the file's rows, which from now on calibrate nothing."""
        notices = self.sources.separation.notices
        heard = len(notices)
        rows = {_key(row): row for row in self._read(file, _ROWS_TO_HOLD_OUT_FROM)}
        # They count the rows of this sample, and come again with the rows that calibrate.
        del notices[heard:]
        if held := sorted(rows)[: min(max(round(share * len(rows)), 1), len(rows) - 1)]:
            self._cuts[file.place] = held[-1]
            self._held.update(held)
        return [replace(rows[key], answer=None) for key in held]

    def kind(self, file: CalibrationFile) -> TaskKind:
        if file.spec:
            return kind_of(file.spec)
        return kind_named(default_kind(self.sources.layout.family, file.teacher))

    def _read(self, file: CalibrationFile, limit: int) -> list[Example]:
        return self.kind(file).calibration_examples(self.sources, file.path, file.spec, limit)

    def _rows_to_read(self, file: CalibrationFile, limit: int) -> int:
        return 2 * limit + _SPARE_ROWS if file.place in self._cuts else limit

    def _calibrates(self, file: CalibrationFile, row: Example) -> bool:
        return (key := _key(row)) > self._cuts.get(file.place, "") and key not in self._held


def _key(row: Example) -> str:
    """Hash a row's input, and an image by its pixels, since its name depends on the other rows."""
    if "picture" not in row.tokens:
        return digest(row.tokens)
    pixels = pixel_values([row.tokens["picture"]], torch.device("cpu"))
    return hashlib.sha256(pixels.numpy().tobytes()).hexdigest()
