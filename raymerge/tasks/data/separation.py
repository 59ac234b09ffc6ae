"""Keeping the rows that a model is scored on apart from those that it is made from."""

import random
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeVar

from raymerge.config.tasks import TaskSpec
from raymerge.config.values import DataSource
from raymerge.errors import RaymergeError
from raymerge.tasks.data.files import Row
from raymerge.tasks.data.questions import Question, Questions
from raymerge.tasks.data.splitting import sample
from raymerge.tasks.kinds import kind_of

Use = Literal["calibration", "shot", "validation", "test"]
_Item = TypeVar("_Item")
_TWINS: dict[Use, str] = {
    "calibration": "validation or test rows",
    "shot": "validation or test rows",
    "validation": "test rows",
    "test": "calibration or validation rows",
}


@dataclass
class Separation:
    notices: list[str] = field(default_factory=list)
    #: For each use, the questions that belong to another.
    barred: dict[Use, Questions] = field(default_factory=lambda: defaultdict(Questions))
    #: Whether the job has `shared_rows: train`, under which only test rows are barred.
    favours_training: bool = False

    def choose_rows(
        self, use: Use, source: DataSource, spec: TaskSpec, limit: int | None, rows: list[Row]
    ) -> list[int]:
        return self.choose(
            use, source, rows, lambda row: kind_of(spec).question(row, source, spec), limit
        )

    def choose(
        self,
        use: Use,
        source: object,
        rows: Sequence[_Item],
        question: Callable[[_Item], Question],
        limit: int | None,
    ) -> list[int]:
        """Return the indices of a fixed sample, in which other rows stand in for barred ones."""
        drawn, barred = sample(list(range(len(rows))), limit), self.barred[use]
        if not barred:
            return drawn
        spare = sorted(set(range(len(rows))).difference(drawn))
        random.Random(0).shuffle(spare)
        chosen: list[int] = []
        dropped = 0
        for index in (*drawn, *spare):
            if len(chosen) == len(drawn):
                break
            if question(rows[index]) in barred:
                dropped += 1
            else:
                chosen.append(index)
        # A model that was trained on all its test rows can still be made, with no test score.
        if dropped and not chosen and use != "test":
            raise RaymergeError(
                f"{source}: all {dropped} rows are {_TWINS[use]} too, which leaves no {use} rows. "
                "Name a file of other rows, or give the task one file to split, as `data`."
            )
        self.count(use, source, dropped)
        return sorted(chosen)

    def count(self, use: Use, source: object, dropped: int) -> None:
        if dropped:
            self.notices.append(
                f"{source}: {dropped} of its {use} rows are left out, since they are "
                f"{_TWINS[use]} too."
            )
