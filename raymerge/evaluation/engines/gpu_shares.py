"""Divides a GPU among the engine, the judges, assembly and the layers that are kept for it."""

import math
from dataclasses import dataclass

#: What vLLM takes of a GPU that has room, which leaves the rest to the judges and the layers.
USUAL_SHARE = 0.6
# What a sleeping vLLM still holds, such as its CUDA graphs.
_ASLEEP_SHARE = 0.05


@dataclass(frozen=True)
class GpuShares:
    engine: float
    #: The tokens that a batch on transformers has room for.
    tokens: float
    #: Whether the engine must sleep while a judge runs.
    takes_turns: bool
    #: The most that scoring needs at once, and what is left for keeping layers.
    peak: float
    spare: float


@dataclass(frozen=True)
class ScoringMemory:
    """The bytes that scoring takes of each of a worker's GPUs."""

    assembly: float
    #: What the engine takes before any token, and for each token.
    weights: float
    token_bytes: float
    #: The tokens of the longest row, and those of batches that keep the GPU busy.
    least_tokens: float
    ample_tokens: float
    #: Each judge's weights, and the largest batch of any.
    judges: tuple[float, ...]
    judge_batch: float
    is_vllm: bool

    @property
    def least_engine(self) -> float:
        return self.weights + self.token_bytes * self.least_tokens

    def shares(self, room: float, total: float, asked: float | None = None) -> GpuShares:
        """Divide this much room on a GPU of `total` bytes. vLLM gets any that are `asked` for."""
        asked = asked if self.is_vllm else None
        ample = max(self.weights + self.token_bytes * self.ample_tokens, self.least_engine)
        judges, passing = sum(self.judges), max(self.assembly, self.judge_batch)
        takes_turns = bool(judges) and judges + self._with(asked or ample, passing) > room
        if takes_turns:
            judges, passing = 0, self.assembly
        wanted = max(ample, USUAL_SHARE * total * self.is_vllm)
        fitting = max(min(wanted, room - judges - passing * self.is_vllm), self.least_engine)
        tokens = math.inf
        if fitting < ample:
            # A power of two, so that a little more or less free memory changes no batch.
            tokens = 2 ** int(math.log2(max((fitting - self.weights) / self.token_bytes, 4)))
        engine = asked or fitting
        judging = max(self.judges, default=0) + self.judge_batch
        judging += _ASLEEP_SHARE * engine * self.is_vllm
        peak = max(judges + self._with(engine, passing), judging)
        return GpuShares(engine, tokens, takes_turns, peak, max(room - peak, 0))

    def _with(self, engine: float, passing: float) -> float:
        """Count an engine with other work. vLLM keeps its cache, and transformers frees its own."""
        return engine + passing if self.is_vllm else max(engine, self.weights + passing)
