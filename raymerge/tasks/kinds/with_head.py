"""What the kinds share whose model is a backbone under a head for each task."""

from collections.abc import Callable, Collection, Sequence
from typing import ClassVar

from raymerge.config.tasks import SPLITS, Columns, Split, TaskSpec
from raymerge.config.values import DataSource
from raymerge.models.checkpoint import Checkpoint
from raymerge.models.heads import is_classifier, labels_of, require_scorable
from raymerge.tasks.data.files import Row, fold_text, read_rows, text_key
from raymerge.tasks.data.labels import class_indices
from raymerge.tasks.data.questions import Question
from raymerge.tasks.data.separation import Use
from raymerge.tasks.example import Answer, Example, Prediction, Tokens
from raymerge.tasks.kinds import default_kind
from raymerge.tasks.kinds.kind import TaskKind, TaskSources
from raymerge.tasks.outputs import Classes, Outputs
from raymerge.tasks.proxy_scores import class_proxy_score
from raymerge.tasks.scorers.scorer import Scorer
from raymerge.tasks.task import Task


class KindWithHead(TaskKind):
    """As it stands, it classifies text."""

    classifies = True
    outputs: ClassVar[Outputs] = Classes()

    def suits_head(self, head: Checkpoint) -> bool:
        return len(labels_of(head)) > 1

    def read_rows(self, source: DataSource, spec: TaskSpec) -> list[Row]:
        return read_rows(source, spec.columns.text)

    def question(self, row: Row, source: DataSource, spec: TaskSpec) -> Question:
        columns = spec.columns
        pair = text_key(row, columns.text_pair) if row.has(columns.text_pair) else ""
        return Question(f"{text_key(row, columns.text)}\n{pair}")

    def answers(self, rows: list[Row], spec: TaskSpec, head: Checkpoint) -> Sequence[Answer]:
        return class_indices(rows, spec.columns.label, spec.classes or labels_of(head), str(head))

    def scorer(self, spec: TaskSpec) -> Scorer:
        return Scorer()

    def encode(
        self, sources: TaskSources, source: DataSource, rows: list[Row], spec: TaskSpec
    ) -> list[Tokens]:
        """Turn rows into the model's inputs."""
        columns, tokenizer = spec.columns, sources.tokenizer
        # An encoder's config (RoBERTa's) overstates its context.
        context = min(sources.base.positions, tokenizer.model_max_length)
        limit = min(spec.max_length or context, context)
        pair_is_named = columns.text_pair != Columns().text_pair
        encoded, cut = [], 0
        for row in rows:
            pair = row.require(columns.text_pair) if pair_is_named else row.get(columns.text_pair)
            texts = (row.require(columns.text), pair)
            tokens = tokenizer(*texts, return_attention_mask=False, verbose=False)
            if len(tokens["input_ids"]) > limit:
                cut += 1
                tokens = tokenizer(
                    *texts, return_attention_mask=False, truncation=True, max_length=limit
                )
            encoded.append(dict(tokens))
        if cut:
            notice = f"{source}: {cut} of {len(rows)} rows are cut to {limit} tokens."
            sources.separation.notices.append(notice)
        return encoded

    def head(self, sources: TaskSources, index: int, expert: Checkpoint | None) -> Checkpoint:
        file, place = sources.file, ("tasks", index)
        spec = file.job.tasks[index]
        if expert is None and not is_classifier(sources.base):
            message = f"a {spec.kind} task takes its head from an `expert`. Name one."
            raise file.error(place, message)
        head = expert or sources.base
        with file.blaming(*place, "expert"):
            require_scorable(head, sources.layout)
        count = len(labels_of(head))
        if not self.suits_head(head):
            fitting = default_kind(sources.layout.family, head)
            fix = f"Use `kind: {fitting}`." if fitting != spec.kind else "Name another `expert`."
            raise file.error((*place, "kind"), f"the head of {head} has {count} outputs. {fix}")
        if spec.classes and len(spec.classes) != count:
            message = f"the head of {head} has {count} classes. List that many, in its order."
            raise file.error((*place, "classes"), message)
        names, given = (list(map(fold_text, x)) for x in (labels_of(head), spec.classes or []))
        if given != names and sorted(given) == sorted(names):
            message = f"the head of {head} has these names in another order. Remove this key."
            raise file.error((*place, "classes"), message)
        return head

    def load(self, sources: TaskSources, index: int, expert: Checkpoint | None) -> Task:
        file, spec = sources.file, sources.file.job.tasks[index]
        head = self.head(sources, index, expert)
        examples: dict[Split, list[Example]] = {}
        for split in filter(spec.has_rows, SPLITS):
            source, limit = getattr(spec, split), getattr(file.job.rows, split)
            labels_of_head = head if sources.is_labelled(split) else None
            with file.blaming("tasks", index, split):
                examples[split] = self._read(sources, split, source, spec, limit, labels_of_head)
        stop = ("\n",) if spec.stop is None else tuple(spec.stop)
        return Task(spec, expert, head, examples, stop, self.scorer(spec))

    def calibration_examples(
        self, sources: TaskSources, path: DataSource | None, spec: TaskSpec | None, limit: int
    ) -> list[Example]:
        assert path, "Only a generation task has calibration rows without a file."
        spec = spec or TaskSpec(name="any", kind=default_kind(sources.layout.family, sources.base))
        return self._read(sources, "calibration", path, spec, limit, None)

    def proxy_scorer(
        self, references: Collection[Prediction]
    ) -> Callable[[Example, Prediction, Prediction], float]:
        return lambda _, given, expert: class_proxy_score(
            given.log_probabilities, expert.log_probabilities
        )

    def _read(
        self,
        sources: TaskSources,
        use: Use,
        source: DataSource,
        spec: TaskSpec,
        limit: int | None,
        head: Checkpoint | None,
    ) -> list[Example]:
        """Read the rows of one use. With no `head`, any labels are left unread."""
        rows = self.read_rows(source, spec)
        answers = self.answers(rows, spec, head) if head else [None] * len(rows)
        if not (chosen := sources.separation.choose_rows(use, source, spec, limit, rows)):
            return []
        inputs = self.encode(sources, source, [rows[index] for index in chosen], spec)
        return list(map(Example, inputs, (answers[index] for index in chosen)))
