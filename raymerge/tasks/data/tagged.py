"""A tagger's rows, from a file with a sentence or a word in each row, under a header or not."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import islice
from pathlib import Path

from raymerge.config.values import HubData
from raymerge.errors import RaymergeError
from raymerge.storage.text import text_lines
from raymerge.tasks.data.files import READERS, Reader, read_rows
from raymerge.tasks.data.formats.arrow_rows import Categories
from raymerge.tasks.data.formats.conll import CONLL_SUFFIXES, conll_records, is_comment, unquoted
from raymerge.tasks.data.formats.hub import is_saved_dataset
from raymerge.tasks.data.formats.literals import parse_literal
from raymerge.tasks.data.formats.tables import (
    LINES_ABOVE_THE_HEADER,
    Records,
    csv_records,
    fold,
    workbook_records,
)
from raymerge.tasks.data.formats.word_rows import (
    WordColumns,
    has_a_word_a_row,
    is_id,
    sentence_records,
)
from raymerge.tasks.data.row import Row
from raymerge.tasks.data.rows import OPENING_ROWS, Rows

_WORDS, _TAGS = ("words",), ("ner_tags", "labels")
# Only where each row has one word, since a sentence's `label` is often its class.
_WORD = ("word", "token", "form", "text")
_TAG = ("ner_tag", "ner", "tag", "label", "entity", "bio", "iob", "upos", "pos")
_Table = Callable[[], Records]


def read_tagged(source: Path | HubData, words: str, tags: str) -> Rows:
    """Read a row for each sentence, with its `words` and its `tags` as lists."""
    reader = _TaggedFiles(words, tags)
    readers = {suffix: partial(reader.table, read) for suffix, read in READERS.items()}
    for suffix, records in (
        (".csv", csv_records),
        (".tab", csv_records),
        (".xlsx", workbook_records),
    ):
        readers[suffix] = partial(reader.table, partial(_with_blanks, records))
    text_files = dict.fromkeys((*CONLL_SUFFIXES, ".txt", ".tsv"), reader.text)
    rows = read_rows(source, words, *_WORDS, *_WORD, readers=readers | text_files)
    if isinstance(source, HubData) or is_saved_dataset(source):
        rows = reader.dataset(rows)
    rows = rows.map(partial(Row.with_aliases, aliases={words: _WORDS, tags: _TAGS}))

    @cache
    def holds_lists() -> bool:
        texts = [x for row in rows.opening() if isinstance(x := row.cell(words), str)]
        return 2 * sum(map(_is_list_of_texts, texts)) >= len(texts)

    def with_lists(row: Row) -> Row:
        cells = {}
        for column in (x for x in (words, tags) if isinstance(row.cell(x), str) and row.has(x)):
            # Words may open with a bracket, as no tag does.
            is_listed = holds_lists() if column == words else row.require(tags).strip()[0] == "["
            cells[column] = _items(row, column, is_listed)
        return row.with_cells(cells)

    return rows.map(with_lists)


@dataclass(frozen=True)
class _TaggedFiles:
    words: str
    tags: str

    def text(self, path: Path, keys: Sequence[str]) -> tuple[Records, Categories]:
        """Read a text file, which is a CoNLL file unless it has a header."""
        if not (header := self._header(path)):
            return conll_records(path, self.words, self.tags), {}
        if header[1] in ("\t", None):
            # Not as a CSV file, since a quotation mark is a word.
            lines = partial(_split_lines, path, *header)
            if columns := self._word_columns(partial(lines, is_strict=False)):
                return self._sentences(lines, columns), {}
        return self.table(partial(_with_blanks, csv_records), path, keys)

    def table(self, read: Reader, path: Path, keys: Sequence[str]) -> tuple[Records, Categories]:
        records, categories = read(path, keys)
        if not (columns := self._word_columns(table := lambda: read(path, keys)[0])):
            return ((place, x) for place, x in records if x != {}), categories
        names = Row("", {}, categories).class_names(columns.tag or "")
        return self._sentences(table, columns), {self.tags: names} if names else {}

    def dataset(self, rows: Rows) -> Rows:
        def table() -> Records:
            return ((row.place, row.cells) for row in rows)

        if not (columns := self._word_columns(table)):
            return rows
        names = {self.tags: rows.first.class_names(columns.tag or "")}
        return Rows.of(Row(*each, names) for each in self._sentences(table, columns))

    def _sentences(self, table: _Table, columns: WordColumns) -> Records:
        opening = list(islice(_rows(table()), OPENING_ROWS))
        return sentence_records(_rows(table()), opening, columns, self.words, self.tags)

    def _word_columns(self, table: _Table) -> WordColumns | None:
        """Name the columns of the word and the tag, if the table has a word in each row."""
        first = next((row.cells for row in _rows(table()) if row.cells), {})
        word, tag = self._find(list(first))
        if not word or isinstance(first[word], list):
            return None
        columns, opening = WordColumns(word, tag), list(islice(_rows(table()), OPENING_ROWS))
        return columns if has_a_word_a_row(opening, columns) else None

    def _find(self, names: Sequence[str]) -> tuple[str | None, str | None]:
        word, tag = (
            next((name for name in map(fold, choices) if name in names), None)
            for choices in ((self.words, *_WORDS, *_WORD), (self.tags, *_TAGS, *_TAG))
        )
        return word, tag

    def _header(self, path: Path) -> tuple[int, str | None, list[str]] | None:
        """Return the header's line number, what parts its cells, and their names."""
        for number, line in enumerate(islice(text_lines(path), LINES_ABOVE_THE_HEADER), start=1):
            for delimiter in ("\t", ",", ";", "|", None):
                names = [fold(x.strip().strip('"')) for x in line.split(delimiter)]
                word, tag = self._find(names)
                is_named = tag or any(map(is_id, names))
                # A CoNLL file may open with the word "word".
                is_own = number == 1 and delimiter == "\t" and word == fold(self.words)
                if word and not is_comment(line) and (is_named or is_own) and "o" not in names:
                    return number, delimiter, names
        return None


def _with_blanks(
    records: Callable[..., Records], path: Path, keys: Sequence[str]
) -> tuple[Records, Categories]:
    return records(path, keys, keeps_blanks=True), {}


def _rows(records: Records) -> Iterator[Row]:
    for place, unread in records:
        if not isinstance(record := unread() if callable(unread) else unread, dict):
            raise RaymergeError(f'{place}: a row must be an object, such as {{"tokens": […]}}.')
        yield Row(place, {fold(name): cell for name, cell in record.items()})


def _split_lines(
    path: Path, start: int, delimiter: str | None, names: list[str], is_strict: bool = True
) -> Records:
    for number, line in islice(enumerate(text_lines(path), start=1), start, None):
        cells = [unquoted(x.strip()) for x in line.split(delimiter)]
        if is_comment(line) or (line.startswith("#") and len(cells) == 1 < len(names)):
            continue
        if is_strict and (any(cells[len(names) :]) or (any(cells) and len(cells) < len(names))):
            raise RaymergeError(
                f"{path}:{number}: {len(cells)} columns, where the header has {len(names)}. "
                "Write a word and its tag on each line."
            )
        yield f"{path}:{number}", dict(zip(names, cells, strict=False)) if any(cells) else {}


def _is_list_of_texts(cell: str) -> bool:
    listed = parse_literal(cell)
    return isinstance(listed, list) and any(isinstance(item, str) for item in listed)


def _items(row: Row, column: str, is_listed: bool) -> list[str]:
    """Read a table's cell as a list, or as one text with spaces."""
    if not is_listed:
        return row.require(column).split()
    if not isinstance(row.structure(column), list):
        raise RaymergeError(
            f'{row.place}: \'{column}\' isn\'t a whole list, as in other rows. Write ["…", "…"], '
            "or save the rows as JSON Lines."
        )
    return row.texts(column)
