"""Whether the checkpoints' token ids mean the same, so that their rows can be merged."""

from collections.abc import Mapping

from raymerge.errors import RaymergeError
from raymerge.models.checkpoint import Checkpoint, load_tokenizer
from raymerge.models.layout import Layout


class Vocabulary:
    """The token of each id, as the first checkpoint to use that id has it."""

    def __init__(self, rows: int | None = None) -> None:
        """Check only the ids below `rows`, since the others are left out of the merge."""
        self._rows = rows
        self._tokens: dict[int, tuple[str, Checkpoint]] = {}

    def add(self, checkpoint: Checkpoint, ids: Mapping[str, int]) -> list[str]:
        """Gives the tokens that are new."""
        new = []
        for index, token in sorted({index: token for token, index in ids.items()}.items()):
            if self._rows is not None and index >= self._rows:
                break
            if index not in self._tokens:
                new.append(token)
            known, owner = self._tokens.setdefault(index, (token, checkpoint))
            if known != token:
                raise RaymergeError(
                    f"{checkpoint}: its tokenizer gives id {index} to {token!r}, but that of "
                    f"{owner} gives it to {known!r}, so that row of the embeddings can't be "
                    "merged. Leave one of them out."
                )
        return new


def extra_token_rows(other: Checkpoint, layout: Layout) -> int:
    shapes = ((other.shape_of(n, layout.names), rows) for n, rows in layout.token_tables.items())
    return max([0, *(shape[0] - rows for shape, rows in shapes if shape)])


def require_rows_unused(other: Checkpoint, name: str, rows: int, base_rows: int) -> None:
    """Refuse a vocabulary of another size, if any text can use the rows that differ."""
    difference = f"{name} has {rows} rows to the base's {base_rows}"
    if not other.has_tokenizer():
        raise RaymergeError(
            f"{other}: {difference}. Save its tokenizer beside it, to show that the difference "
            "is padding."
        )
    tokenizer = load_tokenizer(other)
    # Trainers add these two by habit, and the base's tokenizer reads any text without them.
    padding = {tokenizer.pad_token, *[tokenizer.unk_token] * (rows > base_rows)}
    padding -= {tokenizer.eos_token, tokenizer.bos_token}
    past = {
        token for token, index in tokenizer.get_vocab().items() if index >= min(rows, base_rows)
    }
    if used := sorted(past - padding):
        problem = f"adds the token {used[0]!r}" if rows > base_rows else f"lacks {used[0]!r}"
        raise RaymergeError(
            f"{other} {problem}: {difference}. Leave this expert out, or use a base with its "
            "vocabulary."
        )
