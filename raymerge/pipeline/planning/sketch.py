"""A plan from the job and its checkpoints' configs alone, for counting memory. It can't be run."""

from pathlib import Path

from raymerge.config.job_file import JobFile
from raymerge.config.tasks import SPLITS
from raymerge.models.checkpoints.checkpoint import Checkpoint
from raymerge.models.layout.discovery import layout_from_config
from raymerge.pipeline.planning.agreement import held_out_share
from raymerge.pipeline.planning.calibration import calibration_files
from raymerge.pipeline.planning.checkpoint_check import shares_head
from raymerge.pipeline.planning.inputs import ResumeState, find_inputs
from raymerge.pipeline.planning.job_check import require_kinds_fit
from raymerge.pipeline.planning.planner import Checked, settle_method, with_rows
from raymerge.pipeline.planning.task_reader import CalibrationFile, TaskReader
from raymerge.pipeline.rows.needs import needs_of, with_files
from raymerge.tasks.data.separation import Separation
from raymerge.tasks.example import Example, Tokens
from raymerge.tasks.kinds.kind import TaskSources
from raymerge.tasks.plan import Command, Plan
from raymerge.tasks.scorers import make_scorer
from raymerge.tasks.scorers.scorer import Scorer
from raymerge.tasks.task import Task

#: What is taken for granted of rows that aren't read.
PROMPT_TOKENS, ANSWER_TOKENS, TEXT_TOKENS, IMAGE_SIDE, ROWS = 512, 128, 64, 384, 1000
_HELD_OUT_ROWS = 64


def sketch_plan(file: JobFile, command: Command) -> Plan:
    notices: list[str] = []
    inputs = find_inputs(file, command, ResumeState(), False, notices)
    file, base = inputs.file, inputs.base
    with file.blaming("base"):
        layout = layout_from_config(
            base, inputs.generates, inputs.merged, shares_head(file.job, base)
        )
    require_kinds_fit(file, base, layout)
    if command == "search":
        needs = needs_of(inputs, layout, None, is_sketch=True)
        inputs = with_files(inputs, [(need, Path()) for need in needs])
        if not (inputs.file.job.has_validation or calibration_files(inputs)):
            command = "merge"
    plan = settle_method(Checked(inputs, layout, None, notices), command).plan
    sources = TaskSources(
        inputs.file, base, plan.layout, base, inputs.locator.find, Separation(notices)
    )
    return with_rows(
        inputs, plan, _TypicalRows(sources), held_out_share(plan) * (not plan.job.has_validation)
    )


class _TypicalRows(TaskReader):
    def task(self, index: int, expert: Checkpoint | None) -> Task:
        job, scorer = self.sources.file.job, Scorer()
        spec = job.tasks[index]
        if judge := spec.scorer.judge:
            place = "tasks", index, "scorer", "judge"
            model = self.sources.find(judge.checkpoint, judge.revision, *place)
            scorer = make_scorer(spec.scorer, model)
        splits = filter(spec.has_rows, SPLITS)
        examples = {split: self._rows(getattr(job.rows, split) or ROWS) for split in splits}
        # lm-eval would fetch the rows to say what kind of metric a task has.
        spec = spec.model_copy(update={"lm_eval": None})
        return Task(spec, expert, None, examples, (), scorer)

    def gram_rows(self, file: CalibrationFile, limit: int) -> list[Tokens]:
        return [row.tokens for row in self._rows(limit)]

    def calibration_examples(self, file: CalibrationFile, limit: int) -> list[Example]:
        if file.place[-1] != "written":
            return self._rows(limit)
        count = min(limit, self.sources.file.job.write_rows)
        return [
            Example({"input_ids": [0] * min(TEXT_TOKENS, self.sources.base.positions // 2)}, None)
        ] * count

    def hold_out(self, file: CalibrationFile, share: float) -> list[Example]:
        return self.calibration_examples(file, _HELD_OUT_ROWS)

    def _rows(self, count: int) -> list[Example]:
        base, family = self.sources.base, self.sources.layout.family
        length = min(TEXT_TOKENS, base.positions)
        if family.generates:
            length = min(PROMPT_TOKENS, base.positions // 2)
        if family.sees_images:
            config = family.merged_config(base)
            length = 1 + (min(config.image_size, IMAGE_SIDE) // config.patch_size) ** 2
        answer = "four" * ANSWER_TOKENS if family.generates else 0
        return [Example({"input_ids": [0] * length}, answer)] * count
