"""What Tune sees happen to its trials, passed on to the dispatcher."""

import pickle
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import ray
from ray import tune
from ray.exceptions import RayTaskError

from raymerge.cluster.fleet import Fleet
from raymerge.cluster.losses import LOSSES, MOST_DEATHS, is_node_loss
from raymerge.searching.dispatcher import Dispatcher
from raymerge.searching.patience import Patience


class Recorder(tune.Callback):
    def __init__(
        self,
        dispatcher: Dispatcher,
        patience: Patience,
        fleet: Fleet,
        meanwhile: Callable[[], None],
    ) -> None:
        self._dispatcher, self._patience = dispatcher, patience
        self._fleet, self._meanwhile = fleet, meanwhile
        #: For each trial that is on a worker, when its present rung began.
        self._since: dict[Any, float] = {}
        self._hung: dict[Any, str] = {}
        #: What ended the search, such as a full disk.
        self.error: Exception | None = None
        self.stopper = _Stopper()

    def on_trial_start(self, iteration: int, trials: Any, trial: Any, **_: Any) -> None:
        self._since[trial] = time.monotonic()

    def on_trial_result(
        self, iteration: int, trials: Any, trial: Any, result: Any, **_: Any
    ) -> None:
        number, now = trial.config["trial"], time.monotonic()
        # Taken out, or Tune would hold a second copy of every mark. In a list, which Tune doesn't
        # flatten into metrics.
        for record in result.pop("rung", []):
            with self.stopping_on_error():
                self._patience.note(self._dispatcher.next_rung(number), now - self._since[trial])
                self._dispatcher.record_rung(number, record)
        self._since[trial] = now

    def on_trial_complete(self, iteration: int, trials: Any, trial: Any, **_: Any) -> None:
        self._since.pop(trial, None)
        with self.stopping_on_error():
            self._dispatcher.end(trial.config["trial"], trial.last_result.get("failure"))

    def on_trial_error(self, iteration: int, trials: Any, trial: Any, **_: Any) -> None:
        self._since.pop(trial, None)
        number, dispatcher = trial.config["trial"], self._dispatcher
        with self.stopping_on_error():
            error = _error_of(trial)
            if cause := self._hung.pop(trial, None) or _own_fault(error):
                dispatcher.end(number, cause)
            elif not is_node_loss(error) and dispatcher.count_death(number) >= MOST_DEATHS:
                dispatcher.end(number, f"{MOST_DEATHS} workers died on it. {_last_lines(error)}")
            else:
                dispatcher.put_back(number)

    def on_step_end(self, iteration: int, trials: Any, **_: Any) -> None:
        with self.stopping_on_error():
            self._end_hung_trials()
            self._meanwhile()
            self._fleet.update_bill()

    def _end_hung_trials(self) -> None:
        """From here, since a worker that hangs may run no code of its own again."""
        for trial, since in list(self._since.items()):
            limit = self._patience.limit(self._dispatcher.next_rung(trial.config["trial"]))
            if time.monotonic() - since > limit and trial not in self._hung:
                self._hung[trial] = (
                    f"a rung gave no result in {limit:.0f} s. If it needs longer, raise "
                    "`search.rung_timeout`."
                )
                ray.kill(trial.temporary_state.ray_actor)

    @contextmanager
    def stopping_on_error(self) -> Iterator[None]:
        """Tune would take our error for the trial's, or leave its actors running."""
        try:
            yield
        except Exception as error:
            self.error = self.error or error
            self.stopper.is_set = self._dispatcher.is_halted = True


class _Stopper(tune.Stopper):
    is_set = False

    def __call__(self, trial_id: str, result: Any) -> bool:
        return False

    def stop_all(self) -> bool:
        return self.is_set


def _error_of(trial: Any) -> BaseException | str:
    """Tune keeps some errors whole, and of the others only the text."""
    # A class that only the worker has can't be loaded.
    with suppress(Exception):
        error: BaseException = pickle.loads(Path(trial.pickled_error_file).read_bytes())
        return error
    with suppress(OSError, TypeError):
        return Path(trial.error_file).read_text(errors="replace")
    return ""


def _own_fault(error: BaseException | str) -> str | None:
    """None if the worker was lost, and the trial may do better on another."""
    if "node running low on memory" in str(error):
        return "its node ran out of memory. Lower `resources.workers`, or use larger nodes."
    if isinstance(error, RayTaskError) and not isinstance(error.cause, LOSSES):
        return f"{type(error.cause).__name__}: {error.cause}"
    return _last_lines(error) if getattr(error, "actor_init_failed", False) else None


def _last_lines(error: BaseException | str) -> str:
    return "\n".join(str(error).strip().splitlines()[-2:])
