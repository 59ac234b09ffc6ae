"""The sentences of a CoNLL file: a word and its tag on each line, and a blank line between."""

from itertools import groupby
from pathlib import Path

from raymerge.errors import RaymergeError
from raymerge.storage.text import text_lines
from raymerge.tasks.data.tables import Records

CONLL_SUFFIXES = (".conll", ".bio", ".iob", ".iob2")


def conll_records(path: Path, words: str = "tokens", tags: str = "tags") -> Records:
    """Read the word from the first column, and the tag from the last."""
    numbered = enumerate(text_lines(path), start=1)
    for is_blank, group in groupby(numbered, lambda pair: not pair[1].strip()):
        lines = [
            (number, [x.strip() for x in line.strip().split("\t" if "\t" in line else None)])
            for number, line in group
            if not is_blank and not line.startswith("-DOCSTART-") and not _is_comment(line)
        ]
        if not lines:
            continue
        width = len(lines[0][1])
        for number, cells in lines:
            if len(cells) != width:
                raise RaymergeError(
                    f"{path}:{number}: {len(cells)} columns, where the sentence began with "
                    f"{width}. Write a word and its tag on each line."
                )
        record = {words: [cells[0] for _, cells in lines]}
        record |= {tags: [cells[-1] for _, cells in lines]} if width > 1 else {}
        yield f"{path}:{lines[0][0]}", record


def _is_comment(line: str) -> bool:
    # A word may be # itself.
    return line.startswith("# ") and ("=" in line or line.startswith("# id "))
