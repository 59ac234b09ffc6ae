"""What one worker does: put a model's weights into its engine, and mark rows with it."""

import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch

from raymerge.assembly.assembler import Assembler, LayerArrays
from raymerge.assembly.candidate import Candidate
from raymerge.assembly.factor_cache import FactorCache
from raymerge.checkpoints.reading import Checkpoint
from raymerge.engines import start_engine
from raymerge.engines.protocol import Engine, EngineSettings
from raymerge.job import Split
from raymerge.plan import Plan
from raymerge.tasks.metrics import Marks, exact_match

Model = Candidate | Checkpoint
#: For each task, the indices of some of its rows.
RowSet = Mapping[str, Sequence[int]]


@dataclass(frozen=True)
class Request:
    model: Model
    split: Split
    rows: RowSet


@dataclass(frozen=True)
class Outcome:
    marks: Marks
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
        self._engine_id = uuid.uuid4().hex[:8]

    @cached_property
    def engine(self) -> Engine:
        plan = self._plan
        share = plan.job.resources.gpu_memory_share
        tokenizer = plan.tokenizer or plan.base
        return start_engine(self._settings, plan.base, tokenizer, plan.layout, plan.tasks, share)

    def score(self, request: Request) -> Outcome:
        hits, misses = self._cache.hits, self._cache.misses
        costs = self.load(request.model)
        started = self._clock()
        asked = [
            (self._tasks[name], [self._tasks[name].examples[request.split][row] for row in rows])
            for name, rows in request.rows.items()
        ]
        answers = self.engine.answer([(task, [row.tokens for row in rows]) for task, rows in asked])
        marks = {
            task.name: [
                exact_match(answer, row.answer, task.stop)
                for answer, row in zip(given, rows, strict=True)
            ]
            for (task, rows), given in zip(asked, answers, strict=True)
        }
        costs |= {
            "scoring_seconds": self._clock() - started,
            "factor_hits": self._cache.hits - hits,
            "factor_misses": self._cache.misses - misses,
        }
        return Outcome(marks, costs, self._engine_id)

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

    def _weights(self, model: Model, previous: Model | None) -> Iterator[tuple[str, torch.Tensor]]:
        layout = self._plan.layout
        if isinstance(model, Checkpoint):
            return ((name, layout.read(model, name, self._plan.base)) for name in layout.shapes)
        if isinstance(previous, Candidate) and self.engine.takes_partial_loads:
            return self._assembler.weights(model, previous)
        return self._assembler.weights(model)

    def _clock(self) -> float:
        if self._settings.on_gpu:
            torch.cuda.synchronize()
        return time.perf_counter()
