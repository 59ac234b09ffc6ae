"""From a row's text to the tokens that a generator is given."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from jinja2 import TemplateError

from raymerge.errors import RaymergeError
from raymerge.tasks.example import LoglikelihoodRequest, Tokens

BETWEEN_SHOTS = "\n\n"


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

    @property
    def is_plain(self) -> bool:
        return not (self.chat or self.system or self.template or self.shots)

    def text(self, prompt: str) -> str:
        def filled(prompt: str) -> str:
            return fill(self.template or "{prompt}", prompt=prompt)

        if not self.chat:
            solved = [joined(filled(shown), answer) for shown, answer in self.shots]
            return BETWEEN_SHOTS.join(filter(None, [self.system, *solved, filled(prompt)]))
        turns = [("system", self.system)] if self.system else []
        for shown, answer in self.shots:
            turns += [("user", filled(shown)), ("assistant", answer)]
        turns.append(("user", filled(prompt)))
        return self.conversation([{"role": role, "content": text} for role, text in turns])

    def conversation(
        self, messages: Sequence[Mapping[str, str]], add_generation_prompt: bool = True
    ) -> str:
        try:
            text: str = self.tokenizer.apply_chat_template(
                list(messages),
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=not add_generation_prompt,
                # Llama's templates would print today's date, and no run could resume tomorrow.
                date_string="26 Jul 2024",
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
