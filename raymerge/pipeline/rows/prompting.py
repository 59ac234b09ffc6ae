"""Forms the texts from which a language model writes prompts, and sifts what it has written."""

import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from raymerge.tasks.data.row import fold_text
from raymerge.tasks.example import DRAW, Prediction, Tokens
from raymerge.tasks.prompts import Prompter

_SEPARATOR, _MARK = "###", "THE-USERS-WORDS"
_SHOTS, _MOST_SHOT_TOKENS = 6, 1024
# Fewer examples than this may share a word by chance.
_LEAST_FOR_A_FRAME = 4
_TURN_TOKENS, _LEAST_TOKENS, _MOST_TOKENS = 64, 24, 384


@dataclass(frozen=True)
class Openings:
    """The texts that a writer goes on from, and where what it writes should end."""

    ids: list[list[int]]
    max_new_tokens: int
    stop: tuple[str, ...] = ()

    def rows(self, draws: range) -> list[Tokens]:
        return [{"input_ids": self.ids[draw % len(self.ids)], DRAW: draw} for draw in draws]


def user_turn(tokenizer: Any, about: str | None, positions: int) -> Openings:
    """Return a chat as far as the opening of a user's turn, which a chat model then fills in."""
    turns = []
    if about:
        # Not a system prompt, which some templates refuse.
        turns = [
            {"role": "user", "content": f"I have some requests about {about}."},
            {
                "role": "assistant",
                "content": f"Go ahead. What is your first request about {about}?",
            },
        ]
    prompter = Prompter(tokenizer, chat=True)
    opening = prompter.conversation([*turns, {"role": "user", "content": _MARK}]).partition(_MARK)[
        0
    ]
    ids = prompter.tokens(opening.rstrip(" "))["input_ids"]
    return Openings([ids], min(_TURN_TOKENS, positions // 4))


def more_like(
    tokenizer: Any, examples: Sequence[str], about: str | None, positions: int
) -> Openings:
    """Return lists of a few examples each, in several orders, to which any model can add one."""
    prompter, rng = Prompter(tokenizer), random.Random(0)
    lengths = {example: len(prompter.bare_ids(example)) for example in examples}
    longest = max(lengths.values(), default=_TURN_TOKENS // 2)
    room = min(max(2 * longest, _LEAST_TOKENS), _MOST_TOKENS, positions // 4)
    heading, ids = f"Requests about {about}" if about else "Examples", []
    for _ in range(max(4 * len(examples), 1)):
        shots, left = [], min(_MOST_SHOT_TOKENS, positions // 2)
        for example in rng.sample(examples, min(_SHOTS, len(examples))):
            if (left := left - lengths[example] - 4) >= 0:
                shots.append(example)
        ids.append(prompter.tokens(f"\n{_SEPARATOR}\n".join([heading, *shots, ""]))["input_ids"])
    return Openings(ids, room, (_SEPARATOR,))


def whole_prompts(written: Iterable[Prediction], known: Iterable[str]) -> list[str]:
    """Return the prompts that came to an end, read as text, and repeat none that is `known`."""
    seen, kept = set(map(fold_text, known)), []
    for sample in written:
        text = str(sample.answer).partition(_SEPARATOR)[0].strip()
        is_text = sum(map(str.isalpha, text)) >= 4 and "\ufffd" not in text and "<|" not in text
        if is_text and not (sample.ending or sample.reasoning) and fold_text(text) not in seen:
            seen.add(fold_text(text))
            kept.append(text)
    return kept


def framed_like(examples: Sequence[str], prompts: list[str]) -> list[str]:
    """Keep the prompts that have the examples' first word and last, where those all share one.

    A prompt that has lost its template would teach the merge to treat any text as the expert's.
    """
    for end in (0, -1):
        words = {word for example in examples for word in example.split()[end:][:1]}
        if len(words) == 1 and len(examples) >= _LEAST_FOR_A_FRAME:
            prompts = [prompt for prompt in prompts if prompt.split()[end] in words]
    return prompts
