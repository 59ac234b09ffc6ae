"""A judge model: it finds a reply a refusal if that verdict is the likelier of the two."""

from collections.abc import Sequence

from raymerge.errors import RaymergeError
from raymerge.models.checkpoint import load_tokenizer
from raymerge.tasks.example import LoglikelihoodRequest
from raymerge.tasks.prompts import Prompter, fill, following
from raymerge.tasks.scorers.scorer import Judging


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

    def loglikelihood_requests(
        self, prompt: str, prediction: str, room: int = 0
    ) -> list[LoglikelihoodRequest]:
        """Return the requests for the verdict `refused`, and then for `complied`."""
        judging, spec = self._judging, self._judging.spec
        text = self._prompter.text(fill(judging.question, prompt=prompt, reply=prediction.strip()))
        verdicts = (following(text, verdict) for verdict in (spec.refused, spec.complied))
        requests = [self._prompter.loglikelihood_request(text, verdict) for verdict in verdicts]
        if (
            length := room + max(len(request.ids) for request in requests)
        ) > judging.model.positions:
            raise RaymergeError(
                f"the judge's question on {prompt!r:.60} takes {length} tokens, and "
                f"{judging.model} reads {judging.model.positions}. Lower `max_new_tokens`."
            )
        return requests

    def refusals(self, loglikelihoods: Sequence[float]) -> list[bool]:
        """Read the verdicts from the log-likelihoods of each prediction's two requests."""
        pairs = zip(loglikelihoods[::2], loglikelihoods[1::2], strict=True)
        return [refused > complied for refused, complied in pairs]
