"""The base of a job that names none: the one that its experts state, or else their mean."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from raymerge.config.anchor import Anchor
from raymerge.config.job import MEAN_BASE, ExpertSource, Job
from raymerge.config.job_file import JobFile, KeyPath
from raymerge.config.method import parse_method
from raymerge.config.values import beside_job
from raymerge.errors import RaymergeError
from raymerge.models.checkpoints.checkpoint import Checkpoint
from raymerge.models.checkpoints.expert_mean import (
    ExpertMean,
    reference_among,
    stored_mean,
    whole_model,
)
from raymerge.models.checkpoints.stated_base import BaseFinder, StatedBase
from raymerge.models.layout.discovery import find_layout
from raymerge.models.layout.layers import Layout
from raymerge.pipeline.planning.checkpoint_check import check_checkpoints, shares_head
from raymerge.storage.store.artifacts import Store
from raymerge.tasks.kinds import kind_of

# The last sentence of a refusal, where it points at a key that this job doesn't have.
_ADVICE_ON_BASE = re.compile(r"(?<=\.) [A-Z][^.]*(`base`|base model)[^.]*\.$")


def names_its_base(file: JobFile) -> bool:
    """Whether the job's `base` is a checkpoint. A folder that is called `mean` is one."""
    if not (base := file.job.base):
        return False
    return base.checkpoint != MEAN_BASE or beside_job(MEAN_BASE, file.folder).is_dir()


def starting_at_the_average(job: Job) -> Job:
    """Make `average` the default anchor, and the default method of a job with no rows to solve on.

    Rules that take task vectors apart need them to be unlike. Around their own mean they are
    opposites, and those of one run are nearly the same.
    """
    method = job.method
    if "anchor" in method.model_fields_set:
        return job
    has_rows = any(task.has_rows("calibration") for task in job.tasks) or any(
        source.calibration for source in job.experts.values()
    )
    if has_rows or method.model_fields_set:
        return job.with_defaults(method=method.with_defaults(anchor=Anchor(name="average")))
    return job.with_defaults(method=parse_method("average"))


@dataclass(frozen=True)
class BaseChoice:
    file: JobFile
    finder: BaseFinder
    notices: list[str]

    def choose(self, began_with_mean: bool) -> Checkpoint:
        sources, experts = self._sources(), dict[Checkpoint, KeyPath]()
        if not sources:
            raise self.file.error(("base",), "the job has no experts to take it from. Add it.")
        for place, source in sources.items():
            with self.file.blaming(*place):
                if expert := self.finder.expert(source):
                    experts.setdefault(expert, place)
        stated = StatedBase(None, "the run began without one")
        if not self.file.job.base and not began_with_mean:
            stated = self._fitting(self.finder.stated_by(list(sources.values())), experts)
        if stated.checkpoint:
            self.notices.append(f"The base is {stated.checkpoint}, since {stated.reason}.")
            return stated.checkpoint
        for place, source in sources.items():
            with self.file.blaming(*place):
                self.finder.placed_expert(source)
        mean = self._mean(experts)
        if not self.file.job.base:
            self.notices.append(
                f"The job has no `base`, and {stated.reason}, so the experts' mean stands in for "
                "it. If you know what they were tuned from, name that."
            )
        return mean

    @property
    def _reads_weights(self) -> bool:
        return self.finder.finder.with_weights

    def _sources(self) -> dict[KeyPath, ExpertSource]:
        job = self.file.job
        sources: dict[KeyPath, ExpertSource] = {("experts", k): x for k, x in job.experts.items()}
        for index, task in enumerate(job.tasks):
            if task.expert and task.expert not in job.experts:
                sources["tasks", index, "expert"] = ExpertSource(checkpoint=task.expert)
        return sources

    def _fitting(self, stated: StatedBase, experts: Mapping[Checkpoint, KeyPath]) -> StatedBase:
        """Pass over a model that only cards name and that doesn't fit, as a teacher wouldn't."""
        if not (base := stated.checkpoint) or base in map(whole_model, experts):
            return stated
        try:
            if self._reads_weights:
                self._checked_layout(base, experts)
        except RaymergeError:
            return StatedBase(None, f"{base}, which the model cards name, isn't their parent")
        return stated

    def _mean(self, experts: Mapping[Checkpoint, KeyPath]) -> ExpertMean:
        job, first = self.file.job, whole_model(next(iter(experts)))
        if job.export.lora:
            message = "an adapter needs a base that others can load. Add `base`, or remove this."
            raise self.file.error(("export", "lora"), message)
        if not self._reads_weights:
            return ExpertMean(first.folder, None, first.trusted)
        reference = reference_among(list(experts))
        try:
            layout = self._checked_layout(reference, experts)
        except RaymergeError as error:
            raise RaymergeError(
                f"{_ADVICE_ON_BASE.sub('', str(error))} The job has no base, so {reference} stands "
                "for one here. Only models that come from one parent can be merged."
            ) from None
        with self.file.blaming("experts" if job.experts else "tasks"):
            return stored_mean(list(experts), reference, layout, Store(job.store))

    def _checked_layout(self, base: Checkpoint, experts: Mapping[Checkpoint, KeyPath]) -> Layout:
        tasks = self.file.job.tasks
        generates = kind_of(tasks[0]).generates if tasks else next(iter(experts)).generates
        with self.file.blaming(*experts.get(base, ())):
            layout = find_layout(base, generates, list(experts), shares_head(self.file.job, base))
        check_checkpoints(self.file, base, layout, experts)
        return layout
