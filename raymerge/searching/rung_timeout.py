"""How long a rung may take before its trial is taken to hang."""

from collections.abc import Iterable, Sequence

from raymerge.searching.journal import Trial

_TIMES_THE_SLOWEST = 10
# A worker's first rung also waits for the layers to reach its node.
_MIN_SECONDS, _SECONDS_WITH_NOTHING_KNOWN = 20 * 60, 6 * 3600
_PARTS_OF_A_RUNG = ("assembly_seconds", "swap_seconds", "scoring_seconds")


class RungTimeout:
    def __init__(self, asked: float | None, rows: Sequence[int], earlier: Iterable[Trial]) -> None:
        """Learn from earlier trials. `rows` counts the rows that each rung adds."""
        self._asked, self._rows = asked, rows
        self._slowest: dict[int, float] = {}
        for trial in earlier:
            # A trial that took its scores from an earlier stage says nothing of the time.
            if seconds := sum(trial.costs.get(part, 0) for part in _PARTS_OF_A_RUNG):
                self.note(len(trial.rungs) - 1, seconds)

    def note(self, rung: int, seconds: float) -> None:
        self._slowest[rung] = max(seconds, self._slowest.get(rung, 0))

    def limit(self, rung: int) -> float:
        if self._asked or not self._slowest:
            return self._asked or _SECONDS_WITH_NOTHING_KNOWN
        nearest = min(self._slowest, key=lambda seen: abs(seen - rung))
        expected = self._slowest[nearest] * max(1, self._rows[rung] / self._rows[nearest])
        return max(_MIN_SECONDS, _TIMES_THE_SLOWEST * expected)
