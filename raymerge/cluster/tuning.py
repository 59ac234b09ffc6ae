"""The search on Ray Tune: our searcher and Tune's ASHA, both rebuilt from the journal."""

import logging
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ray import tune
from ray.tune.search import ConcurrencyLimiter, Searcher

from raymerge.cluster.scheduler import StrictAsha
from raymerge.cluster.session import environment
from raymerge.cluster.trial_actor import Problem, TrialActor
from raymerge.errors import RaymergeError
from raymerge.searching.journal import Journal, Trial
from raymerge.searching.searcher import BayesianSearcher

_FAILURES_IN_A_ROW = 3
_TUNE_ENVIRONMENT = {
    # The journal is the record, so Tune's own logs and snapshots would go unread.
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "86400",
    # Tune would swallow Ctrl-C, and the run would go on to export as if it had finished.
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "RAY_AIR_NEW_OUTPUT": "0",
}


@dataclass(frozen=True)
class Budget:
    trials: int | None
    seconds: float | None

    def is_spent(self, trials: int, seconds: float) -> bool:
        """However short the time, there is one trial."""
        out_of_time = self.seconds is not None and seconds >= self.seconds and trials > 0
        return out_of_time or (self.trials is not None and trials >= self.trials)


class JournalSearcher(Searcher):
    """Asks BoTorch for each point. All that it knows, running trials included, is the journal."""

    def __init__(
        self, problem: Problem, journal: Journal, budget: Budget, clock: Callable[[], float]
    ) -> None:
        super().__init__(metric="score", mode="max")
        seed = problem.setup.plan.job.search.seed
        self._model = BayesianSearcher(problem.space, problem.objective, len(problem.rungs), seed)
        self._journal, self._budget, self._clock = journal, budget, clock
        self._ended_before = len(journal.ended)
        self._interrupted = [t for t in journal.trials.values() if t.status == "running"]

    @property
    def failure(self) -> str | None:
        """The latest error, once so many trials in a row have failed that the rest would too."""
        ended = sorted(self._journal.ended, key=lambda trial: trial.ended_at or 0)
        latest = ended[self._ended_before :][-_FAILURES_IN_A_ROW:]
        enough = min(_FAILURES_IN_A_ROW, self._budget.trials or _FAILURES_IN_A_ROW)
        return latest[-1].error if sum(t.status == "failed" for t in latest) >= enough else None

    def suggest(self, trial_id: str) -> Any:
        trials, started = self._journal.trials, self._clock()
        if self.failure or self._budget.is_spent(len(trials) - len(self._interrupted), started):
            return Searcher.FINISHED
        if self._interrupted:
            trial = self._interrupted.pop(0)
            number, point = trial.number, trial.point
        elif suggested := self._model.suggest(list(trials.values())):
            number, point = len(trials), suggested
        else:
            return Searcher.FINISHED
        now = self._clock()
        self._journal.append("suggested", trial=number, point=point, at=now, seconds=now - started)
        return {"trial": number, "point": point}

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        """The recorder has put the result in the journal."""

    def save(self, checkpoint_path: str) -> None:
        """The journal is saved already."""


class _Recorder(tune.Callback):
    def __init__(
        self,
        journal: Journal,
        rung_count: int,
        clock: Callable[[], float],
        on_ended: Callable[[Trial], None],
    ) -> None:
        self._journal, self._rung_count = journal, rung_count
        self._clock, self._on_ended = clock, on_ended

    def on_trial_result(
        self, iteration: int, trials: Any, trial: Any, result: Any, **_: Any
    ) -> None:
        # Taken out, or Tune would hold a second copy of every mark. In a list, which Tune doesn't
        # flatten into metrics.
        for record in result.pop("rung", []):
            self._journal.append("rung", trial=trial.config["trial"], at=self._clock(), **record)

    def on_trial_complete(self, iteration: int, trials: Any, trial: Any, **_: Any) -> None:
        if failure := trial.last_result.get("failure"):
            self._end(trial, status="failed", error=failure)
        else:
            reached = len(self._journal.trials[trial.config["trial"]].rungs)
            self._end(trial, status="completed" if reached == self._rung_count else "stopped")

    def on_trial_error(self, iteration: int, trials: Any, trial: Any, **_: Any) -> None:
        report = Path(trial.error_file).read_text(errors="replace") if trial.error_file else ""
        last_lines = "\n".join(report.strip().splitlines()[-3:])
        self._end(trial, status="failed", error=last_lines or "its worker was lost")

    def _end(self, trial: Any, **fields: str) -> None:
        self._journal.append("ended", trial=trial.config["trial"], at=self._clock(), **fields)
        self._on_ended(self._journal.trials[trial.config["trial"]])


@contextmanager
def _without_tune_logs() -> Iterator[None]:
    """They would break up the progress display, which reports failed trials itself."""
    logger = logging.getLogger("ray.tune")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        logger.setLevel(level)


def run_trials(
    problem: Problem, journal: Journal, budget: Budget, on_ended: Callable[[Trial], None]
) -> None:
    origin = time.monotonic() - journal.search_seconds

    def clock() -> float:
        return time.monotonic() - origin

    workers = problem.setup.workers
    recorder = _Recorder(journal, len(problem.rungs), clock, on_ended)
    searcher = JournalSearcher(problem, journal, budget, clock)
    scheduler = StrictAsha(len(problem.rungs), problem.setup.plan.job.search.reduction)
    scheduler.replay(journal.ended, problem.standing)
    with (
        tempfile.TemporaryDirectory(prefix="raymerge-tune-") as scratch,
        environment(_TUNE_ENVIRONMENT),
        _without_tune_logs(),
    ):
        tune.run(
            tune.with_parameters(TrialActor, problem=problem),
            name="search",
            # Without a limiter, Tune would keep only one trial pending.
            search_alg=ConcurrencyLimiter(searcher, max_concurrent=workers.count),
            scheduler=scheduler,
            callbacks=[recorder],
            num_samples=-1,
            resources_per_trial={"cpu": workers.cpus, "gpu": workers.gpus},
            reuse_actors=True,
            raise_on_failed_trial=False,
            storage_path=scratch,
            trial_dirname_creator=lambda trial: str(trial.trial_id),
            verbose=0,
        )
    if searcher.failure:
        raise RaymergeError(
            f"The search stopped because its trials keep failing: {searcher.failure}"
        )
