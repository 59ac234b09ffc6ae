"""The polish's loss: the KL divergence from each teacher, at a temperature that suits it."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from raymerge.training.step_batches import Batch
from raymerge.training.trainable import TrainableModel

#: Experts are nearly certain on the rows that they were tuned on. This brings out the rest.
USUAL_TEMPERATURE = 2.0
# Past this, a higher temperature would mostly bring out tokens that weren't stored.
_MOST_UNSTORED = 0.01

#: Gives the sum of the student's losses over a batch's predictions.
Loss = Callable[[TrainableModel, Batch], torch.Tensor]


@dataclass(frozen=True)
class Divergence:
    #: None chooses one for each teacher.
    temperature: float | None = None

    def __call__(self, student: TrainableModel, batch: Batch) -> torch.Tensor:
        teacher = batch.teacher
        logits, targets = teacher.batch(student, batch.rows)
        if self.temperature is None and teacher.unstored_probability > _MOST_UNSTORED:
            # The others' losses carry their temperature's square. With less, it would give way.
            return USUAL_TEMPERATURE**2 * teacher.outputs.loss(logits, targets).sum()
        return teacher.outputs.loss(logits, targets, self.temperature or USUAL_TEMPERATURE).sum()
