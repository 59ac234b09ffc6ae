"""A prompt that a language model continues or reads, judged by the task's `scorer`."""

from collections.abc import Callable, Collection

from raymerge.config.tasks import SPLITS, Split, TaskSpec
from raymerge.config.values import DataSource
from raymerge.errors import RaymergeError
from raymerge.models.checkpoint import Checkpoint
from raymerge.tasks.data.files import Row, read_rows, text_key
from raymerge.tasks.data.questions import Question, as_detail
from raymerge.tasks.example import Example, Prediction, Tokens
from raymerge.tasks.kinds.generation_rows import GenerationRows
from raymerge.tasks.kinds.kind import TaskKind, TaskSources
from raymerge.tasks.metrics.metric import Metric
from raymerge.tasks.outputs import NextTokens
from raymerge.tasks.proxy_scores import answer_proxy_score, loglikelihood_proxy_score
from raymerge.tasks.scorers import SCORERS
from raymerge.tasks.scorers.judge import JudgePrompts
from raymerge.tasks.scorers.scorer import Judging
from raymerge.tasks.task import Task


class Generation(TaskKind):
    generates = True
    outputs = NextTokens()
    columns_hint = "`prompt` and `answer`"

    def key_hints(self, expert: Checkpoint) -> list[str]:
        return [
            "scorer: exact-match   # or final-number, math, multiple-choice, perplexity",
            "chat: true            # put prompts in the tokenizer's chat template",
        ]

    def label_column(self, spec: TaskSpec) -> str | None:
        return spec.columns.answer if spec.scorer.needs_answers else None

    def metric(self, spec: TaskSpec) -> Metric:
        return SCORERS[spec.scorer.name].metric

    def read_rows(self, source: DataSource, spec: TaskSpec) -> list[Row]:
        return read_rows(source, spec.columns.prompt)

    def question(self, row: Row, source: DataSource, spec: TaskSpec) -> Question:
        key = SCORERS[spec.scorer.name].detail_column
        column = key and getattr(spec.columns, key)
        detail = as_detail(row.texts(column)) if column and row.has(column) else None
        return Question(text_key(row, spec.columns.prompt), detail)

    def load(self, sources: TaskSources, index: int, expert: Checkpoint | None) -> Task:
        file, place = sources.file, ("tasks", index)
        spec = file.job.tasks[index]
        if spec.scorer.runs_code and not file.job.run_code:
            raise file.error(
                (*place, "scorer"),
                "this runs the code that models write. Read what its sandbox contains, in "
                "docs/llm-tasks.md, and then set `run_code: true`.",
            )
        judge = None
        if source := spec.scorer.judge:
            judge = sources.find(source.checkpoint, source.revision, *place, "scorer", "judge")
        with file.blaming(*place):
            rows = _rows(sources, spec, judge)
        examples: dict[Split, list[Example]] = {}
        for split in filter(spec.has_rows, SPLITS):
            with file.blaming(*place, "lm_eval" if spec.lm_eval else split):
                limit = getattr(file.job.rows, split)
                examples[split] = rows.examples(split, limit, sources.is_labelled(split))
        rows.make_room_for_answers(examples)
        task = Task(rows.spec, expert, None, examples, rows.stop(examples), rows.scorer)
        if judging := rows.scorer.judging:
            with file.blaming(*place, "scorer", "judge"):
                _require_fit_to_judge(judging, task)
        return task

    def calibration_examples(
        self, sources: TaskSources, path: DataSource | None, spec: TaskSpec | None, limit: int
    ) -> list[Example]:
        return _rows(sources, spec).calibration_examples(path, limit)

    def gram_rows(
        self, sources: TaskSources, path: DataSource | None, spec: TaskSpec | None, limit: int
    ) -> list[Tokens]:
        return _rows(sources, spec).calibration(path, limit)

    def proxy_scorer(
        self, references: Collection[Prediction]
    ) -> Callable[[Example, Prediction, Prediction], float]:
        def score(example: Example, given: Prediction, expert: Prediction) -> float:
            if given.loglikelihoods:
                return loglikelihood_proxy_score(example, given, expert)
            return answer_proxy_score(given.log_probabilities)

        return score


def _rows(
    sources: TaskSources, spec: TaskSpec | None, judge: Checkpoint | None = None
) -> GenerationRows:
    """Return the one reader of a task's rows, or with no `spec` that of experts' own files."""
    chats = any(task.chat for task in sources.file.job.tasks)
    # An expert's own file has no `overlong` key, and none of its rows is scored.
    given = spec or TaskSpec(name="calibration", kind="generation", chat=chats, overlong="skip")
    base, separation = sources.base, sources.separation
    seq2seq = base.config if sources.layout.family.is_seq2seq else None
    rows: GenerationRows = sources.once(
        (GenerationRows, spec and spec.name),
        lambda: GenerationRows(
            given, sources.tokenizer, base.positions, separation, judge, seq2seq
        ),
    )
    return rows


def _require_fit_to_judge(judging: Judging, task: Task) -> None:
    if not judging.model.generates or not judging.model.has_tokenizer():
        raise RaymergeError(f"{judging.model} isn't a language model with a tokenizer. Name one.")
    longest = max(
        (row.details for rows in task.examples.values() for row in rows), key=len, default=""
    )
    JudgePrompts(judging).loglikelihood_requests(longest, "", task.max_new_tokens)


KIND = Generation()
