"""A job becomes a plan only if its checkpoints and data are fit for the work."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from importlib.util import find_spec

from raymerge.config.anchor import Anchor
from raymerge.config.job import Job, Method, Polish
from raymerge.config.job_file import JobFile, KeyPath
from raymerge.config.paper import paper_protocol
from raymerge.config.tasks import SPLITS, TaskSpec
from raymerge.config.values import beside_job
from raymerge.errors import choices_hint
from raymerge.evaluation.engines import require_engine
from raymerge.methods.rules import rule_of
from raymerge.models.checkpoints.checkpoint import Checkpoint
from raymerge.models.checkpoints.edits import Edits
from raymerge.models.checkpoints.expert_mean import ExpertMean
from raymerge.models.checkpoints.finder import Finder
from raymerge.models.checkpoints.stated_base import BaseFinder
from raymerge.models.checkpoints.training_shards import require_gathered
from raymerge.models.checks.lineage import Lineage, against_base
from raymerge.models.heads.task_heads import has_scorable_head, require_scorable
from raymerge.models.layout.discovery import find_layout, with_dtype
from raymerge.models.layout.layers import Layout
from raymerge.models.layout.parts import as_adapter, restricted
from raymerge.pipeline.planning.agreement import agreement_tasks, held_out_share
from raymerge.pipeline.planning.anchor_choice import rival_anchors, settle_anchor
from raymerge.pipeline.planning.base_choice import (
    BaseChoice,
    names_its_base,
    starting_at_the_average,
)
from raymerge.pipeline.planning.calibration import read_calibration_sets
from raymerge.pipeline.planning.checkpoint_check import (
    check_checkpoints,
    embedders,
    require_shared_head,
    settle_edits,
    shares_head,
)
from raymerge.pipeline.planning.effort import settle_effort
from raymerge.pipeline.planning.held_out import separate, without_unlabelled_tests
from raymerge.pipeline.planning.patterns import is_one_pattern, with_patterns_expanded
from raymerge.pipeline.planning.task_defaults import with_settled_tasks
from raymerge.pipeline.planning.task_reader import CalibrationFile, TaskReader
from raymerge.pipeline.planning.tokenizer_choice import choose_image_processor, choose_tokenizer
from raymerge.pipeline.planning.weights_check import check_weights
from raymerge.tasks.kinds import kind_of
from raymerge.tasks.kinds.kind import TaskSources
from raymerge.tasks.plan import CalibrationSet, Command, Expert, Plan
from raymerge.tasks.task import Task

_DISTILLATION_ROWS = 1024


@dataclass(frozen=True)
class ResumeState:
    """What an earlier start of a run settled, and a later one keeps."""

    #: The commit of each hub name.
    revisions: Mapping[str, str] = field(default_factory=dict)
    chooses_anchor: bool = False
    #: Whether it has that release's rounds and trials, and its polish after them.
    is_first_release: bool = False
    has_mean_base: bool = False


def make_plan(file: JobFile, command: Command, resumed: ResumeState | None = None) -> Plan:
    return Planner(file, command, resumed or ResumeState()).plan()


def tasks_without_rows(job: Job) -> list[str]:
    """Name the tasks that have no file of any use, and whose experts have none either."""
    taught = {name for name, source in job.experts.items() if source.calibration}
    return [task.name for task in job.tasks if task.expert not in taught and not _has_rows(task)]


def _has_rows(task: TaskSpec) -> bool:
    return task.has_rows("calibration") or any(map(task.has_rows, SPLITS))


class Planner:
    _reads_weights = True

    def __init__(self, file: JobFile, command: Command, resumed: ResumeState) -> None:
        self.file, self.job, self.command, self.resumed = file, file.job, command, resumed
        self.experts: dict[Checkpoint, Expert] = {}
        self.places: dict[Checkpoint, KeyPath] = {}
        self.by_name: dict[str, Checkpoint] = {}
        self.notices: list[str] = []
        self._base: Checkpoint | None = None

    def plan(self) -> Plan:
        is_one_run = is_one_pattern(self.file)
        self.file = with_patterns_expanded(self.file, self.notices)
        if self._reads_weights:
            self.file = without_unlabelled_tests(self.file, self.notices)
        job = self.job = self.file.job
        self._require_data_for_purpose()
        with self.file.blaming("engine"):
            require_engine(job.engine, kind_of(job.tasks[0]) if job.tasks else None)
        self._require_trackers()
        if job.objective.length_penalty and not (job.tasks and kind_of(job.tasks[0]).generates):
            raise self.file.error(("objective", "length_penalty"), "no task generates. Remove it.")
        insists_on_sharing = bool(job.share_head)
        if is_one_run and job.share_head is None:
            job = self.job = job.with_defaults(share_head=True)
            self.file = replace(self.file, job=job)
        base = self._base = self._find_base()
        if is_one_run or isinstance(base, ExpertMean):
            job = self.job = starting_at_the_average(job)
            self.file = replace(self.file, job=job)
        self._find_experts()
        if self._reads_weights:
            self.file = with_settled_tasks(self.file, base, self.by_name)
            job = self.job = self.file.job
        anchor = None
        if (source := job.method.anchor).checkpoint and self.command != "eval":
            anchor = self._find_merged(source.checkpoint, source.revision, None, "method", "anchor")
        others = [*self.experts, *filter(None, [anchor])]
        with self.file.blaming("base"):
            widest = self._layout(base, others)
        self._require_kinds_fit(base, widest)
        if insists_on_sharing and self._reads_weights:
            require_shared_head(self.file, widest, list(self.experts))
        tokenizer, edits = self._check_checkpoints(base, widest, others)
        base, tokenizer = replace(base, edits=edits), tokenizer and replace(tokenizer, edits=edits)
        widest = self._layout(base, others) if "vocab_size" in edits.settings else widest
        layout = with_dtype(widest, job.export.dtype)
        if widest.dtype.itemsize > max(layout.dtype.itemsize, layout.base_dtype.itemsize):
            self.notices.append(
                f"export.dtype is {job.export.dtype}, which rounds away much of the experts' "
                "smaller changes. `auto` would keep them."
            )
        with self.file.blaming("only", "layers"):
            layout = restricted(layout, job.only) if job.only else layout
        if job.export.lora and layout.generates and self.command != "eval":
            layout = as_adapter(layout)
            self.notices.append(
                "An adapter holds only the layers' matrices, so with `export.lora` the embeddings, "
                "norms, biases and any routed experts stay the base's, in model/ too."
            )
        job = self.job = job.model_copy(update={"method": self._settle_method(base, layout)})
        effort = self._settle_polish(), self.command, self.resumed.is_first_release
        job, polish, stops_early = settle_effort(job, *effort)
        self.job = job
        self._require_blocks_fit(layout.depth)
        self._require_posterior_fits(layout, polish)
        default = settle_anchor(self.file, job.method.anchor, base.config.model_type)
        with self.file.blaming("method"):
            names = {*job.experts, *(expert.name for expert in self.experts.values())}
            check_weights(default, names, len(self.experts), layout, self.notices)
        anchors = {default.name or "checkpoint": default}
        if self.command == "search":
            has_several = self.resumed.chooses_anchor
            anchors = rival_anchors(self.file, job, default, layout, has_several, self.notices)
        self._notice_unsolved(layout, default)
        with self.file.blaming("tokenizer"):
            named = tokenizer if job.tokenizer else None
            embedding = embedders(self.file, base, self.experts, named)
        self._require_export_fits(base, layout)
        gram_kinds = self._choose_gram_kinds()
        calibrates = "activations" in gram_kinds or rule_of(default).needs_grams
        distils = job.method.is_two_sided or polish is not None
        teaches = distils or rule_of(default).needs_teachers
        limit = job.rows.calibration or self._default_rows(layout, distils)
        tasks, calibration_sets = [], []
        if job.tasks or calibrates or teaches:
            reader = self._reader(base, layout, tokenizer)
            reader.sources.embedders = embedding
            experts = [self.by_name.get(task.expert or "") for task in job.tasks]
            tasks = [reader.task(index, expert) for index, expert in enumerate(experts)]
            standing_in = []
            if self._reads_weights and (share := held_out_share(job, self.command, polish)):
                files = self._calibration_files(base)
                standing_in = agreement_tasks(files, tasks, self.experts, reader, share)
            if calibrates:
                self._read_calibration(base, reader, limit)
            if teaches:
                calibration_sets = self._read_calibration_sets(base, layout, tasks, reader, limit)
            if standing_in:
                tasks, specs = tasks + standing_in, [task.spec for task in standing_in]
                job = job.with_defaults(tasks=[*job.tasks, *specs], hold_out=share)
        return Plan(
            self.command, job, base, layout, list(self.experts.values()), tasks, tokenizer,
            anchors, anchor,
            gram_kinds, calibration_sets, limit, polish, list(dict.fromkeys(self.notices)),
            {name: self.by_name[name] for name in job.experts}, embedding, stops_early,
        )  # fmt: skip

    def _layout(self, base: Checkpoint, others: list[Checkpoint]) -> Layout:
        return find_layout(base, self._generates(), others, shares_head(self.job, base))

    def _check_checkpoints(
        self, base: Checkpoint, layout: Layout, others: list[Checkpoint]
    ) -> tuple[Checkpoint | None, Edits]:
        """Return the source of the tokenizer or image processor, and the edits to the base."""
        named = None
        if self.job.tokenizer:
            name, revision = self.job.tokenizer.checkpoint, self.job.tokenizer.revision
            named = self.by_name.get(name) or self._find(name, revision, "tokenizer")
        given = self.file, named, base, self.by_name, self.notices
        places = {checkpoint: self.places[checkpoint] for checkpoint in others}
        self.notices += check_checkpoints(self.file, base, layout, places)
        if layout.sees_images:
            return choose_image_processor(*given), Edits()
        source = choose_tokenizer(*given, layout.generates)
        return source, settle_edits(self.file, base, layout, places, source, self.notices)

    def _notice_unsolved(self, layout: Layout, anchor: Anchor) -> None:
        rule, method = rule_of(anchor), self.job.method
        shapes = (item for layer in layout.layers[:-1] for item in layer.shapes.items())
        stacked = next((name for name, shape in shapes if len(shape) == 3 and min(shape) > 1), None)
        serves_all = method.is_plain and (anchor.tensors or rule.tensors) == "all"
        if stacked and not serves_all and self.command != "eval":
            self.notices.append(
                f"Tensors such as {stacked} hold several matrices, and aren't solved or "
                "decomposed. `task-arithmetic`, `ties` and `dare` merge them; others average them."
            )

    def _check_heads(self, layout: Layout, calibration_sets: list[CalibrationSet]) -> None:
        for calibration_set in calibration_sets:
            with self.file.blaming(*self.places[calibration_set.teacher]):
                require_scorable(calibration_set.head, layout)

    def _reader(self, base: Checkpoint, layout: Layout, source: Checkpoint | None) -> TaskReader:
        if source is None:
            lacking = "image processor" if layout.sees_images else "tokenizer"
            if isinstance(base, ExpertMean):
                message = f"the experts have no {lacking}. Name a checkpoint that has theirs."
                raise self.file.error(("tokenizer",), message)
            raise self.file.error(("base",), f"{base} has no {lacking}. Save one beside it.")
        separation = separate(self.file, self.notices)
        given = self.file, base, layout, source, self._find, separation
        return TaskReader(TaskSources(*given, experts=self.by_name))

    def _default_rows(self, layout: Layout, distils: bool) -> int:
        method = self.job.method
        if distils and not method.is_bmm:
            return _DISTILLATION_ROWS
        asked = rule_of(method.anchor).calibration_rows if method.is_plain else None
        return asked or paper_protocol(layout.generates).calibration_rows

    def _require_kinds_fit(self, base: Checkpoint, layout: Layout) -> None:
        has_rows = self.job.tasks or any(x.calibration for x in self.job.experts.values())
        if has_rows and not layout.family.takes_rows:
            raise self.file.error(
                ("tasks", 0, "kind") if self.job.tasks else ("experts",),
                f"{base} is a {layout.architecture}, which can't do any kind of task. To merge it "
                "with no data, list its fine-tunes under `experts`, with no tasks or rows.",
            )
        for index, spec in enumerate(self.job.tasks):
            if not kind_of(spec).suits_family(layout.family):
                message = f"{base} is a {layout.architecture}, which can't do {spec.kind}."
                place = ("tasks", index, "kind")
                raise self.file.error(place, f"{message} Correct one of the two.")

    def _require_posterior_fits(self, layout: Layout, polish: Polish | None) -> None:
        job = self.job
        if not job.posterior or self.command == "eval":
            return
        is_drawn = layout.last_matrix not in layout.layers[-2].left_out
        if not job.method.is_bmm or polish or not is_drawn:
            message = (
                "it is that of `method: bmm`, unpolished, in the last MLP. Set that, or remove it."
            )
            raise self.file.error(("posterior",), message)
        tasks = [task for task in job.tasks if kind_of(task).classifies]
        if not job.objective.labels or not any(task.validation for task in tasks):
            message = "it needs labelled `validation` rows of a classification task. Add some."
            raise self.file.error(("posterior",), message)

    def _require_export_fits(self, base: Checkpoint, layout: Layout) -> None:
        asked = self.job.export
        if asked.classifiers and (layout.generates or layout.family.is_zero_shot):
            message = f"a {layout.architecture} has no trained heads. Remove this key."
            raise self.file.error(("export", "classifiers"), message)
        if asked.lora and not layout.generates:
            raise self.file.error(("export", "lora"), "it is for language models. Remove it.")
        if asked.lora and (base.edits.new_ids or "rope_parameters" in base.edits.settings):
            message = "an adapter can't hold the experts' new tokens or RoPE settings. Remove it."
            raise self.file.error(("export", "lora"), message)

    def _require_trackers(self) -> None:
        for name in ("wandb", "mlflow"):
            is_wanted = self.command == "search" and getattr(self.job.trackers, name) is not None
            if is_wanted and not find_spec(name):
                raise self.file.error(("trackers",), f"{name} isn't installed: pip install {name}.")

    def _require_data_for_purpose(self) -> None:
        tasks = self.job.tasks
        if self.command == "search" and not any(task.has_rows("validation") for task in tasks):
            raise self.file.error(
                ("tasks",),
                "a search needs a `validation` file, or a `data` file to split. Give one to each "
                "task, or use `raymerge merge`.",
            )
        if self.command == "eval" and not any(
            task.has_rows("validation") or task.test for task in tasks
        ):
            raise self.file.error(
                ("tasks",), "nothing to score. Add a `data`, `validation` or `test` file."
            )
        if self.command != "eval" and not self.job.experts and not any(t.expert for t in tasks):
            raise self.file.error((), "nothing to merge. Add `experts`, or an `expert` to a task.")
        for index, task in enumerate(tasks):
            if not task.expert and not _has_rows(task):
                message = "it has no expert and no rows. To guard the base, give it `calibration`."
                raise self.file.error(("tasks", index), message)
        if self.command == "search" and (names := tasks_without_rows(self.job)):
            self.notices.append(
                f"These tasks have no rows, so nothing shows what they lose: {', '.join(names)}."
            )

    @property
    def _finder(self) -> Finder:
        return Finder(self.file.folder, self.job.trust_remote_code, self._reads_weights)

    def _find_base(self) -> Checkpoint:
        if (base := self.job.base) and names_its_base(self.file):
            return self._find(base.checkpoint, base.revision, "base")
        finder = BaseFinder(self._finder, self.resumed.revisions)
        return BaseChoice(self.file, finder, self.notices).choose(self.resumed.has_mean_base)

    def _find(
        self, name: str, revision: str | None, *place: str | int, onto: Checkpoint | None = None
    ) -> Checkpoint:
        with self.file.blaming(*place):
            revision = revision or self.resumed.revisions.get(name)
            checkpoint = self._finder.find(name, revision, self._base, onto)
            # Read now, so that a fault is blamed on this place.
            _ = checkpoint.config
            if self._reads_weights:
                require_gathered(checkpoint)
        self.places.setdefault(checkpoint, place)
        return checkpoint

    def _find_merged(
        self, name: str, revision: str | None, lineage: Lineage | None, *place: str | int
    ) -> Checkpoint:
        """Find a checkpoint whose difference from the base is to be merged."""
        found = self._find(name, revision, *place)
        # The mean is of the experts as they are, so no adapter is moved onto it.
        if self._base and self._reads_weights and not isinstance(self._base, ExpertMean):
            tasks = self.job.tasks
            generates = kind_of(tasks[0]).generates if tasks else found.generates
            with self.file.blaming(*place):
                found = against_base(found, self._base, lineage, generates, self.notices)
            self.places.setdefault(found, place)
        return found

    def _find_experts(self) -> None:
        for name, source in self.job.experts.items():
            place: KeyPath = "experts", name
            if onto := source.onto:
                model = self._find(onto.checkpoint, onto.revision, *place, "onto")
                found = self._find(source.checkpoint, source.revision, *place, onto=model)
            else:
                found = self._find_merged(
                    source.checkpoint, source.revision, source.trained_on, *place
                )
            self._add_expert(name, name, found)
        for index, task in enumerate(self.job.tasks):
            if task.expert is None or task.expert in self.by_name:
                continue
            place = ("tasks", index, "expert")
            is_bare_word = "/" not in task.expert and "\\" not in task.expert
            is_folder = beside_job(task.expert, self.file.folder).exists()
            if self.job.experts and is_bare_word and not is_folder:
                hint = choices_hint(task.expert, self.job.experts)
                raise self.file.error(place, f"'{task.expert}' isn't in `experts`. {hint}")
            self._add_expert(
                task.expert, task.name, self._find_merged(task.expert, None, None, *place)
            )

    def _add_expert(self, reference: str, name: str, checkpoint: Checkpoint) -> None:
        self.by_name[reference] = checkpoint
        while any(expert.name == name for expert in self.experts.values()):
            name += "_"
        self.experts.setdefault(checkpoint, Expert(name, checkpoint))

    def _generates(self) -> bool:
        if self.job.tasks:
            return kind_of(self.job.tasks[0]).generates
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
        """Return the method, which by default is two-sided if the job has what that needs."""
        job = self.job
        if job.preset and not job.method.is_bmm:
            raise self.file.error(("preset",), "the paper's method is bmm. Remove one of the two.")
        if self.command == "eval":
            # Nothing is merged, so the workers needn't have room for the job's method.
            return Method.model_validate("average")
        if not job.method.is_two_sided:
            return job.method
        if job.method.is_default:
            bmm = job.method.model_copy(update={"name": "bmm"})
            if not self._calibration_files(base):
                return bmm
            for expert in self.experts.values():
                has_task = any(
                    self.by_name.get(t.expert or "") == expert.checkpoint for t in job.tasks
                )
                is_trained = not layout.family.is_zero_shot and has_scorable_head(expert.checkpoint)
                if not (layout.generates or has_task or is_trained):
                    self.notices.append(f"'{expert.name}' has no usable head: the method is bmm.")
                    return bmm
        if job.search.ridge:
            self.notices.append("search.ridge has no effect: it belongs to `method: bmm`.")
        return job.method

    def _settle_polish(self) -> Polish | None:
        job = self.job
        can_judge = any(task.has_rows("validation") for task in job.tasks)
        polish = job.polish or (Polish() if job.method.is_two_sided and can_judge else None)
        if self.command == "eval" or polish is None or polish.steps == 0:
            return None
        if polish.first and not job.method.is_two_sided:
            raise self.file.error(("polish", "first"), "it belongs to two-sided. Remove it.")
        if polish.keep == "if-better" and not can_judge:
            raise self.file.error(
                ("polish",),
                "nothing can judge it. Add a `validation` file, or `polish.keep: always`.",
            )
        return polish

    def _choose_gram_kinds(self) -> tuple[str, ...]:
        method = self.job.method
        solves = method.is_bmm if self.command == "search" else method.solves
        if method.is_two_sided or not solves:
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

    def _require_calibration(self, files: list[CalibrationFile]) -> None:
        for checkpoint, expert in self.experts.items():
            if not any(file.teacher == checkpoint for file in files):
                raise self.file.error(
                    self.places[checkpoint],
                    f"'{expert.name}' has no calibration rows. Add a `calibration` file, or use "
                    "`method: {name: bmm, statistics: data-free}` with `polish: false`.",
                )

    def _read_calibration(self, base: Checkpoint, reader: TaskReader, limit: int) -> None:
        files = [f for f in self._calibration_files(base) if f.spec is None or f.spec.expert]
        self._require_calibration(files)
        for file in files:
            with self.file.blaming(*file.place):
                rows = reader.gram_rows(file, limit)
            self.experts[file.teacher].calibration.extend(rows)

    def _read_calibration_sets(
        self, base: Checkpoint, layout: Layout, tasks: list[Task], reader: TaskReader, limit: int
    ) -> list[CalibrationSet]:
        files = self._calibration_files(base)
        self._require_calibration(files)
        teachers = {checkpoint: expert.name for checkpoint, expert in self.experts.items()}
        name = "base"
        while name in teachers.values():
            name += "_"
        teachers.setdefault(base, name)
        calibration_sets = read_calibration_sets(
            self.file, files, teachers, tasks, base, reader, limit
        )
        self._check_heads(layout, calibration_sets)
        names = [calibration_set.name for calibration_set in calibration_sets]
        for unknown in self.job.method.emphasis.keys() - names:
            message = f"no expert is named '{unknown}'. {choices_hint(unknown, names)}"
            raise self.file.error(("method", "emphasis", unknown), message)
        return calibration_sets
