"""The interface of a task kind, and what a kind is given to load its tasks from."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar

from raymerge.config.job_file import JobFile
from raymerge.config.tasks import Split, TaskSpec
from raymerge.config.values import DataPart, DataSource, HubData
from raymerge.models.checkpoints.checkpoint import Checkpoint, load_tokenizer
from raymerge.models.families.family import ModelFamily
from raymerge.models.layout.layers import Layout
from raymerge.tasks.data.questions import Question
from raymerge.tasks.data.row import Row
from raymerge.tasks.data.rows import Rows
from raymerge.tasks.data.separation import Separation
from raymerge.tasks.data.splitting import rows_in
from raymerge.tasks.example import Answer, Example, Prediction, Tokens
from raymerge.tasks.metrics.metric import Metric
from raymerge.tasks.outputs import Outputs
from raymerge.tasks.task import Task


@dataclass
class TaskSources:
    file: JobFile
    base: Checkpoint
    layout: Layout
    #: The checkpoint whose tokenizer or image processor the job uses.
    preprocessing: Checkpoint
    #: Gives the checkpoint of a name and a revision, or blames the place that follows them.
    find: Callable[..., Checkpoint]
    separation: Separation
    #: The sources of sentence-transformers' modules.
    embedders: Sequence[Checkpoint] = ()
    #: By the names that the job has for them.
    experts: Mapping[str, Checkpoint] = field(default_factory=dict)
    _made: dict[Hashable, Any] = field(default_factory=dict)

    def once(self, key: Hashable, make: Callable[[], Any]) -> Any:
        """Return what `make` gave the first time, for things that a job's tasks share."""
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    @cached_property
    def tokenizer(self) -> Any:
        return load_tokenizer(self.preprocessing)

    def is_labelled(self, split: Split, spec: TaskSpec) -> bool:
        return split == "test" or (self.file.job.objective.labels and spec.labels)


class TaskKind(ABC):
    """How one kind of task reads its rows, what its model puts out, and how that is scored."""

    generates: ClassVar[bool] = False
    sees_images: ClassVar[bool] = False
    #: Whether a prediction is a distribution over the task's classes.
    classifies: ClassVar[bool] = False
    outputs: ClassVar[Outputs]
    #: What `raymerge init` says of a row's columns.
    columns_hint: ClassVar[str] = "`text` and `label`"

    @property
    def name(self) -> str:
        return type(self).__module__.rpartition(".")[2].replace("_", "-")

    def suits_family(self, family: ModelFamily) -> bool:
        return (family.generates, family.sees_images) == (self.generates, self.sees_images)

    def suits_head(self, head: Checkpoint) -> bool:
        return True

    def first_keys(self, expert: Checkpoint, base: Checkpoint) -> list[str]:
        """Return the lines that `raymerge init` writes after a task's kind."""
        return []

    def key_hints(self, expert: Checkpoint) -> list[str]:
        """Return the comments that `raymerge init` writes under a task."""
        return []

    def label_column(self, spec: TaskSpec) -> str | None:
        """Name the column that a test row must have, if there is one."""
        return spec.columns.label

    def columns_read(self, spec: TaskSpec) -> Collection[str] | None:
        """Name the columns that the task reads, or give None if it may read any."""
        return None

    def metric(self, spec: TaskSpec) -> Metric:
        return Metric()

    def metric_name(self, spec: TaskSpec) -> str:
        return spec.metric_name

    def settled(
        self, spec: TaskSpec, head: Checkpoint, has_template: Callable[[], bool]
    ) -> TaskSpec:
        """Return the task with the defaults that its head and its rows decide."""
        return spec

    def describe(self, task: Task, example: Example, answer: Answer) -> Any:
        """Return an answer as the report shows it."""
        return answer

    def recalled(self, task: Task, example: Example, answer: Answer) -> list[tuple[str, bool]]:
        """List the class of each item that a row expects, and whether the answer has that item."""
        return []

    def read_rows(self, source: DataSource, spec: TaskSpec) -> Rows:
        if not isinstance(source, DataPart):
            return self.read_whole(source, spec)
        rows, classes = self.read_whole(source.whole, spec), partial(self.classes_in, spec=spec)
        return rows_in(source, rows, self.split_key(spec), classes, (spec.kind, spec.columns))

    @abstractmethod
    def read_whole(self, source: Path | HubData, spec: TaskSpec) -> Rows: ...

    @abstractmethod
    def split_key(self, spec: TaskSpec) -> Callable[[Row], str] | None:
        """Return the text by which a `data` file's rows are split, or None for their order."""

    def classes_in(self, row: Row, spec: TaskSpec) -> Iterable[str]:
        """Name the classes of a row that each part of a `data` file should have."""
        return ()

    @abstractmethod
    def question(self, row: Row, source: DataSource, spec: TaskSpec) -> Question:
        """Return what a row asks, by which its twins in other splits are found."""

    @abstractmethod
    def load(self, sources: TaskSources, index: int, expert: Checkpoint | None) -> Task:
        """Read and check the job's task at this index."""

    @abstractmethod
    def calibration_examples(
        self, sources: TaskSources, path: DataSource | None, spec: TaskSpec | None, limit: int
    ) -> list[Example]:
        """Read a teacher's rows. An expert's own file has no `spec`, and lm-eval's no `path`."""

    def inputs(
        self, sources: TaskSources, source: DataSource, rows: list[Row], spec: TaskSpec
    ) -> list[Tokens]:
        """Return the tokens that a model is given of each row, for a kind that takes a pool."""
        raise NotImplementedError

    def gram_rows(
        self, sources: TaskSources, path: DataSource | None, spec: TaskSpec | None, limit: int
    ) -> list[Tokens]:
        """Read the calibration rows as the inputs that Grams are collected on."""
        return [row.tokens for row in self.calibration_examples(sources, path, spec, limit)]

    @abstractmethod
    def proxy_scorer(
        self, references: Collection[Prediction]
    ) -> Callable[[Example, Prediction, Prediction], float]:
        """Return a proxy score of a row, its prediction and the expert's, given all the latter."""
