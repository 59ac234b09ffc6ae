"""Scoring whole models on the workers, and keeping their replies so that none is paid for twice."""

import math
from collections.abc import Callable, Sequence

import torch

from raymerge.assembly.candidate import Candidate
from raymerge.checkpoints.reading import Checkpoint
from raymerge.cluster.scorers import ScorerPool
from raymerge.engines import engine_version
from raymerge.engines.protocol import EngineSettings
from raymerge.errors import RaymergeError
from raymerge.grading import Grader, Questionnaire, Replies, RowSet
from raymerge.job_tasks import Split
from raymerge.plan import Plan
from raymerge.progress import Progress
from raymerge.scorer import Model, Request
from raymerge.searching.rungs import rung_rows
from raymerge.statistics.store import Store, digest
from raymerge.tasks.example import Reply
from raymerge.tasks.marker import Judging
from raymerge.tasks.metrics import Grades, Marks


def row_sets(plan: Plan, split: Split) -> Sequence[RowSet]:
    """The pieces in which a split is always scored.

    A row's result can depend, by rounding, on its batch. With fixed pieces, `raymerge eval`
    forms the batches that the search did, and gets the same marks.
    """
    counts = {task.name: len(task.examples[split]) for task in plan.tasks_with(split)}
    if split == "test":
        return [{name: range(count)} for name, count in counts.items()]
    if plan.job.preset == "paper" and counts:
        return [{name: range(count) for name, count in counts.items()}]
    return rung_rows(counts, plan.job.search)


def judge_key(judging: Judging, store: Store) -> object:
    model = judging.model
    return store.fingerprint(model), store.tokenizer_fingerprint(model), judging.settings


class ReplyCache:
    def __init__(
        self, plan: Plan, settings: EngineSettings, store: Store, key_of: Callable[[Model], object]
    ) -> None:
        self._store, self._key_of = store, key_of
        self._tasks = {task.name: task for task in plan.tasks}
        self._engine: tuple[object, ...] = (
            (settings.name, settings.precision, settings.on_gpu),
            engine_version(settings.name),
            str(torch.__version__),
            store.fingerprint(plan.base),
        )
        if settings.shards > 1:
            self._engine += (settings.shards,)
        if plan.layout.generates and plan.tokenizer and plan.tasks:
            self._engine += (store.decoding_fingerprint(plan.base, plan.tokenizer),)
        self._judges = {
            task.name: judge_key(judging, store)
            for task in plan.tasks
            if (judging := task.marker.judging)
        }

    def key(self, request: Request) -> str:
        asked, questions = request.asked, []
        for name, rows in asked.rows.items():
            task = self._tasks[name]
            head = task.head and self._store.fingerprint(task.head)
            examples = [task.examples[asked.split][row] for row in rows]
            tokens = [row.readings or row.tokens for row in examples]
            question: list[object] = [name, head, task.stop, task.spec.max_new_tokens, tokens]
            if name in self._judges:
                question += [self._judges[name], [row.details for row in examples]]
            questions.append(question)
        split = (asked.split, "probabilities") if asked.with_probabilities else asked.split
        return digest(self._engine, self._key_of(request.model), split, questions, asked.shown)

    def get(self, key: str) -> Replies:
        held = self._store.recall("replies", key) or {}
        return {task: [Reply(*reply) for reply in own] for task, own in held.items()}

    def put(self, key: str, replies: Replies) -> None:
        held = {task: list(map(_fields, own)) for task, own in replies.items()}
        self._store.remember("replies", key, held)


def _fields(reply: Reply) -> tuple[object, ...]:
    fields = tuple(vars(reply).values())
    return fields if reply.readings or reply.refused is not None else fields[:2]


class Evaluation:
    def __init__(
        self,
        plan: Plan,
        pool: ScorerPool,
        grader: Grader,
        cache: ReplyCache | None,
        progress: Progress,
    ) -> None:
        self._plan, self.pool, self._cache, self._progress = plan, pool, cache, progress
        self.grader = grader

    def consult_references(self, with_closeness: bool = False) -> Marks:
        """Have each task's expert, or the base, answer its validation rows. Gives their marks."""
        plan = self._plan
        requests = self._own_tasks(
            "validation", {t.name: t.expert or plan.base for t in plan.tasks}
        )
        asked, replies = self._joined("Experts on validation rows", requests, "validation")
        references = {
            name: dict(zip(own, replies[name], strict=True)) for name, own in asked.rows.items()
        }
        for name, own in replies.items():
            if any(math.isnan(x) for reply in own for x in reply.log_probabilities):
                task = self.grader.tasks[name]
                raise RaymergeError(
                    f"{task.expert or plan.base}: its outputs on {name} are NaN, as when "
                    "activations overflow float16. Set `precision: float32`."
                )
        self.grader = Grader(self.grader.tasks, with_closeness, references)
        return self.grader.grade(asked, replies).marks

    def rungs(self, stage: str, asked: Sequence[tuple[Candidate, int]]) -> list[Grades]:
        rungs = row_sets(self._plan, "validation")
        if len(reached := {rung for _, rung in asked}) == 1:
            stage += f", rung {min(reached) + 1} of {len(rungs)}"
        return self._score(stage, [Request(m, self.grader.ask_rung(rungs, i)) for m, i in asked])

    def whole(self, stage: str, model: Model, split: Split) -> Marks:
        return self.grader.grade(*self.replies(stage, model, split)).marks

    def replies(
        self, stage: str, model: Model, split: Split, with_probabilities: bool = False
    ) -> tuple[Questionnaire, Replies]:
        pieces = (
            Questionnaire(split, r, {}, with_probabilities) for r in row_sets(self._plan, split)
        )
        return self._joined(stage, [Request(model, piece) for piece in pieces], split)

    def experts(self, split: Split) -> Marks:
        """Each task that has an expert, as that expert scores it."""
        requests = self._own_tasks(split, {t.name: t.expert for t in self._plan.tasks if t.expert})
        return self.grader.grade(*self._joined(f"Experts on {split} rows", requests, split)).marks

    def _own_tasks(self, split: Split, owners: dict[str, Checkpoint]) -> list[Request]:
        return [
            Request(owner, Questionnaire(split, own))
            for owner in dict.fromkeys(owners.values())
            for rows in row_sets(self._plan, split)
            if (own := {name: some for name, some in rows.items() if owners.get(name) == owner})
        ]

    def _score(self, stage: str, requests: Sequence[Request]) -> list[Grades]:
        pairs = zip(requests, self._replies(stage, requests), strict=True)
        return [self.grader.grade(request.asked, own) for request, own in pairs]

    def _joined(
        self, stage: str, requests: Sequence[Request], split: Split
    ) -> tuple[Questionnaire, Replies]:
        """As one piece, since a correlation isn't the mean of its pieces'."""
        rows: dict[str, list[int]] = {}
        replies: Replies = {}
        for request, given in zip(requests, self._replies(stage, requests), strict=True):
            for name, own in request.asked.rows.items():
                rows.setdefault(name, []).extend(own)
                replies.setdefault(name, []).extend(given[name])
        return Questionnaire(split, rows), replies

    def _replies(self, stage: str, requests: Sequence[Request]) -> list[Replies]:
        cache = self._cache
        keys = [cache.key(request) if cache else "" for request in requests]
        replies = [cache.get(key) if cache else {} for key in keys]
        if missing := [index for index, known in enumerate(replies) if not known]:
            with self._progress.stage(stage, len(missing)) as advance:
                for position, outcome in self.pool.score([requests[index] for index in missing]):
                    replies[missing[position]] = outcome.replies
                    if cache:
                        cache.put(keys[missing[position]], outcome.replies)
                    advance("")
        return replies
