"""The search on Ray Tune: our searcher and Tune's ASHA, both rebuilt from the journal."""

import logging
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from ray import tune
from ray.tune.search import Searcher

from raymerge.cluster.autoscaling import asking_for
from raymerge.cluster.fleet import Fleet
from raymerge.cluster.recorder import Recorder
from raymerge.cluster.scheduler import StrictAsha
from raymerge.cluster.session import environment
from raymerge.cluster.trial_actor import Problem, TrialActor
from raymerge.errors import RaymergeError
from raymerge.searching.dispatcher import Budget, Dispatcher
from raymerge.searching.journal import Journal, Trial
from raymerge.searching.lookahead import Lookahead
from raymerge.searching.patience import Patience
from raymerge.searching.searcher import BayesianSearcher

_TUNE_ENVIRONMENT = {
    # The journal is the record, so Tune's own logs and snapshots would go unread.
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "86400",
    # Tune would swallow Ctrl-C, and the run would go on to export as if it had finished.
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    # Tune would start one actor at a time. The searcher gives only trials that have room.
    "TUNE_MAX_PENDING_TRIALS_PG": "4096",
    "RAY_AIR_NEW_OUTPUT": "0",
}


class JournalSearcher(Searcher):
    """Asks BoTorch for each point. All that it knows, running trials included, is the journal."""

    def __init__(self, dispatcher: Dispatcher, fleet: Fleet, recorder: Recorder) -> None:
        super().__init__(metric="score", mode="max")
        self._dispatcher, self._fleet, self._recorder = dispatcher, fleet, recorder

    def suggest(self, trial_id: str) -> Any:
        with self._recorder.stopping_on_error():
            if trial := self._dispatcher.next(self._fleet.present):
                return {"trial": trial.number, "point": trial.point, "rungs": tuple(trial.rungs)}
        # Tune never asks a finished searcher again, and a running trial may yet lose its worker.
        return None if self._dispatcher.running else Searcher.FINISHED

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        """The recorder has put the result in the journal."""

    def save(self, checkpoint_path: str) -> None:
        """The journal is saved already."""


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
    problem: Problem,
    fleet: Fleet,
    journal: Journal,
    budget: Budget,
    on_ended: Callable[[Trial], None],
    meanwhile: Callable[[], None],
    callbacks: Sequence[Any] = (),
) -> None:
    """`meanwhile` is called several times a second."""
    search, workers, rung_count = problem.search, fleet.workers, len(problem.rungs)
    origin = time.monotonic() - journal.search_seconds
    searcher = BayesianSearcher(problem.space, problem.objective, rung_count, search.seed)
    scheduler = StrictAsha(rung_count, search.reduction)
    rows = [sum(map(len, rung.values())) for rung in problem.rungs]
    with ExitStack() as stack:
        points = stack.enter_context(Lookahead(searcher))
        dispatcher = Dispatcher(
            journal, points, budget, rung_count, lambda: time.monotonic() - origin, on_ended
        )
        dispatcher.resume(scheduler.replay(journal.reports, problem.standing))
        patience = Patience(search.rung_timeout, rows, journal.trials.values())
        recorder = Recorder(dispatcher, patience, fleet, meanwhile)
        if fleet.site and fleet.bytes_each is None:
            # Trials made to wait for these workers would be chosen with too little known.
            count = min(workers.count, budget.trials or workers.count)
            stack.enter_context(asking_for(count, workers.cpus, workers.gpus))
        stack.enter_context(environment(_TUNE_ENVIRONMENT))
        stack.enter_context(_without_tune_logs())
        tune.run(
            tune.with_parameters(TrialActor, problem=problem),
            name="search",
            search_alg=JournalSearcher(dispatcher, fleet, recorder),
            scheduler=scheduler,
            callbacks=[recorder, *callbacks],
            stop=recorder.stopper,
            num_samples=-1,
            resources_per_trial={"cpu": workers.cpus, "gpu": workers.gpus},
            reuse_actors=True,
            raise_on_failed_trial=False,
            storage_path=stack.enter_context(tempfile.TemporaryDirectory(prefix="raymerge-tune-")),
            trial_dirname_creator=lambda trial: str(trial.trial_id),
            verbose=0,
        )
    if recorder.error:
        raise recorder.error
    if dispatcher.failure:
        raise RaymergeError(
            f"The search stopped because its trials keep failing: {dispatcher.failure}"
        )
