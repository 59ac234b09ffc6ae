"""The check of a job's checkpoints against its base, and against each other."""

from collections.abc import Mapping

from raymerge.config.job_file import JobFile, KeyPath
from raymerge.models.checkpoint import Checkpoint, load_tokenizer
from raymerge.models.compatibility import is_the_base, require_descendant
from raymerge.models.layout import Layout
from raymerge.models.vocabulary import Vocabulary, extra_token_rows


def check_checkpoints(
    file: JobFile,
    base: Checkpoint,
    layout: Layout,
    places: Mapping[Checkpoint, KeyPath],
    tokenizer: Checkpoint | None,
) -> list[str]:
    """Gives what the user should hear."""
    notices = []
    for checkpoint, place in places.items():
        with file.blaming(*place):
            require_descendant(checkpoint, base, layout)
            if rows := extra_token_rows(checkpoint, layout):
                notices.append(f"{checkpoint} has {rows} rows of padding, left out.")
            if is_the_base(checkpoint, base, layout):
                notices.append(f"{checkpoint} has the base's weights, so it adds nothing.")
    if tokenizer and layout.token_tables:
        notices += _check_tokenizers(file, base, layout, places, tokenizer)
    return notices


def _check_tokenizers(
    file: JobFile,
    base: Checkpoint,
    layout: Layout,
    places: Mapping[Checkpoint, KeyPath],
    chosen: Checkpoint,
) -> list[str]:
    rows, notices = min(layout.token_tables.values()), []
    if extra_token_rows(chosen, layout) and len(load_tokenizer(chosen)) > rows:
        raise file.error(
            ("tokenizer",),
            f"the tokenizer of {chosen} has a token that the base has no row for. "
            "Name another checkpoint as `tokenizer`.",
        )
    vocabulary = Vocabulary(rows)
    for checkpoint in filter(Checkpoint.has_tokenizer, dict.fromkeys((base, chosen, *places))):
        with file.blaming(*places.get(checkpoint, ("tokenizer",))):
            added = vocabulary.add(checkpoint, load_tokenizer(checkpoint).get_vocab())
        if added and checkpoint not in (base, chosen):
            notices.append(
                f"{checkpoint} adds the token {added[0]!r} in a spare row. The merged model has it "
                "only if the job names that checkpoint as its `tokenizer`."
            )
    return notices
