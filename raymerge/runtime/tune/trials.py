"""A search's trials, with our searcher and Tune's ASHA both rebuilt from the journal."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from raymerge.errors import RaymergeError
from raymerge.runtime.executor import Executor
from raymerge.runtime.problem import Problem
from raymerge.runtime.tune.scheduler import StrictAsha
from raymerge.searching.dispatcher import Dispatcher, TrialBudget
from raymerge.searching.journal import Journal, Trial
from raymerge.searching.lookahead import Lookahead
from raymerge.searching.rung_timeout import RungTimeout
from raymerge.searching.searcher import BayesianSearcher


@dataclass(frozen=True)
class TrialLoop:
    problem: Problem
    dispatcher: Dispatcher
    scheduler: StrictAsha
    timeout: RungTimeout
    #: The most that can run at once, if the budget limits that.
    max_trials: int | None
    #: Called several times a second.
    meanwhile: Callable[[], None]
    callbacks: Sequence[Any]


def run_trials(
    problem: Problem,
    executor: Executor,
    journal: Journal,
    budget: TrialBudget,
    on_ended: Callable[[Trial], None],
    meanwhile: Callable[[], None],
    callbacks: Sequence[Any] = (),
) -> None:
    search, rung_count = problem.search, len(problem.rungs)
    origin = time.monotonic() - journal.search_seconds
    searcher = BayesianSearcher(
        problem.space, problem.objective, rung_count, search.seed, problem.lagging
    )
    scheduler = StrictAsha(rung_count, search.reduction)
    rows = [sum(map(len, rung.values())) for rung in problem.rungs]
    with Lookahead(searcher) as points:
        dispatcher = Dispatcher(
            journal, points, budget, rung_count, lambda: time.monotonic() - origin, on_ended
        )
        dispatcher.resume(scheduler.replay(journal.reports, problem.standing))
        timeout = RungTimeout(search.rung_timeout, rows, journal.trials.values())
        executor.run_trials(
            TrialLoop(problem, dispatcher, scheduler, timeout, budget.trials, meanwhile, callbacks)
        )
    if dispatcher.failure:
        raise RaymergeError(
            f"The search stopped because its trials keep failing: {dispatcher.failure}"
        )
