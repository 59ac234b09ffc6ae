"""Ranking a corpus for each query, and nDCG@10 with every relevant document counted alike."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch.nn.functional import normalize

from raymerge.config.tasks import Split
from raymerge.storage.store.artifacts import digest
from raymerge.tasks.batches import token_count
from raymerge.tasks.example import Example, Prediction, Tokens, as_list
from raymerge.tasks.scorers.scorer import Embed, Predictor, Scorer

_DEPTH = 10
# For each query of an early rung, the documents that are ranked besides the relevant ones.
_SCREENING_DOCUMENTS = 2
_SIMILARITIES_AT_ONCE = 2**24
_SIMILARITIES: dict[str, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {
    "cosine": lambda queries, documents: normalize(queries) @ normalize(documents).T,
    "dot": lambda queries, documents: queries @ documents.T,
    "euclidean": lambda queries, documents: -torch.cdist(queries, documents),
    "manhattan": lambda queries, documents: -torch.cdist(queries, documents, p=1),
}


@dataclass(frozen=True)
class Corpus:
    documents: list[Tokens]
    #: How each begins, for the report.
    openings: list[str]

    @cached_property
    def key(self) -> str:
        return digest(self.documents)


class Ranking(Scorer, Predictor):
    """A row's answer is its relevant documents' indices."""

    compares = False

    def __init__(self, corpora: Mapping[Split, Corpus], similarity: str) -> None:
        self.corpora, self._similarity, self.predictor = corpora, similarity, self

    def predict(
        self, embed: Embed, split: Split, rows: Sequence[Example], is_screening: bool
    ) -> list[Prediction]:
        corpus, predictions = self.corpora[split], list[Prediction]()
        indices = list(range(len(corpus.documents)))
        if is_screening:
            # Embedding the corpus costs the same however few the queries are.
            step = max(1, len(indices) // (_SCREENING_DOCUMENTS * len(rows)))
            indices = sorted({*indices[::step], *(x for row in rows for x in as_list(row.answer))})
        key = corpus.key if len(indices) == len(corpus.documents) else None
        documents = embed([corpus.documents[index] for index in indices], key)
        places = {index: at for at, index in enumerate(indices)}
        queries = embed([row.tokens for row in rows], None)
        for some in queries.split(max(1, _SIMILARITIES_AT_ONCE // len(indices))):
            for found in _SIMILARITIES[self._similarity](some, documents):
                relevant = [places[index] for index in as_list(rows[len(predictions)].answer)]
                best = found.topk(min(_DEPTH, len(indices))).indices.tolist()
                similarity = float(found[relevant].mean()) if relevant else 0.0
                predictions.append(Prediction([indices[at] for at in best], similarity=similarity))
        return predictions

    def other_tokens(self, rows: Sequence[Example]) -> int:
        if not rows:
            return 0
        corpus = self.corpora[rows[0].details["split"]]
        return (
            sum(map(token_count, corpus.documents)) * len(rows) // int(rows[0].details["queries"])
        )

    def statistic(self, example: Example, prediction: Prediction) -> float:
        gains = [1 / math.log2(rank + 2) for rank in range(_DEPTH)]
        ranked = zip(gains, as_list(prediction.answer), strict=False)
        found = sum(gain for gain, index in ranked if index in as_list(example.answer))
        return float(found / sum(gains[: example.details["judged"]]))

    def identity(self) -> object:
        return self._similarity, {split: corpus.key for split, corpus in self.corpora.items()}
