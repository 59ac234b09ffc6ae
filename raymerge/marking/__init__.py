"""The scorers that a generation task may name. Each imports its library only when it is used."""

from raymerge.checkpoints.reading import Checkpoint
from raymerge.job_tasks import ScorerSpec
from raymerge.marking.code import PassAtOne
from raymerge.marking.function import OwnFunction
from raymerge.marking.instructions import Instructions
from raymerge.marking.likelihood import MultipleChoice, Perplexity
from raymerge.marking.mathematics import Equivalence, FinalNumber
from raymerge.marking.refusal import Refusal
from raymerge.tasks.marker import Marker


def make_marker(spec: ScorerSpec, judge: Checkpoint | None = None) -> Marker:
    if spec.judge and judge:
        return Refusal(judge, spec.judge, is_wanted=spec.name == "refusal")
    if spec.function:
        return OwnFunction(spec.function)
    if spec.name == "multiple-choice":
        return MultipleChoice(spec.normalise)
    if spec.name == "code":
        return PassAtOne(spec.time, spec.memory_gb)
    plain = {
        "exact-match": Marker,
        "final-number": FinalNumber,
        "math": Equivalence,
        "perplexity": Perplexity,
        "instructions": Instructions,
    }
    return plain[spec.name]()
