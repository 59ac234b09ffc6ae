"""Shares the rows of a job's unsorted pool out among its experts."""

from collections.abc import Sequence
from functools import cached_property

import torch

from raymerge.config.tasks import Columns
from raymerge.config.values import DataPart
from raymerge.errors import RaymergeError
from raymerge.pipeline.context import EvalContext
from raymerge.pipeline.rows.sources import LEAST_ROWS, Provided, Record, RowSource
from raymerge.storage.store.artifacts import Store
from raymerge.tasks.data.conversations import OTHER_KEY_COLUMNS
from raymerge.tasks.data.files import read_rows
from raymerge.tasks.data.formats.tables import fold
from raymerge.tasks.data.row import Row
from raymerge.tasks.data.splitting import sample

_ROWS_AN_EXPERT = 512
#: The keys of a task's `columns` that hold what a model is given.
_INPUTS = ("text", "text_pair", "prompt", "messages")


class SortedPool(RowSource):
    """Gives each row of the job's pool to the expert that departs unusually far on it."""

    @cached_property
    def _rows(self) -> list[Row]:
        """A sample of the pool, with each row's input under the default columns."""
        job = self.sources.file.job
        assert job.pool and not isinstance(job.pool, DataPart)
        named = [*(need.spec.columns for need in self.needs), Columns()]
        keys = dict.fromkeys(getattr(columns, key) for columns in named for key in _INPUTS)
        rows = read_rows(job.pool, *keys, *OTHER_KEY_COLUMNS)
        most = (job.rows.calibration or _ROWS_AN_EXPERT) * len(self.needs)
        return [
            _with_default_names(row, named) for row in rows.take(sample(range(len(rows)), most))
        ]

    def check(self) -> None:
        with self.sources.file.blaming("pool"):
            self._tokens(self._rows)
            for need in self.needs:
                if not any(_suits(row, need.spec.columns) for row in self._rows):
                    raise RaymergeError(
                        f"no row has the '{need.spec.columns.text_pair}' that {need.spec.name} "
                        "reads. Add some, or remove the pool."
                    )

    def key(self, store: Store) -> object:
        tasks = [(store.fingerprint(x.teacher), x.spec.columns.model_dump()) for x in self.needs]
        return tasks, [dict(row.cells) for row in self._rows]

    def provide(self, workers: EvalContext, general: Sequence[str], deadline: float) -> Provided:
        rows = self._rows
        table, usual = self._departures(workers, rows, general)
        # Experts lie at very different distances from the base, so each is set against its own.
        spread = table.std(dim=1, correction=0, keepdim=True).clamp(min=1e-9)
        suits = torch.tensor([[_suits(row, x.spec.columns) for row in rows] for x in self.needs])
        scores = ((table - table.mean(dim=1, keepdim=True)) / spread).where(suits, -torch.inf)
        records, owners = [], scores.argmax(dim=0)
        for at, need in enumerate(self.needs):
            is_its = (owners == at) & (table[at] > usual[at])
            is_its[scores[at].topk(min(LEAST_ROWS, len(rows))).indices] = True
            own = (is_its & suits[at]).nonzero()[:, 0].tolist()
            records.append([_record(rows[row], need.spec.columns) for row in own])
        return Provided(records, [])


def _with_default_names(row: Row, named: Sequence[Columns]) -> Row:
    for key in _INPUTS:
        if column := next(filter(row.has, (getattr(columns, key) for columns in named)), None):
            row = row.with_cells({key: row.cell(column)})
    return row


def _suits(row: Row, columns: Columns) -> bool:
    """Whether a task can read the row. One that names its second text takes only pairs."""
    return columns.text_pair == Columns().text_pair or row.has("text_pair")


def _record(row: Row, columns: Columns) -> Record:
    # A reader repeats each column under its name in lower case.
    repeats = {fold(name) for name in row.cells if fold(name) != name}.difference(_INPUTS)
    record = {name: cell for name, cell in row.cells.items() if name not in repeats}
    inputs = {getattr(columns, key): record.pop(key) for key in _INPUTS if key in record}
    return record | inputs
