"""The scorers that a generation task may name. Each imports its library only when it is used."""

from raymerge.config.scorers import ScorerSpec
from raymerge.models.checkpoints.checkpoint import Checkpoint
from raymerge.storage.remote.bucket import StoragePath
from raymerge.storage.store.artifacts import Store
from raymerge.tasks.scorers.code import PassAtOne
from raymerge.tasks.scorers.function import UserFunction
from raymerge.tasks.scorers.instructions import Instructions
from raymerge.tasks.scorers.likelihood import MultipleChoice, Perplexity
from raymerge.tasks.scorers.mathematics import Equivalence, FinalNumber
from raymerge.tasks.scorers.overlap import ChrF, Rouge, TokenF1
from raymerge.tasks.scorers.refusal import OverRefusal, Refusal
from raymerge.tasks.scorers.rubric import EndpointRubric, Rubric
from raymerge.tasks.scorers.scorer import Scorer
from raymerge.tasks.scorers.structured import JsonValue, Pattern, ToolCalls

SCORERS: dict[str, type[Scorer]] = {
    "exact-match": Scorer,
    "final-number": FinalNumber,
    "math": Equivalence,
    "multiple-choice": MultipleChoice,
    "perplexity": Perplexity,
    "code": PassAtOne,
    "instructions": Instructions,
    "json": JsonValue,
    "tool-calls": ToolCalls,
    "regex": Pattern,
    "token-f1": TokenF1,
    "chrf": ChrF,
    "rouge": Rouge,
    "judge": Rubric,
    "refusal": Refusal,
    "over-refusal": OverRefusal,
    "python": UserFunction,
}


def make_scorer(
    spec: ScorerSpec,
    judge: Checkpoint | None = None,
    store: StoragePath | None = None,
    tokenizer: object = None,
) -> Scorer:
    if spec.endpoint:
        return EndpointRubric(spec.endpoint, spec.rubric or "", Store(store))
    if spec.name == "tool-calls":
        return ToolCalls(getattr(tokenizer, "response_template", None))
    return SCORERS[spec.name].of(spec, judge)
