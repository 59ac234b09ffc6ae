"""The check: a job becomes a plan only if its checkpoints and data are fit for the work."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from raymerge.checkpoints.compatibility import (
    extra_token_rows,
    require_descendant,
    require_same_vocabulary,
)
from raymerge.checkpoints.heads import head_tensors, is_classifier
from raymerge.checkpoints.layout import Layout, find_layout
from raymerge.checkpoints.reading import Checkpoint, find_checkpoint, load_tokenizer
from raymerge.engines import require_engine
from raymerge.errors import choices_hint
from raymerge.job import Anchor, AnchorName, Method, Polish
from raymerge.job_file import JobFile, Place
from raymerge.job_values import beside_job
from raymerge.lessons import CalibrationFile, read_lessons
from raymerge.methods import METHODS
from raymerge.plan import Expert, Lesson, Plan
from raymerge.protocol import paper_protocol
from raymerge.task_planning import TaskPlanner
from raymerge.tasks.task import Task
from raymerge.tokenizer_choice import choose_tokenizer

Purpose = Literal["search", "merge", "eval"]

_LESSON_ROWS = 1024
_RIVAL_ANCHORS: tuple[AnchorName, ...] = ("tsv", "iso-c", "task-arithmetic")
# Each rival is a float32 copy of the model, on disk and in the object store.
_MOST_WEIGHTS_FOR_RIVALS = 1e9


@dataclass(frozen=True)
class Begun:
    """What an earlier start of a run settled, and a later one keeps."""

    #: The commit of each hub name.
    revisions: Mapping[str, str] = field(default_factory=dict)
    chooses_anchor: bool = False


def make_plan(file: JobFile, purpose: Purpose, begun: Begun | None = None) -> Plan:
    return Planner(file, purpose, begun or Begun()).plan()


class Planner:
    def __init__(self, file: JobFile, purpose: Purpose, begun: Begun) -> None:
        self.file, self.job, self.purpose, self.begun = file, file.job, purpose, begun
        self.experts: dict[Checkpoint, Expert] = {}
        self.places: dict[Checkpoint, Place] = {}
        self.by_name: dict[str, Checkpoint] = {}
        self.notices: list[str] = []

    def plan(self) -> Plan:
        job = self.job
        self._require_data_for_purpose()
        with self.file.blaming("engine"):
            require_engine(job.engine, job.tasks[0].kind if job.tasks else None)
        base = self._find(job.base.checkpoint, job.base.revision, "base")
        self._find_experts()
        with self.file.blaming("base"):
            layout = self._layout(base)
        job = self.job = job.model_copy(update={"method": self._settle_method(base, layout)})
        polish = self._settle_polish()
        anchor = None
        if job.method.anchor.checkpoint and self.purpose != "eval":
            source = job.method.anchor
            anchor = self._find(source.checkpoint or "", source.revision, "method", "anchor")
        self._require_blocks_fit(layout.depth)
        tokenizer_source, tokenizer = self._check_checkpoints(base, layout, anchor)
        gram_kinds = self._choose_gram_kinds()
        anchor_method = METHODS.get(job.method.anchor.name or "")
        calibrates = self.purpose != "eval" and (
            "activations" in gram_kinds or bool(anchor_method and anchor_method.needs_grams)
        )
        teaches = self.purpose != "eval" and (job.method.is_two_sided or polish is not None)
        usual_rows = paper_protocol(layout.generates).calibration_rows
        if teaches and job.method.name != "bmm":
            usual_rows = _LESSON_ROWS
        limit = job.rows.calibration or usual_rows
        tasks, lessons = [], []
        if job.tasks or calibrates or teaches:
            reader = self._reader(base, layout, tokenizer)
            experts = [self.by_name.get(task.expert or "") for task in job.tasks]
            tasks = [reader.task(index, expert) for index, expert in enumerate(experts)]
            if calibrates:
                self._read_calibration(base, reader, limit)
            if teaches:
                lessons = self._read_lessons(base, layout, tasks, reader, limit)
        return Plan(
            job, base, layout, list(self.experts.values()), tasks, tokenizer_source,
            self._choose_anchors(layout), anchor, gram_kinds, lessons, limit, polish,
            list(dict.fromkeys(self.notices)),
        )  # fmt: skip

    def _open(self, name: str, revision: str | None) -> Checkpoint:
        checkpoint = find_checkpoint(name, revision, self.file.folder)
        _ = checkpoint.config, checkpoint.tensors
        return checkpoint

    def _layout(self, base: Checkpoint) -> Layout:
        return find_layout(base, self._generates())

    def _check_checkpoints(
        self, base: Checkpoint, layout: Layout, anchor: Checkpoint | None
    ) -> tuple[Checkpoint | None, Any]:
        """Gives the checkpoint whose tokenizer the job uses, and that tokenizer."""
        named = None
        if self.job.tokenizer:
            name, revision = self.job.tokenizer.checkpoint, self.job.tokenizer.revision
            named = self.by_name.get(name) or self._find(name, revision, "tokenizer")
        source = choose_tokenizer(self.file, named, base, self.by_name, self.notices)
        tokenizer = load_tokenizer(source) if source else None
        for checkpoint in filter(None, (*self.experts, anchor)):
            with self.file.blaming(*self.places[checkpoint]):
                require_descendant(checkpoint, base, layout)
                if rows := extra_token_rows(checkpoint, layout):
                    self.notices.append(f"{checkpoint} has {rows} rows of padding, left out.")
                if tokenizer and checkpoint.has_tokenizer():
                    theirs = load_tokenizer(checkpoint).get_vocab()
                    require_same_vocabulary(checkpoint, theirs, tokenizer.get_vocab())
        if (
            source
            and extra_token_rows(source, layout)
            and len(load_tokenizer(source)) > base.config.vocab_size
        ):
            raise self.file.error(
                ("tokenizer",),
                f"the tokenizer of {source} has a token that the base has no row for. "
                "Name another checkpoint as `tokenizer`.",
            )
        return source, tokenizer

    def _check_heads(self, layout: Layout) -> None:
        for checkpoint in self.experts:
            with self.file.blaming(*self.places[checkpoint]):
                head_tensors(checkpoint, layout)

    def _reader(self, base: Checkpoint, layout: Layout, tokenizer: Any) -> TaskPlanner:
        if tokenizer is None:
            raise self.file.error(("base",), f"{base} has no tokenizer. Save one beside it.")
        return TaskPlanner(self.file, base, layout, tokenizer, self._find, self.notices)

    def _require_data_for_purpose(self) -> None:
        tasks = self.job.tasks
        if self.purpose == "search" and not any(task.has_rows("validation") for task in tasks):
            raise self.file.error(
                ("tasks",), "a search needs a `validation` file. Add one, or use `raymerge merge`."
            )
        if self.purpose == "eval" and not any(
            task.has_rows("validation") or task.test for task in tasks
        ):
            raise self.file.error(
                ("tasks",), "nothing to score. Add a `validation` or `test` file."
            )
        if self.purpose != "eval" and not self.job.experts and not any(t.expert for t in tasks):
            raise self.file.error((), "nothing to merge. Add `experts`, or an `expert` to a task.")
        for index, task in enumerate(tasks):
            if task.test and task.test == task.validation:
                self.notices.append(
                    f"{self.file.origin.describe(('tasks', index, 'test'))}: this is also the "
                    "validation file, so its score will flatter whatever is chosen on it."
                )

    def _find(self, name: str, revision: str | None, *place: str | int) -> Checkpoint:
        with self.file.blaming(*place):
            checkpoint = self._open(name, revision or self.begun.revisions.get(name))
        self.places.setdefault(checkpoint, place)
        return checkpoint

    def _find_experts(self) -> None:
        for name, source in self.job.experts.items():
            checkpoint = self._find(source.checkpoint, source.revision, "experts", name)
            self._add_expert(name, name, checkpoint)
        for index, task in enumerate(self.job.tasks):
            if task.expert is None or task.expert in self.by_name:
                continue
            place = ("tasks", index, "expert")
            is_bare_word = "/" not in task.expert and "\\" not in task.expert
            is_folder = beside_job(task.expert, self.file.folder).exists()
            if self.job.experts and is_bare_word and not is_folder:
                hint = choices_hint(task.expert, self.job.experts)
                raise self.file.error(place, f"'{task.expert}' isn't in `experts`. {hint}")
            self._add_expert(task.expert, task.name, self._find(task.expert, None, *place))

    def _add_expert(self, reference: str, name: str, checkpoint: Checkpoint) -> None:
        self.by_name[reference] = checkpoint
        while any(expert.name == name for expert in self.experts.values()):
            name += "_"
        self.experts.setdefault(checkpoint, Expert(name, checkpoint))

    def _generates(self) -> bool:
        if self.job.tasks:
            return self.job.tasks[0].kind == "generation"
        return next(iter(self.experts)).generates

    def _require_blocks_fit(self, depth: int) -> None:
        counts = {
            ("search", "blocks"): self.job.search.blocks or 1,
            ("method", "ridge"): len(self.job.method.ridge),
            ("method", "scale"): len(self.job.method.scale),
            ("method", "reach"): len(self.job.method.reach),
        }
        for place, count in counts.items():
            if count > depth:
                message = f"{count} blocks can't be made of {depth} layers. Use {depth} or fewer."
                raise self.file.error(place, message)

    def _settle_method(self, base: Checkpoint, layout: Layout) -> Method:
        """A job with no method gets two-sided BMM if it has what that needs, and BMM if not."""
        job = self.job
        if job.preset and job.method.name != "bmm":
            raise self.file.error(("preset",), "the paper's method is bmm. Remove one of the two.")
        if self.purpose == "eval" or not job.method.is_two_sided:
            return job.method
        if "method" not in job.model_fields_set:
            if not self._calibration_files(base):
                return Method(name="bmm")
            for expert in self.experts.values():
                if not layout.generates and not is_classifier(expert.checkpoint):
                    self.notices.append(f"'{expert.name}' has no head, so the method is bmm.")
                    return Method(name="bmm")
        if job.search.ridge:
            self.notices.append("search.ridge has no effect: it belongs to `method: bmm`.")
        return job.method

    def _settle_polish(self) -> Polish | None:
        job = self.job
        can_judge = any(task.has_rows("validation") for task in job.tasks)
        polish = job.polish or (Polish() if job.method.is_two_sided and can_judge else None)
        if self.purpose == "eval" or polish is None or polish.steps == 0:
            return None
        if polish.keep == "if-better" and not can_judge:
            raise self.file.error(
                ("polish",), "nothing can judge it. Add a `validation` file, or `keep: always`."
            )
        return polish

    def _choose_anchors(self, layout: Layout) -> dict[str, Anchor]:
        method = self.job.method
        is_open = method.is_two_sided and "anchor" not in method.model_fields_set
        if is_open and self.purpose == "search":
            if layout.solved_count <= _MOST_WEIGHTS_FOR_RIVALS or self.begun.chooses_anchor:
                return {name: Anchor(name=name) for name in _RIVAL_ANCHORS}
            self.notices.append(
                f"At this size only one anchor is built, {method.anchor.name}. "
                "Set `method.anchor` for another."
            )
        return {method.anchor.name or "checkpoint": method.anchor}

    def _choose_gram_kinds(self) -> tuple[str, ...]:
        method = self.job.method
        solves = method.name == "bmm" if self.purpose == "search" else method.solves
        if self.purpose == "eval" or method.is_two_sided or not solves:
            return ()
        if method.statistics == "mixed":
            return ("activations", "data-free")
        if method.statistics:
            return (method.statistics,)
        files = [task.has_rows("calibration") for task in self.job.tasks]
        if any(files) or any(source.calibration for source in self.job.experts.values()):
            return ("activations",)
        self.notices.append("The job has no calibration files, so its statistics are data-free.")
        return ("data-free",)

    def _calibration_files(self, base: Checkpoint) -> list[CalibrationFile]:
        files = [
            CalibrationFile(path, ("experts", name, "calibration"), self.by_name[name], None)
            for name, source in self.job.experts.items()
            if (path := source.calibration)
        ]
        for index, spec in enumerate(self.job.tasks):
            if spec.has_rows("calibration"):
                teacher = self.by_name[spec.expert] if spec.expert else base
                place = ("tasks", index, "calibration")
                files.append(CalibrationFile(spec.calibration, place, teacher, spec))
        return files

    def _require_calibration(self, files: list[CalibrationFile], otherwise: str) -> None:
        for checkpoint, expert in self.experts.items():
            if not any(file.teacher == checkpoint for file in files):
                raise self.file.error(
                    self.places[checkpoint],
                    f"'{expert.name}' has no calibration rows. Add a `calibration` file, or use "
                    f"{otherwise}.",
                )

    def _read_calibration(self, base: Checkpoint, reader: TaskPlanner, limit: int) -> None:
        files = [f for f in self._calibration_files(base) if f.spec is None or f.spec.expert]
        self._require_calibration(
            files, "`statistics: data-free` with an anchor other than regmean"
        )
        for file in files:
            with self.file.blaming(*file.place):
                rows = reader.calibration(file.path, file.spec, limit)
            self.experts[file.teacher].calibration.extend(rows)

    def _read_lessons(
        self, base: Checkpoint, layout: Layout, tasks: list[Task], reader: TaskPlanner, limit: int
    ) -> list[Lesson]:
        files = self._calibration_files(base)
        self._require_calibration(files, "`method: {name: bmm, statistics: data-free}`, unpolished")
        teachers = {checkpoint: expert.name for checkpoint, expert in self.experts.items()}
        if not layout.generates:
            self._check_heads(layout)
        name = "base"
        while name in teachers.values():
            name += "_"
        teachers.setdefault(base, name)
        lessons = read_lessons(self.file, files, teachers, tasks, base, reader, limit)
        names = [lesson.name for lesson in lessons]
        for unknown in self.job.method.emphasis.keys() - names:
            message = f"no expert is named '{unknown}'. {choices_hint(unknown, names)}"
            raise self.file.error(("method", "emphasis", unknown), message)
        return lessons
