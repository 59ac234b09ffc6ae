"""The sentences of a CoNLL file: a word and its tag on each line, and a blank line between."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, islice, pairwise
from pathlib import Path
from typing import Any

from raymerge.errors import RaymergeError
from raymerge.storage.text import text_lines
from raymerge.tasks.data.formats.tables import Records
from raymerge.tasks.data.row import whole_number
from raymerge.tasks.data.rows import OPENING_ROWS
from raymerge.tasks.entities import OUTSIDE, has_position

CONLL_SUFFIXES = (".conll", ".conllu", ".bio", ".iob", ".iob2", ".bmes", ".bioes", ".iobes")
#: A line's number and its cells.
_Line = tuple[int, list[str]]
# CoNLL-U's lines for a contraction and for an omitted word, which have no tags.
_NO_WORD = re.compile(r"\d+[-.][1-9]\d*")
_CONLLU_WIDTH, _UPOS = 10, 3
_CHUNK = re.compile(r".-(NP|VP|PP)")


@dataclass(frozen=True)
class _Layout:
    """The role of each column of a CoNLL file. Those before the word are word or sentence ids."""

    width: int
    word: int = 0
    tag: int = -1
    counter: int | None = None
    #: Other columns of entities, such as nested ones.
    others: tuple[int, ...] = ()
    has_entities: bool = False

    @property
    def is_numbered(self) -> bool:
        return self.word > 0 and self.tag != 0


def conll_records(path: Path, words: str = "tokens", tags: str = "tags") -> Records:
    """Yield sentences. The word is the first column and the tag the last, unless shown wrong."""
    opening = islice(enumerate(text_lines(path), start=1), 4 * OPENING_ROWS)
    layout = _layout([[x for _, x in block if x[0][0] != "#"] for block in _blocks(opening)])
    for block in _blocks(enumerate(text_lines(path), start=1)):
        for lines in _sentences(path, block, layout):
            record: dict[str, Any] = {words: [cells[layout.word] for _, cells in lines]}
            if len(lines[0][1]) > layout.word + 1 or layout.tag == 0:
                record[tags] = [cells[layout.tag] for _, cells in lines]
            record |= {f"column_{at + 1}": [x[at] for _, x in lines] for at in layout.others}
            yield f"{path}:{lines[0][0]}", record


def is_comment(line: str) -> bool:
    # A word may be # itself.
    is_noted = line.startswith("# ") and ("=" in line or line.startswith("# id "))
    return is_noted or line.startswith(("-DOCSTART-", "#begin document", "#end document"))


def counts_up(pairs: Sequence[tuple[str, str]]) -> bool:
    """Whether a column is a counter, judged by pairs of a cell and the one below it."""
    steps = sum(_step(*pair) == 1 for pair in pairs)
    return 2 * steps > len(pairs)


def is_restart(above: str, below: str) -> bool:
    """Whether a column that counts words starts again between these two cells."""
    return (step := _step(above, below)) is not None and step <= 0


def unquoted(cell: str) -> str:
    """Undo the quoting that pandas and Excel give a cell. A lone quotation mark is a word."""
    inner = cell[1:-1]
    is_quoted = inner and cell[0] == cell[-1] == '"' and '"' not in inner.replace('""', "")
    return inner.replace('""', '"') if is_quoted else cell


def _step(above: str, below: str) -> int | None:
    first, second = whole_number(above), whole_number(below)
    return None if first is None or second is None else second - first


def _cells(line: str) -> list[str]:
    cells = [cell.strip() for cell in line.strip().split("\t" if "\t" in line else None)]
    # No tag has quotation marks, unless the program that saved it quotes every cell.
    return list(map(unquoted, cells)) if cells[1:] and unquoted(cells[-1]) != cells[-1] else cells


def _blocks(lines: Iterable[tuple[int, str]]) -> Iterator[list[_Line]]:
    for is_blank, group in groupby(lines, lambda pair: not pair[1].strip()):
        if not is_blank:
            yield [(number, _cells(line)) for number, line in group if not is_comment(line)]


def _layout(blocks: list[list[list[str]]]) -> _Layout:
    widths = [len(cells) for block in blocks for cells in block] or [1]
    width = max(sorted(set(widths)), key=widths.count)
    blocks = [[x for x in block if len(x) == width] for block in blocks]
    columns = list(zip(*(cells for block in blocks for cells in block), strict=True))
    tagged = [at for at, column in enumerate(columns) if _holds_entities(column)]
    if width > 1 and tagged == [0]:
        return _Layout(width, 1, 0, has_entities=True)
    word, counter = 0, None
    while word < width - 1 and word + 1 not in tagged:
        numbered = ([x[word] for x in y if not _NO_WORD.fullmatch(x[word])] for y in blocks)
        pairs = [pair for cells in numbered for pair in pairwise(cells)]
        is_id = word < width - 2 and 2 * sum(a == b for a, b in pairs) > len(pairs) > 2
        if counter is None and counts_up(pairs):
            counter = word
        elif not is_id:
            break
        word += 1
    if not word:
        return _Layout(width, has_entities=width - 1 in tagged)
    named = [at for at in tagged if at > word and not any(map(_CHUNK.fullmatch, columns[at]))]
    if not named:
        return _Layout(width, word, _UPOS if width == _CONLLU_WIDTH else -1, counter)
    # Nested entities are fewer than those around them.
    tag, *others = sorted(named, key=lambda at: columns[at].count(OUTSIDE))
    return _Layout(width, word, tag, counter, tuple(others), True)


def _holds_entities(column: Sequence[str]) -> bool:
    return sum(map(_is_entity_tag, column)) >= 0.9 * len(column)


def _is_entity_tag(cell: str) -> bool:
    return cell == OUTSIDE or has_position(cell)


def _sentences(path: Path, block: list[_Line], layout: _Layout) -> Iterator[list[_Line]]:
    """Check a block's lines, and split them where an id changes or the word count restarts."""
    lines: list[_Line] = []
    for number, cells in block:
        if _is_note(cells, layout, opens=not lines):
            continue
        # With only the ends of a line read, each sentence may have its own columns between.
        width = layout.width if layout.word else len(lines[0][1] if lines else cells)
        if len(cells) != width:
            raise RaymergeError(
                f"{path}:{number}: {len(cells)} columns, where other lines have {width}. "
                "Write a word and its tag on each line."
            )
        if layout.counter is not None and whole_number(count := cells[layout.counter]) is None:
            if _NO_WORD.fullmatch(count):
                continue
            raise RaymergeError(
                f"{path}:{number}: '{count:.40}' stands where other lines count their words. "
                "Write the word's number."
            )
        if layout.word and not cells[layout.word]:
            raise RaymergeError(
                f"{path}:{number}: the word is empty. Fill it in or remove the line."
            )
        if lines and layout.is_numbered and _starts_anew(lines[-1][1], cells, layout):
            yield lines
            lines = []
        lines.append((number, cells))
    if lines:
        yield lines


def _is_note(cells: list[str], layout: _Layout, opens: bool) -> bool:
    """Whether a line with a leading # is a comment, and not a hashtag or the sign itself."""
    if not cells[0].startswith("#"):
        return False
    if layout.word:
        return len(cells) != layout.width or not _is_entity_tag(cells[layout.tag])
    if layout.has_entities:
        is_apart = cells[0] == "#" or len(cells) != layout.width
        return opens and is_apart and not _is_entity_tag(cells[-1])
    return opens and cells[0] == "#" and len(cells) > layout.width


def _starts_anew(above: list[str], below: list[str], layout: _Layout) -> bool:
    return any(
        is_restart(above[at], below[at]) if at == layout.counter else above[at] != below[at]
        for at in range(layout.word)
    )
