"""Whose tokenizer and chat template, or image processor, a job scores with and exports."""

from collections.abc import Iterable, Mapping

from raymerge.config.job_file import JobFile
from raymerge.models.checkpoints.checkpoint import Checkpoint, load_tokenizer
from raymerge.models.checkpoints.image_processor import has_image_processor, load_image_processor
from raymerge.models.checkpoints.runs import run_with_tokenizer
from raymerge.models.checks.vocabulary import Vocabulary


def choose_tokenizer(
    file: JobFile,
    named: Checkpoint | None,
    base: Checkpoint,
    experts: Mapping[str, Checkpoint],
    notices: list[str],
    generates: bool,
) -> Checkpoint | None:
    """Choose one tokenizer for the job, since the merged model will have one template."""
    if named and not named.has_tokenizer():
        raise file.error(("tokenizer",), f"{named} has no tokenizer. Name a checkpoint with one.")
    notices += [] if named else _tokenizers_left_in_runs(base, experts.values())
    holders = [each for each in (base, *experts.values()) if each.has_tokenizer()]
    chats = {index: task for index, task in enumerate(file.job.tasks) if task.chat}
    if not chats:
        return named or _agreed_tokenizer(file, holders, base, generates)
    tuned = [experts[task.expert] for task in chats.values() if task.expert]
    templates = {
        each: template
        for each in dict.fromkeys(filter(None, (named, *tuned, *holders)))
        if each.has_tokenizer() and (template := load_tokenizer(each).chat_template)
    }
    chosen = named or next(iter(templates), None)
    if chosen is None or chosen not in templates:
        raise file.error(
            ("tasks", min(chats), "chat"),
            f"{named or 'no checkpoint of the job'} has {'no' if named else 'a'} chat "
            "template. Name one that has as the job's `tokenizer`, or remove `chat`.",
        )
    notices += [
        f"{each} has a chat template of its own, under which it is scored and distilled. The merge "
        f"has that of {chosen}, and the job's `tokenizer` chooses another."
        for each in tuned
        if templates.get(each, templates[chosen]) != templates[chosen]
    ]
    return chosen


def _tokenizers_left_in_runs(base: Checkpoint, experts: Iterable[Checkpoint]) -> list[str]:
    def form(holder: Checkpoint) -> object:
        tokenizer = load_tokenizer(holder)
        return tokenizer.chat_template, tokenizer.eos_token, len(tokenizer)

    return [
        f"{run} has a tokenizer that isn't the base's, and its checkpoints have none. If they were "
        "trained with it, copy its files into them."
        for run in dict.fromkeys(filter(None, map(run_with_tokenizer, experts)))
        if not base.has_tokenizer() or form(run) != form(base)
    ]


def _agreed_tokenizer(
    file: JobFile, holders: list[Checkpoint], base: Checkpoint, generates: bool
) -> Checkpoint | None:
    """Return an expert that stands for what the experts have and the base lacks, or the base."""
    tuned = [each for each in dict.fromkeys(holders) if each != base]
    if not tuned or not generates:
        return next(iter(holders), None)
    known = {each: Vocabulary(each) for each in dict.fromkeys(holders)}
    templates = {x: known[x].tokenizer.chat_template for x in tuned}
    chatting = [each for each in tuned if templates[each]]
    if odd := next((x for x in chatting if templates[x] != templates[chatting[0]]), None):
        raise file.error(
            ("tokenizer",),
            f"{chatting[0]} and {odd} have different chat templates, and the merged model can "
            "have one. Name the checkpoint to take it from as the job's `tokenizer`.",
        )
    usual = known[holders[0]]
    if chatting and templates[chatting[0]] != usual.tokenizer.chat_template:
        return chatting[0]

    def controls(each: Vocabulary) -> object:
        spellings = {index: each.tokens.get(index) for index in usual.added}
        return each.tokenizer.eos_token, spellings

    are_agreed = all(controls(known[each]) == controls(known[tuned[0]]) for each in tuned)
    is_changed = are_agreed and controls(known[tuned[0]]) != controls(usual)
    return (
        (chatting or tuned)[0]
        if is_changed and (chatting or not usual.tokenizer.chat_template)
        else holders[0]
    )


def choose_image_processor(
    file: JobFile,
    named: Checkpoint | None,
    base: Checkpoint,
    experts: Mapping[str, Checkpoint],
    notices: list[str],
) -> Checkpoint | None:
    """Choose an image processor, preferring the experts', whose resolution may be their own."""
    if named and not has_image_processor(named):
        raise file.error(("tokenizer",), f"{named} has no image processor. Name one that has.")
    holders = list(filter(has_image_processor, dict.fromkeys(experts.values())))
    chosen = named or next(filter(has_image_processor, (*holders, base)), None)
    if chosen:
        settings = load_image_processor(chosen).to_dict()
        notices += [
            f"{each} has an image processor of its own, but every model is given images by that "
            f"of {chosen}. The job's `tokenizer` chooses another."
            for each in holders
            if load_image_processor(each).to_dict() != settings
        ]
    return chosen
