"""Running each teacher on its calibration set, after it has written any missing answers."""

from raymerge.methods.sizes import Sizes
from raymerge.pipeline.context import Context, State
from raymerge.pipeline.stages.stage import Stage, StageEstimate
from raymerge.runtime.worker import Work, Worker
from raymerge.tasks.plan import Plan
from raymerge.training.teacher_outputs import FILE

# Enough to keep an engine's batches full, and few enough to share one set among workers.
_ROWS_A_REQUEST = 512


class Teachers(Stage):
    def applies(self, plan: Plan) -> bool:
        return bool(plan.calibration_sets)

    def estimate(self, sizes: Sizes) -> StageEstimate:
        pairs = zip(sizes.row_operations, sizes.plan.calibration_sets, strict=True)
        count, operations = len(sizes.plan.calibration_sets), sum(x * len(y.rows) for x, y in pairs)
        return StageEstimate([], count, model_operations=operations, disk=sizes.checkpoints(count))

    def run(self, context: Context, state: State) -> State:
        data = context.distillation
        missing = [i for i, artifact in enumerate(data.output_artifacts) if not artifact.has(FILE)]
        pieces = [
            (index, rows[start : start + _ROWS_A_REQUEST])
            for index in missing
            for rows in [data.unanswered_rows(index)]
            for start in range(0, len(rows), _ROWS_A_REQUEST)
        ]
        written: dict[int, dict[int, str]] = {index: {} for index in missing}
        title = "Experts' answers to calibration rows"
        for at, answers in context.each(title, _write_answers, pieces, Work.ENGINE):
            index, rows = pieces[at]
            written[index].update(zip(rows, answers, strict=True))

        def run_teacher(worker: Worker, item: tuple[int, dict[int, str]]) -> None:
            data.run_teacher(worker.model, *item)

        context.run("Experts on calibration rows", run_teacher, list(written.items()), Work.MODEL)
        return state.counting(len(missing), len(data.calibration_sets))


def _write_answers(worker: Worker, piece: tuple[int, list[int]]) -> list[str]:
    calibration_set = worker.plan.calibration_sets[piece[0]]
    worker.load(calibration_set.teacher)
    return worker.runner.generate(calibration_set, piece[1])


STAGE = Teachers()
