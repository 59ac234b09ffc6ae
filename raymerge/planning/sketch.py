"""A plan from the job and its checkpoints' configs alone, for counting memory. It can't be run."""

from dataclasses import dataclass
from typing import Any

from raymerge.checkpoints.layout import Layout
from raymerge.checkpoints.reading import Checkpoint
from raymerge.checkpoints.walking import layout_from_config
from raymerge.job_file import JobFile
from raymerge.job_tasks import SPLITS, TaskSpec
from raymerge.job_values import DataSource
from raymerge.marking.refusal import Refusal
from raymerge.plan import Plan
from raymerge.planning.planner import Begun, Planner, Purpose
from raymerge.planning.task_planner import TaskPlanner
from raymerge.tasks.example import Example, Tokens
from raymerge.tasks.marker import Marker
from raymerge.tasks.separation import Separation
from raymerge.tasks.task import Task

#: What is taken for granted of rows that aren't read.
PROMPT_TOKENS, ANSWER_TOKENS, TEXT_TOKENS, IMAGE_SIDE, ROWS = 512, 128, 64, 384, 1000


def sketch_plan(file: JobFile, purpose: Purpose) -> Plan:
    return _Sketcher(file, purpose, Begun()).plan()


class _Sketcher(Planner):
    _reads_weights = False

    def _layout(self, base: Checkpoint, others: list[Checkpoint]) -> Layout:
        return layout_from_config(base, self._generates(), others)

    def _check_checkpoints(self, *_: Any) -> None:
        """Only their configs are here."""

    def _check_heads(self, *_: Any) -> None:
        """They are among the weights."""

    def _reader(self, base: Checkpoint, layout: Layout, source: Checkpoint | None) -> TaskPlanner:
        return _UsualRows(self.file, base, layout, base, self._find, Separation(self.notices))


@dataclass
class _UsualRows(TaskPlanner):
    def task(self, index: int, expert: Checkpoint | None) -> Task:
        job, spec, marker = self.file.job, self.file.job.tasks[index], Marker()
        if judge := spec.scorer.judge:
            model = self.find(judge.checkpoint, judge.revision, "tasks", index, "scorer", "judge")
            marker = Refusal(model, judge, spec.scorer.name == "refusal")
        examples = {
            split: self.lesson_rows(None, spec, getattr(job.rows, split) or ROWS)
            for split in SPLITS
            if spec.has_rows(split)
        }
        return Task(spec, expert, None, examples, (), marker)

    def calibration(
        self, path: DataSource | None, spec: TaskSpec | None, limit: int
    ) -> list[Tokens]:
        return [row.tokens for row in self.lesson_rows(path, spec, limit)]

    def lesson_rows(
        self, path: DataSource | None, spec: TaskSpec | None, limit: int
    ) -> list[Example]:
        generates = self.layout.generates
        length = min(PROMPT_TOKENS if generates else TEXT_TOKENS, self.base.positions)
        if self.layout.sees_images:
            config = self.base.merged_config
            length = 1 + (min(config.image_size, IMAGE_SIDE) // config.patch_size) ** 2
        answer = "four" * ANSWER_TOKENS if generates else 0
        return [Example({"input_ids": [0] * length}, answer)] * limit
