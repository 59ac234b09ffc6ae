"""A sentence's words, each with a tag. A word's prediction is that of its first token."""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

from raymerge.config.tasks import TaskSpec
from raymerge.config.values import DataSource, HubData
from raymerge.errors import RaymergeError
from raymerge.models.checkpoints.checkpoint import Checkpoint
from raymerge.models.heads.task_heads import head_kind
from raymerge.tasks.data.labels import listed_class_indices
from raymerge.tasks.data.questions import Question
from raymerge.tasks.data.row import Row, fold_text
from raymerge.tasks.data.rows import Rows
from raymerge.tasks.data.tagged import read_tagged
from raymerge.tasks.entities import OUTSIDE, entities
from raymerge.tasks.example import Answer, Example, Prediction, as_list
from raymerge.tasks.kinds.kind import TaskSources
from raymerge.tasks.kinds.text_classification import TextClassification
from raymerge.tasks.kinds.with_head import class_names, notice_cut_rows, token_limit
from raymerge.tasks.metrics.confusion import Confusion
from raymerge.tasks.outputs import Tags
from raymerge.tasks.proxy_scores import several_proxy_score
from raymerge.tasks.scorers.scorer import Scorer
from raymerge.tasks.task import Task


class _EntityScorer(Scorer):
    """A row's answer is its words' tags by name, and its details are their first tokens."""

    def __init__(self, metric: str, names: list[str]) -> None:
        self._metric, self._names = metric, names

    def stand_in(self, example: Example, prediction: Prediction) -> list[str]:
        classes = as_list(prediction.answer)
        return [OUTSIDE if at is None else self._names[classes[at]] for at in example.details]

    def statistic(self, example: Example, prediction: Prediction) -> Confusion:
        expected = entities(as_list(example.answer))
        predicted = entities(self.stand_in(example, prediction))
        parts = [x for x in expected if x in predicted], expected, predicted
        hits, wanted, given = (tuple(entity.type for entity in part) for part in parts)
        return Confusion(hits, wanted, given)

    def identity(self) -> object:
        return self._metric, self._names


class TokenClassification(TextClassification):
    classifies = False
    outputs = Tags()
    columns_hint = "`tokens` and `tags`, or a CoNLL file"

    def suits_head(self, head: Checkpoint) -> bool:
        return head_kind(head) == "tags"

    def label_column(self, spec: TaskSpec) -> str | None:
        return spec.columns.tags

    def read_whole(self, source: Path | HubData, spec: TaskSpec) -> Rows:
        return read_tagged(source, spec.columns.tokens, spec.columns.tags)

    def columns_read(self, spec: TaskSpec) -> tuple[str, ...]:
        # Data sets of sentences often have each as a text too.
        return spec.columns.tokens, spec.columns.tags, "text", "sentence"

    def split_key(self, spec: TaskSpec) -> Callable[[Row], str]:
        return lambda row: fold_text(self.text(row, spec))

    def classes_in(self, row: Row, spec: TaskSpec) -> Iterable[str]:
        return set(row.texts(spec.columns.tags)) if row.has(spec.columns.tags) else ()

    def question(self, row: Row, source: DataSource, spec: TaskSpec) -> Question:
        return Question(f"{fold_text(self.text(row, spec))}\n")

    def text(self, row: Row, spec: TaskSpec) -> str:
        return " ".join("".join(word.split()) or "_" for word in row.texts(spec.columns.tokens))

    def answers(self, rows: list[Row], spec: TaskSpec, head: Checkpoint) -> Sequence[Answer]:
        names, columns, answers = class_names(spec, head), spec.columns, list[Answer]()
        for row in rows:
            words, tags = row.texts(columns.tokens), row.texts(columns.tags)
            if len(words) != len(tags):
                raise RaymergeError(
                    f"{row.place}: {len(words)} words and {len(tags)} tags. Give a tag for each."
                )
            indices = listed_class_indices(row, tags, columns.tags, names, str(head))
            answers.append([names[index] for index in indices])
        return answers

    def examples(
        self, sources: TaskSources, source: DataSource, rows: list[Row], spec: TaskSpec
    ) -> list[Example]:
        limit, examples, cut = token_limit(sources, spec.max_length), [], 0
        for row in rows:
            # The space gives a byte-level vocabulary the tokens that a word has in running text.
            words = [f" {word}" for word in row.texts(spec.columns.tokens)]
            encoded = sources.tokenizer(
                words, is_split_into_words=True, return_attention_mask=False, truncation=True,
                max_length=limit,
            )  # fmt: skip
            first = {word: at for at, word in reversed(list(enumerate(encoded.word_ids())))}
            cut += len(words) - 1 not in first and len(encoded["input_ids"]) == limit
            examples.append(
                Example(dict(encoded), None, details=[*map(first.get, range(len(words)))])
            )
        notice_cut_rows(sources, source, cut, len(rows), limit)
        return examples

    def scorer(self, spec: TaskSpec, head: Checkpoint) -> Scorer:
        names = class_names(spec, head)
        if names[0] == "LABEL_0":
            raise RaymergeError(f"the tags of {head} have no names. List them as `classes`.")
        return _EntityScorer(spec.metric_name, names)

    def describe(self, task: Task, example: Example, answer: Answer) -> Any:
        words, found = example.text.split(" "), entities(_tags(task, example, answer))
        return [f"{x.type}: {' '.join(words[x.start : x.end])}" for x in found]

    def recalled(self, task: Task, example: Example, answer: Answer) -> list[tuple[str, bool]]:
        found = entities(_tags(task, example, answer))
        return [(entity.type, entity in found) for entity in entities(as_list(example.answer))]

    def proxy_scorer(
        self, references: Collection[Prediction]
    ) -> Callable[[Example, Prediction, Prediction], float]:
        def score(example: Example, given: Prediction, expert: Prediction) -> float:
            def distance(at: int) -> float:
                ours, theirs = (math.exp(x.log_probabilities[at]) for x in (given, expert))
                agrees = as_list(given.answer)[at] == as_list(expert.answer)[at]
                return (ours - theirs if agrees else max(ours + theirs - 1, 0)) ** 2

            return several_proxy_score(distance(at) for at in example.details if at is not None)

        return score


def _tags(task: Task, example: Example, answer: Answer) -> list[str]:
    """Return the words' tags, from a row's own answer or from a prediction's."""
    is_expected = answer is example.answer
    return as_list(answer if is_expected else task.scorer.stand_in(example, Prediction(answer)))


KIND = TokenClassification()
