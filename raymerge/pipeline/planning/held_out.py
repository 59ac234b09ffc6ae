"""Settling which rows of a job are held out, before any is tokenized."""

from collections.abc import Iterable
from dataclasses import replace

from raymerge.config.job_file import JobFile
from raymerge.config.tasks import Split, TaskSpec
from raymerge.config.values import DataPart, DataSource
from raymerge.tasks.data.questions import Question
from raymerge.tasks.data.row import Row
from raymerge.tasks.data.separation import Separation
from raymerge.tasks.data.splitting import sample
from raymerge.tasks.kinds import kind_of
from raymerge.tasks.scorers.lm_eval_splits import split_documents


def separate(file: JobFile, notices: list[str]) -> Separation:
    """Bar each task's test rows from every other use, and its validation rows from training."""
    job = file.job
    separation = Separation(notices, favours_training=job.shared_rows == "train")
    barred = separation.barred
    if separation.favours_training:
        barred["test"].update(_training_questions(file))
        return separation
    for split in ("test", "validation"):
        for index, spec in enumerate(job.tasks):
            with file.blaming("tasks", index, "lm_eval" if spec.lm_eval else split):
                questions = _held_out(file, spec, split, separation)
            barred["calibration"].update(questions)
            barred["validation"].update(questions if split == "test" else ())
    barred["shot"] = barred["calibration"]
    return separation


def without_unlabelled_tests(file: JobFile, notices: list[str]) -> JobFile:
    """Give the test share of a label-free task's `data` to the other uses, if it has none."""
    tasks = list(file.job.tasks)
    for index, spec in enumerate(tasks):
        if file.job.objective.labels and spec.labels:
            continue
        with file.blaming("tasks", index, "data"):
            if isinstance(spec.test, DataPart) and _lacks_labels(spec, spec.test.whole):
                tasks[index] = _without_test(spec)
                notices.append(f"{spec.data} has no labels, so none of it is kept for a test.")
    return replace(file, job=file.job.model_copy(update={"tasks": tasks}))


def _held_out(
    file: JobFile, spec: TaskSpec, split: Split, separation: Separation
) -> list[Question]:
    if spec.lm_eval:
        return [each.question for each in split_documents(spec, sets_aside=True)[split]]
    if not (source := getattr(spec, split)):
        return []
    rows, limit = kind_of(spec).read_rows(source, spec), getattr(file.job.rows, split)
    chosen: Iterable[Row] = rows
    if split == "validation":
        chosen = separation.choose_rows(split, source, spec, limit, rows)
    elif rows.stream or source in (spec.calibration, spec.validation):
        # Otherwise the whole file, on which the model may be scored later.
        chosen = rows.take(sample(range(len(rows)), limit))
    return [kind_of(spec).question(row, source, spec) for row in chosen]


def _training_questions(file: JobFile) -> list[Question]:
    job, questions = file.job, []
    for index, spec in enumerate(job.tasks):
        sources = [spec.calibration, spec.validation, spec.shots.file if spec.shots else None]
        with file.blaming("tasks", index):
            for source in filter(None, sources):
                questions += [
                    kind_of(spec).question(row, source, spec)
                    for row in kind_of(spec).read_rows(source, spec)
                ]
            if spec.lm_eval:
                searched = split_documents(spec, sets_aside=False)["validation"]
                questions += [each.question for each in searched]
    for name, expert in job.experts.items():
        if expert.calibration and job.tasks:
            plain, source = TaskSpec(name=name, kind=job.tasks[0].kind), expert.calibration
            with file.blaming("experts", name, "calibration"):
                questions += [
                    kind_of(plain).question(row, source, plain)
                    for row in kind_of(plain).read_rows(source, plain)
                ]
    return questions


def _lacks_labels(spec: TaskSpec, source: DataSource) -> bool:
    if (column := kind_of(spec).label_column(spec)) is None:
        return False
    return not any(row.has(column) for row in kind_of(spec).read_rows(source, spec))


def _without_test(spec: TaskSpec) -> TaskSpec:
    split, keys = spec.split, spec.model_dump(mode="json", exclude_unset=True, exclude={"split"})
    if not any(isinstance(source, DataPart) for source in (spec.calibration, spec.validation)):
        return TaskSpec.model_validate(keys | {"data": None})
    share = split.calibration / (split.calibration + split.validation)
    shares = {
        "calibration": share,
        "validation": 1 - share,
        "test": 0,
    }
    shares |= split.model_dump(include={"seed", "keep_classes"})
    return TaskSpec.model_validate(keys | {"split": shares})
