"""From a row's text to the tokens that a generator is given."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date
from typing import Any

from jinja2 import TemplateError

from raymerge.errors import RaymergeError
from raymerge.tasks.example import LoglikelihoodRequest, Tokens

BETWEEN_SHOTS = "\n\n"
# Some templates would print today's date, and no run could resume tomorrow.
_FIXED_DATE = {"date_string": "26 Jul 2024", "strftime_now": date(2024, 7, 26).strftime}


@dataclass(frozen=True)
class Prompter:
    """The one place where a task's prompts are formed, for calibration and scoring alike."""

    tokenizer: Any
    chat: bool = False
    system: str | None = None
    template: str | None = None
    #: Prompts and their answers.
    shots: Sequence[tuple[str, str]] = ()
    #: Whether the answer goes to a decoder of its own, and so doesn't follow the prompt.
    is_seq2seq: bool = False
    #: Variables of the chat template, such as `enable_thinking`.
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)

    @property
    def is_plain(self) -> bool:
        return not (self.chat or self.system or self.template or self.shots)

    def text(self, prompt: str) -> str:
        def filled(prompt: str) -> str:
            return fill(self.template or "{prompt}", prompt=prompt)

        if not self.chat:
            solved = [joined(filled(shown), answer) for shown, answer in self.shots]
            return BETWEEN_SHOTS.join(filter(None, [self.system, *solved, filled(prompt)]))
        own: list[dict[str, Any]] = [{"role": "user", "content": prompt}]
        own, tools = getattr(prompt, "messages", own), getattr(prompt, "tools", None)
        turns = [{"role": "system", "content": self.system}] if self.system else []
        if own[0]["role"] == "system":
            turns, own = own[:1], own[1:]
        for shown, answer in self.shots:
            turns += [{"role": "user", "content": filled(shown)}]
            turns += [{"role": "assistant", "content": answer}]
        last = max(at for at, turn in enumerate(own) if turn["role"] == "user")
        turns += [*own[:last], own[last] | {"content": filled(own[last]["content"])}]
        return self.conversation([*turns, *own[last + 1 :]], tools=tools)

    def conversation(
        self,
        messages: Sequence[Mapping[str, Any]],
        add_generation_prompt: bool = True,
        tools: list[Any] | None = None,
    ) -> str:
        if tools and "tools" not in self.tokenizer.get_chat_template(tools=tools):
            raise RaymergeError(
                "the chat template has no place for `tools`. Name a checkpoint whose template has "
                "as the job's `tokenizer`, or describe them in a system message."
            )
        try:
            text: str = self.tokenizer.apply_chat_template(
                list(messages),
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=not add_generation_prompt,
                tools=tools,
                **_FIXED_DATE | dict(self.template_kwargs),
            )
        except TemplateError as error:
            raise RaymergeError(
                f"the chat template refused the conversation ({error}). If it takes no system "
                "prompt, move that text into `template`."
            ) from None
        return text

    def tokens(self, text: str) -> Tokens:
        # A chat template writes its own special tokens.
        encoded = self.tokenizer(text, add_special_tokens=not self.chat, verbose=False)
        return {"input_ids": encoded["input_ids"]}

    def loglikelihood_request(self, context: str, continuation: str) -> LoglikelihoodRequest:
        """Tokenize a context and a continuation, which takes any white space between them."""
        if self.is_seq2seq:
            ids = self.bare_ids(continuation.strip())
            return LoglikelihoodRequest(self.tokens(context)["input_ids"] + ids, len(ids))
        if not context.strip():
            ids = self.bare_ids(context + continuation)
            return LoglikelihoodRequest([self.opening_token, *ids], len(ids))
        before = self.tokens(context.rstrip())["input_ids"]
        added = self.tokens(context + continuation)["input_ids"][len(before) :]
        # The whole of it may have merged into the context's last token.
        added = added or self.bare_ids(continuation)
        return LoglikelihoodRequest(before + added, len(added))

    def bare_ids(self, text: str) -> list[int]:
        ids: list[int] = self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        return ids

    @property
    def opening_token(self) -> int:
        """Return the token from which a text's first token is predicted."""
        named = (self.tokenizer.bos_token_id, self.tokenizer.eos_token_id, 0)
        return next(token for token in named if token is not None)


def fill(template: str, **values: str) -> str:
    """Fill a template in one pass, so that any other braces stay text."""
    return re.sub(r"\{(\w+)\}", lambda found: values.get(found[1], found[0]), template)


def following(prompt: str, answer: str) -> str:
    """Return an answer as it follows a prompt: after a space, unless white space parts them."""
    is_parted = not answer or prompt[-1:].isspace() or answer[0].isspace()
    return answer if is_parted else " " + answer


def joined(prompt: str, answer: str | None) -> str:
    return prompt + following(prompt, answer or "")


def with_answer(
    tokenizer: Any, prompt: list[int], answer: str, longest: int, is_seq2seq: bool = False
) -> LoglikelihoodRequest:
    """Return the prompt's own tokens and then the answer's, cut to `longest`."""
    text = answer if is_seq2seq else following(tokenizer.decode(prompt[-1:]), answer)
    added = Prompter(tokenizer).bare_ids(text)
    ids = (prompt + added)[: max(longest, len(prompt))]
    return LoglikelihoodRequest(ids, len(ids) - len(prompt))
