"""Classification and generation on transformers."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import torch
from transformers import GenerationConfig

from raymerge.evaluation.engines.engine import (
    Answers,
    Batches,
    Decoding,
    Detokenizer,
    Loglikelihood,
)
from raymerge.evaluation.engines.sampling import seeded_sampling
from raymerge.models.checkpoints.checkpoint import Checkpoint, load_tokenizer
from raymerge.models.device import DeviceSettings
from raymerge.models.export.end_tokens import end_tokens
from raymerge.models.layout.layers import Weights
from raymerge.tasks.batches import decoder_start, inputs_for, length_batches, pad, parted
from raymerge.tasks.example import LoglikelihoodRequest, Prediction, Tokens


class _TransformersEngine:
    takes_partial_loads = True

    def __init__(self, settings: DeviceSettings, take_model: Callable[[], Any]) -> None:
        self._device, self._token_budget = settings.device, settings.token_budget
        self._take_model = take_model

    @cached_property
    def _model(self) -> Any:
        return self._take_model()

    def load(self, weights: Weights) -> None:
        for name, tensor in weights:
            self._backbone.get_parameter(name).copy_(tensor)

    def sleep(self) -> None:
        vars(self).pop("_model", None)

    close = sleep

    @property
    def _backbone(self) -> Any:
        return self._model

    # Not inference mode, whose cached tensors a later backward pass on this model would refuse.
    @torch.no_grad()
    def answer(self, batches: Batches, requests: Sequence[LoglikelihoodRequest] = ()) -> Answers:
        answers = []
        for task, rows in batches:
            by_row: dict[int, Prediction] = {}
            for batch in self._batches(task, rows):
                given = self._answer_batch(task, [rows[row] for row in batch])
                by_row.update(zip(batch, given, strict=True))
            answers.append([by_row[row] for row in range(len(rows))])
        return Answers(answers, self._read(requests) if requests else [])

    def _batches(self, task: Decoding, rows: Sequence[Tokens]) -> Iterator[list[int]]:
        return length_batches(rows, self._token_budget)

    def _read(self, requests: Sequence[LoglikelihoodRequest]) -> list[Loglikelihood]:
        raise NotImplementedError

    def _answer_batch(self, task: Decoding, rows: list[Tokens]) -> list[Prediction]:
        raise NotImplementedError


class Classifier(_TransformersEngine):
    """Runs one backbone under a head for each task. Its model is a `LiveModel`."""

    @property
    def _backbone(self) -> Any:
        return self._model.backbone

    def _answer_batch(self, task: Decoding, rows: list[Tokens]) -> list[Prediction]:
        classifier = self._model.with_head(task.head)
        logits = classifier(**inputs_for(classifier, rows, self._device)).logits
        return task.outputs.predictions(logits)


class Generator(_TransformersEngine):
    def __init__(
        self,
        settings: DeviceSettings,
        take_model: Callable[[], Any],
        base: Checkpoint,
        tokenizer: Checkpoint,
    ) -> None:
        super().__init__(settings, take_model)
        self._is_seq2seq = base.config.is_encoder_decoder
        # Decoding reads every weight for one token a row, so it needs wider batches.
        self._token_budget *= 4
        self._cached_tokens = settings.cached_tokens
        self._ends = end_tokens(base, tokenizer, words := load_tokenizer(tokenizer))
        self._detokenizer = Detokenizer(words, self._ends)
        self._pad_id = next(iter(self._ends), 0)

    @cached_property
    def _model(self) -> Any:
        model = self._take_model()
        # The checkpoint's own sampling settings must not reach a score.
        model.generation_config = GenerationConfig(
            do_sample=False, eos_token_id=self._ends or None, pad_token_id=self._pad_id
        )
        if self._is_seq2seq:
            model.generation_config.decoder_start_token_id = decoder_start(model.config)
        return model

    def _batches(self, task: Decoding, rows: Sequence[Tokens]) -> Iterator[list[int]]:
        return length_batches(rows, self._token_budget, task.max_new_tokens, self._cached_tokens)

    def _read(self, requests: Sequence[LoglikelihoodRequest]) -> list[Loglikelihood]:
        rows = [{"input_ids": request.ids} for request in requests]
        read = "decoder_input_ids" if self._is_seq2seq else "input_ids"
        if self._is_seq2seq:
            rows = [parted(*request, self._model.config) for request in requests]
        # Requests that differ only in their last token, as a judge's do, take one pass.
        alike = defaultdict(list)
        for at, request in enumerate(requests):
            alike[request.scored, *request.ids[:-1]].append(at)
        groups, found = list(alike.values()), dict[int, Loglikelihood]()
        firsts = [rows[group[0]] for group in groups]
        # A quarter of decoding's budget, since each token has a logit for the whole vocabulary.
        for batch in length_batches(firsts, self._token_budget // 4):
            scored = [requests[groups[at][0]].scored for at in batch]
            logits = self._scored_logits([firsts[at] for at in batch], scored, read)
            for at, own in zip(batch, logits.split(scored), strict=True):
                for row in groups[at]:
                    ids = rows[row][read]
                    found[row] = _likelihood(own, ids[len(ids) - len(own) :])
            # Or they would stay while the next batch's are made.
            del logits, own
        return [found[row] for row in range(len(rows))]

    def _scored_logits(self, rows: list[Tokens], scored: list[int], read: str) -> torch.Tensor:
        """Return the logits that predict each row's last `scored` tokens, and make no others."""
        inputs = pad(rows, self._pad_id, self._device)
        predicts = torch.zeros_like(inputs[read], dtype=torch.bool)
        for at, (row, count) in enumerate(zip(rows, scored, strict=True)):
            predicts[at, len(row[read]) - count - 1 : len(row[read]) - 1] = True
        head = self._model.get_output_embeddings()
        with head.register_forward_pre_hook(lambda _, given: given[0][predicts][None]):
            logits: torch.Tensor = self._model(**inputs, use_cache=False).logits
        # A few models multiply by their head's weight, and never call it.
        return logits[predicts] if logits.shape[:2] == predicts.shape else logits[0]

    def _answer_batch(self, task: Decoding, rows: list[Tokens]) -> list[Prediction]:
        inputs = pad(rows, self._pad_id, self._device, "right" if self._is_seq2seq else "left")
        width = 1 if self._is_seq2seq else inputs["input_ids"].shape[1]

        def replies(sequences: torch.Tensor) -> list[Prediction]:
            rows_so_far = enumerate(sequences[:, width:].tolist())
            return [stopped.get(at) or self._detokenizer.written(new) for at, new in rows_so_far]

        def reached_stop(sequences: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
            # Kept as they are now, since the padding that follows would pass for an end token.
            for at, reply in enumerate(replies(sequences)):
                if any(stop in str(reply.answer) for stop in task.stop):
                    stopped[at] = reply
            return torch.tensor([at in stopped for at in range(len(rows))], device=sequences.device)

        stopped: dict[int, Prediction] = {}
        generated = self._model.generate(
            **inputs,
            max_new_tokens=task.max_new_tokens,
            stopping_criteria=[reached_stop] if task.stop else None,
            logits_processor=seeded_sampling(task.sampling, rows) if task.sampling else None,
            use_cache=True,
        )
        return replies(generated)


def _likelihood(logits: torch.Tensor, ids: Sequence[int]) -> Loglikelihood:
    chosen = torch.tensor(ids, dtype=torch.long).to(logits.device)[:, None]
    by_token = logits.log_softmax(dim=-1, dtype=torch.float32).gather(1, chosen)[:, 0]
    is_top = logits.gather(1, chosen)[:, 0] >= logits.amax(dim=-1)
    return Loglikelihood(by_token.tolist(), bool(is_top.all()))
