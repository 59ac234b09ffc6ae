"""The keys of a job's tasks whose defaults follow from their experts and their rows."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache

from raymerge.config.job_file import JobFile
from raymerge.config.tasks import SPLITS
from raymerge.models.checkpoints.checkpoint import Checkpoint, load_tokenizer
from raymerge.tasks.kinds import kind_of


def with_settled_tasks(
    file: JobFile, base: Checkpoint, experts: Mapping[str, Checkpoint], notices: list[str]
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
            tasks.append(spec := kind_of(spec).settled(spec, head, has_template))
        is_plain = use and kind_of(spec).generates and "chat" not in spec.model_fields_set
        if is_plain and not spec.lm_eval and (head.has_chat_template() or base.has_chat_template()):
            notices.append(
                f"{spec.name}: its prompts aren't put in the model's chat template. If they were "
                "in training, give the task `chat: true`, and otherwise `chat: false`."
            )
    return replace(file, job=file.job.model_copy(update={"tasks": tasks}))
