"""A generator's rows, from a file or from lm-eval: formatted, tokenized, and checked for length."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self, TypeVar

from raymerge.config.tasks import SPLITS, Split, TaskSpec
from raymerge.config.values import DataSource
from raymerge.errors import RaymergeError
from raymerge.models.checkpoints.checkpoint import Checkpoint
from raymerge.storage.remote.bucket import StoragePath
from raymerge.tasks.batches import parted, token_count
from raymerge.tasks.data.conversations import CALLS_TOOLS, REASONING
from raymerge.tasks.data.row import Row
from raymerge.tasks.data.separation import Separation, Use
from raymerge.tasks.data.splitting import sample
from raymerge.tasks.example import Example, Limits, Prediction, Tokens
from raymerge.tasks.kinds import kind_of
from raymerge.tasks.own_templates import OwnTemplate
from raymerge.tasks.prompts import Prompter, joined
from raymerge.tasks.reasoning import (
    asks_for_reasoning,
    left_open,
    limits_for,
    split_reasoning,
    with_reasoning,
)
from raymerge.tasks.scorers import make_scorer
from raymerge.tasks.scorers.lm_eval import LmEvalScorer
from raymerge.tasks.scorers.lm_eval_rows import LmEvalRows
from raymerge.tasks.scorers.scorer import Scorer

# Enough to meet most kinds of row in a task whose scoring may be slow.
_ROWS_TRIED = 64
_Item = TypeVar("_Item")
Templates = Mapping[Checkpoint, OwnTemplate]


@dataclass
class GenerationRows:
    """Of one task."""

    spec: TaskSpec
    tokenizer: Any
    context: int
    separation: Separation
    judge: Checkpoint | None = None
    #: The model's config, if it is a sequence-to-sequence one.
    seq2seq: Any = None
    store: StoragePath | None = None
    scorer: Scorer = field(init=False)

    def __post_init__(self) -> None:
        spec, self._lm_eval, self.notices = self.spec, None, self.separation.notices
        self.scorer = (
            LmEvalScorer(spec.lm_eval)
            if spec.lm_eval
            else make_scorer(spec.scorer, self.judge, self.store, self.tokenizer)
        )
        if self.seq2seq and spec.lm_eval:
            raise RaymergeError("`lm_eval` tasks need a decoder-only model. Give this one files.")
        form = spec.chat, spec.system, spec.template, self._shots(), bool(self.seq2seq)
        self.prompter = Prompter(self.tokenizer, *form, spec.chat_template_kwargs)
        if spec.lm_eval:
            self._lm_eval = LmEvalRows(
                spec, spec.lm_eval, self.prompter, self.context, self.separation
            )
            if "max_new_tokens" not in spec.model_fields_set:
                maximum = self._lm_eval.generation[0] or spec.max_new_tokens
                self.spec = spec.with_defaults(max_new_tokens=maximum)

    @property
    def limits(self) -> Limits:
        if "max_new_tokens" in self.spec.model_fields_set:
            return Limits()
        limits = limits_for(self.tokenizer)
        return limits if self.scorer.reads_whole_reply else limits._replace(answer=0)

    def examples(
        self, split: Split, limit: int | None, labelled: bool, templates: Templates
    ) -> list[Example]:
        spec, placed = self.spec, self._placed(split, limit, labelled)
        for owner, theirs in self._under(templates, lambda x: x._placed(split, limit, labelled)):
            placed = [
                (place, row.with_form(owner, templates[owner].example(own)))
                for (place, row), (_, own) in zip(placed, theirs, strict=True)
            ]

        def length(row: Example) -> tuple[int, int]:
            if row.loglikelihood_requests:
                # vLLM gives likelihoods only where there is room to generate a token too.
                return max(len(x.ids) for form in row.forms for x in form.loglikelihood_requests), 1
            return row.longest_prompt, spec.max_new_tokens

        examples = self._fitting(placed, split, length)
        if self._lm_eval:
            # So that a metric that can't be used shows now, and not in the middle of a search.
            tried = sample(examples, _ROWS_TRIED)
            predictions = [
                Prediction("0", loglikelihoods=[(-1.0, False)] * len(row.loglikelihood_requests))
                for row in tried
            ]
            kind_of(spec).metric(spec).row_scores(self.scorer.statistics(tried, predictions))
        return examples

    def make_room_for_answers(self, examples: dict[Split, list[Example]]) -> None:
        """Raise the default `max_new_tokens` where a model must write more to match an answer."""
        spec, rows = self.spec, [row for example in examples.values() for row in example]
        answers = [row.answer for row in rows if self.scorer.is_exact and row.answer is not None]
        # With the space that follows a prompt, which can change the first word's tokens.
        lengths = [len(self.prompter.bare_ids(f" {answer}")) for answer in answers]
        if "max_new_tokens" not in spec.model_fields_set and lengths:
            room = self.context - max(row.longest_prompt for row in rows)
            if (needed := min(max(lengths) + 1, room)) > spec.max_new_tokens:
                spec = self.spec = spec.with_defaults(max_new_tokens=needed)
        if count := sum(length > spec.max_new_tokens for length in lengths):
            self.notices.append(
                f"{spec.name}: {count} answers are longer than max_new_tokens "
                f"({spec.max_new_tokens}), so no model can match them."
            )

    def stop(self, examples: dict[Split, list[Example]]) -> tuple[str, ...]:
        if self.spec.stop is not None:
            return tuple(self.spec.stop)
        if self._lm_eval:
            return tuple(self._lm_eval.generation[1])
        # Judged on validation rows where there are any, so that test rows shape no choice.
        rows = next((examples[split] for split in SPLITS if split in examples), [])
        return tuple(self.scorer.default_stop(rows, self.prompter))

    def calibration_examples(
        self, path: DataSource | None, limit: int, templates: Templates
    ) -> list[Example]:
        """Read calibration rows, with the responses apart from the prompts."""
        return [row.example for row in self._fit(path, limit, templates)]

    def calibration(
        self, path: DataSource | None, limit: int, templates: Templates
    ) -> list[Tokens]:
        return [row.whole for row in self._fit(path, limit, templates)]

    def _placed(self, split: Split, limit: int | None, labelled: bool) -> list[tuple[str, Example]]:
        if self._lm_eval:
            return [
                (place, replace(row, text=self.tokenizer.decode(row.tokens["input_ids"])))
                for place, row in self._lm_eval.examples(split, limit)
            ]
        rows = self._read(split, getattr(self.spec, split), limit)
        return [(row.place, self._example(row, labelled)) for row in rows]

    def _under(
        self, templates: Templates, read: Callable[["GenerationRows"], _Item]
    ) -> Iterator[tuple[Checkpoint, _Item]]:
        """Yield the same reading under each checkpoint's own template, where that can take it."""
        for owner, template in templates.items():
            try:
                yield owner, read(replace(self, tokenizer=template.tokenizer))
            except RaymergeError:
                self.notices.append(
                    f"{self.spec.name}: the chat template of {owner} can't take these rows, so it "
                    "is prompted with the merge's."
                )

    def _fit(self, path: DataSource | None, limit: int, templates: Templates) -> list["_Exchange"]:
        placed = self._exchanges(path, limit)
        for owner, theirs in self._under(templates, lambda x: x._exchanges(path, limit)):
            placed = [
                (place, row.taught_as(owner, templates[owner], own))
                for (place, row), (_, own) in zip(placed, theirs, strict=True)
            ]
        return self._fitting(placed, "calibration", lambda row: (row.length, 0))

    def _exchanges(self, path: DataSource | None, limit: int) -> list[tuple[str, "_Exchange"]]:
        if path:
            rows = self._read("calibration", path, limit)
            exchanges = [(row.place, *self._exchange(row)) for row in rows]
        else:
            exchanges = self._lm_eval.exchanges(limit) if self._lm_eval else []
        return [
            (place, _Exchange(example, whole, token_count(whole)))
            for place, text, response in exchanges
            for example in [Example(self.prompter.tokens(text), response)]
            for whole in [self._whole(text, response)]
        ]

    def _example(self, row: Row, labelled: bool) -> Example:
        columns = self.spec.columns
        if isinstance(answer := row.cell(columns.answer), str):
            row = row.with_cells({columns.answer: split_reasoning(answer)[1]})
        example = self.scorer.example(row, columns, self.prompter, labelled)
        return replace(example, text=f"{row.require(columns.prompt)}")

    def _exchange(self, row: Row) -> tuple[str, str | None]:
        """Return a calibration prompt, and its response if the model would write one like it."""
        prompt, response = self.scorer.exchange(row, self.spec.columns)
        text = self.prompter.text(prompt)
        reasons = self.spec.chat and asks_for_reasoning(self.tokenizer, text)
        if reasons and response and not split_reasoning(response)[0] and row.has(REASONING):
            response = with_reasoning(self.tokenizer, row.require(REASONING), response)
            # The template may have opened the reasoning, and begun its line too.
            response = response.removeprefix(
                left_open(text) and text[text.rindex(left_open(text)) :]
            )
        if not response or row.cell(CALLS_TOOLS) or (reasons and not split_reasoning(response)[0]):
            return text, response and None
        return text, response.removeprefix(left_open(text))

    def _whole(self, text: str, response: str | None) -> Tokens:
        if not self.seq2seq:
            return self.prompter.tokens(joined(text, response))
        return parted(*self.prompter.loglikelihood_request(text, response or ""), self.seq2seq)

    def _fitting(
        self, placed: Sequence[tuple[str, Any]], use: str, length: Callable[[Any], tuple[int, int]]
    ) -> list[Any]:
        """Keep the rows that fit. `length` gives a row's tokens and the room after them."""
        kept = [row for _, row in placed if sum(length(row)) <= self.context]
        if len(kept) == len(placed):
            return kept
        place, row = next(pair for pair in placed if sum(length(pair[1])) > self.context)
        if self.spec.overlong == "error" or not kept:
            used, room = length(row)
            raise RaymergeError(
                f"{place}: {used} tokens and {room} new ones exceed the model's {self.context}. "
                "Shorten the row, lower `max_new_tokens` or `shots`, or set `overlong: skip`."
            )
        self.notices.append(
            f"{self.spec.name}: {len(placed) - len(kept)} of {len(placed)} {use} rows are left "
            f"out as too long. The first is {place}."
        )
        return kept

    def _shots(self) -> list[tuple[str, str]]:
        spec = self.spec
        if not spec.shots or not spec.shots.count or spec.lm_eval:
            return []
        path = spec.shots.file or spec.calibration
        assert path, "The job's check has made sure of a file."
        rows = self._read("shot", path, spec.shots.count)
        if len(rows) < spec.shots.count:
            raise RaymergeError(f"{path} has only {len(rows)} rows to show. Ask for fewer `shots`.")
        shots = []
        for row in rows:
            prompt, response = self.scorer.exchange(row, spec.columns)
            shots.append((prompt, response or row.require(spec.columns.answer).strip()))
        return shots

    def _read(self, use: Use, path: DataSource, limit: int | None) -> list[Row]:
        rows = kind_of(self.spec).read_rows(path, self.spec)
        return self.separation.choose_rows(use, path, self.spec, limit, rows)


@dataclass(frozen=True)
class _Exchange:
    #: The prompt, with any response as its answer.
    example: Example
    #: The tokens of both, and the most of them under any template.
    whole: Tokens
    length: int

    def taught_as(self, teacher: Checkpoint, template: OwnTemplate, own: "_Exchange") -> Self:
        example = self.example.with_form(teacher, template.example(own.example))
        # A teacher whose template asks for reasoning writes the response that the row lacks.
        example = replace(example, answer=None) if own.example.answer is None else example
        return replace(self, example=example, length=max(self.length, own.length))
