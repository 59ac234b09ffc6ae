"""The check of a job's tasks: their heads, their scorers and their rows."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

from raymerge.checkpoints.heads import is_classifier, labels_of, require_scorable
from raymerge.checkpoints.image_processor import load_image_processor
from raymerge.checkpoints.layout import Layout
from raymerge.checkpoints.reading import Checkpoint, load_tokenizer
from raymerge.checkpoints.zero_shot import HeadMaker
from raymerge.engines.judge import JudgePrompts
from raymerge.errors import RaymergeError
from raymerge.job_file import JobFile
from raymerge.job_tasks import SPLITS, Kind, Split, TaskSpec
from raymerge.job_values import DataSource
from raymerge.planning.generation_rows import GenerationRows
from raymerge.statistics.store import LOCKS, Store
from raymerge.storage.locks import locked
from raymerge.tasks.data_files import fold_text
from raymerge.tasks.encoding import Encoder, ImageEncoder, TextEncoder
from raymerge.tasks.example import Example, Tokens
from raymerge.tasks.images import Darkroom
from raymerge.tasks.marker import Judging, Marker
from raymerge.tasks.questions import task_rows
from raymerge.tasks.regression import Correlation
from raymerge.tasks.separation import Separation
from raymerge.tasks.task import Task


@dataclass
class TaskPlanner:
    file: JobFile
    base: Checkpoint
    layout: Layout
    #: Of the tokenizer, or of the image processor.
    source: Checkpoint
    #: Gives the checkpoint of a name and a revision, or blames the place that follows them.
    find: Callable[..., Checkpoint]
    separation: Separation
    _generation: dict[str, GenerationRows] = field(default_factory=dict)

    def task(self, index: int, expert: Checkpoint | None) -> Task:
        make = self._generation_task if self.layout.generates else self._task_with_a_head
        task = make(index, expert)
        return replace(task, examples={split: own for split, own in task.examples.items() if own})

    def _task_with_a_head(self, index: int, expert: Checkpoint | None) -> Task:
        job, spec = self.file.job, self.file.job.tasks[index]
        head = self._head(index, expert)
        examples: dict[Split, list[Example]] = {}
        for split in filter(spec.has_rows, SPLITS):
            source, limit = getattr(spec, split), getattr(job.rows, split)
            choose = partial(self.separation.choose_rows, split, source, spec, limit)
            with self.file.blaming("tasks", index, split):
                if self._is_labelled(split):
                    labels = spec.classes or labels_of(head)
                    examples[split] = self._encoder.examples(
                        source, spec, labels, str(head), choose
                    )
                else:
                    examples[split] = self._encoder.unlabelled(source, spec, choose)
        is_regression = spec.kind == "text-regression"
        marker = Correlation(spec.correlation == "spearman") if is_regression else Marker()
        stop = ("\n",) if spec.stop is None else tuple(spec.stop)
        return Task(spec, expert, head, examples, stop, marker)

    def calibration(
        self, path: DataSource | None, spec: TaskSpec | None, limit: int
    ) -> list[Tokens]:
        """`spec` is None for an expert's own file, and `path` for an lm-eval task's own rows."""
        if self.layout.generates:
            return self._rows_of(spec).calibration(path, limit)
        return [row.tokens for row in self.lesson_rows(path, spec, limit)]

    def lesson_rows(
        self, path: DataSource | None, spec: TaskSpec | None, limit: int
    ) -> list[Example]:
        if self.layout.generates:
            return self._rows_of(spec).lesson_rows(path, limit)
        assert path, "Only a generation task has calibration rows without a file."
        kind: Kind = "image-classification" if self.layout.sees_images else "text-classification"
        spec = spec or TaskSpec(name="any", kind=kind)
        choose = partial(self.separation.choose_rows, "calibration", path, spec, limit)
        return self._encoder.unlabelled(path, spec, choose)

    def _head(self, index: int, expert: Checkpoint | None) -> Checkpoint:
        spec, place = self.file.job.tasks[index], ("tasks", index)
        if self.layout.family == "clip":
            with self.file.blaming(*place):
                return self._zero_shot_head(spec, expert)
        if expert is None and not is_classifier(self.base):
            raise self.file.error(
                place, f"a {spec.kind} task takes its head from an `expert`. Name one."
            )
        head = expert or self.base
        with self.file.blaming(*place, "expert"):
            require_scorable(head, self.layout)
        count = len(labels_of(head))
        if (count == 1) != (spec.kind == "text-regression"):
            fitting = "text-regression" if count == 1 else "text-classification"
            message = f"the head of {head} has {count} outputs. Use `kind: {fitting}`."
            raise self.file.error((*place, "kind"), message)
        if spec.classes and len(spec.classes) != count:
            message = f"the head of {head} has {count} classes. List that many, in its order."
            raise self.file.error((*place, "classes"), message)
        names, given = (list(map(fold_text, own)) for own in (labels_of(head), spec.classes or []))
        if given != names and sorted(given) == sorted(names):
            message = f"the head of {head} has these names in another order. Remove this key."
            raise self.file.error((*place, "classes"), message)
        return head

    def _zero_shot_head(self, spec: TaskSpec, expert: Checkpoint | None) -> Checkpoint:
        if expert and is_classifier(expert):
            raise RaymergeError(
                f"{expert} has a trained head, but CLIP is scored by the text of its classes. "
                "Use a fine-tune of the vision tower under frozen heads."
            )
        classes = spec.classes or self._classes_in_data(spec)
        store = Store(self.file.job.store)
        model = store.fingerprint(self.base), store.tokenizer_fingerprint(self.base)
        key = store.entry("heads", model, classes, spec.templates).key
        with locked(store.folder / LOCKS / key):
            return self._head_maker.make(classes, spec.templates, store.folder / "heads" / key)

    def _classes_in_data(self, spec: TaskSpec) -> list[str]:
        found: set[str] = set()
        for source in filter(None, (spec.validation, spec.test, spec.calibration)):
            rows = task_rows(source, spec)
            if names := rows[0].class_names(spec.columns.label):
                return names
            found |= {label.strip() for row in rows if (label := row.get(spec.columns.label))}
        if len(found) < 2 or all(label.isdecimal() for label in found):
            raise RaymergeError(
                "the data doesn't name the classes. List them in order as `classes`."
            )
        return sorted(found)

    @cached_property
    def _head_maker(self) -> HeadMaker:
        return HeadMaker(self.base)

    @cached_property
    def _tokenizer(self) -> Any:
        return load_tokenizer(self.source)

    @cached_property
    def _encoder(self) -> Encoder:
        if self.layout.sees_images:
            folder = Store(self.file.job.store).folder / "pixels"
            processor = load_image_processor(self.source)
            return ImageEncoder(Darkroom(processor, self.base.merged_config, folder))
        # An encoder's config (RoBERTa's) overstates its context. A generator's is to be trusted,
        # where its tokenizer often understates it.
        context = min(self.base.positions, self._tokenizer.model_max_length)
        return TextEncoder(self._tokenizer, context, self.separation.notices)

    def _is_labelled(self, split: Split) -> bool:
        return split == "test" or self.file.job.objective.labels

    def _rows_of(self, spec: TaskSpec | None) -> GenerationRows:
        if spec:
            return self._generation[spec.name]
        chats = any(task.chat for task in self.file.job.tasks)
        # An expert's own file has no `overlong` key, and none of its rows is scored.
        plain = TaskSpec(name="calibration", kind="generation", chat=chats, overlong="skip")
        return self._new_rows(plain, None)

    def _new_rows(self, spec: TaskSpec, judge: Checkpoint | None) -> GenerationRows:
        seq2seq = self.base.config if self.layout.family == "seq2seq" else None
        return GenerationRows(
            spec, self._tokenizer, self.base.positions, self.separation, judge, seq2seq
        )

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
            rows = self._new_rows(spec, judge)
        self._generation[spec.name] = rows
        examples: dict[Split, list[Example]] = {}
        for split in filter(spec.has_rows, SPLITS):
            with self.file.blaming(*place, "lm_eval" if spec.lm_eval else split):
                limit = getattr(job.rows, split)
                examples[split] = rows.examples(split, limit, self._is_labelled(split))
        rows.make_room_for_answers(examples)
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
