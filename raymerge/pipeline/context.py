"""What every stage of a run is given, and what each hands on to the next."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, Self

import torch

from raymerge.config.tasks import SPLITS
from raymerge.evaluation.evaluator import Evaluator
from raymerge.evaluation.grading import Grader, Predictions, RowSet, ScoreRequest
from raymerge.evaluation.objective import Objective
from raymerge.evaluation.prediction_cache import PredictionCache
from raymerge.evaluation.row_metrics import RowMetrics, join_row_metrics
from raymerge.methods.assembly.candidate import Candidate, Model
from raymerge.methods.assembly.narrowing import narrows_layers
from raymerge.methods.assembly.preparation import Preparation
from raymerge.methods.assembly.solution import Solution
from raymerge.methods.space import Space
from raymerge.models.checkpoints.checkpoint import Checkpoint
from raymerge.models.checkpoints.expert_mean import MEANS, ExpertMean
from raymerge.models.device import DeviceSettings
from raymerge.pipeline.exported import Exported, earlier_result, find_exported
from raymerge.pipeline.solver import solver_of
from raymerge.report.progress import Progress
from raymerge.report.result import Result
from raymerge.runtime.budget import Budget
from raymerge.runtime.executor import Executor, Item, Value
from raymerge.runtime.worker import Outcome, Work, Worker
from raymerge.searching.journal import Journal, Trial
from raymerge.searching.rungs import row_sets
from raymerge.searching.selection import Choice
from raymerge.storage.locks import locked
from raymerge.storage.output.folder import Output
from raymerge.storage.store.artifacts import LOCKS, Artifact, Store
from raymerge.storage.store.holds import Hold
from raymerge.tasks.metrics.metric import RowScores
from raymerge.tasks.plan import Plan
from raymerge.training.distillation_data import DistillationData
from raymerge.training.distiller import Distiller

if TYPE_CHECKING:
    from raymerge.pipeline.costs.pace import Pace
    from raymerge.pipeline.resuming import Budgeting


@dataclass(frozen=True)
class Polished:
    model: Checkpoint
    distiller: Distiller
    start: Candidate


@dataclass(frozen=True)
class Best:
    """The best model of all the run's starts, which `model/` holds when this one ends."""

    model: Model
    #: As YAML.
    recipe: str
    validation: RowScores
    #: This start's winner, the base, or the model that an earlier start exported.
    origin: Literal["winner", "base", "earlier"]


@dataclass(frozen=True)
class State:
    #: Both know the experts' validation predictions once the `references` stage has run.
    grader: Grader
    objective: Objective
    chosen_anchor: Choice | None = None
    solution: Solution | None = None
    chosen_winner: Choice | None = None
    polished: Polished | None = None
    #: What trials change. None if this start hasn't made what the recorded trials were scored on.
    start: Candidate | None = None
    #: The best trial, where the trials are short polishes.
    tuned: Trial | None = None
    chosen_best: Best | None = None
    #: The models to report on, by their names in result.json, with their validation scores.
    models: Mapping[str, tuple[Model, RowScores]] = field(default_factory=dict)
    #: The test rows on which the experts and the base were scored early, under a budget.
    test_rows: RowSet | None = None
    #: The solution and the polish, whose keys no other job is likely to share.
    scratch: tuple[Artifact, ...] = ()
    #: Entries that no later start can use.
    temporary: tuple[Artifact, ...] = ()
    #: Whether the model and the result of an earlier start both stand, so that nothing is left.
    is_settled: bool = False
    result: Result = field(default_factory=lambda: {"statistics": {"computed": 0, "reused": 0}})

    @property
    def anchor(self) -> Choice:
        assert self.chosen_anchor, "An earlier stage chooses the anchor."
        return self.chosen_anchor

    @property
    def winner(self) -> Choice:
        assert self.chosen_winner, "An earlier stage chooses the winner."
        return self.chosen_winner

    @property
    def best(self) -> Best:
        assert self.chosen_best, "An earlier stage chooses the best model."
        return self.chosen_best

    def as_run(self, plan: Plan) -> Plan:
        """Return the plan with the options that the solver came to, for a recipe."""
        method = plan.job.method
        method = self.solution.as_run(method) if self.solution else method
        return replace(plan, job=plan.job.with_defaults(method=method))

    def reporting(self, **entries: Any) -> Self:
        """Return the state with these entries added to result.json."""
        return replace(self, result=self.result | entries)

    def counting(self, computed: int, needed: int) -> Self:
        """Return the state with more pieces of statistics counted as computed or reused."""
        added = {"computed": computed, "reused": needed - computed}
        return self.reporting(
            statistics={k: n + added[k] for k, n in self.result["statistics"].items()}
        )


@dataclass(frozen=True)
class EvalContext:
    """A plan with its workers, which is all that `eval` needs."""

    plan: Plan
    settings: DeviceSettings
    executor: Executor
    progress: Progress

    def each(
        self,
        title: str,
        function: Callable[[Worker, Item], Value],
        items: Sequence[Item],
        work: Work,
    ) -> Iterator[tuple[int, Value]]:
        """Yield each item's index and result as they finish, under a progress bar."""
        if items:
            with self.progress.bar(title, len(items)) as advance:
                for numbered in self.executor.map(partial(_retrying, function), items, work):
                    yield numbered
                    advance("")

    def run(
        self,
        title: str,
        function: Callable[[Worker, Item], None],
        items: Sequence[Item],
        work: Work,
    ) -> None:
        deque(self.each(title, function, items, work), maxlen=0)

    def first_state(self) -> State:
        tasks = {task.name: task for task in self.plan.tasks}
        grader = Grader(tasks, False, length_penalty=self.plan.job.objective.length_penalty)
        return State(grader, Objective(self.plan.job))

    def evaluator(self, state: State) -> Evaluator:
        pieces = {split: row_sets(self.plan, split) for split in SPLITS}
        return Evaluator(self.plan, pieces, state.grader, self._predict, self._cache(state))

    def _predict(
        self, title: str, requests: Sequence[ScoreRequest]
    ) -> Iterator[tuple[int, Predictions]]:
        for index, outcome in self.each(title, Worker.score, requests, Work.ENGINE):
            self._note_pace(requests[index], outcome)
            yield index, outcome.predictions

    def _note_pace(self, request: ScoreRequest, outcome: Outcome) -> None:
        """Do nothing, since only a run has a budget."""

    def _cache(self, state: State) -> PredictionCache | None:
        return None


@dataclass(frozen=True)
class Context(EvalContext):
    """All that the stages of a search or a merge are given: its workers, output and store."""

    output: Output
    journal: Journal
    store: Store
    hold: Hold
    budget: Budget
    distillation: DistillationData
    preparation: Preparation
    is_resumed: bool
    #: The model and the result that an earlier start has left.
    exported: Exported | None
    reported: Result | None
    #: Whether earlier starts have scored trials that no result has taken into account.
    has_unreported_trials: bool
    #: None unless there is a budget to keep.
    pace: "Pace | None" = None
    budgeting: "Budgeting | None" = None

    @classmethod
    def of(
        cls, workers: EvalContext, output: Output, journal: Journal, hold: Hold, budget: Budget
    ) -> Self:
        """Name the run's artifacts in the store, and hold them."""
        plan, store = workers.plan, Store(workers.plan.job.store)
        distillation = DistillationData.of(plan, store, workers.settings)
        preparation = Preparation.of(plan, store, distillation)
        shared = (*distillation.output_artifacts, *preparation.artifacts)
        hold.add([*(artifact.name for artifact in shared), *_planned_artifacts(plan)])
        exported = find_exported(output.place, plan.base)
        reported = earlier_result(output.place) if exported else None
        counted = (reported or {}).get("search", {}).get("trials")
        return cls(
            plan, workers.settings, workers.executor, workers.progress, output, journal, store,
            hold, budget, distillation, preparation, bool(journal.trials), exported, reported,
            len(journal.ended) not in (0, counted),
        )  # fmt: skip

    @property
    def uses_only_what_is_stored(self) -> bool:
        """Whether the run is finishing, with no trial to export that needs a new solution."""
        return self.budget.is_finishing and not self.has_unreported_trials

    def standing_export(self, state: State) -> Exported | None:
        """Return the earlier export, if it is still the best and none of its files is lost."""
        stays = state.best.origin == "earlier" and self.exported and self.exported.is_intact
        return self.exported if stays else None

    def key_of(self, state: State, model: Model) -> object:
        """Return all that decides a model's weights, for the store's keys."""
        if isinstance(model, Checkpoint):
            return self.store.fingerprint(model)
        sources: list[str] = []
        if model.is_polished and state.polished:
            sources.append(self.store.fingerprint(state.polished.model))
        if (layout := self.plan.layout).dtype != layout.base_dtype:
            sources.append(str(layout.dtype))
        if model.change and narrows_layers(layout, True):
            sources.append("narrowed")
        if model.change and state.solution:
            sources = state.solution.key(sources)
        return self.preparation.anchors[model.anchor].artifact.key, model.to_key(), sources

    def validation_scores(
        self, state: State, choice: Choice, title: str = "Finalists on validation rows"
    ) -> RowScores:
        """Return a candidate's scores on all validation rows, as `raymerge eval` would give them.

        A correlation isn't the mean of its rungs', and a resumed run may round otherwise.
        """
        is_remade = self.is_resumed and choice.candidate.change and not choice.polished
        if choice.row_scores and self.plan.has_additive_metrics and not is_remade:
            return choice.row_scores
        return self.evaluator(state).whole(title, choice.model, "validation")

    def scored(self, state: State, title: str, model: Model) -> RowMetrics:
        """Score a model on all validation rows, with its proxy scores."""
        evaluator = self.evaluator(state)
        rungs = [(model, rung) for rung in range(len(evaluator.row_sets["validation"]))]
        by_rung = join_row_metrics(evaluator.rungs(title, rungs))
        if self.plan.has_additive_metrics:
            return by_rung
        return replace(by_rung, row_scores=evaluator.whole(title, model, "validation"))

    def space(self, state: State) -> Space:
        builder = self.preparation.anchors[state.anchor.candidate.anchor]
        tried = next((trial.point for trial in self.journal.trials.values()), None)
        return solver_of(self.plan).space(builder, tried)

    def layer_weights(self, candidate: Candidate, position: int) -> dict[str, torch.Tensor]:
        """Return a layer of a candidate, from the same code and device that score it."""
        work = partial(_retrying, _layer_weights)
        ((_, tensors),) = self.executor.map(work, [(candidate, position)], Work.ENGINE)
        return tensors

    @contextmanager
    def exclusively(self, artifacts: Sequence[Artifact], stage: str) -> Iterator[None]:
        """Hold these artifacts, and wait for any other run that is making them."""
        self.hold.add(artifact.name for artifact in artifacts)

        def on_waiting() -> None:
            self.progress.give_notice(f"Waiting for another run on this store to end its {stage}.")
            self.budget.update()

        with locked(self.store.place / LOCKS / artifacts[-1].key, on_waiting):
            yield

    def _note_pace(self, request: ScoreRequest, outcome: Outcome) -> None:
        if self.pace and outcome.speed:
            self.pace.note_speed(outcome.speed)
        if self.pace:
            self.pace.note_scoring(self.plan, request.asked, outcome.costs["scoring_seconds"])

    def _cache(self, state: State) -> PredictionCache:
        return PredictionCache(self.plan, self.settings, self.store, partial(self.key_of, state))


def _layer_weights(worker: Worker, item: tuple[Candidate, int]) -> dict[str, torch.Tensor]:
    return worker.layer_weights(*item)


def _retrying(function: Callable[[Worker, Item], Value], worker: Worker, item: Item) -> Value:
    return worker.retrying(function, item)


def _planned_artifacts(plan: Plan) -> set[str]:
    """Name what the check has put in the store: pixels, zero-shot heads and the experts' mean."""
    rows = [row for task in plan.tasks for split in task.examples.values() for row in split]
    rows += [row for calibration_set in plan.calibration_sets for row in calibration_set.rows]
    inputs = [row.tokens for row in rows] + [x for each in plan.experts for x in each.calibration]
    caches = {tokens["picture"].cache.file.stem for tokens in inputs if "picture" in tokens}
    heads = [task.head for task in plan.tasks if task.head and plan.layout.family.is_zero_shot]
    names = {f"pixels/{key}" for key in caches} | {f"heads/{head.folder.name}" for head in heads}
    return (
        names | {f"{MEANS}/{plan.base.folder.name}"} if isinstance(plan.base, ExpertMean) else names
    )
