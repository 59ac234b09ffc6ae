"""The union of the checkpoints' vocabularies, and which row of each stands for which token."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from raymerge.errors import RaymergeError
from raymerge.models.checkpoints.checkpoint import Checkpoint, load_tokenizer
from raymerge.models.checkpoints.edits import Edits
from raymerge.models.export.end_tokens import named_end_tokens
from raymerge.models.layout.layers import Layout

_TOKEN_KEYS = ("content", "single_word", "lstrip", "rstrip", "normalized", "special")


class Vocabulary:
    """One checkpoint's tokens."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint, self.tokenizer = checkpoint, load_tokenizer(checkpoint)
        self.ids: dict[str, int] = self.tokenizer.get_vocab()
        self.added: Mapping[int, Any] = self.tokenizer.added_tokens_decoder

    @cached_property
    def tokens(self) -> dict[int, str]:
        return {index: token for token, index in self.ids.items()}

    @property
    def padding(self) -> set[str]:
        """The padding and unknown tokens, which trainers often add and no text needs."""
        own = self.tokenizer
        return {own.pad_token, own.unk_token} - {own.eos_token, own.bos_token}

    def renamings(self, base: "Vocabulary") -> dict[int, str]:
        """Return the base's added tokens that are renamed here. Refuse any other clash of ids."""
        shared = sorted(self.tokens.keys() & base.tokens.keys())
        renamed = {at: self.tokens[at] for at in shared if self.tokens[at] != base.tokens[at]}
        for index, token in renamed.items():
            if index not in self.added or index not in base.added or token in base.ids:
                raise RaymergeError(
                    f"{self.checkpoint}: its tokenizer gives id {index} to {token!r}, but that of "
                    f"{base.checkpoint} gives it to {base.tokens[index]!r}, so that row of the "
                    "embeddings can't be merged. Leave one of them out."
                )
        return renamed


class Union:
    """The chosen tokenizer's tokens, followed by those that only other experts have."""

    def __init__(self, base: Checkpoint, chosen: Checkpoint, layout: Layout) -> None:
        self._layout, self._rows, self._chosen = (
            layout,
            table_rows(base, layout),
            Vocabulary(chosen),
        )
        is_other = base.has_tokenizer() and base != chosen
        self._base = Vocabulary(base) if is_other else self._chosen
        self._chosen.renamings(self._base)
        # Where the base has no tokenizer, any of its rows may be in use.
        self._old = {index for index in self._base.tokens if index < self._rows}
        # A base that lists tokens with no rows is exported as it is.
        self._settled = set(self._chosen.tokens) if chosen == base else self._old
        self._listed = set(self._base.tokens) if base.has_tokenizer() else set()
        self._ids = {token: at for token, at in self._chosen.ids.items() if at not in self._old}
        self._next_id = len(self._chosen.tokenizer)
        self._own_ids: dict[Checkpoint, dict[int, int]] = {base: {}}
        self._added: list[dict[str, Any]] = []
        self._ends: set[int] = set()

    def add(self, expert: Checkpoint) -> list[str]:
        """Add an expert's tokens and end tokens to the union, and return any notices."""
        own = self._own_ids.setdefault(expert, {})
        ends = named_end_tokens(expert) if self._layout.generates else set()
        if not expert.has_tokenizer():
            self._ends |= ends & self._old
            return []
        theirs, rows = Vocabulary(expert), table_rows(expert, self._layout)
        notices: list[str] = []
        for index, token in theirs.renamings(self._base).items():
            if (kept := self._chosen.tokens.get(index)) != token and not notices:
                notices.append(
                    f"{expert} spells {kept!r} as {token!r}. The merged model has the first, "
                    "unless the job names that checkpoint as its `tokenizer`."
                )
        for index in sorted(theirs.tokens.keys() - self._settled):
            token = theirs.tokens[index]
            if index < rows and (token in self._ids or token not in theirs.padding):
                own[self._id_of(theirs, index)] = index
        merged = {index: at for at, index in own.items()}
        if self._layout.generates:
            ends = ends | {theirs.tokenizer.eos_token_id}
            self._ends |= (ends & self._old) | {merged[end] for end in ends & merged.keys()}
        return notices

    def edits(self) -> Edits:
        control = tuple(sorted(self._chosen.added.keys() & self._old)) * self._layout.generates
        edits = Edits({}, tuple(self._added), tuple(sorted(self._ends)), self._own_ids, control)
        rows = max([self._rows, *(index + 1 for index in edits.new_ids)])
        lacking = self._chosen.tokens.keys() - self._listed - set(edits.new_ids)
        if any(index >= rows for index in lacking):
            raise RaymergeError(
                f"the tokenizer of {self._chosen.checkpoint} has a token that no merged checkpoint "
                "has a row for. Name another checkpoint as `tokenizer`."
            )
        return replace(edits, settings={"vocab_size": rows} if rows > self._rows else {})

    def _id_of(self, theirs: Vocabulary, index: int) -> int:
        if (token := theirs.tokens[index]) not in self._ids:
            if index not in theirs.added or token in self._chosen.ids or self._next_id in self._old:
                raise RaymergeError(
                    f"{theirs.checkpoint} has {token!r} in a vocabulary of its own, which can't be "
                    "added to another. Name that checkpoint as the job's `tokenizer`."
                )
            self._added.append({key: getattr(theirs.added[index], key) for key in _TOKEN_KEYS})
            self._ids[token], self._next_id = self._next_id, self._next_id + 1
        return self._ids[token]


def table_rows(checkpoint: Checkpoint, layout: Layout) -> int:
    shapes = (checkpoint.shape_of(name, layout.names) for name in layout.token_tables)
    return min((shape[0] for shape in shapes if shape), default=0)
