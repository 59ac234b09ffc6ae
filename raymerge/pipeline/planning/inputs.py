"""Finds the checkpoints that a job names."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace

from raymerge.config.job_file import JobFile, KeyPath
from raymerge.config.values import beside_job
from raymerge.errors import choices_hint
from raymerge.models.checkpoints.checkpoint import Checkpoint
from raymerge.models.checkpoints.expert_mean import ExpertMean
from raymerge.models.checkpoints.finder import Finder
from raymerge.models.checkpoints.stated_base import BaseFinder
from raymerge.models.checkpoints.training_shards import require_gathered
from raymerge.models.checks.lineage import Lineage, against_base
from raymerge.pipeline.planning.base_choice import (
    BaseChoice,
    names_its_base,
    starting_at_the_average,
)
from raymerge.pipeline.planning.held_out import without_unlabelled_tests
from raymerge.pipeline.planning.job_check import require_runnable
from raymerge.pipeline.planning.patterns import is_one_pattern, with_patterns_expanded
from raymerge.pipeline.planning.task_defaults import with_settled_tasks
from raymerge.tasks.kinds import kind_of
from raymerge.tasks.plan import Command, Expert


@dataclass(frozen=True)
class ResumeState:
    """What an earlier start of a run found, and a later one must find again."""

    #: The commit of each hub name.
    revisions: Mapping[str, str] = field(default_factory=dict)
    has_mean_base: bool = False


@dataclass(frozen=True)
class Locator:
    """Finds checkpoints by name, and remembers the job key that first named each."""

    file: JobFile
    finder: Finder
    revisions: Mapping[str, str]
    base: Checkpoint | None = None
    places: dict[Checkpoint, KeyPath] = field(default_factory=dict)

    def find(
        self, name: str, revision: str | None, *place: str | int, onto: Checkpoint | None = None
    ) -> Checkpoint:
        with self.file.blaming(*place):
            checkpoint = self.finder.find(
                name, revision or self.revisions.get(name), self.base, onto
            )
            # Read now, so that a fault is blamed on this place.
            _ = checkpoint.config
            if self.finder.with_weights:
                require_gathered(checkpoint)
        self.places.setdefault(checkpoint, place)
        return checkpoint

    def find_merged(
        self,
        name: str,
        revision: str | None,
        lineage: Lineage | None,
        place: KeyPath,
        notices: list[str],
    ) -> Checkpoint:
        """Find a checkpoint whose difference from the base is to be merged."""
        found, tasks = self.find(name, revision, *place), self.file.job.tasks
        # The mean is of the experts as they are, so no adapter is moved onto it.
        if self.base and self.finder.with_weights and not isinstance(self.base, ExpertMean):
            generates = kind_of(tasks[0]).generates if tasks else found.generates
            with self.file.blaming(*place):
                found = against_base(found, self.base, lineage, generates, notices)
            self.places.setdefault(found, place)
        return found


@dataclass(frozen=True)
class Inputs:
    """A job with its patterns spelt out, and the checkpoints that it names."""

    file: JobFile
    base: Checkpoint
    experts: dict[Checkpoint, Expert]
    #: The experts, by each name that the job has for them.
    by_name: dict[str, Checkpoint]
    anchor: Checkpoint | None
    locator: Locator

    @property
    def merged(self) -> list[Checkpoint]:
        """The checkpoints that must fit the base: the experts, and an anchor if it is one."""
        return [*self.experts, *filter(None, [self.anchor])]

    @property
    def generates(self) -> bool:
        tasks = self.file.job.tasks
        return kind_of(tasks[0]).generates if tasks else next(iter(self.experts)).generates


def find_inputs(
    file: JobFile, command: Command, resumed: ResumeState, with_weights: bool, notices: list[str]
) -> Inputs:
    is_one_run, file = is_one_pattern(file), with_patterns_expanded(file, notices)
    file = without_unlabelled_tests(file, notices) if with_weights else file
    require_runnable(file, command)
    if is_one_run and file.job.share_head is None:
        file = replace(file, job=file.job.with_defaults(share_head=True))
    finder = Finder(file.folder, file.job.trust_remote_code, with_weights)
    locator = Locator(file, finder, resumed.revisions)
    if (named := file.job.base) and names_its_base(file):
        base = locator.find(named.checkpoint, named.revision, "base")
    else:
        choice = BaseChoice(file, BaseFinder(finder, resumed.revisions), notices)
        base = choice.choose(resumed.has_mean_base)
    if is_one_run or isinstance(base, ExpertMean):
        file = replace(file, job=starting_at_the_average(file.job))
    locator, experts, by_name = replace(locator, base=base), dict[Checkpoint, Expert](), {}
    for reference, name, checkpoint in _experts(locator, notices):
        by_name[reference] = checkpoint
        experts.setdefault(checkpoint, Expert(unused_name(name, experts.values()), checkpoint))
    file = with_settled_tasks(file, base, by_name, notices) if with_weights else file
    anchor = None
    if (source := file.job.method.anchor).checkpoint and command != "eval":
        place = "method", "anchor"
        anchor = locator.find_merged(source.checkpoint, source.revision, None, place, notices)
    return Inputs(file, base, experts, by_name, anchor, locator)


def unused_name(name: str, experts: Collection[Expert]) -> str:
    while any(expert.name == name for expert in experts):
        name += "_"
    return name


def _experts(locator: Locator, notices: list[str]) -> Iterator[tuple[str, str, Checkpoint]]:
    """Yield how the job refers to each expert, the name that it gets, and its checkpoint."""
    file, job = locator.file, locator.file.job
    for name, source in job.experts.items():
        place: KeyPath = "experts", name
        if onto := source.onto:
            model = locator.find(onto.checkpoint, onto.revision, *place, "onto")
            yield name, name, locator.find(source.checkpoint, source.revision, *place, onto=model)
        else:
            named = source.checkpoint, source.revision, source.trained_on
            yield name, name, locator.find_merged(*named, place, notices)
    seen = set(job.experts)
    for index, task in enumerate(job.tasks):
        if task.expert is None or task.expert in seen:
            continue
        seen.add(task.expert)
        place, is_bare_word = ("tasks", index, "expert"), not {"/", "\\"} & set(task.expert)
        if job.experts and is_bare_word and not beside_job(task.expert, file.folder).exists():
            hint = choices_hint(task.expert, job.experts)
            raise file.error(place, f"'{task.expert}' isn't in `experts`. {hint}")
        yield task.expert, task.name, locator.find_merged(task.expert, None, None, place, notices)
