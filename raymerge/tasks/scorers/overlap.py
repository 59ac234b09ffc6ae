"""How much a reply overlaps the best of a row's answers: token F1, chrF and ROUGE."""

import re
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Self

from raymerge.config.scorers import ScorerSpec
from raymerge.config.tasks import Columns
from raymerge.models.checkpoints.checkpoint import Checkpoint
from raymerge.tasks.data.formats.literals import parse_literal
from raymerge.tasks.data.row import Row
from raymerge.tasks.example import Answer, Example, Prediction
from raymerge.tasks.prompts import Prompter
from raymerge.tasks.scorers.libraries import library
from raymerge.tasks.scorers.scorer import Scorer

# rouge-score's own words are ASCII, so it would give any Greek or Chinese reply 0.
_WORDS = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|[^\W_\u3040-\u30ff\u3400-\u9fff]+")


class _Overlap(Scorer):
    def expected(self, row: Row, columns: Columns) -> Answer:
        cell = row.cell(columns.answer)
        is_listed = isinstance(cell, list | dict) or (isinstance(cell, str) and _lists_texts(cell))
        return [*row.texts(columns.answer)] if is_listed else super().expected(row, columns)

    def exchange(self, row: Row, columns: Columns) -> tuple[str, str | None]:
        answer = self.expected(row, columns) if row.has(columns.answer) else None
        return row.require(columns.prompt), str(_listed(answer)[0]) if answer else None

    def default_stop(self, examples: Sequence[Example], prompter: Prompter) -> list[str]:
        """End a plain model's reply with its line, unless some answer has several."""
        answers = (answer for row in examples for answer in _listed(row.answer))
        is_one_line = not prompter.chat and not any("\n" in answer for answer in answers)
        return ["\n"] if is_one_line else super().default_stop(examples, prompter)

    def statistic(self, example: Example, prediction: Prediction) -> float:
        reply = str(prediction.answer).strip()
        return max((self._overlap(reply, answer) for answer in _listed(example.answer)), default=0)

    def _overlap(self, reply: str, answer: str) -> float:
        raise NotImplementedError


def _lists_texts(cell: str) -> bool:
    """Whether a table's cell spells a list of answers, by itself or as SQuAD's `text`."""
    value = parse_literal(cell)
    value = value.get("text") if isinstance(value, dict) else value
    return bool(value) and isinstance(value, list) and all(isinstance(x, str) for x in value)


class TokenF1(_Overlap):
    """SQuAD's, which ignores case, punctuation and English articles."""

    def _overlap(self, reply: str, answer: str) -> float:
        return float(library("transformers.data.metrics.squad_metrics").compute_f1(answer, reply))


class ChrF(_Overlap):
    """sacreBLEU's, for each sentence."""

    def __init__(self) -> None:
        library("sacrebleu")

    def _overlap(self, reply: str, answer: str) -> float:
        return float(library("sacrebleu").sentence_chrf(reply, [answer]).score / 100)


class Rouge(_Overlap):
    """rouge-score's F-measure, with no stemming."""

    @classmethod
    def of(cls, spec: ScorerSpec, judge: Checkpoint | None) -> Self:
        return cls(spec.variant)

    def __init__(self, variant: str) -> None:
        library("rouge_score")
        self._variant = variant

    def _overlap(self, reply: str, answer: str) -> float:
        words = SimpleNamespace(tokenize=lambda text: _WORDS.findall(text.lower()))
        scorer = library("rouge_score.rouge_scorer").RougeScorer([self._variant], tokenizer=words)
        return float(scorer.score(answer, reply)[self._variant].fmeasure)


def _listed(answer: Answer | None) -> list[str]:
    return [] if answer is None else answer if isinstance(answer, list) else [str(answer)]
