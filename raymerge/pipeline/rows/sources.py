"""The interface of a source of rows that needs a worker, and a model that writes prompts."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from raymerge.config.tasks import Columns, Sampling
from raymerge.methods.departure import departures, middle_states
from raymerge.models.checkpoints.checkpoint import Checkpoint
from raymerge.pipeline.context import EvalContext
from raymerge.pipeline.rows.needs import FEW_ROWS, Need
from raymerge.pipeline.rows.prompting import (
    Openings,
    framed_like,
    more_like,
    user_turn,
    whole_prompts,
)
from raymerge.runtime.worker import Work, Worker
from raymerge.storage.store.artifacts import Store
from raymerge.tasks.data.row import Row
from raymerge.tasks.example import Example, Prediction, Tokens
from raymerge.tasks.kinds import kind_of
from raymerge.tasks.kinds.kind import TaskSources
from raymerge.tasks.outputs import NextTokens
from raymerge.tasks.plan import CalibrationSet

Record = dict[str, Any]
#: A model that writes fewer whole prompts than this is no writer.
LEAST_ROWS = 16
_SAMPLES_A_CALL, _MOST_SAMPLES_A_ROW = 128, 4
# An expert writes this many times what it needs, and keeps those on which it departs most.
_SURPLUS = 1.5
# A row is in an expert's field if it departs more there than on this share of general prompts.
_OF_GENERAL_PROMPTS = 0.75
_LONGEST_COMPARED = 512
_PROMPTS_ANSWERED, _OPENING_TOKENS = 32, 8
# At temperature 1, one chat model opens 56% of its prompts with "Can", and few with an order.
_GENERAL_FIRST_TOKEN = Sampling(temperature=2, top_k=256)


@dataclass(frozen=True)
class Provided:
    #: For each of the source's needs.
    records: list[list[Record]]
    notices: list[str]
    #: False if the budget stopped it early.
    is_whole: bool = True


@dataclass
class RowSource(ABC):
    needs: list[Need]
    sources: TaskSources

    @abstractmethod
    def key(self, store: Store) -> object:
        """Return all that decides the rows, besides the base and the general prompts."""

    @abstractmethod
    def provide(self, workers: EvalContext, general: Sequence[str], deadline: float) -> Provided:
        """Make the rows. `general` has the prompts that the base wrote, if it is a chat model."""

    @abstractmethod
    def check(self) -> None:
        """Read the source's own files, so that a fault in them shows before a worker starts."""

    def longest_requests(self) -> list[CalibrationSet]:
        """Return requests as long as any that the engine will be given, to size it by."""
        return []

    def _tokens(self, rows: list[Row]) -> list[Tokens]:
        """Tokenize rows that have the default columns, as the first task would."""
        spec = self.needs[0].spec.model_copy(update={"columns": Columns()})
        source = self.sources.file.job.pool or self.sources.file.folder
        limit = min(_LONGEST_COMPARED, self.sources.base.positions)
        inputs = kind_of(spec).inputs(self.sources, source, rows, spec)
        return [{key: ids[-limit:] for key, ids in row.items()} for row in inputs]

    def _departures(
        self, workers: EvalContext, rows: list[Row], general: Sequence[str]
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return each expert's departure on each row, and what is usual outside its field."""
        layout = self.sources.layout
        rows = [*rows, *(Row("general", {"prompt": text}) for text in general)]
        tokens = self._tokens(rows)

        def states(worker: Worker, checkpoint: Checkpoint) -> torch.Tensor:
            return middle_states(worker.model, checkpoint, layout, tokens)

        models = [self.sources.base, *(need.teacher for need in self.needs)]
        found = dict(workers.each("Finding the experts' fields", states, models, Work.MODEL))
        table = torch.stack([departures(found[at], found[0]) for at in range(1, len(models))])
        own, others = table.split([len(rows) - len(general), len(general)], dim=1)
        usual = others.quantile(_OF_GENERAL_PROMPTS, dim=1) if general else torch.zeros(len(table))
        return own, usual


class WrittenPrompts(RowSource):
    """Has a model write prompts for one task: more like its examples, or as a user would."""

    @cached_property
    def _examples(self) -> list[str]:
        spec = self.needs[0].spec
        if not spec.calibration:
            return []
        rows = kind_of(spec).read_rows(spec.calibration, spec)
        chosen = self.sources.separation.choose_rows("shot", spec.calibration, spec, FEW_ROWS, rows)
        return [f"{row.require(spec.columns.prompt)}" for row in chosen]

    @cached_property
    def _writing(self) -> tuple[Checkpoint, Openings]:
        need, base, tokenizer = self.needs[0], self.sources.base, self.sources.tokenizer
        if need.spec.chat and tokenizer.chat_template and not self._examples:
            # A fine-tune may have lost the skill of following a topic over several turns.
            writer = base if need.about and base.has_chat_template() else need.teacher
            return writer, user_turn(tokenizer, need.about, base.positions)
        # The expert would answer the examples, where the base goes on with their list.
        return base, more_like(tokenizer, self._examples, need.about, base.positions)

    def key(self, store: Store) -> object:
        job, need = self.sources.file.job, self.needs[0]
        asked = job.write_rows, job.search.seed, need.spec.columns.prompt, need.is_guard
        return store.fingerprint(need.teacher), vars(self._writing[1]), asked

    def check(self) -> None:
        with self.sources.file.blaming("tasks", self.needs[0].index):
            _ = self._writing

    def longest_requests(self) -> list[CalibrationSet]:
        request = self._request(range(len(self._writing[1].ids)))
        # With room for a written prompt to be followed by the opening of a reply.
        room = min(2 * request.max_new_tokens, self.sources.base.positions // 2)
        return [replace(request, max_new_tokens=room)]

    def provide(self, workers: EvalContext, general: Sequence[str], deadline: float) -> Provided:
        need, wanted = self.needs[0], self.sources.file.job.write_rows
        enough = wanted if need.is_guard else math.ceil(_SURPLUS * wanted)
        prompts, is_whole = self._written(workers, general, enough, deadline)
        column, notices = need.spec.columns.prompt, []
        if len(prompts) < min(LEAST_ROWS, wanted):
            return Provided(
                [[]],
                [f"{need.spec.name}: {self._writing[0]} wrote too few whole prompts."],
                is_whole,
            )
        if not need.is_guard:
            rows = [Row("written", {"prompt": text}) for text in prompts]
            (own,), (usual,) = self._departures(workers, rows, general)
            kept = sorted(own.argsort(descending=True, stable=True)[:wanted].tolist())
            prompts = [prompts[at] for at in kept]
            doubt = None
            if not self._examples and own[kept].median() <= usual:
                doubt = "departs from the base no more on the written prompts than on general ones"
            elif self._writing[0] == need.teacher and self._are_answers(workers, prompts):
                doubt = "wrote answers in place of prompts"
            if doubt:
                notices.append(
                    f"{need.spec.name}: its expert {doubt}, as when it was trained on answers "
                    "alone. Agreement on those says little of its field, so give the task 8 or "
                    "more `calibration` prompts."
                )
        return Provided([[{column: text} for text in prompts]], notices, is_whole)

    def _are_answers(self, workers: EvalContext, prompts: list[str]) -> bool:
        """Whether most of the expert's replies open with the same word as their prompts."""
        asked = prompts[:_PROMPTS_ANSWERED]
        tokens = self._tokens([Row("written", {"prompt": text}) for text in asked])
        request = replace(
            self._request(range(0)), rows=[Example(row, None) for row in tokens],
            max_new_tokens=_OPENING_TOKENS, sampling=None,
        )  # fmt: skip
        ((_, replies),) = workers.executor.map(_write, [request], Work.ENGINE)
        alike = sum(
            f"{reply.answer}".split()[:1] == prompt.split()[:1]
            for prompt, reply in zip(asked, replies, strict=True)
        )
        return 2 * alike > len(asked)

    def _written(
        self, workers: EvalContext, general: Sequence[str], enough: int, deadline: float
    ) -> tuple[list[str], bool]:
        """Return whole prompts in the order of their draws, and whether there was time for all."""
        size, prompts = min(_SAMPLES_A_CALL, 2 * enough), list[str]()
        starts = range(0, _MOST_SAMPLES_A_ROW * enough, size)
        title, at_once = (
            f"Writing prompts for {self.needs[0].spec.name}",
            workers.executor.concurrency(Work.ENGINE),
        )
        with workers.progress.bar(title) as advance:
            for wave in range(0, len(starts), at_once):
                requests = [
                    self._request(range(x, x + size)) for x in starts[wave : wave + at_once]
                ]
                # In order, and no further than one worker would have gone.
                for _, samples in sorted(workers.executor.map(_write, requests, Work.ENGINE)):
                    whole = whole_prompts(samples, [*self._examples, *general, *prompts])
                    prompts += framed_like(self._examples, whole)
                    advance(f"{len(prompts)} are whole.")
                    if len(prompts) >= enough or len(prompts) < min(LEAST_ROWS, enough) / 2:
                        return prompts[:enough], True
                if time.monotonic() > deadline:
                    return prompts, False
        return prompts, True

    def _request(self, draws: range) -> CalibrationSet:
        (writer, openings), need = self._writing, self.needs[0]
        rows = [Example(tokens, None) for tokens in openings.rows(draws)]
        # An expert that is near the base would otherwise repeat the base's own draws.
        sampling = Sampling(seed=2 * self.sources.file.job.search.seed + need.is_guard)
        decoding = openings.max_new_tokens, openings.stop, writer, NextTokens(), sampling
        first = _GENERAL_FIRST_TOKEN.with_defaults(seed=sampling.seed) if need.is_guard else None
        return CalibrationSet(need.spec.name, writer, rows, 1.0, *decoding, first_token=first)


def _write(worker: Worker, request: CalibrationSet) -> list[Prediction]:
    worker.load(request.teacher)
    return worker.runner.generate(request, range(len(request.rows)))
