"""What a row asks, apart from its label and its format, so that its twins can be found."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from raymerge.job_tasks import TaskSpec
from raymerge.job_values import DataSource
from raymerge.tasks.data_files import Row, fold_text, read_rows, text_key
from raymerge.tasks.images import image_bytes, read_image_rows


@dataclass(frozen=True)
class Question:
    text: str
    #: What tells apart rows with one text, such as their choices. None matches any.
    detail: str | None = None
    #: The part of the text that a file would hold, where a library has put a template around it.
    bare: str | None = None


class Questions:
    def __init__(self, questions: Iterable[Question] = ()) -> None:
        self._texts: dict[str, set[str | None]] = defaultdict(set)
        self._bare: dict[str, set[str | None]] = defaultdict(set)
        self.update(questions)

    def update(self, questions: Iterable[Question]) -> None:
        for question in questions:
            self._texts[question.text].add(question.detail)
            if question.bare:
                self._bare[question.bare].add(question.detail)

    def __bool__(self) -> bool:
        return bool(self._texts)

    def __contains__(self, question: Question) -> bool:
        text, bare = question.text, question.bare or ""
        return any(
            details and (question.detail is None or details & {None, question.detail})
            for details in (self._texts.get(text), self._bare.get(text), self._texts.get(bare))
        )


def task_rows(source: DataSource, spec: TaskSpec) -> list[Row]:
    columns = spec.columns
    if spec.kind == "image-classification":
        return read_image_rows(source, columns.image, columns.label)
    return read_rows(source, columns.prompt if spec.kind == "generation" else columns.text)


def question_of(row: Row, source: DataSource, spec: TaskSpec) -> Question:
    columns = spec.columns
    if spec.kind == "image-classification":
        return Question(hashlib.sha256(image_bytes(source, row, columns.image)).hexdigest())
    if spec.kind != "generation":
        pair = text_key(row, columns.text_pair) if row.has(columns.text_pair) else ""
        return Question(f"{text_key(row, columns.text)}\n{pair}")
    column = {"multiple-choice": columns.choices, "perplexity": columns.answer}.get(
        spec.scorer.name
    )
    detail = as_detail(row.texts(column)) if column and row.has(column) else None
    return Question(text_key(row, columns.prompt), detail)


def as_detail(texts: Iterable[object]) -> str:
    return "\n".join(sorted(fold_text(str(text)) for text in texts))
