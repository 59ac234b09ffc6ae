"""Points made ahead of need, for so many workers that they can't all wait for each fit."""

from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Self

import torch

from raymerge.methods.lattice import Point
from raymerge.searching.journal import Trial
from raymerge.searching.searcher import BayesianSearcher

# A point made ahead knows less. This keeps that small beside what the running trials hide anyway.
_WORKERS_A_POINT = 3


class Lookahead:
    def __init__(self, searcher: BayesianSearcher) -> None:
        self._searcher, self._torch_threads = searcher, torch.get_num_threads()
        # Its matrices are small, and several threads would only wait for cores that workers hold.
        self._thread = ThreadPoolExecutor(1, initializer=torch.set_num_threads, initargs=(1,))
        self._ready: deque[Point] = deque()
        self._coming: Future[list[Point]] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._thread.shutdown(cancel_futures=True)
        torch.set_num_threads(self._torch_threads)

    def next(self, trials: Sequence[Trial], workers: int) -> Point | None:
        """Return the next point, or None if no new one is left."""
        batch = max(1, workers // _WORKERS_A_POINT)
        if self._coming and (self._coming.done() or not self._ready):
            self._ready += self._coming.result()
            self._coming = None
        if not self._ready:
            self._ready += self._searcher.suggest_many(trials, batch)
        if batch > 1 and not self._coming and 0 < len(self._ready) <= batch:
            # Running trials are copied, since they change while the thread reads them.
            known = [replace(t, rungs=[*t.rungs]) if t.status == "running" else t for t in trials]
            known += [Trial(len(trials) + at, point) for at, point in enumerate(self._ready)]
            self._coming = self._thread.submit(self._searcher.suggest_many, known, batch)
        return self._ready.popleft() if self._ready else None
