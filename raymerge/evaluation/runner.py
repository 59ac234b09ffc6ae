"""Running the model that an engine holds on a task's rows, or on a teacher's prompts."""

import logging
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from itertools import islice, product
from typing import Any

import torch

from raymerge.evaluation.engines import start_engine
from raymerge.evaluation.engines.engine import Answers, Batches, Detokenizer, Engine
from raymerge.evaluation.engines.transformers_engine import Generator
from raymerge.evaluation.grading import EvalRequest, Predictions, joined, whole_reply
from raymerge.evaluation.writing import Writer
from raymerge.models.checkpoints.checkpoint import Checkpoint, load_tokenizer
from raymerge.models.device import DeviceSettings, release_gpu_memory
from raymerge.models.families import family_of
from raymerge.models.layout.layers import Weights
from raymerge.models.resident import ResidentModel
from raymerge.tasks.example import (
    Answer,
    Example,
    LoglikelihoodRequest,
    Prediction,
    Tokens,
    as_list,
)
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
        #: Whether the engine and a judge have the device in turn, since it can't hold both.
        self._takes_turns = False
        #: False once the engine has given up its weights, which must all be loaded again.
        self.has_weights = False
        #: The corpora that the loaded model has embedded.
        self._embeddings: dict[Hashable, torch.Tensor] = {}

    @property
    def engine(self) -> Engine:
        if self._engine is None:
            log.debug("Starting the %s engine.", self._settings.engine)
            self._engine = start_engine(self._settings, self._plan, self._model)
        return self._engine

    def take_rows(self, plan: Plan) -> None:
        """Go on with a plan that differs only in its rows, and keep the engine."""
        self._plan, self._tasks = plan, {task.name: task for task in plan.tasks}

    def take_room(self, settings: DeviceSettings, takes_turns: bool) -> None:
        """Go on with the batches that there is room for. A vLLM that runs keeps its share."""
        if settings != self._settings:
            self._judges.clear()
            self._engine = self._engine if settings.uses_vllm else None
        self._settings, self._takes_turns = settings, takes_turns

    def sleep(self) -> None:
        self.has_weights = False
        for engine in filter(None, (self._engine, *self._judges.values())):
            engine.sleep()

    def close(self) -> None:
        if self._engine:
            self._engine.close()

    def load(self, weights: Weights) -> None:
        self._embeddings.clear()
        self.has_weights = False
        self.engine.load(weights)
        self.has_weights = True

    def generate(self, calibration_set: CalibrationSet, rows: Sequence[int]) -> list[Prediction]:
        """Write an answer to each of these calibration rows."""
        teacher = calibration_set.teacher
        prompts = [calibration_set.rows[row].prompted_as(teacher).tokens for row in rows]
        if calibration_set.first_token:
            return self._writer().varied(calibration_set, prompts, calibration_set.first_token)
        return self._answer([(calibration_set, prompts)], ()).predictions[0]

    def predict(self, asked: EvalRequest, model: object = None) -> Predictions:
        """Predict with the weights that are loaded, which are those of `model`."""
        tasks = {
            name: replace(task, head=task.head and task.head.as_head_of(model))
            for name, task in self._tasks.items()
        }
        parts = [(part, self._predict_part(part, tasks)) for part in asked.parts()]
        judged = {
            name: x
            for name in asked.rows
            if (x := tasks[name].scorer.judging) and not tasks[name].stands_for
        }
        for judge in dict.fromkeys(each.model for each in judged.values()):
            names = [name for name, each in judged.items() if each.model == judge]
            with self._judging(judge) as engine:
                for (part, given), name in product(parts, names):
                    if name in given:
                        rows = part.examples(tasks[name])
                        given[name] = _judged(engine, tasks[name], rows, given[name])
        return joined(given for _, given in parts)

    @contextmanager
    def _judging(self, model: Checkpoint) -> Iterator[Engine]:
        if model not in self._judges:
            self._judges[model] = Generator(
                self._settings, partial(self._load, model), model, model
            )
        if self._takes_turns:
            self._vacate()
        try:
            yield self._judges[model]
        finally:
            if self._takes_turns:
                self._vacate()

    def _vacate(self) -> None:
        self.sleep()
        self._model.release()
        release_gpu_memory(self._settings)

    def _answer(self, batches: Batches, requests: Sequence[LoglikelihoodRequest]) -> Answers:
        if not self._plan.layout.generates:
            return self.engine.answer(batches)
        return self._writer().answer(batches, requests)

    def _writer(self) -> Writer:
        base, family = self._plan.base, self._plan.layout.family
        return Writer(self.engine, self._detokenizer, base.positions, family.is_seq2seq)

    def _embed(self, task: Task, rows: Sequence[Tokens], key: str | None) -> torch.Tensor:
        if (vectors := self._embeddings.get((task.head, key))) is None:
            given: Any = self.engine.answer([(task, rows)]).predictions[0]
            vectors = torch.stack([prediction.answer for prediction in given])
        if key:
            self._embeddings[task.head, key] = vectors
        return vectors

    def _predict_part(self, asked: EvalRequest, tasks: Mapping[str, Task]) -> Predictions:
        """Predict the rows of all tasks in one call to the engine."""
        rows, predictions = {}, {}
        for name in asked.rows:
            examples = asked.examples(tasks[name])
            if tasks[name].stands_for:
                predictions[name] = self._for_agreement(
                    tasks[name], examples, asked.shown.get(name)
                )
            elif predictor := tasks[name].scorer.predictor:
                embed = partial(self._embed, tasks[name])
                predictions[name] = predictor.predict(
                    embed, asked.split, examples, asked.is_screening
                )
            else:
                rows[name] = examples
        batches = [
            (tasks[name], [row.tokens for row in examples if not row.loglikelihood_requests])
            for name, examples in rows.items()
        ]
        requests = [
            request
            for name, examples in rows.items()
            for at, row in enumerate(examples)
            for request in row.loglikelihood_requests
            or self._shown(name, row, asked.shown.get(name, ())[at : at + 1])
        ]
        given = self._answer(batches, requests)
        likelihoods = iter(given.likelihoods)
        for (name, examples), written in zip(
            rows.items(), map(iter, given.predictions), strict=True
        ):
            found, is_asked = [], asked.split != "test" or asked.with_probabilities
            keeps_probabilities = is_asked or tasks[name].metric.needs_probabilities
            for row in examples:
                if row.loglikelihood_requests:
                    read = islice(likelihoods, len(row.loglikelihood_requests))
                    totals = [(sum(each.by_token), each.is_greedy) for each in read]
                    found.append(Prediction("", loglikelihoods=totals))
                elif name in asked.shown:
                    found.append(
                        replace(next(written), log_probabilities=next(likelihoods).by_token)
                    )
                else:
                    whole = next(written)
                    found.append(
                        whole if keeps_probabilities else replace(whole, log_probabilities=())
                    )
            predictions[name] = found
        return predictions

    def _for_agreement(
        self, task: Task, rows: Sequence[Example], replies: Sequence[Answer] | None
    ) -> list[Prediction]:
        """Predict held-out rows. A generator reads the teacher's replies, or else its own."""
        if not task.kind.generates:
            given = self._answer([(task, [row.tokens for row in rows])], ()).predictions[0]
            return [
                replace(x, answer=x.answer.tolist()) if isinstance(x.answer, torch.Tensor) else x
                for x in given
            ]
        prompts = [row.tokens["input_ids"] for row in rows]
        if replies is None:
            written = self._answer([(task, [row.tokens for row in rows])], ()).predictions[0]
            replies = list(map(partial(self._reply_tokens, task), prompts, written))
        requests = [
            LoglikelihoodRequest(prompt + ids, len(ids))
            for prompt, ids in zip(prompts, map(as_list, replies), strict=True)
        ]
        read = self._answer([], requests).likelihoods
        return [Prediction(ids, x.by_token) for ids, x in zip(replies, read, strict=True)]

    def _reply_tokens(self, task: Task, prompt: list[int], reply: Prediction) -> list[int]:
        """Return a reply's tokens, with the end token if that is how it ended."""
        # With room for the end token, and for the one that vLLM writes after whatever it reads.
        limits = len(prompt) + task.max_new_tokens - 2, self._plan.layout.family.is_seq2seq
        ids = with_answer(self._tokenizer, prompt, whole_reply(reply, task.stop), *limits).ids
        has_end = not reply.ending and before_stop(reply.answer, task.stop) == reply.answer
        end = self._tokenizer.eos_token_id
        return ids[len(prompt) :] + [end] * (has_end and end is not None)

    def _shown(
        self, task: str, row: Example, answers: Sequence[Answer]
    ) -> list[LoglikelihoodRequest]:
        if not answers:
            return []
        prompt, is_seq2seq = row.tokens["input_ids"], self._plan.layout.family.is_seq2seq
        longest = len(prompt) + self._tasks[task].max_new_tokens - 1
        return [with_answer(self._tokenizer, prompt, str(x), longest, is_seq2seq) for x in answers]

    def _load(self, judge: Checkpoint) -> Any:
        return family_of(judge, True).load(judge, self._settings.dtype).to(self._settings.device)

    @cached_property
    def _tokenizer(self) -> Any:
        return load_tokenizer(self._plan.tokenizer or self._plan.base)

    @cached_property
    def _detokenizer(self) -> Detokenizer:
        # What an engine has written is cut at its end token already.
        return Detokenizer(self._tokenizer, ())


def _judged(
    judge: Engine, task: Task, rows: Sequence[Example], predictions: list[Prediction]
) -> list[Prediction]:
    assert task.scorer.judging
    prompts = JudgePrompts(task.scorer.judging)
    requests = [
        request
        for row, prediction in zip(rows, predictions, strict=True)
        for sample in prediction.samples
        for text in [str(before_stop(sample.answer, task.stop))]
        for request in prompts.loglikelihood_requests(row.details, text)
    ]
    read = judge.answer([], requests)
    verdicts = iter(prompts.verdicts([sum(each.by_token) for each in read.likelihoods]))
    judged = ([replace(x, verdict=next(verdicts)) for x in p.samples] for p in predictions)
    return [replace(first, others=others) for first, *others in judged]
