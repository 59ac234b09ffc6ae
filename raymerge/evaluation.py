"""Scoring whole models on the workers, and keeping the marks so that none is paid for twice."""

from collections.abc import Sequence
from dataclasses import asdict, astuple

import torch

from raymerge.assembly.candidate import Candidate
from raymerge.assembly.preparation import Preparation
from raymerge.checkpoints.reading import Checkpoint
from raymerge.cluster.scorers import ScorerPool
from raymerge.engines import engine_version
from raymerge.engines.protocol import EngineSettings
from raymerge.job import Split
from raymerge.plan import Plan
from raymerge.progress import Progress
from raymerge.scorer import Model, Request, RowSet
from raymerge.searching.rungs import rung_rows
from raymerge.statistics.store import Store, digest
from raymerge.tasks.metrics import Marks, join_marks
from raymerge.tasks.task import Task


def row_sets(plan: Plan, split: Split) -> Sequence[RowSet]:
    """The pieces in which a split is always scored.

    A row's result can depend, by rounding, on its batch. With fixed pieces, `raymerge eval`
    forms the batches that the search did, and gets the same marks.
    """
    counts = {task.name: len(task.examples[split]) for task in plan.tasks_with(split)}
    if split == "validation":
        return rung_rows(counts, plan.job.search)
    return [{name: range(count)} for name, count in counts.items()]


class MarkCache:
    def __init__(
        self, plan: Plan, settings: EngineSettings, preparation: Preparation, store: Store
    ) -> None:
        self._store, self._preparation = store, preparation
        self._tasks = {task.name: task for task in plan.tasks}
        self._engine = (
            astuple(settings),
            engine_version(settings.name),
            str(torch.__version__),
            store.fingerprint(plan.base),
        )

    def get(self, request: Request) -> Marks | None:
        marks: Marks | None = self._store.recall("marks", self._key(request))
        return marks

    def put(self, request: Request, marks: Marks) -> None:
        self._store.remember("marks", self._key(request), marks)

    def _key(self, request: Request) -> str:
        questions = [
            self._question_key(self._tasks[name], request.split, rows)
            for name, rows in request.rows.items()
        ]
        return digest(self._engine, self._model_key(request.model), questions)

    def _question_key(self, task: Task, split: Split, rows: Sequence[int]) -> object:
        head = task.head and self._store.fingerprint(task.head)
        examples = [vars(task.examples[split][row]) for row in rows]
        return task.name, head, task.stop, task.spec.max_new_tokens, examples

    def _model_key(self, model: Model) -> object:
        if isinstance(model, Checkpoint):
            return self._store.fingerprint(model)
        moments = self._preparation.moment_entries.values() if model.solve else ()
        return self._preparation.anchor_entry.key, asdict(model), [entry.key for entry in moments]


class Evaluation:
    def __init__(
        self, plan: Plan, pool: ScorerPool, cache: MarkCache | None, progress: Progress
    ) -> None:
        self._plan, self.pool, self._cache, self._progress = plan, pool, cache, progress

    def rungs(self, stage: str, asked: Sequence[tuple[Candidate, int]]) -> list[Marks]:
        rungs = row_sets(self._plan, "validation")
        if len(reached := {rung for _, rung in asked}) == 1:
            stage += f", rung {min(reached) + 1} of {len(rungs)}"
        return self._score(stage, [Request(model, "validation", rungs[i]) for model, i in asked])

    def whole(self, stage: str, model: Model, split: Split) -> Marks:
        requests = [Request(model, split, rows) for rows in row_sets(self._plan, split)]
        return join_marks(self._score(stage, requests))

    def experts(self, split: Split) -> Marks:
        """Each task that has an expert, as that expert scores it."""
        requests = []
        for expert in self._plan.experts:
            own = {task.name for task in self._plan.tasks if task.expert == expert.checkpoint}
            for rows in row_sets(self._plan, split):
                if own_rows := {name: indices for name, indices in rows.items() if name in own}:
                    requests.append(Request(expert.checkpoint, split, own_rows))
        return join_marks(self._score(f"Experts on {split} rows", requests))

    def _score(self, stage: str, requests: Sequence[Request]) -> list[Marks]:
        cache = self._cache
        marks = [(cache and cache.get(request)) or {} for request in requests]
        if missing := [index for index, known in enumerate(marks) if not known]:
            with self._progress.stage(stage, len(missing)) as advance:
                for position, outcome in self.pool.score([requests[index] for index in missing]):
                    marks[missing[position]] = outcome.marks
                    if cache:
                        cache.put(requests[missing[position]], outcome.marks)
                    advance("")
        return marks
