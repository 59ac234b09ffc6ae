"""Assigns workers to Tune's trials, and reports their results and failures to the dispatcher."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import ray
from ray import tune

from raymerge.runtime.losses import MAX_DEATHS, Fault
from raymerge.runtime.pool import Member
from raymerge.runtime.problem import require_no_halt, rung_order
from raymerge.runtime.ray_executor import RayExecutor
from raymerge.runtime.tune.proxy import TrialConfig
from raymerge.runtime.tune.trials import TrialLoop
from raymerge.runtime.worker import Work


class Recorder(tune.Callback):
    def __init__(self, loop: TrialLoop, executor: RayExecutor) -> None:
        self._loop, self._dispatcher, self._executor = loop, loop.dispatcher, executor
        scoring = executor.assignment(loop.problem.score_rung, Work.ENGINE)
        self._assignment = replace(scoring, is_for_trials=True)
        self._sent = ray.put(self._assignment)
        #: By trial number: its worker, when its present rung began, and why it was ended as hung.
        self._lent: dict[int, Member] = {}
        self._since: dict[int, float] = {}
        self._hung: dict[int, str] = {}
        #: What ended the search, such as a full disk.
        self.error: Exception | None = None
        self.stopper = _Stopper()

    def begin_trial(self) -> TrialConfig | None:
        """Start the next trial, if there is one and a worker is ready for it."""
        if not self._dispatcher.has_more:
            return None
        if (member := self._ready_worker()) is None:
            return None
        workers = max(self._executor.present(Work.ENGINE), len(self._lent) + 1)
        if (trial := self._dispatcher.next(workers)) is None:
            member.is_lent = False
            return None
        self._lent[trial.number] = member
        return TrialConfig(member.name, rung_order(trial))

    def drop_lent_workers(self) -> None:
        """Kill the workers that are still scoring a rung when the search stops."""
        for member in self._lent.values():
            self._executor.pool.drop(member)

    def on_trial_start(self, iteration: int, trials: Any, trial: Any, **_: Any) -> None:
        self._since[trial.config["trial"]] = time.monotonic()

    def on_trial_result(
        self, iteration: int, trials: Any, trial: Any, result: Any, **_: Any
    ) -> None:
        number, now = trial.config["trial"], time.monotonic()
        self._lent[number].log_lines(result.pop("lines", []))
        # Taken out, or Tune would hold a second copy of every row's score.
        for record in result.pop("rung", []):
            with self.stopping_on_error():
                self._loop.timeout.note(
                    self._dispatcher.next_rung(number), now - self._since[number]
                )
                self._dispatcher.record_rung(number, record)
        self._since[number] = now

    def on_trial_complete(self, iteration: int, trials: Any, trial: Any, **_: Any) -> None:
        with self.stopping_on_error():
            require_no_halt(result := trial.last_result)
            self._end(trial.config["trial"], result.get("fault"), result.get("failure"))

    def on_trial_error(self, iteration: int, trials: Any, trial: Any, **_: Any) -> None:
        """Retry a trial whose Tune actor died. Its worker is healthy, so it returns to the pool."""
        number = trial.config["trial"]
        with self.stopping_on_error():
            self._since.pop(number, None)
            self._lent.pop(number).is_lent = False
            self._try_again(number, Fault.of(trial.get_error() or RuntimeError("Its proxy died.")))

    def on_step_end(self, iteration: int, trials: Any, **_: Any) -> None:
        with self.stopping_on_error():
            self._end_hung_trials()
            self._loop.meanwhile()
            self._executor.on_wait()

    def _ready_worker(self) -> Member | None:
        wanted = self._loop.max_trials or self._executor.concurrency(Work.ENGINE)
        borrow = partial(self._executor.borrow, self._sent, Work.ENGINE, wanted)
        if (member := borrow()) or self._lent or not (probes := self._executor.pool.probes):
            return member
        # With no trial running, Tune would sleep for two seconds if it were given none.
        ray.wait(probes, timeout=1)
        return borrow()

    def _end(self, number: int, fault: Fault | None, failure: str | None) -> None:
        member, hung = self._lent.pop(number), self._hung.pop(number, None)
        self._since.pop(number, None)
        if fault is None:
            member.is_lent = False
            self._dispatcher.end(number, failure)
            return
        self._sent = self._executor.recover(member, fault, self._assignment)
        if fault.is_out_of_memory:
            hung = "its node ran out of memory. Lower `resources.workers`, or use larger nodes."
        if hung or fault.was_raised:
            self._dispatcher.end(number, hung or fault.text)
        else:
            self._try_again(number, fault)

    def _try_again(self, number: int, fault: Fault) -> None:
        is_blameless = fault.is_node_loss or fault.lost_layer
        if not is_blameless and self._dispatcher.count_death(number) >= MAX_DEATHS:
            self._dispatcher.end(number, f"{MAX_DEATHS} workers died on it. {fault.text}")
        else:
            self._dispatcher.put_back(number)

    def _end_hung_trials(self) -> None:
        """Kill the workers whose rung has timed out, since a hung worker can't stop itself."""
        for number, since in self._since.items():
            limit = self._loop.timeout.limit(self._dispatcher.next_rung(number))
            if time.monotonic() - since > limit and number not in self._hung:
                self._hung[number] = (
                    f"a rung gave no result in {limit:.0f} s. If it needs longer, raise "
                    "`search.rung_timeout`."
                )
                self._executor.pool.drop(self._lent[number])

    @contextmanager
    def stopping_on_error(self) -> Iterator[None]:
        """Record an error and stop the search. If it were raised, Tune would blame the trial."""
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
