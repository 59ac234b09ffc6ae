"""Running each teacher on its calibration set, after it has written any missing answers."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from statistics import fmean

from raymerge.evaluation.grading import whole_reply
from raymerge.methods.rules import needs_teachers
from raymerge.methods.sizes import Sizes
from raymerge.pipeline.context import Context, State
from raymerge.pipeline.costs.passes import (
    batch_count,
    forward_memory,
    offloaded_uploads,
    pass_estimate,
)
from raymerge.pipeline.stages.stage import Stage, StageEstimate
from raymerge.report.progress import Progress
from raymerge.runtime.worker import Work, Worker
from raymerge.tasks.example import Ending, Prediction
from raymerge.tasks.plan import CalibrationSet, Plan
from raymerge.tasks.reasoning import until_repeated
from raymerge.training.arrangement import PassMemory
from raymerge.training.parallel import parallel_student
from raymerge.training.teacher_outputs import FILE

# Enough to keep an engine's batches full, and few enough to share one set among workers.
_ROWS_A_REQUEST = 512
_MIN_ROWS = 16


class Teachers(Stage):
    def applies(self, plan: Plan) -> bool:
        return bool(plan.calibration_sets)

    def cut(self, plan: Plan) -> str | None:
        if needs_teachers(plan):
            return None
        return (
            "There was no time to run the experts on their calibration rows, or to learn from them."
        )

    def estimate(self, sizes: Sizes) -> StageEstimate:
        pairs = zip(sizes.row_operations, sizes.plan.calibration_sets, strict=True)
        count, operations = len(sizes.plan.calibration_sets), sum(x * len(y.rows) for x, y in pairs)
        # An answer that the teacher has to write takes about three passes more.
        writing = (
            3
            * operations
            * fmean(
                sizes.layout.generates and row.answer is None
                for each in sizes.plan.calibration_sets
                for row in each.rows
            )
        )
        passes, tokens = _pass_memory(sizes), operations / sizes.token_operations
        memory = replace(pass_estimate("Teachers", passes, sizes), max_workers=count)
        batches = batch_count(sizes, passes.choose(sizes.room, 1), tokens)
        return StageEstimate(
            [memory],
            count,
            model_operations=operations,
            scoring_operations=writing,
            disk=sizes.checkpoints(count),
            uploads=batches * offloaded_uploads(memory, sizes, memory.kept),
        )

    def run(self, context: Context, state: State) -> State:
        data = context.distillation
        if context.uses_only_what_is_stored and not needs_teachers(context.plan):
            return state
        missing = [i for i, artifact in enumerate(data.output_artifacts) if not artifact.has(FILE)]
        pieces = [
            (index, rows[start : start + _ROWS_A_REQUEST])
            for index in missing
            for rows in [data.unanswered_rows(index)]
            for start in range(0, len(rows), _ROWS_A_REQUEST)
        ]
        written: dict[int, dict[int, Prediction]] = {index: {} for index in missing}
        title = "Experts' answers to calibration rows"
        for at, answers in context.each(title, _write_answers, pieces, Work.ENGINE):
            index, rows = pieces[at]
            written[index].update(zip(rows, answers, strict=True))

        memory = _pass_memory(Sizes(context.plan, context.settings))

        def run_teacher(worker: Worker, item: tuple[int, dict[int, str | None]]) -> None:
            group = worker.alone()
            with parallel_student(data, worker.model, memory.arranged(group), group) as teacher:
                data.run_teacher(teacher, *item)

        sets, progress = data.calibration_sets, context.progress
        items = [(at, _usable(sets[at], given, progress)) for at, given in written.items()]
        context.run("Experts on calibration rows", run_teacher, items, Work.MODEL)
        return state.counting(len(missing), len(data.calibration_sets))


def _pass_memory(sizes: Sizes) -> PassMemory:
    batch = sizes.forward(sizes.largest_batch(math.inf)[0], sizes.pass_itemsize) + sizes.logits()
    memory = forward_memory(sizes, sizes.student(trains=False), batch)
    return replace(memory, passing=sizes.loss)


def _write_answers(worker: Worker, piece: tuple[int, list[int]]) -> list[Prediction]:
    calibration_set = worker.plan.calibration_sets[piece[0]]
    worker.load(calibration_set.teacher)
    return worker.runner.generate(calibration_set, piece[1])


def _usable(
    calibration_set: CalibrationSet, written: Mapping[int, Prediction], progress: Progress
) -> dict[int, str | None]:
    """Return the answers' texts, with None for those that are left out."""
    texts = {row: whole_reply(answer, calibration_set.stop) for row, answer in written.items()}
    if calibration_set.keeps_unfinished:
        # The targets are the teacher's probabilities, so a text that stops early teaches no end.
        return {
            row: until_repeated(text) if written[row].ending == "loop" else text
            for row, text in texts.items()
        }
    count, endings = len(calibration_set.rows), Counter(x.ending for x in written.values())
    barred: tuple[Ending, ...] = ("cut", "loop")
    # Some teachers never end a reply, and their unfinished ones are all there is to learn from.
    while barred and count - sum(endings[x] for x in barred) < min(_MIN_ROWS, count):
        barred = barred[1:]
    if broken := endings["cut"] + endings["loop"]:
        kept = " Too few would be left, so some are used." if len(barred) < 2 else ""
        progress.give_notice(
            f"{calibration_set.name}: {broken} of its {count} answers to calibration rows loop or "
            f"were cut off.{kept or ' They are left out.'}"
        )
    return {row: None if written[row].ending in barred else text for row, text in texts.items()}


STAGE = Teachers()
