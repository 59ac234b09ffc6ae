"""What a row asks, apart from its label and its format, so that its twins can be found."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from raymerge.tasks.data.row import fold_text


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


def as_detail(texts: Iterable[object]) -> str:
    return "\n".join(sorted(fold_text(str(text)) for text in texts))
