"""A prompt that a language model continues or reads, judged by the task's `scorer`."""

from collections.abc import Callable, Collection, Iterable
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from raymerge.config.scorers import ScorerSpec
from raymerge.config.tasks import SPLITS, Split, TaskSpec
from raymerge.config.values import DataPart, DataSource, HubData
from raymerge.errors import RaymergeError
from raymerge.models.checkpoints.checkpoint import Checkpoint
from raymerge.tasks.data.conversations import CALLS_TOOLS, OTHER_KEY_COLUMNS, as_exchange, form_of
from raymerge.tasks.data.files import read_rows
from raymerge.tasks.data.questions import Question, as_detail, prompt_question
from raymerge.tasks.data.row import Row, text_key
from raymerge.tasks.data.rows import Rows
from raymerge.tasks.example import Example, Prediction, Tokens
from raymerge.tasks.kinds.generation_rows import GenerationRows
from raymerge.tasks.kinds.kind import TaskKind, TaskSources
from raymerge.tasks.metrics.metric import Metric
from raymerge.tasks.outputs import NextTokens
from raymerge.tasks.own_templates import OwnTemplate, own_template
from raymerge.tasks.proxy_scores import answer_proxy_score, loglikelihood_proxy_score
from raymerge.tasks.reasoning import split_reasoning
from raymerge.tasks.scorers import SCORERS
from raymerge.tasks.scorers.json_values import json_values
from raymerge.tasks.scorers.judge import JudgePrompts
from raymerge.tasks.scorers.lm_eval import LmEvalMetric
from raymerge.tasks.scorers.scorer import Judging
from raymerge.tasks.task import Task

_ROWS_SEEN = 256


class Generation(TaskKind):
    generates = True
    outputs = NextTokens()
    columns_hint = "`messages`, or `prompt` and `answer`"

    def key_hints(self, expert: Checkpoint) -> list[str]:
        return [
            "scorer: exact-match   # or math, json, tool-calls, rouge, judge: docs/llm-tasks.md",
            "lm_eval: gsm8k        # in the place of `data`; or ifeval, mmlu, arc_easy, hellaswag",
        ]

    def first_keys(self, expert: Checkpoint, base: Checkpoint) -> list[str]:
        line = "chat: true   # put prompts in the chat template, as in the expert's training"
        return [line if expert.has_chat_template() or base.has_chat_template() else f"# {line}"]

    def label_column(self, spec: TaskSpec) -> str | None:
        return spec.columns.answer if spec.scorer.needs_answers else None

    def columns_read(self, spec: TaskSpec) -> tuple[str, ...] | None:
        return SCORERS[spec.scorer.name].columns_read(spec.columns)

    def metric(self, spec: TaskSpec) -> Metric:
        return LmEvalMetric(spec.lm_eval) if spec.lm_eval else SCORERS[spec.scorer.name].metric

    def metric_name(self, spec: TaskSpec) -> str:
        return spec.lm_eval.metric or "lm-eval" if spec.lm_eval else spec.scorer.name

    def settled(
        self, spec: TaskSpec, head: Checkpoint, has_template: Callable[[], bool]
    ) -> TaskSpec:
        """Turn `chat` on for rows of chat, and score the JSON in such rows as JSON."""
        sources = (getattr(spec, use) for use in (*SPLITS, "calibration"))
        if not (source := next(filter(None, sources), None)):
            return spec
        whole = source.whole if isinstance(source, DataPart) else source
        given = list(islice(_read(whole, spec), _ROWS_SEEN))
        if not (forms := {form_of(row, spec.columns) for row in given} - {"plain"}):
            return spec
        settled: dict[str, Any] = {"chat": "turns" in forms or has_template()}
        rows = [as_exchange(row, spec.columns) for row in given]
        answers = [row.cell(spec.columns.answer) for row in rows]
        if any(row.cell(CALLS_TOOLS) for row in rows):
            settled["scorer"] = ScorerSpec(name="tool-calls")
        elif all(isinstance(x, str) and _is_an_object(split_reasoning(x)[1]) for x in answers):
            settled["scorer"] = ScorerSpec(name="json")
        given_keys = spec.model_fields_set | ({"scorer", "chat"} if spec.lm_eval else set())
        return spec.model_copy(update={k: x for k, x in settled.items() if k not in given_keys})

    def read_whole(self, source: Path | HubData, spec: TaskSpec) -> Rows:
        return _read(source, spec).map(partial(as_exchange, columns=spec.columns))

    def split_key(self, spec: TaskSpec) -> Callable[[Row], str]:
        return partial(text_key, column=spec.columns.prompt)

    def question(self, row: Row, source: DataSource, spec: TaskSpec) -> Question:
        key = SCORERS[spec.scorer.name].detail_column
        column = key and getattr(spec.columns, key)
        detail = as_detail(row.texts(column)) if column and row.has(column) else None
        return prompt_question(row, spec, detail)

    def load(self, sources: TaskSources, index: int, expert: Checkpoint | None) -> Task:
        file, place = sources.file, ("tasks", index)
        spec = file.job.tasks[index]
        if spec.scorer.runs_code and not file.job.run_code:
            raise file.error(
                (*place, "scorer"),
                "this runs the code that models write. Read what its sandbox contains, in "
                "docs/llm-tasks.md, and then set `run_code: true`.",
            )
        # First, since an error in finding it names its own place.
        _judge(sources, spec)
        with file.blaming(*place):
            rows = _rows(sources, spec)
        examples: dict[Split, list[Example]] = {}
        templates = _own_templates(sources, rows, [expert or sources.base, sources.base])
        for split in filter(spec.has_rows, SPLITS):
            with file.blaming(*place, "lm_eval" if spec.lm_eval else split):
                limit = getattr(file.job.rows, split)
                examples[split] = rows.examples(
                    split, limit, sources.is_labelled(split, spec), templates
                )
        rows.make_room_for_answers(examples)
        task = Task(
            rows.spec, expert, None, examples, rows.stop(examples), rows.scorer, rows.limits
        )
        if spec.sampling and spec.sampling.samples > 1 and not task.metric.is_additive:
            message = "this metric is of one reply a row. Remove this key."
            raise file.error((*place, "sampling", "samples"), message)
        if judging := rows.scorer.judging:
            with file.blaming(*place, "scorer", "judge"):
                _require_fit_to_judge(judging, task)
        return task

    def calibration_examples(
        self, sources: TaskSources, path: DataSource | None, spec: TaskSpec | None, limit: int
    ) -> list[Example]:
        rows = _rows(sources, spec)
        return rows.calibration_examples(path, limit, _teachers(sources, rows, path, spec))

    def inputs(
        self, sources: TaskSources, source: DataSource, rows: list[Row], spec: TaskSpec
    ) -> list[Tokens]:
        prompter = _rows(sources, spec).prompter
        prompts = (as_exchange(row, spec.columns).require(spec.columns.prompt) for row in rows)
        return [prompter.tokens(prompter.text(prompt)) for prompt in prompts]

    def gram_rows(
        self, sources: TaskSources, path: DataSource | None, spec: TaskSpec | None, limit: int
    ) -> list[Tokens]:
        rows = _rows(sources, spec)
        return rows.calibration(path, limit, _teachers(sources, rows, path, spec))

    def proxy_scorer(
        self, references: Collection[Prediction]
    ) -> Callable[[Example, Prediction, Prediction], float]:
        def score(example: Example, given: Prediction, expert: Prediction) -> float:
            if given.loglikelihoods:
                return loglikelihood_proxy_score(example, given, expert)
            return answer_proxy_score(given.log_probabilities)

        return score


def _read(source: Path | HubData, spec: TaskSpec) -> Rows:
    return read_rows(source, spec.columns.prompt, spec.columns.messages, *OTHER_KEY_COLUMNS)


def _is_an_object(text: str) -> bool:
    return text.strip().startswith("{") and isinstance(next(json_values(text), None), dict)


def _judge(sources: TaskSources, spec: TaskSpec) -> Checkpoint | None:
    if not (source := spec.scorer.judge):
        return None
    index = [task.name for task in sources.file.job.tasks].index(spec.name)
    find = partial(sources.find, source.checkpoint, source.revision)
    place = "tasks", index, "scorer", "judge"
    judge: Checkpoint = sources.once(place, lambda: find(*place))
    return judge


def _rows(sources: TaskSources, spec: TaskSpec | None) -> GenerationRows:
    """Return the one reader of a task's rows, or with no `spec` that of experts' own files."""
    job = sources.file.job
    chat = next((task for task in job.tasks if task.chat), None)
    # An expert's own file has no `overlong` key, and none of its rows is scored.
    given = spec or TaskSpec(
        name="calibration", kind="generation", chat=bool(chat), overlong="skip",
        chat_template_kwargs=chat.chat_template_kwargs if chat else {},
    )  # fmt: skip
    base, separation, judge = sources.base, sources.separation, _judge(sources, given)
    seq2seq = base.config if sources.layout.family.is_seq2seq else None
    rows: GenerationRows = sources.once(
        (GenerationRows, spec and spec.name),
        lambda: GenerationRows(
            given, sources.tokenizer, base.positions, separation, judge, seq2seq, job.store
        ),
    )
    return rows


def _own_templates(
    sources: TaskSources, rows: GenerationRows, checkpoints: Iterable[Checkpoint]
) -> dict[Checkpoint, OwnTemplate]:
    given = sources.base, sources.tokenizer, bool(sources.file.job.tokenizer)
    return {
        each: template
        for each in (checkpoints if rows.spec.chat else ())
        if (template := sources.once((OwnTemplate, each), partial(own_template, each, *given)))
    }


def _teachers(
    sources: TaskSources, rows: GenerationRows, path: DataSource | None, spec: TaskSpec | None
) -> dict[Checkpoint, OwnTemplate]:
    """Return the own templates of those that teach on a calibration file."""
    listed = sources.file.job.experts.items()
    names = [spec.expert] if spec else [name for name, x in listed if x.calibration == path]
    return _own_templates(
        sources, rows, (sources.experts.get(x or "", sources.base) for x in names)
    )


def _require_fit_to_judge(judging: Judging, task: Task) -> None:
    if not judging.model.generates or not judging.model.has_tokenizer():
        raise RaymergeError(f"{judging.model} isn't a language model with a tokenizer. Name one.")
    longest = max(
        (row.details for rows in task.examples.values() for row in rows), key=len, default=""
    )
    JudgePrompts(judging).require_room(longest, task.max_new_tokens)


KIND = Generation()
