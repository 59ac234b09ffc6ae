"""Running the model that an engine holds on a task's rows, or on a teacher's prompts."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import islice
from typing import Any

from raymerge.evaluation.engines import start_engine
from raymerge.evaluation.engines.engine import Engine
from raymerge.evaluation.engines.transformers_engine import Generator
from raymerge.evaluation.grading import EvalRequest, Predictions, joined
from raymerge.models.checkpoint import Checkpoint, load_tokenizer
from raymerge.models.device import DeviceSettings
from raymerge.models.families import family_of
from raymerge.models.resident import ResidentModel
from raymerge.tasks.example import Example, LoglikelihoodRequest, Prediction
from raymerge.tasks.plan import CalibrationSet, Plan
from raymerge.tasks.prompts import with_answer
from raymerge.tasks.scorers.judge import JudgePrompts
from raymerge.tasks.scorers.scorer import before_stop
from raymerge.tasks.task import Task

log = logging.getLogger(__name__)


class ModelRunner:
    def __init__(self, plan: Plan, settings: DeviceSettings, model: ResidentModel) -> None:
        self._plan, self._settings, self._model = plan, settings, model
        self._tasks = {task.name: task for task in plan.tasks}
        self._engine: Engine | None = None
        self._judges: dict[Checkpoint, Engine] = {}

    @property
    def engine(self) -> Engine:
        if self._engine is None:
            log.debug("Starting the %s engine.", self._settings.engine)
            self._engine = start_engine(self._settings, self._plan, self._model)
        return self._engine

    def sleep(self) -> None:
        for engine in filter(None, (self._engine, *self._judges.values())):
            engine.sleep()

    def close(self) -> None:
        if self._engine:
            self._engine.close()

    def generate(self, calibration_set: CalibrationSet, rows: Sequence[int]) -> list[str]:
        """Write an answer to each of these calibration rows."""
        prompts = [calibration_set.rows[row].tokens for row in rows]
        (written,) = self.engine.answer([(calibration_set, prompts)]).predictions
        return [str(before_stop(each.answer, calibration_set.stop)).rstrip() for each in written]

    def predict(self, asked: EvalRequest) -> Predictions:
        return joined(map(self._predict_part, asked.parts()))

    def _predict_part(self, asked: EvalRequest) -> Predictions:
        """Predict the rows of all tasks in one call to the engine."""
        rows = {
            name: [self._tasks[name].examples[asked.split][row] for row in indices]
            for name, indices in asked.rows.items()
        }
        batches = [
            (self._tasks[name], [row.tokens for row in examples if not row.loglikelihood_requests])
            for name, examples in rows.items()
        ]
        requests = [
            request
            for name, examples in rows.items()
            for at, row in enumerate(examples)
            for request in row.loglikelihood_requests
            or self._shown(name, row, asked.shown.get(name, ())[at : at + 1])
        ]
        given = self.engine.answer(batches, requests)
        likelihoods, predictions = iter(given.likelihoods), {}
        keeps_probabilities = asked.split != "test" or asked.with_probabilities
        for (name, examples), written in zip(
            rows.items(), map(iter, given.predictions), strict=True
        ):
            found = []
            for row in examples:
                if row.loglikelihood_requests:
                    read = islice(likelihoods, len(row.loglikelihood_requests))
                    totals = [(sum(each.by_token), each.is_greedy) for each in read]
                    found.append(Prediction("", loglikelihoods=totals))
                elif name in asked.shown:
                    found.append(Prediction(next(written).answer, next(likelihoods).by_token))
                else:
                    whole = next(written)
                    found.append(whole if keeps_probabilities else Prediction(whole.answer))
            predictions[name] = self._judged(self._tasks[name], examples, found)
        return predictions

    def _shown(self, task: str, row: Example, answers: Sequence[str]) -> list[LoglikelihoodRequest]:
        if not answers:
            return []
        prompt, is_seq2seq = row.tokens["input_ids"], self._plan.layout.family.is_seq2seq
        longest = len(prompt) + self._tasks[task].max_new_tokens - 1
        return [with_answer(self._tokenizer, prompt, text, longest, is_seq2seq) for text in answers]

    def _judged(
        self, task: Task, rows: Sequence[Example], predictions: list[Prediction]
    ) -> list[Prediction]:
        if not (judging := task.scorer.judging):
            return predictions
        if (model := judging.model) not in self._judges:
            self._judges[model] = Generator(
                self._settings, partial(self._load, model), model, model
            )
        prompts = JudgePrompts(judging)
        texts = [str(before_stop(prediction.answer, task.stop)) for prediction in predictions]
        pairs = map(prompts.loglikelihood_requests, (row.details for row in rows), texts)
        read = self._judges[model].answer([], [request for pair in pairs for request in pair])
        verdicts = prompts.refusals([sum(each.by_token) for each in read.likelihoods])
        return [
            replace(p, refused=verdict) for p, verdict in zip(predictions, verdicts, strict=True)
        ]

    def _load(self, judge: Checkpoint) -> Any:
        return family_of(judge, True).load(judge, self._settings.dtype).to(self._settings.device)

    @cached_property
    def _tokenizer(self) -> Any:
        return load_tokenizer(self._plan.tokenizer or self._plan.base)
