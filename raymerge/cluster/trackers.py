"""Trials passed on to Tune's own callbacks for TensorBoard, Weights & Biases and MLflow."""

import re
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

from ray import tune
from ray.tune.logger import TBXLoggerCallback

from raymerge.cluster.session import QUIET_WANDB, environment
from raymerge.errors import without_secrets
from raymerge.job import Trackers
from raymerge.searching.journal import Journal, Trial
from raymerge.tasks.objective import Objective


@dataclass(eq=False)
class _TrackedTrial:
    """What the callbacks read of a trial. Tune's own has our resumed marks in its config, a folder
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
    """It comes after the recorder, and so reads each result from the journal."""

    def __init__(
        self,
        trackers: Trackers,
        folder: Path,
        journal: Journal,
        objective: Objective,
        say: Callable[[str], None],
    ) -> None:
        self._folder, self._journal, self._objective, self._say = folder, journal, objective, say
        self._run_name = journal.path.parent.name
        self._open: dict[int, _TrackedTrial] = {}
        self._callbacks = {name: options for name, options in trackers if options is not None}

    def setup(self, *_: Any, **__: Any) -> None:
        for name, options in list(self._callbacks.items()):
            try:
                self._callbacks[name] = _start(name, options, self._run_name)
            except Exception as error:
                self._drop(name, error)

    def on_trial_result(self, iteration: int, trials: Any, trial: Any, *_: Any, **__: Any) -> None:
        own = self._journal.trials[trial.config["trial"]]
        if own.rungs:
            self._tell("log_trial_result", iteration, self._tracked(own), self._metrics(own))

    def on_trial_complete(self, iteration: int, trials: Any, trial: Any, **_: Any) -> None:
        own = self._journal.trials[trial.config["trial"]]
        if own.status != "running":
            self._tell("log_trial_end", self._tracked(own), own.status == "failed")
            del self._open[own.number]

    on_trial_error = on_trial_complete

    def on_experiment_end(self, trials: Any, **_: Any) -> None:
        for unfinished in self._open.values():
            self._tell("log_trial_end", unfinished, True)
        self._tell("on_experiment_end", [])

    def _tracked(self, trial: Trial) -> _TrackedTrial:
        if trial.number not in self._open:
            point = {_key(name): value for name, value in trial.point.items()}
            folder = str(self._folder / f"trial-{trial.number}")
            own = _TrackedTrial(trial.number, point, folder, self._run_name)
            self._open[trial.number] = own
            own.init_local_path()
            self._tell("log_trial_start", own)
        return self._open[trial.number]

    def _metrics(self, trial: Trial) -> dict[str, float]:
        marks = trial.marks
        return {
            "training_iteration": len(trial.rungs),
            "score": self._objective.mean(marks),
            "objective": self._objective.value(marks),
            "rows": sum(map(len, marks.values())),
            **{_key(f"score.{task}"): fmean(own) for task, own in marks.items()},
        }

    def _tell(self, event: str, *arguments: Any) -> None:
        for name, callback in list(self._callbacks.items()):
            try:
                getattr(callback, event)(*arguments)
            except Exception as error:
                self._drop(name, error)

    def _drop(self, name: str, error: Exception) -> None:
        """A tracker that is away mustn't cost the search."""
        del self._callbacks[name]
        self._say(f"The search goes on without {name}: {without_secrets(str(error)):.300}")


def _start(name: str, options: dict[str, Any], run_name: str) -> Any:
    """The imports are here since each takes seconds, and would report to the tracker's makers."""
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
    """MLflow refuses some of the signs that a task's name may have."""
    return re.sub(r"[^\w .-]", "_", name)
