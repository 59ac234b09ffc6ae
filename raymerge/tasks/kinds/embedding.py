"""What the kinds share whose model embeds each text by itself."""

from collections.abc import Iterable
from typing import ClassVar

from raymerge.config.tasks import TaskSpec
from raymerge.config.values import DataSource
from raymerge.models.checkpoints.checkpoint import Checkpoint
from raymerge.models.heads.embedder import Embedder
from raymerge.models.heads.task_heads import has_head
from raymerge.tasks.example import Tokens
from raymerge.tasks.kinds.kind import TaskKind, TaskSources
from raymerge.tasks.kinds.with_head import token_limit
from raymerge.tasks.outputs import Embeddings, Outputs


class EmbeddingKind(TaskKind):
    outputs: ClassVar[Outputs] = Embeddings()

    def suits_head(self, head: Checkpoint) -> bool:
        return not has_head(head)

    def head(self, sources: TaskSources, index: int, expert: Checkpoint | None) -> Checkpoint:
        with sources.file.blaming("tasks", index):
            # Read now, so that a fault is blamed on this place.
            _ = embedder_of(sources).modules
        return embedder_of(sources)

    def gram_rows(
        self, sources: TaskSources, path: DataSource | None, spec: TaskSpec | None, limit: int
    ) -> list[Tokens]:
        rows = super().gram_rows(sources, path, spec, limit)
        return [{name: ids for name, ids in row.items() if name != "pooled"} for row in rows]


def embedder_of(sources: TaskSources) -> Embedder:
    base = sources.base
    made: Embedder = sources.once(
        Embedder, lambda: Embedder(base.folder, None, base.trusted, sources=(*sources.embedders,))
    )
    return made


def encode_texts(
    sources: TaskSources, spec: TaskSpec, texts: Iterable[str], side: str | None = None
) -> list[Tokens]:
    """Tokenize texts as sentence-transformers does with the exported model."""
    head, tokenizer = embedder_of(sources), sources.tokenizer
    prompt, stated = head.prompt(side), head.settings.get("max_seq_length")
    # The model's own limit may be above its tokenizer's.
    limit = min(spec.max_length or stated or token_limit(sources, None), sources.base.positions)
    lowers, skipped = head.settings.get("do_lower_case"), 0
    if prompt and not head.pools_prompt:
        ids = tokenizer(prompt)["input_ids"]
        skipped = len(ids) - (ids[-1] in tokenizer.all_special_ids)
    encoded = []
    for text in ((prompt + text).strip() for text in texts):
        tokens = tokenizer(
            text.lower() if lowers else text, return_attention_mask=False, truncation=True,
            max_length=limit,
        )  # fmt: skip
        pooled = [int(at >= skipped) for at in range(len(tokens["input_ids"]))]
        encoded.append(dict(tokens) | ({} if head.pools_prompt else {"pooled": pooled}))
    return encoded
