"""A job that has passed the check, with its checkpoints found and its rows read."""

from dataclasses import dataclass, field
from typing import Any, Literal

from raymerge.config.anchor import Anchor
from raymerge.config.job import Job, Polish
from raymerge.config.tasks import Sampling, Split
from raymerge.models.checkpoints.checkpoint import Checkpoint
from raymerge.models.checkpoints.hub_names import commit_of
from raymerge.models.heads.mean_head import MeanHead, mean_head
from raymerge.models.layout.layers import Layout
from raymerge.tasks.example import Example, Limits, Tokens
from raymerge.tasks.outputs import Outputs
from raymerge.tasks.task import Task

Command = Literal["search", "merge", "eval"]


@dataclass(frozen=True)
class Expert:
    name: str
    checkpoint: Checkpoint
    #: Empty unless its activation Grams are needed.
    calibration: list[Tokens] = field(default_factory=list)


@dataclass(frozen=True)
class CalibrationSet:
    """Rows on which the merged model should do as `teacher` does.

    There is one for each expert, and one for the base if a task with no expert has such rows.
    """

    name: str
    teacher: Checkpoint
    #: In a fixed random order.
    rows: list[Example]
    #: The sets' weights have a mean of 1.
    weight: float
    #: How a generator's answer ends, where the teacher has to write one.
    max_new_tokens: int
    stop: tuple[str, ...]
    #: A classifier's. It is the teacher itself, unless it is one of CLIP's.
    head: Checkpoint
    outputs: Outputs
    sampling: Sampling | None = None
    limits: Limits = field(default_factory=Limits)
    #: How an answer's first token is drawn, if not as the rest are.
    first_token: Sampling | None = None
    #: Whether the teacher's answers count even if they loop or are cut off.
    keeps_unfinished: bool = True

    @property
    def has_answers_to_write(self) -> bool:
        return self.outputs.follow_the_row and any(row.answer is None for row in self.rows)


@dataclass(frozen=True)
class Plan:
    command: Command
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
    #: Empty unless the method, the polish or the anchor needs them.
    calibration_sets: list[CalibrationSet]
    calibration_rows: int
    polish: Polish | None
    notices: list[str]
    #: The job's `experts`, in which one checkpoint may have several names.
    named_experts: dict[str, Checkpoint]
    #: The sources of sentence-transformers' modules, if the experts have those.
    embedders: list[Checkpoint]

    def tasks_with(self, split: Split) -> list[Task]:
        return [task for task in self.tasks if split in task.examples]

    @property
    def mean_head(self) -> MeanHead | None:
        """The head that the experts are to share, where the base has none to merge it from."""
        if not self.job.share_head or self.job.tasks or self.layout.is_whole:
            return None
        return mean_head([expert.checkpoint for expert in self.experts])

    @property
    def job_tasks(self) -> list[Task]:
        """The tasks that the job lists, without those that score agreement."""
        return [task for task in self.tasks if not task.stands_for]

    @property
    def expert_indices(self) -> dict[str, int]:
        """Each expert's place among `experts`, by every name that the job has for it."""
        places = {expert.checkpoint: index for index, expert in enumerate(self.experts)}
        named = {expert.name: expert.checkpoint for expert in self.experts} | self.named_experts
        return {name: places[checkpoint] for name, checkpoint in named.items()}

    @property
    def has_answers_to_write(self) -> bool:
        return any(each.has_answers_to_write for each in self.calibration_sets)

    @property
    def has_additive_metrics(self) -> bool:
        """Whether every task's score on all rows follows from its scores on the rungs."""
        return all(task.metric.is_additive for task in self.tasks)

    @property
    def model_config(self) -> Any:
        return self.layout.family.merged_config(self.base)

    @property
    def hub_revisions(self) -> dict[str, str | None]:
        judges = [task.scorer.judging.model for task in self.tasks if task.scorer.judging]
        experts = [item.checkpoint for item in self.experts]
        used = dict.fromkeys([self.base, self.anchor_checkpoint, self.tokenizer, *experts, *judges])
        names = [item.hub_name for item in used if item]
        # A name that is used at two revisions has them in the job already.
        return {
            item.hub_name: commit_of(item)
            for item in used
            if item and item.hub_name and names.count(item.hub_name) == 1
        }
