"""Scoring whole models, and rungs of candidates, on the workers."""

import math
from collections.abc import Callable, Container, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice

from raymerge.config.tasks import Split
from raymerge.errors import RaymergeError
from raymerge.evaluation.grading import (
    EvalRequest,
    Grader,
    Predictions,
    RowSet,
    ScoreRequest,
    by_row,
    joined,
)
from raymerge.evaluation.prediction_cache import PredictionCache
from raymerge.evaluation.row_metrics import RowMetrics
from raymerge.models.checkpoints.checkpoint import Checkpoint
from raymerge.tasks.metrics.metric import RowScores
from raymerge.tasks.plan import Plan

#: In place of a model: each task's own expert, on the tasks that have one.
EXPERTS = "experts"


@dataclass(frozen=True)
class AsReleased:
    """In place of a model: a checkpoint under its own chat template, and not the export's."""

    checkpoint: Checkpoint


@dataclass(frozen=True)
class Evaluator:
    plan: Plan
    #: The pieces in which each split is scored.
    row_sets: Mapping[Split, Sequence[RowSet]]
    grader: Grader
    #: Given a title and requests, it yields each one's index and predictions as they finish.
    predict: Callable[[str, Sequence[ScoreRequest]], Iterable[tuple[int, Predictions]]]
    cache: PredictionCache | None = None
    #: The models that take only some of the test rows.
    samples: Mapping[Hashable, RowSet] = field(default_factory=dict)
    #: The models whose validation rows are asked for as rungs were, so that the store answers.
    screened: Container[Hashable] = ()

    def testing_on(self, rows: RowSet, pieces: int = 1) -> "Evaluator":
        """Return an evaluator whose test rows are these, in pieces that are scored in turn."""
        spans = [
            {
                x: some[len(some) * at // pieces : len(some) * (at + 1) // pieces]
                for x, some in rows.items()
            }
            for at in range(pieces)
        ]
        filled = [{name: some for name, some in span.items() if some} for span in spans]
        return replace(self, row_sets={**self.row_sets, "test": list(filter(None, filled))})

    def consult_references(self, with_proxy_score: bool = False) -> tuple[Grader, RowScores]:
        """Have each task's expert, or the base, predict its validation rows.

        Returns a grader that knows those predictions, and their scores.
        """
        plan = self.plan
        requests = self._by_owner("validation", {t.name: t.expert or plan.base for t in plan.tasks})
        ((asked, predictions),) = self._joined("Experts on validation rows", [requests])
        references = by_row(asked, predictions)
        for name, given in predictions.items():
            if any(math.isnan(x) for prediction in given for x in prediction.log_probabilities):
                task = self.grader.tasks[name]
                raise RaymergeError(
                    f"{task.expert or plan.base}: its outputs on {name} are NaN, as when "
                    "activations overflow float16. Set `precision: float32`."
                )
        grader = replace(self.grader, with_proxy_score=with_proxy_score, references=references)
        return grader, grader.grade(asked, predictions).row_scores

    def rungs(self, title: str, asked: Sequence[tuple[Hashable, int]]) -> list[RowMetrics]:
        rungs = self.row_sets["validation"]
        if len(reached := {rung for _, rung in asked}) == 1:
            title += f", rung {min(reached) + 1} of {len(rungs)}"
        return self._score(
            title, [ScoreRequest(m, self.grader.ask_rung(rungs, i)) for m, i in asked]
        )

    def whole(self, title: str, model: Hashable, split: Split) -> RowScores:
        return self.together(title, [(model, split)])[model, split]

    def together(
        self, title: str, asked: Iterable[tuple[Hashable, Split]]
    ) -> dict[tuple[Hashable, Split], RowScores]:
        return {
            pair: self.grader.grade(*x).row_scores for pair, x in self.ask(title, asked).items()
        }

    def ask(
        self, title: str, asked: Iterable[tuple[Hashable, Split]]
    ) -> dict[tuple[Hashable, Split], tuple[EvalRequest, Predictions]]:
        """Run models on whole splits in one go, so that no worker waits for a model's end."""
        requests = {pair: self._requests(*pair) for pair in asked}
        return dict(zip(requests, self._joined(title, list(requests.values())), strict=True))

    def predictions(
        self, title: str, models: Sequence[Hashable], split: Split
    ) -> list[tuple[EvalRequest, Predictions]]:
        """Return each model's predictions, with their class probabilities."""
        return self._joined(title, [self._requests(x, split, split == "test") for x in models])

    def _requests(
        self, model: Hashable, split: Split, with_probabilities: bool = False
    ) -> list[ScoreRequest]:
        if model == EXPERTS:
            return self._by_owner(split, {t.name: t.expert for t in self.plan.tasks if t.expert})
        own = model.checkpoint if isinstance(model, AsReleased) else None
        sample = self.samples.get(model) if split == "test" else None
        sets = [sample] if sample else self.row_sets[split]
        pieces = [self.grader.ask(split, rows) for rows in sets]
        if split == "validation" and model in self.screened:
            rungs = (self.grader.ask_rung(sets, at) for at in range(len(sets)))
            pieces = [replace(rung, is_screening=False) for rung in rungs]
        return [
            ScoreRequest(
                own or model, replace(x, with_probabilities=with_probabilities, prompted_as=own)
            )
            for x in pieces
        ]

    def _by_owner(self, split: Split, owners: dict[str, Checkpoint]) -> list[ScoreRequest]:
        return [
            ScoreRequest(owner, replace(self.grader.ask(split, owned), prompted_as=owner))
            for owner in dict.fromkeys(owners.values())
            for rows in self.row_sets[split]
            if (owned := {name: some for name, some in rows.items() if owners.get(name) == owner})
        ]

    def _score(self, title: str, requests: Sequence[ScoreRequest]) -> list[RowMetrics]:
        pairs = zip(requests, self._replies(title, requests), strict=True)
        return [self.grader.grade(request.asked, given) for request, given in pairs]

    def _joined(
        self, title: str, groups: Sequence[Sequence[ScoreRequest]]
    ) -> list[tuple[EvalRequest, Predictions]]:
        """Return each group's predictions as one piece, since a correlation needs all its rows."""
        given = iter(self._replies(title, [request for group in groups for request in group]))
        return [
            (
                EvalRequest(
                    group[0].asked.split if group else "test",
                    joined(request.asked.rows for request in group),
                ),
                joined(islice(given, len(group))),
            )
            for group in groups
        ]

    def _replies(self, title: str, requests: Sequence[ScoreRequest]) -> list[Predictions]:
        parts = [[ScoreRequest(x.model, part) for part in x.asked.parts()] for x in requests]
        given = iter(self._recalled_or_made(title, [part for each in parts for part in each]))
        return [joined(islice(given, len(each))) for each in parts]

    def _recalled_or_made(self, title: str, requests: Sequence[ScoreRequest]) -> list[Predictions]:
        cache = self.cache
        keys = [cache.key(request) if cache else "" for request in requests]
        predictions = [cache.get(key) if cache else {} for key in keys]
        if missing := [index for index, known in enumerate(predictions) if not known]:
            for position, given in self.predict(title, [requests[index] for index in missing]):
                predictions[missing[position]] = given
                if cache:
                    cache.put(keys[missing[position]], given)
        return predictions
