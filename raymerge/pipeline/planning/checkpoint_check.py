"""Checking the checkpoints against the base, and settling what the merge takes from them."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from raymerge.config.job import Job
from raymerge.config.job_file import JobFile, KeyPath
from raymerge.models.checkpoints.adapter import Adapter
from raymerge.models.checkpoints.checkpoint import Checkpoint, text_config
from raymerge.models.checkpoints.edits import Edits
from raymerge.models.checks.compatibility import require_descendant
from raymerge.models.checks.lost_training import require_no_wrapped_layers, require_training
from raymerge.models.checks.rounding import rounding_notices
from raymerge.models.checks.vocabulary import Union
from raymerge.models.families.scorer import head_labels
from raymerge.models.heads.mean_head import mean_head
from raymerge.models.heads.sentence_modules import agreed_embedders, is_embedder
from raymerge.models.heads.task_heads import has_head
from raymerge.models.layout.layers import Layout
from raymerge.tasks.kinds import kind_of
from raymerge.tasks.kinds.embedding import EmbeddingKind

KeyPaths = Mapping[Checkpoint, KeyPath]
_ROPE, _LENGTH = "rope_parameters", "max_position_embeddings"


def shares_head(job: Job, base: Checkpoint) -> bool:
    """Whether the base's head is to be merged, if the experts turn out to have it too."""
    is_asked = len(head_labels(base)) == 1 if job.share_head is None else job.share_head
    return is_asked and all(task.kind == "text-regression" for task in job.tasks)


def require_shared_head(file: JobFile, layout: Layout, experts: list[Checkpoint]) -> None:
    if not layout.is_whole and (file.job.tasks or not mean_head(experts)):
        raise file.error(
            ("share_head",),
            "every expert must have a head with the same labels. A job with tasks also needs that "
            "head in its base, and only `text-regression` tasks. Remove this key.",
        )


def check_checkpoints(
    file: JobFile, base: Checkpoint, layout: Layout, places: KeyPaths
) -> list[str]:
    """Refuse what can't be merged, and return what the user should hear."""
    notices = []
    for checkpoint, place in places.items():
        with file.blaming(*place):
            require_no_wrapped_layers(checkpoint, base)
            require_descendant(checkpoint, base, layout)
            notices += require_training(checkpoint, base, layout)
            notices += rounding_notices(checkpoint, base, layout)
    return notices


def settle_edits(
    file: JobFile,
    base: Checkpoint,
    layout: Layout,
    places: KeyPaths,
    tokenizer: Checkpoint | None,
    notices: list[str],
) -> Edits:
    edits = Edits()
    if tokenizer and layout.token_tables:
        with file.blaming("tokenizer"):
            union = Union(base, tokenizer, layout)
        for checkpoint, place in places.items():
            with file.blaming(*place):
                notices += union.add(checkpoint)
        with file.blaming("tokenizer"):
            edits = union.edits()
        if edits.new_ids:
            notices.append(f"{len(edits.new_ids)} new tokens take their rows from the experts.")
    named = tokenizer if file.job.tokenizer else None
    positions = _settle_positions(file, base, places, named, notices)
    return replace(edits, settings={**edits.settings, **positions})


def _settle_positions(
    file: JobFile, base: Checkpoint, places: KeyPaths, named: Checkpoint | None, notices: list[str]
) -> dict[str, Any]:
    """Return the RoPE settings and the context length of the experts, where the base's differ."""

    def value(checkpoint: Checkpoint, key: str) -> Any:
        return getattr(text_config(checkpoint.config), key, None)

    settings = {}
    for key in (_ROPE, _LENGTH) if places else ():
        first, *others = places
        if odd := next((x for x in others if value(x, key) != value(first, key)), None):
            difference = f"{odd} has {key} = {value(odd, key)}, and {first} {value(first, key)}."
            if named and (named.files / "config.json").is_file():
                first = named
            elif key == _ROPE:
                message = "Name the checkpoint whose settings to keep as the job's `tokenizer`."
                raise file.error(places[odd], f"{difference} {message}")
            else:
                first = min(places, key=lambda each: value(each, _LENGTH) or 0)
            notices.append(f"{difference} The merged model has that of {first}.")
        if value(first, key) not in (None, value(base, key)):
            settings[key] = value(first, key)
    return settings


def embedders(
    file: JobFile, base: Checkpoint, experts: Iterable[Checkpoint], named: Checkpoint | None
) -> list[Checkpoint]:
    """List the sources of sentence-transformers' modules: the experts, or else the base."""
    headless = [each for each in experts if not has_head(each)]
    own = [x.base if isinstance(x, Adapter) and not is_embedder(x) else x for x in headless]
    if found := agreed_embedders(own, named):
        return found
    # Classifiers that were tuned from an embedder have no use for its pooling.
    embeds = headless or any(isinstance(kind_of(x), EmbeddingKind) for x in file.job.tasks)
    return [x for x in (named, base) if x and embeds and is_embedder(x)][:1]
