"""A judge model: its verdict on a reply is the mean of its possible ones, by their likelihoods."""

from collections.abc import Sequence

import torch

from raymerge.errors import RaymergeError
from raymerge.models.checkpoints.checkpoint import load_tokenizer
from raymerge.tasks.example import LoglikelihoodRequest
from raymerge.tasks.prompts import Prompter, fill, following
from raymerge.tasks.scorers.scorer import JudgeError, Judging

_KEPT_AT_EACH_END = 0.45


class JudgePrompts:
    def __init__(self, judging: Judging) -> None:
        tokenizer = load_tokenizer(judging.model)
        chat = bool(tokenizer.chat_template) if judging.spec.chat is None else judging.spec.chat
        if chat and not tokenizer.chat_template:
            raise RaymergeError(f"{judging.model} has no chat template. Remove the judge's `chat`.")
        self._judging = judging
        is_seq2seq, at_once = judging.model.config.is_encoder_decoder, {"enable_thinking": False}
        self._prompter = Prompter(tokenizer, chat, is_seq2seq=is_seq2seq, template_kwargs=at_once)

    def require_room(self, prompt: str, room: int) -> None:
        model = self._judging.model
        if (length := room + _longest(self._requests(prompt, ""))) > model.positions:
            raise RaymergeError(
                f"the judge's question on {prompt!r:.60} takes {length} tokens, and "
                f"{model} reads {model.positions}. Lower `max_new_tokens`."
            )

    def loglikelihood_requests(self, prompt: str, reply: str) -> list[LoglikelihoodRequest]:
        """Return a request for each verdict. A reply that is too long loses its middle."""
        while _longest(requests := self._requests(prompt, reply)) > self._judging.model.positions:
            kept = int(_KEPT_AT_EACH_END * len(reply))
            reply = reply[:kept] + reply[len(reply) - kept :]
        return requests

    def verdicts(self, loglikelihoods: Sequence[float]) -> list[float]:
        """Read each reply's verdict from the log-likelihoods of its requests."""
        count = len(self._judging.verdicts)
        chances = torch.tensor(loglikelihoods, dtype=torch.float64).view(-1, count).softmax(dim=1)
        if chances.isnan().any():
            raise JudgeError(
                f"{self._judging.model}: its outputs are NaN. Set `precision: float32`."
            )
        verdicts: list[float] = (chances @ torch.linspace(1, 0, count).double()).tolist()
        return verdicts

    def _requests(self, prompt: str, reply: str) -> list[LoglikelihoodRequest]:
        judging = self._judging
        text = self._prompter.text(fill(judging.question, prompt=prompt, reply=reply.strip()))
        verdicts = (following(text, verdict) for verdict in judging.verdicts)
        return [self._prompter.loglikelihood_request(text, verdict) for verdict in verdicts]


def _longest(requests: Sequence[LoglikelihoodRequest]) -> int:
    return max(len(request.ids) for request in requests)
