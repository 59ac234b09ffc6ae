"""Two texts and their similarity, which is correlated with the cosine of their embeddings."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch

from raymerge.config.tasks import Split, TaskSpec
from raymerge.config.values import DataSource, HubData
from raymerge.models.checkpoints.checkpoint import Checkpoint
from raymerge.tasks.batches import token_count
from raymerge.tasks.data.files import read_rows
from raymerge.tasks.data.questions import Question
from raymerge.tasks.data.row import Row
from raymerge.tasks.data.rows import Rows
from raymerge.tasks.data.splitting import sample
from raymerge.tasks.example import Example, Prediction
from raymerge.tasks.kinds.embedding import EmbeddingKind, encode_texts
from raymerge.tasks.kinds.kind import TaskSources
from raymerge.tasks.kinds.text_regression import TextRegression
from raymerge.tasks.metrics.correlation import Correlation
from raymerge.tasks.scorers.scorer import Embed, Predictor, Scorer


class _Cosines(Predictor):
    """A row's details are its second text's tokens."""

    def predict(
        self, embed: Embed, split: Split, rows: Sequence[Example], is_screening: bool
    ) -> list[Prediction]:
        vectors = embed([*(row.tokens for row in rows), *(row.details for row in rows)], None)
        firsts, seconds = vectors.chunk(2)
        return list(map(Prediction, torch.cosine_similarity(firsts, seconds).tolist()))

    def other_tokens(self, rows: Sequence[Example]) -> int:
        return sum(token_count(row.details) for row in rows)


class SentenceSimilarity(EmbeddingKind, TextRegression):
    columns_hint = "`text`, `text_pair` and a number as `label`"

    def key_hints(self, expert: Checkpoint) -> list[str]:
        return ["Or `kind: retrieval`, with a BEIR folder or rows of `query` and `positive`."]

    def read_whole(self, source: Path | HubData, spec: TaskSpec) -> Rows:
        text, pair, label = spec.columns.text, spec.columns.text_pair, spec.columns.label
        aliases = {text: ("sentence1",), pair: ("sentence2",), label: ("score",)}
        rows = read_rows(source, text, *aliases[text])
        return rows.map(partial(Row.with_aliases, aliases=aliases))

    def question(self, row: Row, source: DataSource, spec: TaskSpec) -> Question:
        """Return the pair in both orders, which have one cosine."""
        text = super().question(row, source, spec).text
        first, second = text.split("\n")
        return Question(text, variants=(f"{second}\n{first}",))

    def examples(
        self, sources: TaskSources, source: DataSource, rows: list[Row], spec: TaskSpec
    ) -> list[Example]:
        firsts, seconds = (
            encode_texts(sources, spec, (row.require(column) for row in rows))
            for column in (spec.columns.text, spec.columns.text_pair)
        )
        return [Example(a, None, details=b) for a, b in zip(firsts, seconds, strict=True)]

    def calibration_examples(
        self, sources: TaskSources, path: DataSource | None, spec: TaskSpec | None, limit: int
    ) -> list[Example]:
        """Read each text as a row by itself, so that a file of single texts will do."""
        assert path, "Only a generation task has calibration rows without a file."
        spec = spec or TaskSpec(name="any", kind=self.name)
        rows = self.read_rows(path, spec)
        chosen = sources.separation.choose_rows("calibration", path, spec, limit, rows)
        texts = (row.get(x) for row in chosen for x in (spec.columns.text, spec.columns.text_pair))
        distinct = sample(list(dict.fromkeys(filter(None, texts))), limit)
        return [Example(tokens, None) for tokens in encode_texts(sources, spec, distinct)]

    def scorer(self, spec: TaskSpec, head: Checkpoint) -> Scorer:
        scorer = super().scorer(spec, head)
        scorer.predictor = _Cosines()
        return scorer

    def metric(self, spec: TaskSpec) -> Correlation:
        return Correlation(by_rank=spec.correlation != "pearson")


KIND = SentenceSimilarity()
