"""Runs Ray Tune's loop, with points from the journal's searcher and workers from the pool."""

import logging
import tempfile
from contextlib import ExitStack
from typing import Any
from unittest import mock

from ray import tune
from ray.tune.search import Searcher

from raymerge.config.environment import environment
from raymerge.runtime.ray_executor import RayExecutor
from raymerge.runtime.tune.proxy import TrialProxy
from raymerge.runtime.tune.recorder import Recorder
from raymerge.runtime.tune.trials import TrialLoop
from raymerge.searching.dispatcher import Dispatcher

_TUNE_ENVIRONMENT = {
    # The journal is the record, so Tune's own logs and snapshots would go unread.
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "86400",
    # Tune would swallow Ctrl-C, and the run would go on to export as if it had finished.
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    # Tune would start one actor at a time. The searcher gives only trials that have a worker.
    "TUNE_MAX_PENDING_TRIALS_PG": "4096",
    "RAY_AIR_NEW_OUTPUT": "0",
}
# Tune must reserve something for a trial, and the workers hold the cores and the GPUs.
_PROXY_RESOURCES = {"memory": 2**20}


class JournalSearcher(Searcher):
    """Asks BoTorch for a point whenever a worker is free. The journal is its only state."""

    def __init__(self, dispatcher: Dispatcher, recorder: Recorder) -> None:
        super().__init__(metric="score", mode="max")
        self._dispatcher, self._recorder = dispatcher, recorder

    def suggest(self, trial_id: str) -> Any:
        with self._recorder.stopping_on_error():
            if assigned := self._recorder.begin_trial():
                return {"trial": assigned.order[0], "assigned": assigned}
        # Tune never asks a finished searcher again, and a running trial may yet lose its worker.
        return None if self._dispatcher.running or self._dispatcher.has_more else Searcher.FINISHED

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        """Do nothing, since the recorder has put the result in the journal."""

    def save(self, checkpoint_path: str) -> None:
        """Do nothing, since the journal is saved already."""


def tune_trials(loop: TrialLoop, executor: RayExecutor) -> None:
    recorder, logger = Recorder(loop, executor), logging.getLogger("ray.tune")
    with ExitStack() as stack:
        stack.enter_context(environment(_TUNE_ENVIRONMENT))
        # Its lines would break up the progress display, which reports failed trials itself.
        stack.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.CRITICAL)
        # It imports MLflow and Weights & Biases, only for usage statistics.
        stack.enter_context(mock.patch("ray.air._internal.usage.tag_callbacks"))
        stack.callback(recorder.drop_lent_workers)
        tune.run(
            TrialProxy,
            name="search",
            search_alg=JournalSearcher(loop.dispatcher, recorder),
            scheduler=loop.scheduler,
            callbacks=[recorder, *loop.callbacks],
            stop=recorder.stopper,
            num_samples=-1,
            resources_per_trial=tune.PlacementGroupFactory([dict(_PROXY_RESOURCES)]),
            reuse_actors=True,
            raise_on_failed_trial=False,
            storage_path=stack.enter_context(tempfile.TemporaryDirectory(prefix="raymerge-tune-")),
            trial_dirname_creator=lambda trial: str(trial.trial_id),
            verbose=0,
        )
    if recorder.error:
        raise recorder.error
