"""Scoring whole models, and rungs of candidates, on the workers."""

import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from raymerge.config.tasks import Split
from raymerge.errors import RaymergeError
from raymerge.evaluation.grading import EvalRequest, Grader, Predictions, RowSet, ScoreRequest
from raymerge.evaluation.prediction_cache import PredictionCache
from raymerge.evaluation.row_metrics import RowMetrics
from raymerge.models.checkpoint import Checkpoint
from raymerge.tasks.metrics.metric import RowScores
from raymerge.tasks.plan import Plan


@dataclass(frozen=True)
class Evaluator:
    plan: Plan
    #: The pieces in which each split is scored.
    row_sets: Mapping[Split, Sequence[RowSet]]
    grader: Grader
    #: Given a title and requests, it yields each one's index and predictions as they finish.
    predict: Callable[[str, Sequence[ScoreRequest]], Iterable[tuple[int, Predictions]]]
    cache: PredictionCache | None = None

    def consult_references(self, with_proxy_score: bool = False) -> tuple[Grader, RowScores]:
        """Have each task's expert, or the base, predict its validation rows.

        Returns a grader that knows those predictions, and their scores.
        """
        plan = self.plan
        requests = self._by_owner("validation", {t.name: t.expert or plan.base for t in plan.tasks})
        asked, predictions = self._joined("Experts on validation rows", requests, "validation")
        references = {
            name: dict(zip(rows, predictions[name], strict=True))
            for name, rows in asked.rows.items()
        }
        for name, given in predictions.items():
            if any(math.isnan(x) for prediction in given for x in prediction.log_probabilities):
                task = self.grader.tasks[name]
                raise RaymergeError(
                    f"{task.expert or plan.base}: its outputs on {name} are NaN, as when "
                    "activations overflow float16. Set `precision: float32`."
                )
        grader = Grader(self.grader.tasks, with_proxy_score, references)
        return grader, grader.grade(asked, predictions).row_scores

    def rungs(self, title: str, asked: Sequence[tuple[Hashable, int]]) -> list[RowMetrics]:
        rungs = self.row_sets["validation"]
        if len(reached := {rung for _, rung in asked}) == 1:
            title += f", rung {min(reached) + 1} of {len(rungs)}"
        return self._score(
            title, [ScoreRequest(m, self.grader.ask_rung(rungs, i)) for m, i in asked]
        )

    def whole(self, title: str, model: Hashable, split: Split) -> RowScores:
        return self.grader.grade(*self.predictions(title, model, split)).row_scores

    def predictions(
        self, title: str, model: Hashable, split: Split, with_probabilities: bool = False
    ) -> tuple[EvalRequest, Predictions]:
        pieces = (EvalRequest(split, r, {}, with_probabilities) for r in self.row_sets[split])
        return self._joined(title, [ScoreRequest(model, piece) for piece in pieces], split)

    def experts(self, split: Split) -> RowScores:
        """Score each task that has an expert on that expert."""
        requests = self._by_owner(split, {t.name: t.expert for t in self.plan.tasks if t.expert})
        return self.grader.grade(
            *self._joined(f"Experts on {split} rows", requests, split)
        ).row_scores

    def _by_owner(self, split: Split, owners: dict[str, Checkpoint]) -> list[ScoreRequest]:
        return [
            ScoreRequest(owner, EvalRequest(split, owned))
            for owner in dict.fromkeys(owners.values())
            for rows in self.row_sets[split]
            if (owned := {name: some for name, some in rows.items() if owners.get(name) == owner})
        ]

    def _score(self, title: str, requests: Sequence[ScoreRequest]) -> list[RowMetrics]:
        pairs = zip(requests, self._replies(title, requests), strict=True)
        return [self.grader.grade(request.asked, given) for request, given in pairs]

    def _joined(
        self, title: str, requests: Sequence[ScoreRequest], split: Split
    ) -> tuple[EvalRequest, Predictions]:
        """Return the requests' predictions as one piece, since a correlation needs all its rows."""
        rows: dict[str, list[int]] = {}
        predictions: Predictions = {}
        for request, given in zip(requests, self._replies(title, requests), strict=True):
            for name, indices in request.asked.rows.items():
                rows.setdefault(name, []).extend(indices)
                predictions.setdefault(name, []).extend(given[name])
        return EvalRequest(split, rows), predictions

    def _replies(self, title: str, requests: Sequence[ScoreRequest]) -> list[Predictions]:
        cache = self.cache
        keys = [cache.key(request) if cache else "" for request in requests]
        predictions = [cache.get(key) if cache else {} for key in keys]
        if missing := [index for index, known in enumerate(predictions) if not known]:
            for position, given in self.predict(title, [requests[index] for index in missing]):
                predictions[missing[position]] = given
                if cache:
                    cache.put(keys[missing[position]], given)
        return predictions
