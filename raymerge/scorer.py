"""What one worker does: put a model's weights into its engine, and answer rows with it."""

import time
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import Any

import torch

from raymerge.assembly.assembler import Assembler, LayerArrays
from raymerge.assembly.candidate import Candidate
from raymerge.checkpoints.families import family_of, load_model
from raymerge.checkpoints.reading import Checkpoint, load_tokenizer
from raymerge.engines import start_engine
from raymerge.engines.judge import JudgePrompts
from raymerge.engines.protocol import Engine, EngineSettings
from raymerge.engines.transformers_engine import Generator
from raymerge.grading import Questionnaire, Replies
from raymerge.plan import Plan
from raymerge.statistics.factor_cache import FactorCache
from raymerge.tasks.example import Example, Reading, Reply
from raymerge.tasks.metrics import before_stop
from raymerge.tasks.prompts import with_answer
from raymerge.tasks.task import Task

Model = Candidate | Checkpoint


@dataclass(frozen=True)
class Request:
    model: Model
    asked: Questionnaire


@dataclass(frozen=True)
class Outcome:
    replies: Replies
    #: Seconds of assembly, swap and scoring, and the factor cache's hits and misses.
    costs: dict[str, float]
    engine_id: str


class Scorer:
    def __init__(self, plan: Plan, settings: EngineSettings, layers: Sequence[LayerArrays]) -> None:
        self._plan, self._settings = plan, settings
        self._tasks = {task.name: task for task in plan.tasks}
        self._cache = FactorCache(int(plan.job.resources.factor_cache_gb * 1e9))
        self._assembler = Assembler(plan.layout, layers, self._cache, settings.device)
        self._loaded: Model | None = None
        self._judges: dict[Checkpoint, Engine] = {}
        self._engine_id = uuid.uuid4().hex[:8]

    @cached_property
    def engine(self) -> Engine:
        plan = self._plan
        share = plan.job.resources.gpu_memory_share * min(plan.job.resources.gpus or 1, 1)
        tokenizer = plan.tokenizer or plan.base
        return start_engine(self._settings, plan.base, tokenizer, plan.layout, plan.tasks, share)

    def score(self, request: Request) -> Outcome:
        hits, misses = self._cache.hits, self._cache.misses
        costs = self.load(request.model)
        started = self._clock()
        replies = self._reply(request.asked)
        costs |= {
            "scoring_seconds": self._clock() - started,
            "factor_hits": self._cache.hits - hits,
            "factor_misses": self._cache.misses - misses,
        }
        return Outcome(replies, costs, self._engine_id)

    def load(self, model: Model) -> dict[str, float]:
        """Make `model` the live one. Each tensor goes to the engine as soon as it is made."""
        assembly = 0.0

        def timed(
            weights: Iterator[tuple[str, torch.Tensor]],
        ) -> Iterator[tuple[str, torch.Tensor]]:
            nonlocal assembly
            resumed = self._clock()
            for item in weights:
                assembly += self._clock() - resumed
                yield item
                resumed = self._clock()

        engine, started = self.engine, self._clock()
        if model != self._loaded:
            # If the load fails halfway, the engine holds neither model.
            previous, self._loaded = self._loaded, None
            engine.load(timed(self._weights(model, previous)))
            self._loaded = model
        return {"assembly_seconds": assembly, "swap_seconds": self._clock() - started - assembly}

    def layer_weights(self, position: int, candidate: Candidate) -> dict[str, torch.Tensor]:
        weights = self._assembler.layer_weights(position, candidate)
        return {name: tensor.cpu() for name, tensor in weights}

    def _reply(self, asked: Questionnaire) -> Replies:
        rows = {
            name: [self._tasks[name].examples[asked.split][row] for row in indices]
            for name, indices in asked.rows.items()
        }
        questions = [
            (self._tasks[name], [row.tokens for row in own if not row.readings])
            for name, own in rows.items()
        ]
        readings = [
            reading
            for name, own in rows.items()
            for at, row in enumerate(own)
            for reading in row.readings
            or self._shown(name, row, asked.shown.get(name, ())[at : at + 1])
        ]
        given = self.engine.answer(questions, readings)
        likelihoods, replies = iter(given.likelihoods), {}
        for (name, own), written in zip(rows.items(), map(iter, given.replies), strict=True):
            found = []
            for row in own:
                if row.readings:
                    read = islice(likelihoods, len(row.readings))
                    found.append(Reply("", readings=[(sum(x.by_token), x.is_greedy) for x in read]))
                elif name in asked.shown:
                    found.append(Reply(next(written).answer, next(likelihoods).by_token))
                else:
                    reply = next(written)
                    is_whole = asked.split != "test" or asked.with_probabilities
                    found.append(reply if is_whole else Reply(reply.answer))
            replies[name] = self._judged(self._tasks[name], own, found)
        return replies

    def _shown(self, task: str, row: Example, answers: Sequence[str]) -> list[Reading]:
        if not answers:
            return []
        prompt = row.tokens["input_ids"]
        longest = len(prompt) + self._tasks[task].spec.max_new_tokens - 1
        is_seq2seq = self._plan.layout.family == "seq2seq"
        return [with_answer(self._tokenizer, prompt, own, longest, is_seq2seq) for own in answers]

    def _judged(self, task: Task, rows: Sequence[Example], replies: list[Reply]) -> list[Reply]:
        if not (judging := task.marker.judging):
            return replies
        if (model := judging.model) not in self._judges:
            live = load_model(model, family_of(model, True), self._settings.dtype, unties=False)
            self._judges[model] = Generator(self._settings, live, model, model)
        texts = [str(before_stop(reply.answer, task.stop)) for reply in replies]
        prompts = [row.details for row in rows]
        verdicts = JudgePrompts(judging).refusals(self._judges[model], prompts, texts)
        return [replace(reply, refused=own) for reply, own in zip(replies, verdicts, strict=True)]

    @cached_property
    def _tokenizer(self) -> Any:
        return load_tokenizer(self._plan.tokenizer or self._plan.base)

    def _weights(self, model: Model, previous: Model | None) -> Iterator[tuple[str, torch.Tensor]]:
        layout = self._plan.layout
        if isinstance(model, Checkpoint):
            return ((name, layout.read(model, name, self._plan.base)) for name in layout.shapes)
        if isinstance(previous, Candidate) and self.engine.takes_partial_loads:
            return self._assembler.weights(model, previous)
        return self._assembler.weights(model)

    def _clock(self) -> float:
        if self._settings.on_gpu:
            torch.cuda.current_stream().synchronize()
        return time.perf_counter()
