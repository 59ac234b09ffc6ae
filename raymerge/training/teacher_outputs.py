"""A teacher's outputs on its calibration set. They are stored, so no later stage runs an expert."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Self

import torch

from raymerge.errors import RaymergeError
from raymerge.storage.store.artifacts import Artifact
from raymerge.tasks.batches import length_batches, token_count
from raymerge.tasks.example import Tokens
from raymerge.tasks.outputs import Outputs, Targets
from raymerge.tasks.plan import CalibrationSet
from raymerge.training.trainable import TrainableModel, TrainingExample

#: The name that format 1 of the store gives the file.
FILE = "notes"


@dataclass(frozen=True)
class TeacherOutputs:
    calibration_set: CalibrationSet
    examples: list[TrainingExample]
    targets: list[Targets]
    spread: float

    @classmethod
    def read(cls, artifact: Artifact, calibration_set: CalibrationSet) -> Self:
        held = artifact.read_all(FILE)
        counts = held["predictions"].tolist()
        follows = calibration_set.outputs.follow_the_row
        answers = held["answers"].split([max(count - 1, 0) * follows for count in counts])
        examples = [
            TrainingExample(_followed(row.tokens, answer.tolist()), count)
            for row, answer, count in zip(calibration_set.rows, answers, counts, strict=True)
            if count
        ]
        counts = list(filter(None, counts))
        parts = held["classes"].split(counts), held["log_probabilities"].split(counts)
        spread = float(held["log_probabilities"][:, 0].std(correction=0)) or 1.0
        return cls(calibration_set, examples, list(map(Targets, *parts)), spread)

    @property
    def outputs(self) -> Outputs:
        return self.calibration_set.outputs

    @cached_property
    def mean_tokens(self) -> float:
        return fmean(token_count(example.tokens) for example in self.examples)

    @cached_property
    def unstored_probability(self) -> float:
        """The mean probability that a generator gave to the tokens that weren't stored."""
        if not self.outputs.follow_the_row:
            return 0
        return 1 - float(torch.cat([x.values.exp().sum(dim=1) for x in self.targets]).mean())

    def batches(
        self, student: TrainableModel, rows: Sequence[int]
    ) -> Iterator[tuple[torch.Tensor, Targets]]:
        """Yield the student's logits and the teacher's targets on these rows, in batches."""
        tokens = [self.examples[row].tokens for row in rows]
        for batch in length_batches(tokens, student.token_budget):
            yield self.batch(student, [rows[index] for index in batch])

    def batch(self, student: TrainableModel, rows: Sequence[int]) -> tuple[torch.Tensor, Targets]:
        """Return the student's logits and the teacher's targets on these rows, from one pass."""
        rows = sorted(rows, key=lambda row: token_count(self.examples[row].tokens))
        targets = Targets(
            torch.cat([self.targets[row].classes for row in rows]).to(student.device, torch.long),
            torch.cat([self.targets[row].values for row in rows]).to(student.device),
            self.spread,
        )
        return student.logits(self.calibration_set.head, [self.examples[x] for x in rows]), targets

    def prediction_count(self, rows: Sequence[int]) -> int:
        return sum(self.examples[row].target_count for row in rows)


@torch.no_grad()
def store_teacher_outputs(
    artifact: Artifact,
    calibration_set: CalibrationSet,
    examples: Sequence[TrainingExample],
    teacher: TrainableModel,
) -> None:
    teacher.load_checkpoint(calibration_set.teacher)
    found: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
    head = calibration_set.head.as_head_of(calibration_set.teacher)
    every_count = [example.target_count for example in examples]
    examples = [example for example in examples if example.target_count]
    for batch in length_batches([example.tokens for example in examples], teacher.token_budget):
        logits = teacher.logits(head, [examples[row] for row in batch])
        if not torch.stack(logits.aminmax()).isfinite().all():
            raise RaymergeError(
                f"{calibration_set.teacher}: its outputs are NaN. Check its weights."
            )
        counts = [examples[row].target_count for row in batch]
        kept = (part.cpu().split(counts) for part in calibration_set.outputs.to_store(logits))
        found.update(zip(batch, zip(*kept, strict=True), strict=True))
        # Or they would stay while the next batch's are made.
        del logits
    answers = [
        token
        for example in examples
        if example.target_count > 1 and calibration_set.outputs.follow_the_row
        for token in example.tokens["input_ids"][1 - example.target_count :]
    ]
    artifact.write(
        FILE,
        {
            "predictions": torch.tensor(every_count),
            "answers": torch.tensor(answers, dtype=torch.int32),
            "log_probabilities": torch.cat([found[row][0] for row in range(len(examples))]),
            "classes": torch.cat([found[row][1] for row in range(len(examples))]).int(),
        },
    )


def _followed(prompt: Tokens, answer: list[int]) -> Tokens:
    return prompt | {"input_ids": prompt["input_ids"] + answer} if answer else prompt
