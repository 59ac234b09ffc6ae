"""A BEIR folder: corpus.jsonl, queries.jsonl, and a table of judgements in qrels/ for each use."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from raymerge.config.tasks import USES
from raymerge.config.values import DataPart, DataSource
from raymerge.errors import RaymergeError
from raymerge.storage.text import stated_for, with_stated
from raymerge.tasks.data.files import read_rows
from raymerge.tasks.data.pairs import RELEVANT, title_and_text
from raymerge.tasks.data.row import Row, text_key
from raymerge.tasks.data.rows import Rows
from raymerge.tasks.data.splitting import rows_in
from raymerge.tasks.data.unused import unused_columns

_FILES = {"calibration": ("train",), "validation": ("dev", "validation"), "test": ("test",)}
# The share of train.tsv that calibrates, where the rest has to stand in for dev.tsv.
_CALIBRATION_SHARE = 2 / 3


def beir_folder(source: DataSource) -> Path | None:
    """Return the BEIR folder that a source names, itself or by a qrels file, or else None."""
    path = source.whole if isinstance(source, DataPart) else source
    if isinstance(path, Path) and path.parent.name == "qrels":
        path = with_stated(path.parent.parent, stated_for(path))
    return path if isinstance(path, Path) and (path / "qrels").is_dir() else None


def read_queries(source: DataSource, folder: Path, query: str) -> Rows:
    """Read a row for each judged query, with the ids of its relevant documents."""
    table, part = _table_for(source, folder)
    relevant, places = defaultdict(list), dict[str, str]()
    for row in read_rows(with_stated(table, stated_for(folder)), "query-id"):
        if row.number("score") > 0:
            relevant[name := row.require("query-id").strip()].append(
                row.require("corpus-id").strip()
            )
            places.setdefault(name, row.place)
    queries = read_rows(path := _file(folder, "queries"), "_id")
    texts = {name: row for row in queries if (name := row.require("_id").strip()) in relevant}
    for name in (name for name in relevant if name not in texts):
        raise RaymergeError(
            f"{places[name]}: no query has the id '{name}'. Add it, or remove this."
        )
    if not relevant:
        raise RaymergeError(f"{table} has no row with a score above 0. Add some.")
    rows = Rows.of(
        Row(texts[name].place, {query: texts[name].require("text"), RELEVANT: ids})
        for name, ids in relevant.items()
    )
    unused = unused_columns(path, texts.values(), ["text"])
    rows = replace(rows, notices=(*queries.notices, *unused))
    return rows_in(part, rows, lambda row: text_key(row, query)) if part else rows


def read_documents(folder: Path, notices: list[str]) -> Iterator[tuple[str, str]]:
    """Yield each document's id, and its title and text."""
    rows = read_rows(path := _file(folder, "corpus"), "_id")
    notices += [*rows.notices, *unused_columns(path, rows.opening(), ("title", "text"))]
    for row in rows:
        if not row.cells.keys() & {"title", "text"}:
            raise RaymergeError(f"{row.place}: the document has no column 'text'. Rename its own.")
        yield row.require("_id").strip(), title_and_text(row)


def _file(folder: Path, name: str) -> Path:
    """Return the file or folder of this name, or else the pattern of its shards."""
    found = list(folder.glob(f"{name}*"))
    whole = (path for path in found if re.fullmatch(rf"{name}(\.[a-zA-Z]\w*)*", path.name))
    path = min(whole, default=folder / f"{name}{'*' if found else '.jsonl'}")
    return with_stated(path, stated_for(folder))


def _table_for(source: DataSource, folder: Path) -> tuple[Path, DataPart | None]:
    """Return a split's qrels file and, if splits share that file, this split's part of it."""
    part = source if isinstance(source, DataPart) else None
    if isinstance(whole := part.whole if part else source, Path) and whole != folder:
        return whole, part
    assert part, "The job's check has said which use a folder is for."
    paths = ((use, folder / "qrels" / f"{name}.tsv") for use in USES for name in _FILES[use])
    tables = {use: path for use, path in paths if path.is_file()}
    if not tables:
        raise RaymergeError(f"{folder / 'qrels'} has no train.tsv, dev.tsv or test.tsv. Add one.")
    if len(tables) == 1:
        shared = replace(part, cuts=(0.5, 0.75), index=USES.index(part.use))
        return next(iter(tables.values())), part if part.cuts else shared
    sharing = [use for use in USES if len(tables) == 2 and use != "test"]
    if "test" not in tables:
        sharing = list(USES[1:])
    if part.use not in sharing:
        return tables[part.use], None
    cut = _CALIBRATION_SHARE if "test" in tables else 0.5
    table = next(tables[use] for use in sharing if use in tables)
    return table, replace(part, cuts=(cut,), index=sharing.index(part.use))
