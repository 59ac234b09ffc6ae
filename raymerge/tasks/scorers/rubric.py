"""A judge's grade of each reply by the job's rubric, from 1 to 5, as a score from 0 to 1."""

import logging
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from statistics import fmean
from typing import ClassVar, Self

from raymerge.config.scorers import Endpoint, ScorerSpec
from raymerge.config.tasks import Columns
from raymerge.models.checkpoints.checkpoint import Checkpoint
from raymerge.storage.store.artifacts import Store, digest
from raymerge.tasks.data.row import Row
from raymerge.tasks.example import Example, Prediction
from raymerge.tasks.prompts import Prompter, fill
from raymerge.tasks.reasoning import split_reasoning
from raymerge.tasks.scorers.endpoint import complete
from raymerge.tasks.scorers.scorer import JudgeError, Judging, Scorer

log = logging.getLogger(__name__)
_QUESTION = """Grade an assistant's reply by this rubric.

Rubric: {rubric}

Request: {prompt}

Reply: {reply}

How well does the reply meet the rubric, from 1 (not at all) to 5 (fully)? Answer with one digit.
Grade:"""
_REMINDER = "Give the grade alone, as one digit from 1 to 5."
_GRADES = ("5", "4", "3", "2", "1")
_GRADE = re.compile(
    r"\A\W*([1-5])(?:\W*(?:/|out of) ?5)?[^\w\n]*(?:\n|\Z)"
    r"|(?:grade|score|rating)(?: is)?\W{0,6}([1-5])(?!\d|\.\d)",
    re.IGNORECASE,
)
_ASKINGS, _MAX_UNGRADED_SHARE = 3, 0.1


class Rubric(Scorer):
    """By a local model. A row's details are its request, with any reference answer."""

    compares: ClassVar[bool] = False

    @classmethod
    def of(cls, spec: ScorerSpec, judge: Checkpoint | None) -> Self:
        assert judge and spec.judge, "The job's check has made sure of a judge."
        scorer, question = cls(), fill(spec.judge.question or _QUESTION, rubric=spec.rubric or "")
        scorer.judging = Judging(judge, spec.judge, question, _GRADES)
        return scorer

    def example(self, row: Row, columns: Columns, prompter: Prompter, labelled: bool) -> Example:
        prompt, answer = row.require(columns.prompt), row.get(columns.answer)
        request = f"{prompt}\n\nA reference answer: {answer}" if answer else f"{prompt}"
        return Example(prompter.tokens(prompter.text(prompt)), None, details=request)

    def statistic(self, example: Example, prediction: Prediction) -> float:
        return round(prediction.verdict or 0, 4) if str(prediction.answer).strip() else 0.0


class EndpointRubric(Rubric):
    """By a server, whose verdicts are kept in the store."""

    def __init__(self, endpoint: Endpoint, rubric: str, store: Store) -> None:
        self._endpoint, self._question, self._store = (
            endpoint,
            fill(_QUESTION, rubric=rubric),
            store,
        )

    def statistics(
        self, examples: Sequence[Example], predictions: Sequence[Prediction]
    ) -> list[float]:
        replies = (str(prediction.answer).strip() for prediction in predictions)
        questions = [
            reply and fill(self._question, prompt=example.details, reply=reply)
            for example, reply in zip(examples, replies, strict=True)
        ]
        distinct = list(dict.fromkeys(filter(None, questions)))
        with ThreadPoolExecutor(self._endpoint.concurrency) as pool:
            known = {"": 0.0, **dict(zip(distinct, pool.map(self._grade, distinct), strict=True))}
        grades = [known[question] for question in questions]
        given = [grade for grade in grades if grade is not None]
        if ungraded := len(grades) - len(given):
            said = f"{self._endpoint.model} gave no grade to {ungraded} of {len(grades)} replies"
            if not given or ungraded > max(1, _MAX_UNGRADED_SHARE * len(grades)):
                raise JudgeError(f"{said}. Name a stronger `model`.")
            log.info(f"{said}, which count as the others' mean.")
        return [fmean(given) if grade is None else grade for grade in grades]

    def identity(self) -> object:
        return self._endpoint.model, self._question

    def _grade(self, question: str) -> float | None:
        key = digest(self._endpoint.url, self._endpoint.model, question)
        grade: float | None = self._store.recall("verdicts", key)
        messages = [{"role": "user", "content": question}]
        for _ in range(_ASKINGS if grade is None else 0):
            text = split_reasoning(complete(self._endpoint, messages))[1]
            if found := _GRADE.findall(text):
                self._store.remember("verdicts", key, grade := (int("".join(found[-1])) - 1) / 4)
                break
            messages += [{"role": "assistant", "content": text or "…"}]
            messages += [{"role": "user", "content": _REMINDER}]
        return grade
