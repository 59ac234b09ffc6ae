"""A plan's calibration sets, with their teachers' outputs in the store."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from raymerge.models.checkpoints.checkpoint import Checkpoint, load_tokenizer
from raymerge.models.device import DeviceSettings
from raymerge.models.export.end_tokens import decoding_fingerprint
from raymerge.models.layout.layers import Layout
from raymerge.models.resident import ResidentModel
from raymerge.storage.store.artifacts import Artifact, Store, digest
from raymerge.tasks.plan import CalibrationSet, Plan
from raymerge.tasks.prompts import with_answer
from raymerge.training.teacher_outputs import TeacherOutputs, store_teacher_outputs
from raymerge.training.trainable import TrainableModel, TrainingExample, student_dtype


@dataclass(frozen=True)
class DistillationData:
    base: Checkpoint
    tokenizer: Checkpoint
    layout: Layout
    settings: DeviceSettings
    calibration_sets: list[CalibrationSet]
    output_artifacts: list[Artifact]

    @classmethod
    def of(cls, plan: Plan, store: Store, settings: DeviceSettings) -> Self:
        tokenizer = plan.tokenizer or plan.base
        shared = [plan.layout.key, store.fingerprint(plan.base), settings.precision]
        if plan.calibration_sets and plan.layout.generates:
            # A teacher's answers are written on the engine, and then tokenized again.
            shared += [settings.engine, decoding_fingerprint(store, plan.base, tokenizer)]
        artifacts = [
            store.artifact(
                "outputs",
                shared,
                store.fingerprint(calibration_set.teacher),
                [row.identity() for row in calibration_set.rows],
                (calibration_set.max_new_tokens, calibration_set.stop),
                *(
                    [store.fingerprint(calibration_set.head)]
                    if calibration_set.head != calibration_set.teacher
                    else []
                ),
                *_writing_key(calibration_set),
                *(x.own[teacher].tokens for x in calibration_set.rows if teacher in x.own),
            )
            for calibration_set in plan.calibration_sets
            for teacher in [calibration_set.teacher]
        ]
        return cls(plan.base, tokenizer, plan.layout, settings, plan.calibration_sets, artifacts)

    @property
    def key(self) -> str:
        return digest(
            [artifact.key for artifact in self.output_artifacts],
            [x.weight for x in self.calibration_sets],
        )

    def student(self, model: ResidentModel, trains: bool = False) -> TrainableModel:
        dtype = student_dtype(self.layout, self.settings, trains)
        return TrainableModel(model.take(dtype), self.settings)

    def teacher_outputs(self, index: int) -> TeacherOutputs:
        return TeacherOutputs.read(self.output_artifacts[index], self.calibration_sets[index])

    def unanswered_rows(self, index: int) -> list[int]:
        """List the rows of a calibration set whose answers the teacher has to write."""
        rows = self.calibration_sets[index].rows if self.layout.generates else []
        return [
            number
            for number, row in enumerate(rows)
            if row.answer is None and row.longest_prompt < self.base.positions
        ]

    def run_teacher(
        self, teacher: TrainableModel, index: int, written: Mapping[int, str | None]
    ) -> None:
        """Store a teacher's outputs. `written` has its answers, or None to leave a row out."""
        calibration_set = self.calibration_sets[index]
        count = calibration_set.outputs.count
        examples = [TrainingExample(row.tokens, count(row.tokens)) for row in calibration_set.rows]
        if self.layout.generates:
            tokenizer = load_tokenizer(self.tokenizer)
            is_seq2seq = self.layout.family.is_seq2seq
            for number, row in enumerate(calibration_set.rows):
                answer = written.get(number, str(row.answer or ""))
                prompt = row.prompted_as(calibration_set.teacher).tokens["input_ids"]
                # The answer has to fit after the merge's prompt too.
                longest = self.base.positions - max(len(row.tokens["input_ids"]) - len(prompt), 0)
                whole = with_answer(tokenizer, prompt, answer or "", longest, is_seq2seq)
                targets = 0 if answer is None else whole.scored + 1
                examples[number] = TrainingExample({"input_ids": whole.ids}, targets)
        artifact = self.output_artifacts[index]
        store_teacher_outputs(artifact, calibration_set, examples, teacher)


def _writing_key(calibration_set: CalibrationSet) -> list[object]:
    """Return what else decides a teacher's answers, where it has any to write."""
    if not calibration_set.has_answers_to_write:
        return []
    sampling, limits = calibration_set.sampling, calibration_set.limits
    key = [sampling and sampling.model_dump(), limits] if sampling or any(limits) else []
    return [*key, *["unfinished"] * calibration_set.keeps_unfinished]
