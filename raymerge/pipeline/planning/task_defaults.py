"""The keys of a job's tasks whose defaults follow from their experts and their rows."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache

from raymerge.config.job_file import JobFile
from raymerge.config.tasks import SPLITS
from raymerge.models.checkpoints.checkpoint import Checkpoint, load_tokenizer
from raymerge.tasks.kinds import kind_of


def with_settled_tasks(
    file: JobFile, base: Checkpoint, experts: Mapping[str, Checkpoint]
) -> JobFile:
    @cache
    def has_template() -> bool:
        holders = (each for each in (*experts.values(), base) if each.has_tokenizer())
        return any(load_tokenizer(each).chat_template for each in holders)

    tasks = []
    for index, spec in enumerate(file.job.tasks):
        use = next((use for use in (*SPLITS, "calibration") if getattr(spec, use)), None)
        with file.blaming("tasks", index, *([use] if use and kind_of(spec).generates else [])):
            head = experts.get(spec.expert or "", base)
            tasks.append(kind_of(spec).settled(spec, head, has_template))
    return replace(file, job=file.job.model_copy(update={"tasks": tasks}))
