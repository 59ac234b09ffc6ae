"""An lm-eval task's rows, with its own prompts."""

import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache, cached_property
from itertools import islice
from typing import Any
from unittest import mock

from raymerge.config.tasks import LmEval, Split, TaskSpec
from raymerge.errors import RaymergeError
from raymerge.tasks.data.separation import Separation, Use
from raymerge.tasks.data.splitting import sample
from raymerge.tasks.example import Example, LoglikelihoodRequest
from raymerge.tasks.prompts import Prompter
from raymerge.tasks.scorers.libraries import library, lm_eval_contained
from raymerge.tasks.scorers.lm_eval import load_tasks
from raymerge.tasks.scorers.lm_eval_splits import (
    Document,
    as_test_split,
    documents_in,
    duplicate_key,
    explaining,
    is_among,
    shot_count,
    split_documents,
)

# lm-eval's own, so that a row has the shots that it would have there.
_SHOT_SEED = 1234
_WINDOW_TOKENS = 2048
_SPARE_SHOTS = 256
#: The arguments of each of a document's requests.
Requests = list[tuple[Any, ...]]


class LmEvalRows:
    def __init__(
        self,
        spec: TaskSpec,
        source: LmEval,
        prompter: Prompter,
        context: int,
        separation: Separation,
    ) -> None:
        self._spec, self._source, self._prompter = spec, source, prompter
        self._window = min(context - 1, spec.max_length or _WINDOW_TOKENS)
        with lm_eval_contained():
            self._tasks = list(load_tasks(source.task).values())
        self._separation, self.notices = separation, separation.notices
        self._parts = split_documents(spec, sets_aside=not separation.favours_training)
        self._held_requests: dict[tuple[str, str], dict[int, Requests]] = {}
        self._barred_shots: set[int] = set()

    @cached_property
    def generation(self) -> tuple[int | None, list[str]]:
        """The most tokens that any of the tasks writes, and the strings at which all stop."""
        settings = [_settings(task) for task in self._tasks if task.OUTPUT_TYPE == "generate_until"]
        if not settings:
            return None, []
        if any(setting["do_sample"] for setting in settings) and not self._spec.sampling:
            self.notices.append(
                f"{self._source.task} asks for sampling, but decoding is greedy. Set `sampling`."
            )
        shared = [
            s for s in settings[0]["until"] if all(s in setting["until"] for setting in settings)
        ]
        return max(setting["max_gen_toks"] for setting in settings), list(filter(None, shared))

    def examples(self, split: Split, limit: int | None) -> list[tuple[str, Example]]:
        chosen = self._chosen(split, self._parts[split], limit)
        examples = [(each.place, self._example(each, self._requests_of(each))) for each in chosen]
        if split == "test":
            self._separation.count("shot", self._source.task, len(self._barred_shots))
        return examples

    def exchanges(self, limit: int) -> list[tuple[str, str, str | None]]:
        """List each calibration row's place, its whole prompt, and any response."""
        tested = set(map(duplicate_key, self._parts["test"]))
        trained: list[tuple[Document, Requests]] = []
        with lm_eval_contained():
            for task in filter(lambda task: task.has_training_docs(), self._tasks):
                split = task.config.training_split
                drawn = self._chosen("calibration", documents_in(task, split), limit)
                requests = self._requests(task, split, [each.index for each in drawn])
                trained += [(x, requests[x.index]) for x in drawn if duplicate_key(x) not in tested]
        if not trained:
            spare = self._parts["calibration"] or self._parts["validation"]
            chosen = self._chosen("calibration", spare, limit)
            trained = [(each, self._requests_of(each)) for each in chosen]
            self.notices.append(
                f"{self._source.task} has no training rows, so {len(chosen)} rows of the search's "
                "share calibrate. A `calibration` file would leave them all to the search."
            )
        return [
            (each.place, *_exchange(each, requests)) for each, requests in sample(trained, limit)
        ]

    def _chosen(self, use: Use, documents: list[Document], limit: int | None) -> list[Document]:
        def take(indices: Sequence[int]) -> list[Document]:
            return [documents[index] for index in indices]

        name, count = self._source.task, len(documents)
        return self._separation.choose(use, name, count, take, lambda x: x.question, limit)

    def _requests_of(self, document: Document) -> Requests:
        """Build a whole split's at once, since a row's shots follow from those before it."""
        key = document.task.task_name, document.split
        if key not in self._held_requests:
            with lm_eval_contained():
                self._held_requests[key] = self._requests(document.task, document.split, None)
        return self._held_requests[key][document.index]

    def _requests(self, task: Any, split: str, indices: list[int] | None) -> dict[int, Requests]:
        spec, shots = self._spec, shot_count(self._spec, task)
        before, task.config.num_fewshot = task.config.num_fewshot, shots
        try:
            with (
                explaining(task, split),
                as_test_split(task, split),
                self._without_held_out_shots(task) if shots else nullcontext(),
            ):
                count = len(task.eval_docs)
                task.set_fewshot_seed(_SHOT_SEED)
                task.build_all_requests(
                    samples=indices if indices and len(indices) < count else None,
                    system_instruction=spec.system,
                    apply_chat_template=spec.chat,
                    fewshot_as_multiturn=spec.chat,
                    chat_template=self._prompter.conversation if spec.chat else None,
                )
        finally:
            task.config.num_fewshot = before
        by_document = defaultdict(list)
        for request in task.instances:
            by_document[request.doc_id].append(request.args)
        return dict(zip(indices or range(count), by_document.values(), strict=False))

    @contextmanager
    def _without_held_out_shots(self, task: Any) -> Iterator[None]:
        """Replace only the shots that are barred, so that the others stay lm-eval's own."""
        barred, rng = self._separation.barred["shot"], random.Random(_SHOT_SEED)
        draw, pool = task.sampler.sample, task.sampler.df

        @cache
        def spare() -> list[Any]:
            allowed = (x for x in rng.sample(pool, len(pool)) if not is_among(barred, task, x))
            return list(islice(allowed, _SPARE_SHOTS))

        def draw_allowed(n: int, eval_doc: Any = None, **options: Any) -> list[Any]:
            drawn = draw(n=n, eval_doc=eval_doc, **options)
            kept = [shot for shot in drawn if not is_among(barred, task, shot)]
            if len(kept) == len(drawn):
                return kept
            self._barred_shots |= {id(shot) for shot in drawn if shot not in kept}
            others = [shot for shot in spare() if shot != eval_doc and shot not in kept]
            if len(others) < n - len(kept):
                raise RaymergeError(
                    f"{task.task_name} has too few rows for {n} shots, apart from those that are "
                    "scored. Ask for fewer `shots`."
                )
            return kept + rng.sample(others, n - len(kept))

        with mock.patch.object(task.sampler, "sample", draw_allowed):
            yield

    def _example(self, document: Document, requests: Requests) -> Example:
        task, prompter, (first, *_) = document.task, self._prompter, requests[0]
        details = {"task": task.task_name, "document": document.content}
        if task.OUTPUT_TYPE == "generate_until":
            until = list(filter(None, _settings(task)["until"]))
            return Example(prompter.tokens(first), None, details=details | {"until": until})
        if task.OUTPUT_TYPE == "loglikelihood_rolling":
            tokenized = self._windows(first)
        else:
            tokenized = [prompter.loglikelihood_request(text, str(rest)) for text, rest in requests]
        ids, scored = tokenized[0]
        return Example({"input_ids": ids[: len(ids) - scored]}, None, tokenized, details)

    def _windows(self, text: str) -> list[LoglikelihoodRequest]:
        tools, prompter = library("lm_eval.utils"), self._prompter
        ids = prompter.tokenizer(text, verbose=False)["input_ids"]
        windows = tools.get_rolling_token_windows(ids, prompter.opening_token, self._window, 1)
        pairs = map(tools.make_disjoint_window, windows)
        requests = [LoglikelihoodRequest(before + scored, len(scored)) for before, scored in pairs]
        return requests or [LoglikelihoodRequest([prompter.opening_token], 0)]


def _settings(task: Any) -> dict[str, Any]:
    normalise = library("lm_eval.models.utils").normalize_gen_kwargs
    return dict(normalise(task.config.generation_kwargs))


def _exchange(document: Document, requests: Requests) -> tuple[str, str | None]:
    task = document.task
    if task.OUTPUT_TYPE == "generate_until":
        # Its target is often a bare result, so the expert writes the response.
        return requests[0][0], None
    if task.OUTPUT_TYPE == "loglikelihood_rolling":
        first_word, *rest = requests[0][0].split(maxsplit=1) or ["."]
        return first_word, "".join(rest)
    content = document.content
    gold = task.doc_to_text(content) if task.multiple_input else task.doc_to_target(content)
    by_text = [request for request in requests if str(request[1]).strip() == str(gold).strip()]
    is_index = isinstance(gold, int) and 0 <= gold < len(requests)
    text, response = requests[gold] if is_index else (by_text or requests)[0]
    return (text, str(response)) if text.strip() else (str(response), "")
