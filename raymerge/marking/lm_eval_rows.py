"""An lm-eval task's rows, with its own prompts, parted between calibration, search and test."""

import json
import random
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from raymerge.errors import RaymergeError
from raymerge.job_tasks import LmEval, Split, TaskSpec
from raymerge.marking.libraries import library, lm_eval_contained
from raymerge.marking.lm_eval_marks import load_tasks
from raymerge.tasks.encoding import sample
from raymerge.tasks.example import Example, Reading
from raymerge.tasks.prompts import Prompter

# lm-eval's own, so that a row has the shots that it would have there.
_SHOT_SEED = 1234
_WINDOW_TOKENS = 2048


@dataclass(frozen=True)
class Document:
    task: Any
    place: str
    content: dict[str, Any]
    #: The arguments of each of its requests.
    requests: list[tuple[Any, ...]]

    @property
    def question(self) -> str:
        """The same for a document's duplicates, whatever their ids and their shots."""
        task, content = self.task, self.content
        choices = task.doc_to_choice(content) if task.config.doc_to_choice else None
        parts = task.doc_to_text(content), task.doc_to_target(content), choices
        return json.dumps(parts, default=str)


class LmEvalRows:
    def __init__(
        self, spec: TaskSpec, source: LmEval, prompter: Prompter, context: int, notices: list[str]
    ) -> None:
        self._spec, self._source, self._prompter = spec, source, prompter
        self._window = min(context - 1, spec.max_length or _WINDOW_TOKENS)
        with lm_eval_contained():
            self._tasks = list(load_tasks(source.task).values())
        self.notices = notices

    @cached_property
    def generation(self) -> tuple[int | None, list[str]]:
        """The most tokens that any of the tasks writes, and the strings at which all stop."""
        settings = [_settings(task) for task in self._tasks if task.OUTPUT_TYPE == "generate_until"]
        if not settings:
            return None, []
        if any(own["do_sample"] for own in settings):
            self.notices.append(f"{self._source.task} asks for sampling, but decoding is greedy.")
        shared = [s for s in settings[0]["until"] if all(s in own["until"] for own in settings)]
        return max(own["max_gen_toks"] for own in settings), list(filter(None, shared))

    def examples(self, split: Split, limit: int | None) -> list[tuple[str, Example]]:
        return [(each.place, self._example(each)) for each in sample(self._parts[split], limit)]

    def exchanges(self, limit: int) -> list[tuple[str, str, str | None]]:
        """For calibration: each row's place, its whole prompt, and its response if it has one."""
        tested = {each.question for each in self._parts["test"]}
        documents: list[Document] = []
        with lm_eval_contained():
            for task in self._tasks:
                if task.has_training_docs():
                    trained = self._documents(task, task.config.training_split, limit)
                    documents += [each for each in trained if each.question not in tested]
        if not documents:
            self.notices.append(
                f"{self._source.task} has no training rows, so its search rows also calibrate. "
                "That flatters its validation score; a `calibration` file would not."
            )
        chosen = sample(documents or self._parts["validation"], limit)
        return [(each.place, *_exchange(each)) for each in chosen]

    @cached_property
    def _parts(self) -> dict[Split, list[Document]]:
        searched, tested = [], []
        with lm_eval_contained():
            for task in self._tasks:
                held = task.config.validation_split, task.config.test_split
                names = list(dict.fromkeys(filter(None, held)))
                if not names:
                    raise RaymergeError(f"{task.task_name} has no `test_split`. Add one.")
                parts = [self._documents(task, name, None) for name in names]
                own = parts if len(parts) == 2 else _divide(parts[0], self._source.search_share)
                searched += own[0]
                tested += own[1]
            # Across a group's tasks too, which may share questions.
            taken = {each.question for each in tested}
            searched = [each for each in searched if each.question not in taken]
        if not searched or not tested:
            raise RaymergeError(
                f"{self._source.task} has too few different rows for both a search and a test. "
                "Add rows, or move `search_share` toward 0.5."
            )
        return {"validation": searched, "test": tested}

    def _documents(self, task: Any, split: str, limit: int | None) -> list[Document]:
        spec, config = self._spec, task.config
        before = config.test_split, config.num_fewshot
        # As the test split, it is what requests are built from, and no row is its own shot.
        config.test_split = split
        config.num_fewshot = spec.shots.count if spec.shots else config.num_fewshot or 0
        try:
            count = len(task.eval_docs)
            numbers = sample(list(range(count)), limit)
            task.set_fewshot_seed(_SHOT_SEED)
            task.build_all_requests(
                samples=numbers if len(numbers) < count else None,
                system_instruction=spec.system,
                apply_chat_template=spec.chat,
                fewshot_as_multiturn=spec.chat,
                chat_template=self._prompter.conversation if spec.chat else None,
            )
        except RaymergeError:
            raise
        except Exception as error:  # A task runs its author's code, which may raise anything.
            raise RaymergeError(
                f"lm-eval can't form the prompts of {task.task_name}'s {split} rows "
                f"({type(error).__name__}: {error!s:.300}). Correct the task, or its `shots`."
            ) from None
        finally:
            config.test_split, config.num_fewshot = before
        by_document = defaultdict(list)
        for request in task.instances:
            by_document[request.doc_id].append(request)
        return [
            Document(
                task, f"{task.task_name}, {split} row {n + 1}", own[0].doc, [r.args for r in own]
            )
            for n, own in zip(numbers, by_document.values(), strict=False)
        ]

    def _example(self, document: Document) -> Example:
        task, prompter, (first, *_) = document.task, self._prompter, document.requests[0]
        details = {"task": task.task_name, "document": document.content}
        if task.OUTPUT_TYPE == "generate_until":
            until = list(filter(None, _settings(task)["until"]))
            return Example(prompter.tokens(first), None, details=details | {"until": until})
        if task.OUTPUT_TYPE == "loglikelihood_rolling":
            readings = self._windows(first)
        else:
            readings = [prompter.reading(text, str(rest)) for text, rest in document.requests]
        ids, scored = readings[0]
        return Example({"input_ids": ids[: len(ids) - scored]}, None, readings, details)

    def _windows(self, text: str) -> list[Reading]:
        tools, prompter = library("lm_eval.utils"), self._prompter
        ids = prompter.tokenizer(text, verbose=False)["input_ids"]
        windows = tools.get_rolling_token_windows(ids, prompter.opening_token, self._window, 1)
        pairs = map(tools.make_disjoint_window, windows)
        readings = [Reading(before + scored, len(scored)) for before, scored in pairs]
        return readings or [Reading([prompter.opening_token], 0)]


def _settings(task: Any) -> dict[str, Any]:
    normalise = library("lm_eval.models.utils").normalize_gen_kwargs
    return dict(normalise(task.config.generation_kwargs))


def _divide(documents: Sequence[Document], share: float) -> list[list[Document]]:
    """The seed is fixed, so that no search, whatever its own seed, sees another's test rows."""
    questions = [each.question for each in documents]
    distinct = sorted(set(questions))
    searched = set(random.Random(0).sample(distinct, round(share * len(distinct))))
    pairs = list(zip(documents, questions, strict=True))
    return [[each for each, q in pairs if (q in searched) == side] for side in (True, False)]


def _exchange(document: Document) -> tuple[str, str | None]:
    task, requests = document.task, document.requests
    if task.OUTPUT_TYPE == "generate_until":
        # Its target is often a bare result, so the expert writes the response.
        return requests[0][0], None
    if task.OUTPUT_TYPE == "loglikelihood_rolling":
        first_word, *rest = requests[0][0].split(maxsplit=1) or ["."]
        return first_word, "".join(rest)
    content = document.content
    gold = task.doc_to_text(content) if task.multiple_input else task.doc_to_target(content)
    by_text = [own for own in requests if str(own[1]).strip() == str(gold).strip()]
    is_index = isinstance(gold, int) and 0 <= gold < len(requests)
    text, response = requests[gold] if is_index else (by_text or requests)[0]
    return (text, str(response)) if text.strip() else (str(response), "")
