"""Notices of experts that score nothing on their own tasks, or no more than the base does."""

from collections.abc import Mapping
from statistics import fmean

from raymerge.config.tasks import Split
from raymerge.evaluation.grading import Grader
from raymerge.models.checkpoints.expert_mean import ExpertMean
from raymerge.pipeline.context import Context
from raymerge.tasks.example import Answer, Prediction
from raymerge.tasks.metrics.metric import RowScores
from raymerge.tasks.scorers.scorer import before_stop
from raymerge.tasks.task import Task

_CHARACTERS_SHOWN = 200


def notice_weak_experts(
    context: Context,
    grader: Grader,
    split: Split,
    replies: Mapping[str, Mapping[int, Prediction]],
    scores: tuple[RowScores, RowScores],
) -> None:
    """Give the notices for the tasks in `replies`. `scores` are the experts' and the base's."""
    for name, by_row in replies.items():
        task = grader.tasks[name]
        if task.stands_for or task.expert in (None, context.plan.base):
            continue
        own, of_base = (100 * fmean(each[name]) for each in scores)
        said = f"{name}: its expert scores {own:.1f} on its {split} rows"
        if own <= 0:
            shown = _example(grader, task, split, by_row) if context.plan.job.report.rows else ""
            context.progress.give_notice(
                f"{said}.{shown} Check the task's columns, its scorer, and how it prompts."
            )
        # The experts' mean has been trained too, and often beats one of them.
        elif own <= of_base and not isinstance(context.plan.base, ExpertMean):
            context.progress.give_notice(
                f"{said}, and the base {of_base:.1f}. Check that it is this task's expert, and is "
                "prompted as it was trained."
            )


def _example(grader: Grader, task: Task, split: Split, replies: Mapping[int, Prediction]) -> str:
    example, reply = grader.example(task, split, min(replies)), replies[min(replies)]
    if reply.loglikelihoods:
        return ""

    def shown(answer: Answer) -> str:
        return f"{task.kind.describe(task, example, answer)!r:.{_CHARACTERS_SHOWN}}"

    given = shown(before_stop(reply.answer, task.stop) if reply.answer != "" else reply.reasoning)
    expected = "" if example.answer is None else f", where the answer is {shown(example.answer)}"
    return f" It replied {given}{expected}."
