"""Having an engine write whole replies: each sample, its reasoning, and on past our own limits."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import islice

from raymerge.config.tasks import Sampling
from raymerge.evaluation.engines.engine import (
    Answers,
    Batches,
    Decoding,
    Detokenizer,
    Engine,
    Written,
)
from raymerge.tasks.example import Ending, Limits, LoglikelihoodRequest, Prediction, Tokens
from raymerge.tasks.outputs import NextTokens, Outputs
from raymerge.tasks.reasoning import is_looping, left_open, split_reasoning

# Each pass may write this many times the last one's tokens. Between passes, loops are ended.
_FIRST_EXTENSION, _GROWTH = 256, 2
_PROMPT_END_TOKENS = 8


@dataclass(frozen=True)
class _Pass:
    max_new_tokens: int
    stop: tuple[str, ...]
    sampling: Sampling | None
    head: None = None
    outputs: Outputs = field(default_factory=NextTokens, compare=False)
    limits: Limits = field(default_factory=Limits)


@dataclass
class _Reply:
    task: Decoding
    sampling: Sampling | None
    row: Tokens
    #: The marker with which the prompt has opened the reasoning.
    opening: str
    written: Written

    @property
    def parts(self) -> tuple[str, str]:
        reasoning, answer = split_reasoning(self.opening + str(self.written.answer))
        return reasoning.removeprefix(self.opening), answer

    @property
    def reasons(self) -> bool:
        return bool(self.opening or self.parts[0])

    @property
    def ending(self) -> Ending | None:
        if self.written.has_end or any(stop in self.parts[1] for stop in self.task.stop):
            return None
        return "loop" if is_looping(self.written.ids) else "cut"

    def prediction(self) -> Prediction:
        reasoning, answer = self.parts
        length = len(self.written.ids)
        return Prediction(answer, reasoning=reasoning, length=length, ending=self.ending)


@dataclass(frozen=True)
class Writer:
    engine: Engine
    detokenizer: Detokenizer
    positions: int
    is_seq2seq: bool

    def answer(self, batches: Batches, requests: Sequence[LoglikelihoodRequest] = ()) -> Answers:
        """Return what the engine would, with each reply's reasoning apart from its answer."""
        passes = [
            (task, _Pass(task.max_new_tokens, task.stop, sampling), rows)
            for task, rows in batches
            for sampling in _samples(task.sampling)
        ]
        given = self.engine.answer([(first, rows) for _, first, rows in passes], requests)
        replies = [
            [self._reply(task, first.sampling, *pair) for pair in zip(rows, written, strict=True)]
            for (task, first, rows), written in zip(passes, given.predictions, strict=True)
        ]
        step = _FIRST_EXTENSION
        while self._go_on([reply for some in replies for reply in some], step):
            step *= _GROWTH
        by_sample = ([reply.prediction() for reply in some] for some in replies)
        predictions = [
            [
                replace(first, others=others) if others else first
                for first, *others in zip(
                    *islice(by_sample, len(_samples(task.sampling))), strict=True
                )
            ]
            for task, _ in batches
        ]
        return Answers(predictions, given.likelihoods)

    def varied(
        self, task: Decoding, rows: Sequence[Tokens], first_token: Sampling
    ) -> list[Prediction]:
        """Return a reply to each row, whose first token has a sampling of its own."""
        (given,) = self.engine.answer([(_Pass(1, (), first_token), rows)]).predictions
        replies = [
            self._reply(task, task.sampling, *pair) for pair in zip(rows, given, strict=True)
        ]
        self._go_on(replies, task.max_new_tokens)
        return [reply.prediction() for reply in replies]

    def _reply(
        self, task: Decoding, sampling: Sampling | None, row: Tokens, written: Prediction
    ) -> _Reply:
        assert isinstance(written, Written)
        opening = left_open(self.detokenizer.text(row["input_ids"][-_PROMPT_END_TOKENS:]))
        return _Reply(task, sampling, row, opening, written)

    def _go_on(self, replies: Sequence[_Reply], step: int) -> bool:
        """Add a pass to the replies that have no end yet, and return whether there were any."""
        groups = defaultdict(list)
        for reply in (reply for reply in replies if reply.ending == "cut"):
            task, length = reply.task, len(reply.written.ids)
            limit = max(task.max_new_tokens, task.limits[reply.reasons])
            room = min(limit, self.positions - len(reply.row["input_ids"])) - length
            if room > 0:
                # A stop string is for the answer, and a decoder of its own has to start again.
                count = min(room, max(step, task.max_new_tokens)) + length * self.is_seq2seq
                groups[_Pass(count, () if reply.reasons else task.stop, reply.sampling)].append(
                    reply
                )
        batches = [
            (each, [x.row | {"input_ids": [*x.row["input_ids"], *self._kept(x)]} for x in some])
            for each, some in groups.items()
        ]
        given = self.engine.answer(batches).predictions if batches else []
        for some, more in zip(groups.values(), given, strict=True):
            for reply, added in zip(some, more, strict=True):
                assert isinstance(added, Written)
                whole = self.detokenizer.written([*self._kept(reply), *added.ids])
                # An engine that adds nothing has met an end that isn't among the tokens.
                has_end = added.has_end or len(whole.ids) <= len(reply.written.ids)
                reply.written = replace(whole, has_end=has_end)
        return bool(batches)

    def _kept(self, reply: _Reply) -> Sequence[int]:
        return () if self.is_seq2seq else reply.written.ids


def _samples(sampling: Sampling | None) -> list[Sampling | None]:
    if sampling is None:
        return [None]
    first = sampling.seed * sampling.samples
    return [sampling.model_copy(update={"seed": first + at}) for at in range(sampling.samples)]
