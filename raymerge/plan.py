"""A job that has passed the check, with its checkpoints found and its rows read."""

from dataclasses import dataclass, field

from raymerge.checkpoints.layout import Layout
from raymerge.checkpoints.reading import Checkpoint
from raymerge.job import Job, Polish
from raymerge.job_anchor import Anchor
from raymerge.job_tasks import Split
from raymerge.methods import method_of
from raymerge.protocol import paper_protocol
from raymerge.tasks.example import Example, Tokens
from raymerge.tasks.task import Task

_TWO_SIDED_TRIALS = 24


@dataclass(frozen=True)
class Expert:
    name: str
    checkpoint: Checkpoint
    #: Empty unless its activation Grams are needed.
    calibration: list[Tokens] = field(default_factory=list)


@dataclass(frozen=True)
class Lesson:
    """Rows on which the merged model should do as `teacher` does.

    There is one for each expert, and one for the base if a task with no expert has such rows.
    """

    name: str
    teacher: Checkpoint
    #: In a fixed random order.
    rows: list[Example]
    #: The lessons' weights have a mean of 1.
    weight: float
    #: How a generator's answer ends, where the teacher has to write one.
    max_new_tokens: int
    stop: tuple[str, ...]
    #: A classifier's. It is the teacher itself, unless it is one of CLIP's.
    head: Checkpoint


@dataclass(frozen=True)
class Plan:
    #: With its method settled, if it gave none.
    job: Job
    base: Checkpoint
    layout: Layout
    experts: list[Expert]
    tasks: list[Task]
    #: The source of the tokenizer, or of the image processor.
    tokenizer: Checkpoint | None
    #: Those that the run chooses among, by name.
    anchors: dict[str, Anchor]
    anchor_checkpoint: Checkpoint | None
    #: The kinds of Gram that BMM will solve with: none, one, or two when they are mixed.
    gram_kinds: tuple[str, ...]
    #: Empty unless the two-sided solve, the polish or the anchor needs them.
    lessons: list[Lesson]
    calibration_rows: int
    polish: Polish | None
    notices: list[str]
    #: The job's `experts`, in which one checkpoint may have several names.
    named_experts: dict[str, Checkpoint]

    def tasks_with(self, split: Split) -> list[Task]:
        return [task for task in self.tasks if split in task.examples]

    @property
    def correlations(self) -> list[str]:
        """The names of the tasks whose score is one."""
        return [task.name for task in self.tasks if task.spec.kind == "text-regression"]

    @property
    def collects_grams(self) -> bool:
        """RegMean++ has calibration rows too, but makes Grams of its own."""
        anchors = [own for own in self.anchors.values() if not own.is_built_whole]
        return "activations" in self.gram_kinds or any(method_of(a).needs_grams for a in anchors)

    @property
    def statistics(self) -> str | None:
        """The value of `method.statistics` that gives `gram_kinds`."""
        return "mixed" if len(self.gram_kinds) > 1 else next(iter(self.gram_kinds), None)

    @property
    def trials(self) -> int | None:
        """None if only time limits the search."""
        search, name = self.job.search, self.job.method.name
        if name not in ("bmm", "two-sided"):
            return 0
        usual = paper_protocol(self.layout.generates).trials if name == "bmm" else _TWO_SIDED_TRIALS
        return search.trials or (None if search.time else usual)

    @property
    def hub_revisions(self) -> dict[str, str | None]:
        judges = [task.marker.judging.model for task in self.tasks if task.marker.judging]
        experts = [item.checkpoint for item in self.experts]
        used = dict.fromkeys([self.base, self.anchor_checkpoint, self.tokenizer, *experts, *judges])
        names = [item.hub_name for item in used if item]
        # A name that is used at two revisions has them in the job already.
        return {
            item.hub_name: item.revision
            for item in used
            if item and item.hub_name and names.count(item.hub_name) == 1
        }
