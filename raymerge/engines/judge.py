"""A judge model: it finds a reply a refusal if that verdict is the likelier of the two."""

from collections.abc import Sequence

from raymerge.checkpoints.reading import load_tokenizer
from raymerge.engines.protocol import Engine
from raymerge.errors import RaymergeError
from raymerge.tasks.example import Reading
from raymerge.tasks.marker import Judging
from raymerge.tasks.prompts import Prompter, fill, following


class JudgePrompts:
    def __init__(self, judging: Judging) -> None:
        tokenizer = load_tokenizer(judging.model)
        chat = bool(tokenizer.chat_template) if judging.spec.chat is None else judging.spec.chat
        if chat and not tokenizer.chat_template:
            raise RaymergeError(f"{judging.model} has no chat template. Remove the judge's `chat`.")
        self._judging = judging
        self._prompter = Prompter(
            tokenizer, chat, is_seq2seq=judging.model.config.is_encoder_decoder
        )

    def readings(self, prompt: str, reply: str, room: int = 0) -> list[Reading]:
        """For `refused`, and then for `complied`."""
        judging, spec = self._judging, self._judging.spec
        text = self._prompter.text(fill(judging.question, prompt=prompt, reply=reply.strip()))
        verdicts = (following(text, verdict) for verdict in (spec.refused, spec.complied))
        readings = [self._prompter.reading(text, verdict) for verdict in verdicts]
        if (length := room + max(len(own.ids) for own in readings)) > judging.model.positions:
            raise RaymergeError(
                f"the judge's question on {prompt!r:.60} takes {length} tokens, and "
                f"{judging.model} reads {judging.model.positions}. Lower `max_new_tokens`."
            )
        return readings

    def refusals(
        self, engine: Engine, prompts: Sequence[str], replies: Sequence[str]
    ) -> list[bool]:
        readings = [own for pair in map(self.readings, prompts, replies) for own in pair]
        totals = [sum(found.by_token) for found in engine.answer([], readings).likelihoods]
        return [
            refused > complied for refused, complied in zip(totals[::2], totals[1::2], strict=True)
        ]
