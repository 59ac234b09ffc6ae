"""Classification and greedy generation on transformers."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from transformers import GenerationConfig

from raymerge.checkpoints.end_tokens import end_tokens
from raymerge.checkpoints.heads import attach_head
from raymerge.checkpoints.layout import Layout
from raymerge.checkpoints.reading import Checkpoint, load_tokenizer
from raymerge.engines.protocol import Answers, EngineSettings, Likelihood, Questions, decode
from raymerge.tasks.batches import decoder_start, inputs_for, length_batches, pad, parted
from raymerge.tasks.example import Reading, Reply, Tokens
from raymerge.tasks.task import Task


class _LiveModel:
    takes_partial_loads = True

    def __init__(self, settings: EngineSettings, model: Any) -> None:
        self._device, self._token_budget = settings.device, settings.token_budget
        self._model = model.to(self._device)

    def load(self, weights: Iterable[tuple[str, torch.Tensor]]) -> None:
        for name, tensor in weights:
            self._model.get_parameter(name).copy_(tensor)

    @torch.inference_mode()
    def answer(self, questions: Questions, readings: Sequence[Reading] = ()) -> Answers:
        answers = []
        for task, rows in questions:
            by_row: dict[int, Reply] = {}
            for batch in length_batches(rows, self._token_budget):
                given = self._answer_batch(task, [rows[row] for row in batch])
                by_row.update(zip(batch, given, strict=True))
            answers.append([by_row[row] for row in range(len(rows))])
        return Answers(answers, self._read(readings) if readings else [])

    def _read(self, readings: Sequence[Reading]) -> list[Likelihood]:
        raise NotImplementedError

    def _answer_batch(self, task: Task, rows: list[Tokens]) -> list[Reply]:
        raise NotImplementedError


class Classifier(_LiveModel):
    """One backbone under a head for each task."""

    def __init__(
        self, settings: EngineSettings, base: Checkpoint, layout: Layout, tasks: Sequence[Task]
    ) -> None:
        super().__init__(settings, layout.load(base, settings.dtype))
        self._classifiers = {
            task.name: attach_head(self._model, task.head, layout) for task in tasks if task.head
        }

    def _answer_batch(self, task: Task, rows: list[Tokens]) -> list[Reply]:
        classifier = self._classifiers[task.name]
        logits = classifier(**inputs_for(classifier, rows, self._device)).logits
        if task.spec.kind == "text-regression":
            return list(map(Reply, logits[:, 0].tolist()))
        # argmax would read NaN as the first class, and give a broken model that class's share.
        classes = torch.where(logits.isnan().any(dim=-1), -1, logits.argmax(dim=-1))
        log_probabilities = logits.double().log_softmax(dim=-1).round(decimals=4)
        return list(map(Reply, classes.tolist(), log_probabilities.tolist()))


class Generator(_LiveModel):
    def __init__(
        self, settings: EngineSettings, model: Any, base: Checkpoint, tokenizer: Checkpoint
    ) -> None:
        super().__init__(settings, model)
        self._is_seq2seq = model.config.is_encoder_decoder
        # Decoding reads every weight for one token a row, so it needs wider batches.
        self._token_budget *= 4
        self._tokenizer: Any = load_tokenizer(tokenizer)
        self._ends = end_tokens(base, tokenizer, self._tokenizer)
        self._pad_id = next(iter(self._ends), 0)
        # The checkpoint's own sampling settings must not reach a score.
        self._model.generation_config = GenerationConfig(
            do_sample=False, eos_token_id=self._ends or None, pad_token_id=self._pad_id
        )
        if self._is_seq2seq:
            self._model.generation_config.decoder_start_token_id = decoder_start(model.config)

    def _read(self, readings: Sequence[Reading]) -> list[Likelihood]:
        rows = [{"input_ids": reading.ids} for reading in readings]
        read = "decoder_input_ids" if self._is_seq2seq else "input_ids"
        if self._is_seq2seq:
            rows = [parted(*reading, self._model.config) for reading in readings]
        found: dict[int, Likelihood] = {}
        # A quarter of decoding's budget, since each token has a logit for the whole vocabulary.
        for batch in length_batches(rows, self._token_budget // 4):
            inputs = pad([rows[row] for row in batch], self._pad_id, self._device)
            logits = self._model(**inputs, use_cache=False).logits
            for row, own, ids in zip(batch, logits, inputs[read], strict=True):
                end = len(rows[row][read])
                start = end - readings[row].scored
                predicted = own[start - 1 : end - 1].float().log_softmax(dim=-1)
                by_token = predicted.gather(1, ids[start:end, None])[:, 0].tolist()
                found[row] = Likelihood(by_token, predicted.argmax(dim=-1).equal(ids[start:end]))
        return [found[row] for row in range(len(rows))]

    def _answer_batch(self, task: Task, rows: list[Tokens]) -> list[Reply]:
        inputs = pad(rows, self._pad_id, self._device, "right" if self._is_seq2seq else "left")
        width = 1 if self._is_seq2seq else inputs["input_ids"].shape[1]

        def texts(sequences: torch.Tensor) -> list[str]:
            return [
                decode(self._tokenizer, new, self._ends) for new in sequences[:, width:].tolist()
            ]

        def reached_stop(sequences: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
            reached = [any(stop in text for stop in task.stop) for text in texts(sequences)]
            return torch.tensor(reached, device=sequences.device)

        generated = self._model.generate(
            **inputs,
            max_new_tokens=task.spec.max_new_tokens,
            stopping_criteria=[reached_stop] if task.stop else None,
            use_cache=True,
        )
        return list(map(Reply, texts(generated)))
