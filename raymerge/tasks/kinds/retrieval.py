"""A query, and the documents of a corpus that answer it."""

import hashlib
import heapq
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from raymerge.config.tasks import SPLITS, Split, TaskSpec
from raymerge.config.values import DataSource, HubData
from raymerge.errors import RaymergeError
from raymerge.models.checkpoints.checkpoint import Checkpoint
from raymerge.tasks.data.formats.beir import beir_folder, read_documents, read_queries
from raymerge.tasks.data.pairs import IRRELEVANT, RELEVANT, read_pairs
from raymerge.tasks.data.questions import Question
from raymerge.tasks.data.row import Row, text_key
from raymerge.tasks.data.rows import Rows
from raymerge.tasks.data.separation import Use
from raymerge.tasks.data.splitting import sample
from raymerge.tasks.example import Answer, Example, Prediction, as_list
from raymerge.tasks.kinds.embedding import EmbeddingKind, embedder_of, encode_texts
from raymerge.tasks.kinds.kind import TaskSources
from raymerge.tasks.metrics.metric import Metric, WholeSetMetric
from raymerge.tasks.proxy_scores import value_proxy_score
from raymerge.tasks.ranking import Corpus, Ranking
from raymerge.tasks.task import Task

# Every candidate embeds the validation corpus.
_VALIDATION_DOCUMENTS = 10_000
_OPENING_LETTERS, _DOCUMENTS_SHOWN = 120, 3


class Retrieval(EmbeddingKind):
    columns_hint = "`query` and `positive`, or a BEIR folder"

    def label_column(self, spec: TaskSpec) -> None:
        """Name none, since a row without its documents has no use."""

    def metric(self, spec: TaskSpec) -> Metric:
        # The early rungs rank only a part of the corpus.
        return WholeSetMetric()

    def read_rows(self, source: DataSource, spec: TaskSpec) -> Rows:
        if folder := beir_folder(source):
            return read_queries(source, folder, spec.columns.query)
        return super().read_rows(source, spec)

    def read_whole(self, source: Path | HubData, spec: TaskSpec) -> Rows:
        return read_pairs(source, spec.columns)

    def columns_read(self, spec: TaskSpec) -> tuple[str, ...]:
        return spec.columns.query, spec.columns.positive

    def split_key(self, spec: TaskSpec) -> Callable[[Row], str]:
        return partial(text_key, column=spec.columns.query)

    def question(self, row: Row, source: DataSource, spec: TaskSpec) -> Question:
        return Question(f"{text_key(row, spec.columns.query)}\n")

    def load(self, sources: TaskSources, index: int, expert: Checkpoint | None) -> Task:
        job, head = sources.file.job, self.head(sources, index, expert)
        spec, examples, corpora = job.tasks[index], {}, dict[Split, Corpus]()
        for split in filter(spec.has_rows, SPLITS):
            source = getattr(spec, split)
            limit = spec.documents or (_VALIDATION_DOCUMENTS if split == "validation" else None)
            with sources.file.blaming("tasks", index, split):
                relevant = self._relevant(sources, split, source, spec, getattr(job.rows, split))
                texts, total = self._corpus(sources, source, spec, relevant, limit)
                relevant = _within(relevant, texts, source, sources.separation.notices)
            if len(texts) < total:
                sources.separation.notices.append(
                    f"{source}: its queries rank {len(texts)} of {total} documents. "
                    "The task's `documents` sets that."
                )
            places, all_texts = {name: at for at, name in enumerate(texts)}, tuple(texts.values())
            corpora[split] = sources.once(
                (spec.name, all_texts), partial(_encoded, sources, spec, all_texts)
            )
            queries = zip(encode_texts(sources, spec, relevant, "query"), relevant, strict=True)
            examples[split] = [
                Example(
                    tokens,
                    sorted(places[name] for name in relevant[text]),
                    details={
                        "split": split,
                        "judged": len(relevant[text]),
                        "queries": len(relevant),
                    },
                    text=text,
                )
                for tokens, text in queries
            ]
        similarity = embedder_of(sources).settings.get("similarity_fn_name") or "cosine"
        return Task(spec, expert, head, examples, (), Ranking(corpora, similarity))

    def calibration_examples(
        self, sources: TaskSources, path: DataSource | None, spec: TaskSpec | None, limit: int
    ) -> list[Example]:
        """Read queries and their documents, half of each."""
        assert path and spec, "An expert's own file is read as single texts."
        relevant = self._relevant(sources, "calibration", path, spec, max(1, limit // 2))
        documents = list(self._corpus(sources, path, spec, relevant, 0)[0].values())
        rows = encode_texts(sources, spec, relevant, "query")
        rows += encode_texts(sources, spec, sample(documents, limit - len(rows)), "document")
        return [Example(tokens, None) for tokens in rows]

    def describe(self, task: Task, example: Example, answer: Answer) -> Any:
        assert isinstance(task.scorer, Ranking)
        openings = task.scorer.corpora[example.details["split"]].openings
        return [openings[index] for index in as_list(answer)[:_DOCUMENTS_SHOWN]]

    def proxy_scorer(
        self, references: Collection[Prediction]
    ) -> Callable[[Example, Prediction, Prediction], float]:
        spread = float(np.std([prediction.similarity or 0 for prediction in references]))
        return lambda _, given, expert: value_proxy_score(
            given.similarity or 0, expert.similarity or 0, spread
        )

    def _relevant(
        self, sources: TaskSources, use: Use, source: DataSource, spec: TaskSpec, limit: int | None
    ) -> dict[str, set[str]]:
        """Return the ids of each chosen query's documents. In pairs, a text is its own id."""
        rows, columns, relevant = self.read_rows(source, spec), spec.columns, defaultdict(set)
        chosen = sources.separation.choose_rows(use, source, spec, limit, rows)
        queries = {row.require(columns.query) for row in chosen}
        for row in rows if len(chosen) < len(rows) else chosen:
            if (query := row.require(columns.query)) in queries:
                relevant[query].update(row.cells[RELEVANT])
        answered = {query: names for query, names in relevant.items() if names}
        if relevant and not answered:
            raise RaymergeError(f"{source}: no {use} pair is labelled as relevant. Label some 1.")
        if len(answered) < len(relevant):
            sources.separation.notices.append(
                f"{source}: {len(relevant) - len(answered)} of its {use} queries are left out, "
                "since none of their pairs is labelled as relevant."
            )
        return answered

    def _corpus(
        self,
        sources: TaskSources,
        source: DataSource,
        spec: TaskSpec,
        relevant: Mapping[str, set[str]],
        limit: int | None,
    ) -> tuple[dict[str, str], int]:
        """Return the relevant documents and a fixed sample of the rest, and the number of all."""
        wanted, found, total = set().union(*relevant.values()), dict[str, str](), 0

        def others() -> Iterator[tuple[str, str]]:
            nonlocal total
            for name, text in self._documents(sources, source, spec):
                total += 1
                if name in wanted or limit is None:
                    found[name] = text
                else:
                    yield name, text

        room = max((limit or 0) - len(wanted), 0)
        drawn = heapq.nsmallest(room + 1, others(), lambda x: hashlib.sha1(x[0].encode()).digest())
        found |= drawn[:room]
        return dict(sorted(found.items())), total if len(drawn) > room else len(found)

    def _documents(
        self, sources: TaskSources, source: DataSource, spec: TaskSpec
    ) -> Iterator[tuple[str, str]]:
        if folder := beir_folder(source):
            yield from read_documents(folder, sources.separation.notices)
            return
        for row in self.read_rows(source, spec):
            yield from ((text, text) for text in (*row.cells[RELEVANT], *row.cells[IRRELEVANT]))


def _within(
    relevant: dict[str, set[str]], corpus: Collection[str], source: DataSource, notices: list[str]
) -> dict[str, set[str]]:
    """Leave out the judged documents that a corpus lacks, and the queries that have no others."""
    if not (
        lacking := {name for names in relevant.values() for name in names if name not in corpus}
    ):
        return relevant
    kept = {query: found for query, names in relevant.items() if (found := names - lacking)}
    if not kept:
        raise RaymergeError(
            f"{source}: the corpus has none of the judged documents, such as '{min(lacking):.60}'. "
            "Spell each `corpus-id` as the corpus has its `_id`."
        )
    notices.append(
        f"{source}: {len(lacking)} judged documents aren't in the corpus, such as "
        f"'{min(lacking):.60}'. They are left out, as are {len(relevant) - len(kept)} queries that "
        "have no other."
    )
    return kept


def _encoded(sources: TaskSources, spec: TaskSpec, texts: tuple[str, ...]) -> Corpus:
    openings = [text[:_OPENING_LETTERS] for text in texts]
    return Corpus(encode_texts(sources, spec, texts, "document"), openings)


KIND = Retrieval()
