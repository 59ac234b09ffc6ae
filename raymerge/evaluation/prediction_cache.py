"""Predictions in the store, so that none is paid for twice."""

from collections.abc import Callable
from typing import Any

import torch

from raymerge.evaluation.engines import engine_version
from raymerge.evaluation.grading import Predictions, ScoreRequest
from raymerge.models.device import DeviceSettings
from raymerge.models.export.end_tokens import decoding_fingerprint
from raymerge.storage.store.artifacts import Store, digest
from raymerge.tasks.example import Prediction
from raymerge.tasks.plan import Plan
from raymerge.tasks.scorers.scorer import Judging

_STORED = (
    "answer", "log_probabilities", "loglikelihoods", "verdict", "similarity", "reasoning", "length",
    "ending",
)  # fmt: skip


def judge_key(judging: Judging, store: Store) -> object:
    model = judging.model
    return store.fingerprint(model), store.tokenizer_fingerprint(model), judging.settings


class PredictionCache:
    def __init__(
        self, plan: Plan, settings: DeviceSettings, store: Store, key_of: Callable[[Any], object]
    ) -> None:
        self._store, self._key_of = store, key_of
        self._tasks = {task.name: task for task in plan.tasks}
        self._engine: tuple[object, ...] = (
            (settings.engine, settings.precision, settings.on_gpu),
            engine_version(settings.engine),
            str(torch.__version__),
            store.fingerprint(plan.base),
        )
        if settings.shards > 1:
            self._engine += (settings.shards,)
        if plan.layout.generates and plan.tokenizer and plan.tasks:
            self._engine += (decoding_fingerprint(store, plan.base, plan.tokenizer),)
        self._judges = {
            task.name: judge_key(judging, store)
            for task in plan.tasks
            if (judging := task.scorer.judging)
        }

    def key(self, request: ScoreRequest) -> str:
        asked, questions = request.asked, []
        for name in asked.rows:
            task = self._tasks[name]
            head = task.head and self._store.fingerprint(task.head)
            examples = asked.examples(task)
            tokens = [row.loglikelihood_requests or row.tokens for row in examples]
            question: list[object] = [name, head, task.stop, task.spec.max_new_tokens, tokens]
            question += ["agreement"] * bool(task.stands_for)
            # Replies that 0.2.0 stored lack the control tokens of a call.
            question += ["control tokens"] * (task.spec.scorer.name == "tool-calls")
            if name in self._judges:
                question += [self._judges[name], [row.details for row in examples]]
            if task.kind.generates:
                question += [task.limits, task.sampling and task.sampling.model_dump()]
            if task.scorer.predictor:
                question += [
                    task.scorer.identity(),
                    [x.identity() for x in examples],
                    asked.is_screening,
                ]
            questions.append(
                [*question, "probabilities"] if task.metric.needs_probabilities else question
            )
        split = (asked.split, "probabilities") if asked.with_probabilities else asked.split
        return digest(self._engine, self._key_of(request.model), split, questions, asked.shown)

    def get(self, key: str) -> Predictions:
        held = self._store.recall("replies", key) or {}
        return {task: list(map(_prediction, stored)) for task, stored in held.items()}

    def put(self, key: str, predictions: Predictions) -> None:
        held = {task: list(map(_fields, given)) for task, given in predictions.items()}
        self._store.remember("replies", key, held)


def _fields(prediction: Prediction) -> list[object]:
    """Return the fields in their stored order, less the empty ones at the end."""
    fields = [getattr(prediction, name) for name in _STORED]
    fields.append(list(map(_fields, prediction.others)))
    while len(fields) > 1 and fields[-1] in (None, "", (), []):
        fields.pop()
    return fields


def _prediction(fields: list[Any]) -> Prediction:
    others = [_prediction(other) for listed in fields[len(_STORED) :] for other in listed]
    return Prediction(**dict(zip(_STORED, fields, strict=False)), others=others)
