"""A worker: all that one process keeps on one device, from a run's first stage to its last."""

import uuid
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import TypeVar

import torch

from raymerge.evaluation.engines.gpu_shares import ScoringMemory
from raymerge.evaluation.engines.vllm_sizes import engine_length, longest_sequence
from raymerge.evaluation.grading import Predictions, ScoreRequest
from raymerge.evaluation.runner import ModelRunner
from raymerge.methods.assembly.assembler import Assembler
from raymerge.methods.assembly.candidate import Candidate, Model
from raymerge.methods.assembly.layer_arrays import LayerArrays
from raymerge.methods.linalg.factor_cache import FactorCache
from raymerge.models.checkpoints.checkpoint import Checkpoint
from raymerge.models.device import DeviceSettings, accelerator, release_gpu_memory
from raymerge.models.layout.layers import Weights
from raymerge.models.memory import FreeMemory, one_more_setback
from raymerge.models.resident import ResidentModel
from raymerge.report.progress import silence_libraries
from raymerge.runtime.process import return_freed_memory
from raymerge.tasks.plan import Plan
from raymerge.training.group import Group

Item = TypeVar("Item")
Value = TypeVar("Value")


class Work(Enum):
    """What a stage does on a worker, which decides what the worker keeps in memory for it."""

    #: Arithmetic on stored tensors, with no model. One process may do several calls at once.
    TENSORS = auto()
    #: Passes through the resident model.
    MODEL = auto()
    #: Assembling candidates, and running the engine.
    ENGINE = auto()


@dataclass(frozen=True)
class Outcome:
    predictions: Predictions
    #: Seconds of assembly, swap and scoring, and the factor cache's hits and misses.
    costs: dict[str, float]
    engine_id: str
    #: The worker's `present_speed` afterwards, where a generator's budget needs it.
    speed: float | None = None


@dataclass(frozen=True)
class WorkerSetup:
    plan: Plan
    settings: DeviceSettings
    #: What scoring takes of a GPU. Without it, no layers are kept there.
    scoring: ScoringMemory | None = None
    #: Setups with the same id differ only in their rows, and can share one worker's engine.
    id: str = field(default_factory=lambda: uuid.uuid4().hex)

    def fits_engine(self, plan: Plan) -> bool:
        """Whether an engine that was started for this setup can take another plan's rows."""
        return not self.settings.uses_vllm or longest_sequence(plan) <= engine_length(self.plan)

    @property
    def rereads_layers(self) -> bool:
        return bool(self.plan.tasks or self.plan.polish)

    @property
    def leaves_process_clean(self) -> bool:
        """Whether a later run may use the process. Only its end is sure to free vLLM's memory."""
        return not self.settings.uses_vllm

    def start(self, earlier: "Worker | None" = None) -> "Worker":
        """Return a worker, which is the earlier one if only the rows have changed."""
        silence_libraries()
        if earlier and earlier.setup_id == self.id:
            earlier.take_rows(self.plan, self.scoring)
            return earlier
        if earlier:
            earlier.close()
        return Worker(self.plan, self.settings, self.scoring, self.id)


class Worker:
    def __init__(
        self,
        plan: Plan,
        settings: DeviceSettings,
        scoring: ScoringMemory | None = None,
        setup_id: str = "",
    ) -> None:
        self.plan, self.settings, self.device = plan, settings, settings.device
        self._scoring, self.setup_id = scoring, setup_id
        self.model = ResidentModel(plan.base, plan.layout, self.device)
        self.runner = ModelRunner(plan, settings, self.model)
        self._cache = FactorCache(int(plan.job.resources.factor_cache_gb * 1e9))
        self.assembler = Assembler(plan.layout, [], self._cache, self.device)
        if settings.on_gpu:
            # Importing vLLM does this, and a recipe's rounds must round alike before and after.
            torch.backends.cuda.enable_cudnn_sdp(False)
        self._work: Work | None = None
        self._loaded: Model | None = None
        self._engine_id = uuid.uuid4().hex[:8]
        #: For each kind of work, how often it has run out of memory on the GPU.
        self._setbacks = Counter[Work | None]()
        #: What vLLM has of the GPU, which can't change once it has started.
        self._engine_bytes: float | None = None

    def take_rows(self, plan: Plan, scoring: ScoringMemory | None) -> None:
        self.plan, self._scoring = plan, scoring
        self.runner.take_rows(plan)
        # So that the next call counts anew what its device has to spare.
        self._work = None

    def prepare(self, work: Work, layers: Sequence[LayerArrays], threads: int) -> None:
        """Free what another kind of work has left, and take up the layers that are now shared."""
        # Rounding can depend on the thread count.
        torch.set_num_threads(threads)
        self.assembler.take_layers(layers)
        self._turn_to(work)

    def _turn_to(self, work: Work) -> None:
        if work != self._work:
            self._work, self._loaded = work, None
            self.runner.sleep()
            self.free()
            self.assembler.resident_bytes = 0
            if work == Work.ENGINE and self._scoring:
                self._divide_gpu(self._scoring)

    def _divide_gpu(self, scoring: ScoringMemory) -> None:
        """Share out what is free of this worker's part of its GPU, on which it now has nothing."""
        (free, total), asked = accelerator().mem_get_info(), self.plan.job.resources
        part = total * min(asked.gpus or 1, 1)
        room = self._room().device * part / max(free, part)
        engine = self._engine_bytes or (asked.gpu_memory_share and asked.gpu_memory_share * part)
        shares = scoring.shares(room, part, engine)
        self._engine_bytes, self.assembler.resident_bytes = shares.engine, shares.spare
        fitted = replace(
            self.settings, engine_share=shares.engine / total, most_tokens=shares.tokens
        )
        self.runner.take_room(fitted, shares.takes_turns)

    def alone(self) -> Group:
        """Free what this worker holds, and return a group of one that has the room."""
        self.free()
        return Group(self._room())

    def _room(self) -> FreeMemory:
        return FreeMemory.measure(self.settings.on_gpu, setbacks=self._setbacks[self._work])

    def retrying(self, function: Callable[["Worker", Item], Value], item: Item) -> Value:
        """Call a function, and again with less of the GPU each time that it runs out of memory."""
        work = self._work
        while True:
            try:
                return function(self, item)
            except torch.OutOfMemoryError as error:
                self._setbacks[self._work] = one_more_setback(self._setbacks[self._work], error)
            # Only here are the failed call's tensors free, which the error's frames held.
            self._work = None
            self._turn_to(work or Work.ENGINE)

    def close(self) -> None:
        # First too, since a sleeping vLLM has to take its memory back before it can close.
        self.free()
        self.runner.close()
        self.free()

    def score(self, request: ScoreRequest) -> Outcome:
        return self.retrying(Worker._score, request)

    def _score(self, request: ScoreRequest) -> Outcome:
        hits, misses = self._cache.hits, self._cache.misses
        costs = self.load(request.model)
        costs |= {
            "factor_hits": self._cache.hits - hits,
            "factor_misses": self._cache.misses - misses,
        }
        return self._outcome(request, costs)

    def score_trained(
        self, train: Callable[[], Mapping[str, torch.Tensor]], request: ScoreRequest
    ) -> Outcome:
        """Score the weights that `train` makes of the request's model. The engine sleeps for it."""
        clock, started = self.settings.clock, self.settings.clock()
        self._turn_to(Work.MODEL)
        weights = self.retrying(lambda *_: train(), None)
        costs = {"training_seconds": clock() - started}
        self._turn_to(Work.ENGINE)

        def score(*_: object) -> Outcome:
            started = clock()
            self.runner.load(weights.items())
            return self._outcome(request, costs | {"swap_seconds": clock() - started})

        return self.retrying(score, None)

    def _outcome(self, request: ScoreRequest, costs: dict[str, float]) -> Outcome:
        started = self.settings.clock()
        predictions = self.runner.predict(request.asked, request.model)
        seconds = self.settings.clock() - started
        is_paced = self.plan.job.has_budget and self.plan.layout.generates
        speed = self.settings.present_speed() if is_paced else None
        return Outcome(predictions, costs | {"scoring_seconds": seconds}, self._engine_id, speed)

    def unkept_weights(self, candidate: Candidate) -> Weights:
        """Assemble a candidate, and keep no factors to lie beside an optimiser's state."""
        assembler = Assembler(self.plan.layout, self.assembler.layers, FactorCache(0), self.device)
        return assembler.weights(candidate)

    def load(self, model: Model) -> dict[str, float]:
        """Make `model` the engine's. Each tensor goes to the engine as soon as it is made."""
        assembly, clock = 0.0, self.settings.clock

        def timed(weights: Weights) -> Weights:
            nonlocal assembly
            resumed = clock()
            for item in weights:
                assembly += clock() - resumed
                yield item
                resumed = clock()

        # Started first, so that its start isn't counted as a swap.
        _, started = self.runner.engine, clock()
        if model != (previous := self._loaded if self.runner.has_weights else None):
            self.runner.load(timed(self._weights(model, previous)))
            self._loaded = model
        return {"assembly_seconds": assembly, "swap_seconds": clock() - started - assembly}

    def get_ready_for_trials(self) -> None:
        for task in self.plan.tasks:
            task.scorer.prepare()
        _ = self.runner.engine

    def layer_weights(self, candidate: Candidate, position: int) -> dict[str, torch.Tensor]:
        weights = self.assembler.layer_weights(position, candidate)
        return {name: tensor.cpu() for name, tensor in weights}

    def _weights(self, model: Model, previous: Model | None) -> Weights:
        if isinstance(model, Checkpoint):
            return self.plan.layout.read_all(model, self.plan.base)
        if isinstance(previous, Candidate) and self.runner.engine.takes_partial_loads:
            return self.assembler.weights(model, previous)
        return self.assembler.weights(model)

    def free(self) -> None:
        self.model.release()
        self.assembler.release()
        self._cache.clear()
        release_gpu_memory(self.settings)
        return_freed_memory()
