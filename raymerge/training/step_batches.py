"""The rows of each step of the polish, and each worker's batches of them."""

import random
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from raymerge.tasks.batches import length_batches, token_count
from raymerge.training.teacher_outputs import TeacherOutputs

STEP_ROWS = 16
_BATCHES_SORTED_TOGETHER = 16
#: Given the teachers and a seed, it yields each step's rows of each calibration set, without end.
RowSource = Callable[[Sequence[TeacherOutputs], int], Iterator[tuple[list[int], ...]]]


class Batch(NamedTuple):
    teacher: TeacherOutputs
    rows: list[int]
    #: What each prediction's loss counts in the step's.
    weight: float


def shuffled_epochs(
    teachers: Sequence[TeacherOutputs], seed: int
) -> Iterator[tuple[list[int], ...]]:
    """Yield each step's rows by calibration set, which no number of workers changes."""
    rng = random.Random(seed)
    return zip(*[_epochs(teacher, rng) for teacher in teachers], strict=True)


def step_size(teachers: Sequence[TeacherOutputs], rows: Sequence[list[int]]) -> float:
    """Return a step's tokens, as a share of the mean step's."""
    pairs = list(zip(teachers, rows, strict=True))
    tokens = sum(token_count(x.examples[row].tokens) for x, some in pairs for row in some)
    return tokens / sum(x.mean_tokens * min(STEP_ROWS, len(x.examples)) for x in teachers)


def deal_batches(
    teachers: Sequence[TeacherOutputs], rows: Sequence[list[int]], workers: int, token_budget: int
) -> list[list[Batch]]:
    """Give each worker a run of a step's rows, with like numbers of tokens in few batches."""
    lengths = [
        [token_count(teacher.examples[row].tokens) for row in some]
        for teacher, some in zip(teachers, rows, strict=True)
    ]
    dealt: list[list[Batch]] = [[] for _ in range(workers)]
    total, passed = sum(map(sum, lengths)), 0
    for teacher, some, counts in zip(teachers, rows, lengths, strict=True):
        weight = teacher.calibration_set.weight / len(teachers) / teacher.prediction_count(some)
        runs: dict[int, list[int]] = {}
        for row, count in zip(some, counts, strict=True):
            runs.setdefault(int((passed + count / 2) * workers / total), []).append(row)
            passed += count
        for rank, run in runs.items():
            batches = length_batches([teacher.examples[row].tokens for row in run], token_budget)
            dealt[rank] += [Batch(teacher, [run[at] for at in x], weight) for x in batches]
    return dealt


def _epochs(teacher: TeacherOutputs, rng: random.Random) -> Iterator[list[int]]:
    """Yield batches of row indices, epoch after epoch, with rows of like length together."""
    count, window = len(teacher.examples), STEP_ROWS * _BATCHES_SORTED_TOGETHER
    while True:
        order, epoch = rng.sample(range(count), count), []
        for start in range(0, count, window):
            rows = order[start : start + window]
            rows.sort(key=lambda row: token_count(teacher.examples[row].tokens))
            epoch += [rows[at : at + STEP_ROWS] for at in range(0, len(rows), STEP_ROWS)]
        yield from rng.sample(epoch, len(epoch))
