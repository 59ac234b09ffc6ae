"""The check of a job's tasks: their heads, their scorers and their rows."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from raymerge.checkpoints.heads import head_tensors, is_classifier
from raymerge.checkpoints.layout import Layout
from raymerge.checkpoints.reading import Checkpoint
from raymerge.engines.judge import JudgePrompts
from raymerge.errors import RaymergeError
from raymerge.generation_rows import GenerationRows
from raymerge.job_file import JobFile
from raymerge.job_tasks import SPLITS, Split, TaskSpec
from raymerge.tasks.encoding import Encoder
from raymerge.tasks.example import Example, Tokens
from raymerge.tasks.marker import Judging
from raymerge.tasks.task import Task


@dataclass
class TaskPlanner:
    file: JobFile
    base: Checkpoint
    layout: Layout
    tokenizer: Any
    #: Gives the checkpoint of a name and a revision, or blames the place that follows them.
    find: Callable[..., Checkpoint]
    notices: list[str]
    _generation: dict[str, GenerationRows] = field(default_factory=dict)

    def task(self, index: int, expert: Checkpoint | None) -> Task:
        if self.layout.generates:
            return self._generation_task(index, expert)
        job, spec = self.file.job, self.file.job.tasks[index]
        if expert is None and not is_classifier(self.base):
            message = "a classification task takes its head from an `expert`. Name one."
            raise self.file.error(("tasks", index), message)
        head = expert or self.base
        with self.file.blaming("tasks", index, "expert"):
            head_tensors(head, self.layout)
        examples: dict[Split, list[Example]] = {}
        for split in filter(spec.has_rows, SPLITS):
            path, limit = getattr(spec, split), getattr(job.rows, split)
            with self.file.blaming("tasks", index, split):
                if self._is_labelled(split):
                    examples[split] = self._encoder.examples(path, spec, head, limit)
                else:
                    examples[split] = self._encoder.unlabelled(path, spec, limit)
        return Task(
            spec, expert, head, examples, ("\n",) if spec.stop is None else tuple(spec.stop)
        )

    def calibration(self, path: Path | None, spec: TaskSpec | None, limit: int) -> list[Tokens]:
        """`spec` is None for an expert's own file, and `path` for an lm-eval task's own rows."""
        if self.layout.generates:
            return self._rows_of(spec).calibration(path, limit)
        return [row.tokens for row in self.lesson_rows(path, spec, limit)]

    def lesson_rows(self, path: Path | None, spec: TaskSpec | None, limit: int) -> list[Example]:
        if self.layout.generates:
            return self._rows_of(spec).lesson_rows(path, limit)
        assert path, "Only a generation task has calibration rows without a file."
        plain = TaskSpec(name="any", kind="text-classification")
        return self._encoder.unlabelled(path, spec or plain, limit)

    @property
    def _encoder(self) -> Encoder:
        # An encoder's config (RoBERTa's) overstates its context. A generator's is to be trusted,
        # where its tokenizer often understates it.
        context = min(self.base.positions, self.tokenizer.model_max_length)
        return Encoder(self.tokenizer, context, self.notices)

    def _is_labelled(self, split: Split) -> bool:
        return split == "test" or self.file.job.objective.labels

    def _rows_of(self, spec: TaskSpec | None) -> GenerationRows:
        if spec:
            return self._generation[spec.name]
        chats = any(task.chat for task in self.file.job.tasks)
        plain = TaskSpec(name="calibration", kind="generation", chat=chats)
        return GenerationRows(plain, self.tokenizer, self.base.positions, self.notices)

    def _generation_task(self, index: int, expert: Checkpoint | None) -> Task:
        job, spec, place = self.file.job, self.file.job.tasks[index], ("tasks", index)
        if spec.scorer.name == "code" and not job.run_code:
            raise self.file.error(
                (*place, "scorer"),
                "this runs the code that models write. Read what its sandbox contains, in "
                "docs/llm-tasks.md, and then set `run_code: true`.",
            )
        judge = None
        if source := spec.scorer.judge:
            judge = self.find(source.checkpoint, source.revision, *place, "scorer", "judge")
        with self.file.blaming(*place):
            rows = GenerationRows(spec, self.tokenizer, self.base.positions, self.notices, judge)
        self._generation[spec.name] = rows
        examples: dict[Split, list[Example]] = {}
        for split in filter(spec.has_rows, SPLITS):
            with self.file.blaming(*place, "lm_eval" if spec.lm_eval else split):
                limit = getattr(job.rows, split)
                examples[split] = rows.examples(split, limit, self._is_labelled(split))
        task = Task(rows.spec, expert, None, examples, rows.stop(examples), rows.marker)
        if judging := rows.marker.judging:
            with self.file.blaming(*place, "scorer", "judge"):
                _require_fit_to_judge(judging, task)
        return task


def _require_fit_to_judge(judging: Judging, task: Task) -> None:
    if not judging.model.generates or not judging.model.has_tokenizer():
        raise RaymergeError(f"{judging.model} isn't a language model with a tokenizer. Name one.")
    prompts = [row.details for rows in task.examples.values() for row in rows]
    JudgePrompts(judging).readings(max(prompts, key=len, default=""), "", task.spec.max_new_tokens)
