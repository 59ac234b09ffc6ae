"""The scorers that a generation task may name. Each imports its library only when it is used."""

from raymerge.config.tasks import ScorerSpec
from raymerge.models.checkpoint import Checkpoint
from raymerge.tasks.scorers.code import PassAtOne
from raymerge.tasks.scorers.function import UserFunction
from raymerge.tasks.scorers.instructions import Instructions
from raymerge.tasks.scorers.likelihood import MultipleChoice, Perplexity
from raymerge.tasks.scorers.mathematics import Equivalence, FinalNumber
from raymerge.tasks.scorers.refusal import OverRefusal, Refusal
from raymerge.tasks.scorers.scorer import Scorer

SCORERS: dict[str, type[Scorer]] = {
    "exact-match": Scorer,
    "final-number": FinalNumber,
    "math": Equivalence,
    "multiple-choice": MultipleChoice,
    "perplexity": Perplexity,
    "code": PassAtOne,
    "instructions": Instructions,
    "refusal": Refusal,
    "over-refusal": OverRefusal,
    "python": UserFunction,
}


def make_scorer(spec: ScorerSpec, judge: Checkpoint | None = None) -> Scorer:
    return SCORERS[spec.name].of(spec, judge)
