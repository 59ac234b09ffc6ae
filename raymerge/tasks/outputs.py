"""What a model's logits mean: how to predict from them, and how to learn from a teacher's."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass
from statistics import fmean, pstdev
from typing import Any, ClassVar

import torch
from torch.nn.functional import logsigmoid

from raymerge.tasks.example import Prediction, Tokens, as_list, as_number
from raymerge.tasks.proxy_scores import value_proxy_score
from raymerge.tasks.vocabulary_chunks import KnownGradient, chunks

_TOKENS_KEPT = 64
# Makes an embedding's squared distance about the KL that it causes among ranked documents.
_EMBEDDING_WEIGHT = 4.0


@dataclass(frozen=True)
class Targets:
    """A teacher's outputs, with a row for each prediction."""

    #: The classes that were kept, and their log-probabilities. A regressor's one value is its own.
    classes: torch.Tensor
    values: torch.Tensor
    #: The standard deviation of all the teacher's first values.
    spread: float = 1.0

    def __getitem__(self, rows: slice) -> "Targets":
        return Targets(self.classes[rows], self.values[rows], self.spread)


class Outputs(ABC):
    """The operations on logits that scoring, the rounds and distillation need."""

    #: Whether a row's predictions are those of an answer that follows it.
    follow_the_row: ClassVar[bool] = False

    def count(self, row: Tokens) -> int:
        """Return how many predictions are made of a row that has no answer."""
        return 1

    @abstractmethod
    def predictions(self, logits: torch.Tensor) -> list[Prediction]: ...

    @abstractmethod
    def to_store(self, logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the values and the classes to keep of a teacher's logits."""

    @abstractmethod
    def loss(self, logits: torch.Tensor, targets: Targets, temperature: float = 1) -> torch.Tensor:
        """Return each prediction's KL divergence from the teacher's."""

    @abstractmethod
    def loss_direction(self, logits: torch.Tensor, targets: Targets) -> torch.Tensor:
        """Return the direction of the loss's gradient at the logits."""

    @abstractmethod
    def fisher_probe(
        self, logits: torch.Tensor, spread: float, generator: torch.Generator
    ) -> torch.Tensor:
        """Return a number whose gradient has the Fisher information as its mean square."""

    @abstractmethod
    def agreement(
        self, row: Tokens, given: Prediction, teacher: Prediction, others: Collection[Prediction]
    ) -> float:
        """Say from 0 to 1 how alike two predictions are. `others` are all the teacher's."""

    def entropy(self, logits: torch.Tensor) -> torch.Tensor | None:
        """Return the predictions' total entropy, or None if the logits don't change it."""
        return None


class Classes(Outputs):
    """A probability for each class."""

    def predictions(self, logits: torch.Tensor) -> list[Prediction]:
        # argmax would read NaN as the first class, and give a broken model that class's share.
        classes = torch.where(logits.isnan().any(dim=-1), -1, logits.argmax(dim=-1))
        log_probabilities = logits.double().log_softmax(dim=-1).round(decimals=4)
        return list(map(Prediction, classes.tolist(), log_probabilities.tolist()))

    def to_store(self, logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return logits.log_softmax(dim=1).topk(logits.shape[1])

    def loss(self, logits: torch.Tensor, targets: Targets, temperature: float = 1) -> torch.Tensor:
        teacher = (self.completed(logits, targets) / temperature).log_softmax(dim=1)
        student = (logits / temperature).log_softmax(dim=1)
        return temperature**2 * (teacher.exp() * (teacher - student)).sum(dim=1)

    def loss_direction(self, logits: torch.Tensor, targets: Targets) -> torch.Tensor:
        return logits.softmax(dim=1) - self.completed(logits, targets).exp()

    def fisher_probe(
        self, logits: torch.Tensor, spread: float, generator: torch.Generator
    ) -> torch.Tensor:
        """Return `Σ ±√p·log p` with random signs, which takes one backward pass a row."""
        logs = logits.log_softmax(dim=1, dtype=torch.float32)
        return (_signs(logs, generator) * (logs.detach() / 2).exp() * logs).sum()

    def entropy(self, logits: torch.Tensor) -> torch.Tensor:
        logs = logits.log_softmax(dim=1, dtype=torch.float32)
        return -(logs.exp() * logs).sum()

    def agreement(
        self, row: Tokens, given: Prediction, teacher: Prediction, others: Collection[Prediction]
    ) -> float:
        """Return the probability that the two distributions share."""
        return sum(math.exp(min(pair)) for pair in _paired_logs(given, teacher))

    def completed(self, logits: torch.Tensor, targets: Targets) -> torch.Tensor:
        """Return the teacher's log-probabilities. Dropped classes share the rest as in `logits`."""
        classes, values = targets.classes, targets.values
        if classes.shape[1] == logits.shape[1]:
            return torch.empty_like(logits).scatter_(1, classes, values)
        rest = (1 - values.exp().sum(dim=1, keepdim=True)).clamp(min=1e-12).log()
        others = logits.detach().scatter(1, classes, -torch.inf).log_softmax(dim=1) + rest
        # No class that was dropped can be likelier than the last that was kept.
        return others.minimum(values[:, -1:]).scatter_(1, classes, values)


class NextTokens(Classes):
    """A probability for each token, of which a teacher's likeliest are stored."""

    follow_the_row = True

    def to_store(self, logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        count = min(_TOKENS_KEPT, logits.shape[1])
        kept = (chunk.log_softmax(dim=1).topk(count) for _, chunk in chunks(logits))
        values, classes = map(torch.cat, zip(*kept, strict=True))
        return values, classes

    def loss(self, logits: torch.Tensor, targets: Targets, temperature: float = 1) -> torch.Tensor:
        losses = logits.new_empty(len(logits), dtype=torch.float32)
        gradient = torch.empty_like(logits) if logits.requires_grad else None
        for rows, chunk in chunks(logits):
            teacher = self.completed(chunk, targets[rows]).div_(temperature).log_softmax(dim=1)
            student, chances = (chunk / temperature).log_softmax(dim=1), teacher.exp()
            losses[rows] = temperature**2 * teacher.sub_(student).mul_(chances).sum(dim=1)
            if gradient is not None:
                gradient[rows] = student.exp_().sub_(chances).mul_(temperature)
        found: torch.Tensor = (
            losses if gradient is None else KnownGradient.apply(logits, losses, gradient)
        )
        return found

    def agreement(
        self, row: Tokens, given: Prediction, teacher: Prediction, others: Collection[Prediction]
    ) -> float:
        """Return the geometric mean of the share that is kept of each of the teacher's chances.

        One lost token can turn a whole reply, and an arithmetic mean would hardly count it.
        """
        pairs = _paired_logs(given, teacher)
        return math.exp(fmean([min(ours - theirs, 0) for ours, theirs in pairs] or [0]))


class Values(Outputs):
    """One number, taken as the mean of a normal distribution as wide as the teacher's spread."""

    def predictions(self, logits: torch.Tensor) -> list[Prediction]:
        return list(map(Prediction, logits[:, 0].tolist()))

    def to_store(self, logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return logits.topk(1)

    def loss(self, logits: torch.Tensor, targets: Targets, temperature: float = 1) -> torch.Tensor:
        return self.loss_direction(logits, targets)[:, 0].square() / 2

    def loss_direction(self, logits: torch.Tensor, targets: Targets) -> torch.Tensor:
        return (logits - targets.values) / targets.spread

    def fisher_probe(
        self, logits: torch.Tensor, spread: float, generator: torch.Generator
    ) -> torch.Tensor:
        return logits.sum() / spread

    def agreement(
        self, row: Tokens, given: Prediction, teacher: Prediction, others: Collection[Prediction]
    ) -> float:
        spread = pstdev(as_number(each.answer) for each in others)
        return value_proxy_score(as_number(given.answer), as_number(teacher.answer), spread)


class Tags(Classes):
    """A probability for each class, at each of a row's tokens."""

    def count(self, row: Tokens) -> int:
        return len(row["input_ids"])

    def predictions(self, logits: torch.Tensor) -> list[Prediction]:
        """Return each token's likeliest class and its log-probability, the padding's too."""
        logs, classes = logits.double().log_softmax(dim=-1).max(dim=-1)
        return list(map(Prediction, classes.tolist(), logs.round(decimals=4).tolist()))

    def agreement(
        self, row: Tokens, given: Prediction, teacher: Prediction, others: Collection[Prediction]
    ) -> float:
        ours, theirs = (as_list(each.answer)[: self.count(row)] for each in (given, teacher))
        return fmean(a == b for a, b in zip(ours, theirs, strict=True))


class _Vector(Outputs):
    def to_store(self, logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return logits, logits.new_zeros(len(logits), 1)


class Labels(_Vector):
    """A probability for each label by itself. Those over a half are predicted."""

    def predictions(self, logits: torch.Tensor) -> list[Prediction]:
        chosen = [[at for at, logit in enumerate(row) if logit > 0] for row in logits.tolist()]
        return list(map(Prediction, chosen, logsigmoid(logits.double()).round(decimals=4).tolist()))

    def loss(self, logits: torch.Tensor, targets: Targets, temperature: float = 1) -> torch.Tensor:
        teacher, student = (
            logsigmoid(torch.cat([x, -x], dim=1) / temperature) for x in (targets.values, logits)
        )
        return temperature**2 * (teacher.exp() * (teacher - student)).sum(dim=1)

    def loss_direction(self, logits: torch.Tensor, targets: Targets) -> torch.Tensor:
        return logits.sigmoid() - targets.values.sigmoid()

    def fisher_probe(
        self, logits: torch.Tensor, spread: float, generator: torch.Generator
    ) -> torch.Tensor:
        variances = (logits.sigmoid() * (-logits).sigmoid()).detach()
        return (_signs(logits, generator) * variances.sqrt() * logits).sum()

    def entropy(self, logits: torch.Tensor) -> torch.Tensor:
        logs = logsigmoid(torch.cat([logits, -logits], dim=1))
        return -(logs.exp() * logs).sum()

    def agreement(
        self, row: Tokens, given: Prediction, teacher: Prediction, others: Collection[Prediction]
    ) -> float:
        """Return the Jaccard index of the labels, each counted by its probability."""
        pairs = _paired_logs(given, teacher)
        both, either = (sum(math.exp(pick(pair)) for pair in pairs) for pick in (min, max))
        return both / either if either else 1.0


class Embeddings(_Vector):
    """A vector, whose distance from the teacher's counts as a share of that one's length."""

    def predictions(self, logits: torch.Tensor) -> list[Prediction]:
        # Left as tensors for the task's predictor, since a corpus would be large as lists.
        vectors: Any = logits.float().cpu()
        return list(map(Prediction, vectors))

    def loss(self, logits: torch.Tensor, targets: Targets, temperature: float = 1) -> torch.Tensor:
        return _EMBEDDING_WEIGHT * self.loss_direction(logits, targets).square().sum(dim=1)

    def loss_direction(self, logits: torch.Tensor, targets: Targets) -> torch.Tensor:
        return (logits - targets.values) / _lengths(targets.values)

    def fisher_probe(
        self, logits: torch.Tensor, spread: float, generator: torch.Generator
    ) -> torch.Tensor:
        unit = logits / _lengths(logits.detach())
        return (_signs(logits, generator) * unit).sum()

    def agreement(
        self, row: Tokens, given: Prediction, teacher: Prediction, others: Collection[Prediction]
    ) -> float:
        ours, theirs = (torch.tensor(each.answer) for each in (given, teacher))
        return max(float(torch.cosine_similarity(ours, theirs, dim=0)), 0)


def _paired_logs(given: Prediction, teacher: Prediction) -> list[tuple[float, float]]:
    return list(zip(given.log_probabilities, teacher.log_probabilities, strict=True))


def _signs(logits: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    return (2 * torch.randint(2, logits.shape, generator=generator) - 1).to(logits)


def _lengths(vectors: torch.Tensor) -> torch.Tensor:
    return vectors.square().sum(dim=1, keepdim=True).sqrt().clamp(min=1e-9)
