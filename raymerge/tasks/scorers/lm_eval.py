"""Scoring a row of an lm-eval task with that task's own filters and metric."""

import math
import warnings
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from statistics import fmean
from typing import Any, ClassVar, NamedTuple, SupportsFloat

from raymerge.config.tasks import LmEval
from raymerge.errors import RaymergeError, choices_hint
from raymerge.storage.remote.driver import localize
from raymerge.storage.remote.hub_limit import retrying_on_429
from raymerge.tasks.example import Example, Prediction
from raymerge.tasks.metrics.jackknife import grouped_jackknife
from raymerge.tasks.metrics.metric import Metric
from raymerge.tasks.proxy_scores import token_probability
from raymerge.tasks.scorers.libraries import library, lm_eval_contained
from raymerge.tasks.scorers.scorer import Scorer, before_stop

_PERPLEXITIES = ("perplexity", "word_perplexity", "byte_perplexity", "bits_per_byte")
_IN_PERCENT = ("bleu", "chrf", "chrfpp")
_RUNS_CODE = (
    "lm-eval would run this task's generated code unconfined. "
    "Save its rows to a file, and use `scorer: code`."
)


class LmEvalScorer(Scorer):
    """A row's details are its `task`, its `document`, and the `until` of its request.

    Each process loads the tasks for itself, since a YAML's functions can't be pickled.
    """

    compares: ClassVar[bool] = False

    def __init__(self, spec: LmEval) -> None:
        self._spec = spec

    def prepare(self) -> None:
        with lm_eval_contained():
            load_tasks(self._spec.task)

    def statistics(
        self, examples: Sequence[Example], predictions: Sequence[Prediction]
    ) -> list[Any]:
        with lm_eval_contained():
            return super().statistics(examples, predictions)

    def statistic(self, example: Example, prediction: Prediction) -> "float | _CorpusItem":
        task = load_tasks(self._spec.task)[example.details["task"]]
        values = self._values(task, example, prediction)
        metric = self._spec.metric or next(iter(_metrics(task, values)), "")
        if metric not in values:
            raise RaymergeError(
                f"{task.task_name} has no metric '{metric}'. {choices_hint(metric, values)}"
            )
        if _is_of_a_corpus(task, metric):
            return _CorpusItem(task.task_name, metric, values[metric])
        if (row_score := _as_row_score(task, metric, values[metric], example)) is None:
            usable = [m for m in values if _as_row_score(task, m, values[m], example) is not None]
            fix = f"Set `metric` to {' or '.join(usable)}" if usable else "Use `scorer: python`"
            raise RaymergeError(
                f"{task.task_name}'s {metric} isn't a number for which higher is better, which "
                f"a search needs. {fix}."
            )
        return row_score

    def identity(self) -> object:
        with lm_eval_contained():
            tasks = load_tasks(self._spec.task).values()
            settings = [task.dump_config() for task in tasks]
        return [
            [setting.get(key) for key in ("metric_list", "filter_list")] for setting in settings
        ]

    @property
    def reads_whole_reply(self) -> bool:
        """Say no, since the task's own limit on length is a part of its definition."""
        return False

    def _values(self, task: Any, example: Example, prediction: Prediction) -> dict[str, Any]:
        document, output_type = example.details["document"], task.OUTPUT_TYPE
        responses: list[Any] = list(map(tuple, prediction.loglikelihoods))
        if output_type == "generate_until":
            responses = [before_stop(prediction.answer, example.details["until"])]
        elif output_type == "loglikelihood_rolling":
            responses = [sum(likelihood for likelihood, _ in responses)]
        instance = library("lm_eval.api.instance").Instance
        requests = [
            instance(output_type, document, (), index, resps=[response] * task.config.repeats)
            for index, response in enumerate(responses)
        ]
        filters = {each.name: each for each in task._filters}
        name = self._spec.filter or next(iter(filters))
        if name not in filters:
            raise RaymergeError(
                f"{task.task_name} has no filter '{name}'. {choices_hint(name, filters)}"
            )
        filters[name].apply(requests)
        return dict(task.process_results(document, [r.filtered_resps[name] for r in requests]))


class _CorpusItem(NamedTuple):
    task: str
    metric: str
    value: Any


@dataclass(frozen=True)
class LmEvalMetric(Metric):
    """A mean of rows, or a metric of the whole corpus such as BLEU."""

    spec: LmEval

    @property
    def is_additive(self) -> bool:
        with lm_eval_contained():
            return not any(
                _is_of_a_corpus(task, self.spec.metric or next(iter(task.aggregation()), ""))
                for task in load_tasks(self.spec.task).values()
            )

    def row_scores(self, statistics: Sequence[Any]) -> list[float]:
        scores, by_task = list(statistics), defaultdict(list)
        for at, item in enumerate(statistics):
            if isinstance(item, _CorpusItem):
                by_task[item.task, item.metric].append(at)
        for (name, metric), rows in by_task.items():
            with lm_eval_contained(), warnings.catch_warnings(action="ignore"):
                aggregate = load_tasks(self.spec.task)[name].aggregation()[metric]
                found = grouped_jackknife(aggregate, [statistics[at].value for at in rows])
            for at, score in zip(rows, found, strict=True):
                scores[at] = score / (100 if aggregate.__name__ in _IN_PERCENT else 1)
        return scores


def _is_of_a_corpus(task: Any, metric: str) -> bool:
    aggregate = getattr(task.aggregation().get(metric), "__name__", "mean")
    is_listed = aggregate in ("mean", "nanmean", "agg_inst_level_acc") or metric in _PERPLEXITIES
    return not is_listed and task.higher_is_better().get(metric) is not False


@cache
def load_tasks(name: str) -> dict[str, Any]:
    """Load a task, or those of a group, by name. Call it within `lm_eval_contained`."""
    manager_class = library("lm_eval.tasks").TaskManager
    try:
        if Path(name).is_absolute():
            # With the files beside it, which hold its functions and what it includes.
            name = str(localize(Path(name).parent) / Path(name).name)
            entry = library("lm_eval.tasks._index").TaskIndex.entry_from_path(Path(name))
            # Indexing lm-eval's own thousands of tasks is slow, and only a group can name them.
            is_group = entry is not None and entry.kind.name == "GROUP"
            beside = Path(name).parent if is_group else None
            manager = manager_class(include_path=beside, include_defaults=is_group)
        else:
            manager = _default_manager()
            if (entry := manager.task_index.get(name)) is None:
                hint = choices_hint(name, manager.all_tasks, maximum=3)
                raise RaymergeError(f"lm-eval has no task '{name}'. {hint}")
        # Merely loading such a task runs its test of the code runner.
        if entry and entry.cfg and entry.cfg.get("unsafe_code"):
            raise RaymergeError(_RUNS_CODE)
        tasks: dict[str, Any] = retrying_on_429(partial(manager.load, name))["tasks"]
    except RaymergeError:
        raise
    except Exception as error:  # A task runs its author's code, which may raise anything.
        raise RaymergeError(
            f"lm-eval can't load {name} ({type(error).__name__}: {error!s:.300}). "
            "Check that its data can be reached, and that lm-eval alone runs it."
        ) from None
    for task in tasks.values():
        if getattr(task, "UNSAFE_CODE", False):
            raise RaymergeError(_RUNS_CODE)
        if getattr(task, "MULTIMODAL", False):
            raise RaymergeError(f"{task.task_name} has images or sound. Use a task of text alone.")
    return tasks


@cache
def _default_manager() -> Any:
    """Index lm-eval's own tasks, once, since that takes seconds."""
    return library("lm_eval.tasks").TaskManager()


def _metrics(task: Any, values: dict[str, Any]) -> list[str]:
    """List the task's metrics in the order of its file."""
    return [*(name for name in task.aggregation() if name in values), *values]


def _as_row_score(task: Any, metric: str, value: Any, example: Example) -> float | None:
    if metric in _PERPLEXITIES:
        if isinstance(value, tuple):
            return token_probability(*value)
        return token_probability(value, example.loglikelihood_requests[0].scored)
    if isinstance(value, list) and value and all(isinstance(each, bool) for each in value):
        value = fmean(value)
    if not isinstance(value, SupportsFloat) or task.higher_is_better().get(metric) is False:
        return None
    return float(value) if math.isfinite(float(value)) else 0.0
