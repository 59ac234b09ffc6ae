"""Teachers writing the answers that their calibration rows lack, on the job's own engine."""

from collections.abc import Sequence
from dataclasses import replace

from raymerge.cluster.fleet import Fleet
from raymerge.cluster.scorers import ScorerPool, ScorerSetup
from raymerge.grading import Questionnaire
from raymerge.job_tasks import TaskSpec
from raymerge.plan import Lesson
from raymerge.progress import Progress
from raymerge.scorer import Request
from raymerge.tasks.metrics import before_stop
from raymerge.tasks.task import Task

# Enough to keep an engine's batches full, and few enough to share one lesson among workers.
_ROWS_A_REQUEST = 512


def complete_answers(
    lessons: Sequence[Lesson], setup: ScorerSetup, fleet: Fleet, progress: Progress
) -> list[list[str]]:
    """For each lesson, an answer for each row: its own, or else the teacher's."""
    plan = setup.plan
    if not plan.layout.generates:
        return [[] for _ in lessons]
    answers = [[str(row.answer or "") for row in lesson.rows] for lesson in lessons]
    tasks = [_as_task(index, lesson) for index, lesson in enumerate(lessons)]
    pieces: list[tuple[int, list[int]]] = []
    for index, lesson in enumerate(lessons):
        rows = [
            number
            for number, row in enumerate(lesson.rows)
            if row.answer is None and len(row.tokens["input_ids"]) < plan.base.positions
        ]
        starts = range(0, len(rows), _ROWS_A_REQUEST)
        pieces += [(index, rows[start : start + _ROWS_A_REQUEST]) for start in starts]
    if not pieces:
        return answers
    requests = [
        Request(lessons[index].teacher, Questionnaire("validation", {tasks[index].name: rows}))
        for index, rows in pieces
    ]
    with (
        ScorerPool(replace(setup, plan=replace(plan, tasks=tasks)), fleet) as pool,
        progress.stage("Experts' answers to calibration rows", len(requests)) as advance,
    ):
        for position, outcome in pool.score(requests):
            index, rows = pieces[position]
            for row, reply in zip(rows, outcome.replies[tasks[index].name], strict=True):
                answers[index][row] = str(before_stop(reply.answer, lessons[index].stop)).rstrip()
            advance("")
    return answers


def _as_task(index: int, lesson: Lesson) -> Task:
    spec = TaskSpec(name=f"lesson-{index}", kind="generation", max_new_tokens=lesson.max_new_tokens)
    return Task(spec, lesson.teacher, None, {"validation": lesson.rows}, lesson.stop)
