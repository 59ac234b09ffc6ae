"""What the kinds share whose model is a backbone under a head for each task."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from raymerge.config.tasks import SPLITS, Columns, Split, TaskSpec
from raymerge.config.values import DataSource, HubData
from raymerge.models.checkpoints.checkpoint import Checkpoint
from raymerge.models.heads.task_heads import has_head, labels_of, require_scorable
from raymerge.tasks.data.files import read_rows
from raymerge.tasks.data.questions import Question
from raymerge.tasks.data.row import Row, fold_text, text_key
from raymerge.tasks.data.rows import Rows
from raymerge.tasks.data.separation import Use
from raymerge.tasks.example import Answer, Example, Tokens
from raymerge.tasks.kinds import default_kind
from raymerge.tasks.kinds.kind import TaskKind, TaskSources
from raymerge.tasks.scorers.scorer import Scorer
from raymerge.tasks.task import Task


class KindWithHead(TaskKind):
    """As it stands, it reads a text or a pair of texts, and a label."""

    def read_whole(self, source: Path | HubData, spec: TaskSpec) -> Rows:
        return read_rows(source, spec.columns.text)

    def columns_read(self, spec: TaskSpec) -> tuple[str, ...]:
        return spec.columns.text, spec.columns.text_pair, spec.columns.label

    def split_key(self, spec: TaskSpec) -> Callable[[Row], str] | None:
        return partial(text_key, column=spec.columns.text)

    def question(self, row: Row, source: DataSource, spec: TaskSpec) -> Question:
        columns = spec.columns
        pair = text_key(row, columns.text_pair) if row.has(columns.text_pair) else ""
        return Question(f"{text_key(row, columns.text)}\n{pair}")

    @abstractmethod
    def answers(self, rows: list[Row], spec: TaskSpec, head: Checkpoint) -> Sequence[Answer]: ...

    @abstractmethod
    def scorer(self, spec: TaskSpec, head: Checkpoint) -> Scorer: ...

    def text(self, row: Row, spec: TaskSpec) -> str:
        """Return what the report shows of a row."""
        return "\n".join(filter(None, map(row.get, (spec.columns.text, spec.columns.text_pair))))

    def examples(
        self, sources: TaskSources, source: DataSource, rows: list[Row], spec: TaskSpec
    ) -> list[Example]:
        """Turn rows into examples that have no answers yet."""
        return [Example(tokens, None) for tokens in self.encode(sources, source, rows, spec)]

    def encode(
        self, sources: TaskSources, source: DataSource, rows: list[Row], spec: TaskSpec
    ) -> list[Tokens]:
        """Turn rows into the model's inputs."""
        columns, tokenizer = spec.columns, sources.tokenizer
        limit = token_limit(sources, spec.max_length)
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
        notice_cut_rows(sources, source, cut, len(rows), limit)
        return encoded

    def inputs(
        self, sources: TaskSources, source: DataSource, rows: list[Row], spec: TaskSpec
    ) -> list[Tokens]:
        return self.encode(sources, source, rows, spec)

    def head(self, sources: TaskSources, index: int, expert: Checkpoint | None) -> Checkpoint:
        file, place = sources.file, ("tasks", index)
        spec = file.job.tasks[index]
        if expert is None and not has_head(sources.base):
            message = f"a {spec.kind} task takes its head from an `expert`. Name one."
            raise file.error(place, message)
        head = expert or sources.base
        with file.blaming(*place, "expert"):
            require_scorable(head, sources.layout)
        count = len(labels_of(head))
        if not self.suits_head(head):
            fitting = default_kind(sources.layout.family, head)
            fix = f"Use `kind: {fitting}`." if fitting != spec.kind else "Name another `expert`."
            message = f"the head of {head} has {count} outputs, and isn't for {spec.kind}. {fix}"
            raise file.error((*place, "kind"), message)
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
            labels_of_head = head if sources.is_labelled(split, spec) else None
            with file.blaming("tasks", index, split):
                examples[split] = self._read(sources, split, source, spec, limit, labels_of_head)
        stop = ("\n",) if spec.stop is None else tuple(spec.stop)
        with file.blaming("tasks", index):
            return Task(spec, expert, head, examples, stop, self.scorer(spec, head))

    def calibration_examples(
        self, sources: TaskSources, path: DataSource | None, spec: TaskSpec | None, limit: int
    ) -> list[Example]:
        assert path, "Only a generation task has calibration rows without a file."
        spec = spec or TaskSpec(name="any", kind=self.name)
        return self._read(sources, "calibration", path, spec, limit, None)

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
        if head and not rows.stream:
            # So that a wrong label shows whichever rows are drawn.
            self.answers(list(rows), spec, head)
        if not (chosen := sources.separation.choose_rows(use, source, spec, limit, rows)):
            return []
        examples = self.examples(sources, source, chosen, spec)
        answers = self.answers(chosen, spec, head) if head else [None] * len(chosen)
        texts = ["" if use == "calibration" else self.text(row, spec) for row in chosen]
        return [
            replace(example, answer=answer, text=text)
            for example, answer, text in zip(examples, answers, texts, strict=True)
        ]


def token_limit(sources: TaskSources, asked: int | None) -> int:
    # An encoder's config (RoBERTa's) overstates its context.
    context: int = min(sources.base.positions, sources.tokenizer.model_max_length)
    return min(asked or context, context)


def notice_cut_rows(sources: TaskSources, source: object, cut: int, rows: int, limit: int) -> None:
    if cut:
        sources.separation.notices.append(
            f"{source}: {cut} of {rows} rows are cut to {limit} tokens."
        )


def class_names(spec: TaskSpec, head: Checkpoint | None) -> list[str]:
    return spec.classes or (labels_of(head) if head else [])
