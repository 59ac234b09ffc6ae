"""A teacher's outputs on its lesson. They are stored, so no later stage runs an expert."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch

from raymerge.checkpoints.layout import Layout
from raymerge.checkpoints.reading import Checkpoint, load_tokenizer
from raymerge.engines.protocol import EngineSettings
from raymerge.errors import RaymergeError
from raymerge.plan import Lesson
from raymerge.statistics.store import Entry
from raymerge.tasks.batches import length_batches
from raymerge.tasks.example import Tokens
from raymerge.tasks.prompts import with_answer
from raymerge.teaching.student import Drill, Student

FILE = "notes"
_TOKENS_KEPT = 64


@dataclass(frozen=True)
class Targets:
    """For each prediction, the teacher's likeliest classes and their log-probabilities.

    A regressor has one class, with its answer in the place of the log-probability. That is taken
    as the mean of a normal distribution, as wide as the `spread` of all its answers.
    """

    classes: torch.Tensor
    log_probabilities: torch.Tensor
    spread: float = 1.0

    def difference(self, logits: torch.Tensor) -> torch.Tensor:
        """The direction of the divergence's gradient at the logits."""
        if is_regression(logits):
            return (logits - self.log_probabilities) / self.spread
        return logits.softmax(dim=1) - self.completed(logits).exp()

    def completed(self, logits: torch.Tensor) -> torch.Tensor:
        """Log-probabilities of every class. Those not kept share the rest as `logits` would."""
        if self.classes.shape[1] == logits.shape[1]:
            return torch.empty_like(logits).scatter_(1, self.classes, self.log_probabilities)
        rest = (1 - self.log_probabilities.exp().sum(dim=1, keepdim=True)).clamp(min=1e-12).log()
        # No class that was dropped can be likelier than the last that was kept.
        others = logits.detach().scatter(1, self.classes, -torch.inf).log_softmax(dim=1) + rest
        others = others.minimum(self.log_probabilities[:, -1:])
        return others.scatter_(1, self.classes, self.log_probabilities)

    def divergence(self, logits: torch.Tensor, temperature: float = 1.0) -> torch.Tensor:
        """KL from the teacher for each prediction, at a size that holds for any temperature."""
        if is_regression(logits):
            return self.difference(logits)[:, 0].square() / 2
        teacher = (self.completed(logits) / temperature).log_softmax(dim=1)
        student = (logits / temperature).log_softmax(dim=1)
        return temperature**2 * (teacher.exp() * (teacher - student)).sum(dim=1)


@dataclass(frozen=True)
class Notes:
    teacher: Checkpoint
    head: Checkpoint
    drills: list[Drill]
    targets: list[Targets]
    spread: float

    @classmethod
    def read(cls, entry: Entry, lesson: Lesson) -> Self:
        held = entry.read_all(FILE)
        counts = held["predictions"].tolist()
        answers = held["answers"].split([count - 1 for count in counts])
        drills = [
            Drill(_followed(row.tokens, answer.tolist()), count)
            for row, answer, count in zip(lesson.rows, answers, counts, strict=True)
        ]
        parts = held["classes"].split(counts), held["log_probabilities"].split(counts)
        spread = float(held["log_probabilities"][:, 0].std(correction=0)) or 1.0
        return cls(lesson.teacher, lesson.head, drills, list(map(Targets, *parts)), spread)

    def batches(
        self, student: Student, rows: Sequence[int]
    ) -> Iterator[tuple[torch.Tensor, Targets]]:
        """The student's logits and the teacher's targets on these rows, a batch at a time."""
        tokens = [self.drills[row].tokens for row in rows]
        for batch in length_batches(tokens, student.token_budget):
            drills = [self.drills[rows[index]] for index in batch]
            own = [self.targets[rows[index]] for index in batch]
            targets = Targets(
                torch.cat([each.classes for each in own]).to(student.device, torch.long),
                torch.cat([each.log_probabilities for each in own]).to(student.device),
                self.spread,
            )
            yield student.logits(self.head, drills), targets

    def prediction_count(self, rows: Sequence[int]) -> int:
        return sum(self.drills[row].predictions for row in rows)


@torch.no_grad()
def take_notes(
    entry: Entry,
    lesson: Lesson,
    answers: Sequence[str],
    base: Checkpoint,
    tokenizer: Checkpoint,
    layout: Layout,
    settings: EngineSettings,
) -> None:
    """`answers` has one for each of a generator's rows."""
    drills = [Drill(row.tokens) for row in lesson.rows]
    if layout.generates:
        drills = _with_answers(lesson, answers, load_tokenizer(tokenizer), base)
    teacher = Student(base, layout, settings)
    teacher.load((name, layout.read(lesson.teacher, name, base)) for name in layout.shapes)
    found: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
    for batch in length_batches([drill.tokens for drill in drills], teacher.token_budget):
        logits = teacher.logits(lesson.head, [drills[row] for row in batch])
        if not logits.isfinite().all():
            raise RaymergeError(f"{lesson.teacher}: its outputs are NaN. Check its weights.")
        kept = min(_TOKENS_KEPT, logits.shape[1]) if layout.generates else logits.shape[1]
        counts = [drills[row].predictions for row in batch]
        values = logits if is_regression(logits) else logits.log_softmax(dim=1)
        top = (part.cpu().split(counts) for part in values.topk(kept))
        found.update(zip(batch, zip(*top, strict=True), strict=True))
    added = [
        token
        for row, drill in zip(lesson.rows, drills, strict=True)
        if layout.generates
        for token in drill.tokens["input_ids"][len(row.tokens["input_ids"]) :]
    ]
    entry.write(
        FILE,
        {
            "predictions": torch.tensor([drill.predictions for drill in drills]),
            "answers": torch.tensor(added, dtype=torch.int32),
            "log_probabilities": torch.cat([found[row][0] for row in range(len(drills))]),
            "classes": torch.cat([found[row][1] for row in range(len(drills))]).int(),
        },
    )


def is_regression(logits: torch.Tensor) -> bool:
    return logits.shape[1] == 1


def _followed(prompt: Tokens, answer: list[int]) -> Tokens:
    return prompt | {"input_ids": prompt["input_ids"] + answer} if answer else prompt


def _with_answers(
    lesson: Lesson, answers: Sequence[str], tokenizer: Any, base: Checkpoint
) -> list[Drill]:
    drills, is_seq2seq = [], base.config.is_encoder_decoder
    for row, answer in zip(lesson.rows, answers, strict=True):
        whole = with_answer(tokenizer, row.tokens["input_ids"], answer, base.positions, is_seq2seq)
        drills.append(Drill({"input_ids": whole.ids}, whole.scored + 1))
    return drills
