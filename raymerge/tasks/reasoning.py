"""Telling a reasoning model's thoughts from its answer, and a loop from a long reply."""

import re
from collections.abc import Sequence
from typing import Any

from raymerge.tasks.example import Limits

#: What opens the reasoning and what closes it: in most models, Mistral's, Gemma's and gpt-oss's.
MARKERS = (
    ("<think>", "</think>"),
    ("[THINK]", "[/THINK]"),
    ("<|channel>thought", "<channel|>"),
    ("<|channel|>analysis<|message|>", "<|channel|>final<|message|>"),
)
# What the templates put around the opening, the reasoning, the closing and the answer.
_REPLY_FORMS = {
    "<think>": "{}\n{}\n{}\n\n{}",
    "<|channel>thought": "{}\n{}\n{}{}",
    "<|channel|>analysis<|message|>": "{}{}<|end|><|start|>assistant{}{}",
}
#: The header with which gpt-oss addresses a tool. It ends the reasoning, with no final channel.
HARMONY_CALL = re.compile(
    r"(?:<\|channel\|>\w+\s*|(?=to=[\w.-]+\s*<\|channel\|>))"
    r"to=(?:functions\.)?(?P<name>[\w.-]+)(?:[\w ]|<\|(?:channel|constrain)\|>){0,40}<\|message\|>"
)
# Models name the control tokens of a tool call alike, apart from Gemma's quotes.
_CALL_TOKEN = re.compile(r'tool|call|function|arg[s_]|param|invoke|dsml|<\|"\|>|<escape>', re.I)
#: A model with no such tokens may still have learnt to write them as text.
USUAL_LIMITS = Limits(answer=4096, reasoning=4096)
_REASONING_TOKENS = 32_768
_MIN_REPEATS, _MIN_LOOP_TOKENS = 3, 32


def split_reasoning(text: str) -> tuple[str, str]:
    """Return a reply's reasoning, with its markers, and the answer after it."""
    if call := HARMONY_CALL.search(text):
        return text[: call.start()], text[call.start() :]
    for opening, closing in MARKERS:
        if closing in text:
            answer = text.rpartition(closing)[2].lstrip()
            return text[: len(text) - len(answer)], answer
        if text.lstrip().startswith(opening):
            return text, ""
    return "", text


def left_open(prompt: str) -> str:
    """Return the marker with which a prompt ends, as some chat templates have it."""
    return next((opening for opening, _ in MARKERS if prompt.rstrip().endswith(opening)), "")


def asks_for_reasoning(tokenizer: Any, prompt: str) -> bool:
    """Whether the chat template knows of reasoning, and hasn't closed it in this prompt."""
    template, end = str(tokenizer.chat_template or ""), prompt.rstrip()
    return any(closing in template and not end.endswith(closing) for _, closing in MARKERS)


def with_reasoning(tokenizer: Any, reasoning: str, answer: str) -> str:
    """Return a reply that has this reasoning between the markers of the chat template."""
    opening, closing = next(pair for pair in MARKERS if pair[1] in str(tokenizer.chat_template))
    return _REPLY_FORMS.get(opening, "{}{}{}{}").format(opening, reasoning.strip(), closing, answer)


def is_marker(token: str) -> bool:
    """Whether a special token marks reasoning or a part of a tool call, and so stays in a reply."""
    return _marks_reasoning(token) or bool(_CALL_TOKEN.search(token))


def _marks_reasoning(token: str) -> bool:
    return any(token in marker for pair in MARKERS for marker in pair)


def limits_for(tokenizer: Any) -> Limits:
    has_tokens = any(_marks_reasoning(x) and len(x) > 3 for x in tokenizer.get_added_vocab())
    return USUAL_LIMITS._replace(reasoning=_REASONING_TOKENS) if has_tokens else USUAL_LIMITS


def is_looping(ids: Sequence[int]) -> bool:
    """Whether these tokens end in a run that repeats itself."""
    return _loop_period(ids) > 0


def until_repeated(text: str) -> str:
    """Cut a text that ends in a loop after the loop's second turn."""
    period, end = _loop_period(text), len(text)
    while period and end > period and text[end - 1] == text[end - 1 - period]:
        end -= 1
    return text[: end + period]


def _loop_period(ids: Sequence[object]) -> int:
    """Return the length of the run that a sequence repeats at its end, or 0 if there is none."""
    for period in range(1, len(ids) // _MIN_REPEATS + 1):
        span = max(_MIN_REPEATS * period, _MIN_LOOP_TOKENS)
        if span <= len(ids) and all(
            ids[-at] == ids[-at - period] for at in range(1, span - period + 1)
        ):
            return period
    return 0
