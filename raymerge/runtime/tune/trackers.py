"""Trials passed on to Tune's own callbacks for TensorBoard, Weights & Biases and MLflow."""

import logging
import re
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

from ray import tune
from ray.tune.logger import TBXLoggerCallback

from raymerge.config.environment import environment
from raymerge.config.job import Trackers
from raymerge.errors import without_secrets
from raymerge.evaluation.objective import Objective
from raymerge.runtime.session import QUIET_WANDB
from raymerge.searching.journal import Journal, Trial

log = logging.getLogger(__name__)


@dataclass(eq=False)
class _TrackedTrial:
    """What the callbacks read of a trial. Tune's own has a worker's name in its config, a folder
    that is deleted, and a new name whenever a worker is lost."""

    number: int
    config: dict[str, float]
    local_path: str
    experiment_dir_name: str
    trial_id: str = field(default_factory=lambda: uuid.uuid4().hex)

    def __str__(self) -> str:
        return f"trial-{self.number}"

    @property
    def evaluated_params(self) -> dict[str, float]:
        return self.config

    def init_local_path(self) -> None:
        Path(self.local_path).mkdir(parents=True, exist_ok=True)


class TrackerRelay(tune.Callback):
    """Forwards results to the trackers. It reads the journal, so it must follow the recorder."""

    def __init__(
        self,
        trackers: Trackers,
        folder: Path,
        journal: Journal,
        objective: Objective,
        scored_before: Sequence[Trial] = (),
    ) -> None:
        self._scored_before = scored_before
        self._folder, self._journal, self._objective = folder, journal, objective
        self._run_name = journal.path.parent.name
        self._open: dict[int, _TrackedTrial] = {}
        self._callbacks = {name: options for name, options in trackers if options is not None}

    def setup(self, *_: Any, **__: Any) -> None:
        for name, options in list(self._callbacks.items()):
            try:
                self._callbacks[name] = _start(name, options, self._run_name)
            except Exception as error:
                self._drop(name, error)
        for trial in self._scored_before:
            self._tell("log_trial_result", 0, self._tracked(trial), self._metrics(trial))
            self._tell("log_trial_end", self._open.pop(trial.number), False)

    def on_trial_result(self, iteration: int, trials: Any, trial: Any, *_: Any, **__: Any) -> None:
        recorded = self._journal.trials[trial.config["trial"]]
        if recorded.rungs:
            self._tell(
                "log_trial_result", iteration, self._tracked(recorded), self._metrics(recorded)
            )

    def on_trial_complete(self, iteration: int, trials: Any, trial: Any, **_: Any) -> None:
        recorded = self._journal.trials[trial.config["trial"]]
        if recorded.status != "running":
            self._tell("log_trial_end", self._tracked(recorded), recorded.status == "failed")
            del self._open[recorded.number]

    on_trial_error = on_trial_complete

    def on_experiment_end(self, trials: Any, **_: Any) -> None:
        for unfinished in self._open.values():
            self._tell("log_trial_end", unfinished, True)
        self._tell("on_experiment_end", [])

    def _tracked(self, trial: Trial) -> _TrackedTrial:
        if trial.number not in self._open:
            point = {_key(name): value for name, value in trial.point.items()}
            folder = str(self._folder / f"trial-{trial.number}")
            tracked = _TrackedTrial(trial.number, point, folder, self._run_name)
            self._open[trial.number] = tracked
            tracked.init_local_path()
            self._tell("log_trial_start", tracked)
        return self._open[trial.number]

    def _metrics(self, trial: Trial) -> dict[str, float]:
        row_scores = trial.row_scores
        return {
            "training_iteration": len(trial.rungs),
            "score": self._objective.mean(row_scores),
            "objective": self._objective.value(row_scores),
            "rows": sum(map(len, row_scores.values())),
            **{_key(f"score.{task}"): fmean(scores) for task, scores in row_scores.items()},
        }

    def _tell(self, event: str, *arguments: Any) -> None:
        for name, callback in list(self._callbacks.items()):
            try:
                getattr(callback, event)(*arguments)
            except Exception as error:
                self._drop(name, error)

    def _drop(self, name: str, error: Exception) -> None:
        """Go on without a tracker that has failed."""
        del self._callbacks[name]
        log.info("The search goes on without %s: %.300s", name, without_secrets(str(error)))


def _start(name: str, options: dict[str, Any], run_name: str) -> Any:
    """Start a tracker, importing it only now and with its telemetry off."""
    callback: Any
    with environment({"MLFLOW_DISABLE_TELEMETRY": "true", **QUIET_WANDB}):
        if name == "tensorboard":
            callback = TBXLoggerCallback(**options)
        elif name == "mlflow":
            from ray.air.integrations.mlflow import MLflowLoggerCallback

            callback = MLflowLoggerCallback(**{"experiment_name": run_name, **options})
        else:
            from ray.air.integrations.wandb import WandbLoggerCallback

            callback = WandbLoggerCallback(**{"project": "raymerge", **options})
        callback.setup()
    return callback


def _key(name: str) -> str:
    """Replace the signs in a name that MLflow refuses."""
    return re.sub(r"[^\w .-]", "_", name)
