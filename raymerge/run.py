"""The steps that make and choose a model, on one plan and one Ray session."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from functools import partial

from raymerge import sizing
from raymerge.assembly.candidate import Blend, Candidate, Solve
from raymerge.assembly.preparation import Preparation
from raymerge.bill import POLISH_SHARE, TRIALS_SHARE
from raymerge.checkpoints.reading import Checkpoint
from raymerge.cluster import teaching
from raymerge.cluster.fleet import Fleet
from raymerge.cluster.scorers import ScorerPool, ScorerSetup
from raymerge.cluster.stages import Stages
from raymerge.cluster.tasks import TaskRunner
from raymerge.cluster.trackers import TrackerRelay
from raymerge.cluster.trial_actor import Problem
from raymerge.cluster.tuning import run_trials
from raymerge.engines.protocol import EngineSettings
from raymerge.errors import RaymergeError
from raymerge.evaluation import Evaluation, ReplyCache, row_sets
from raymerge.grading import Grader
from raymerge.methods import method_of
from raymerge.output import TRACKERS, Output
from raymerge.plan import Plan
from raymerge.polishing import Polisher, polish_steps
from raymerge.progress import Progress
from raymerge.report.trials import Refresher, write_trials
from raymerge.scorer import Model
from raymerge.searching import selection
from raymerge.searching.dispatcher import Budget
from raymerge.searching.journal import Journal, Trial, grades_in
from raymerge.searching.selection import Choice
from raymerge.searching.space import BmmSpace, Space, TwoSidedSpace
from raymerge.statistics.holds import Hold
from raymerge.statistics.store import LOCKS, Entry, Store
from raymerge.storage import places
from raymerge.storage.locks import locked
from raymerge.tasks.metrics import Marks
from raymerge.tasks.objective import Objective
from raymerge.teaching.course import Course
from raymerge.two_sided.rounds import Iterate, Round, plan_rounds


@dataclass(frozen=True)
class Polished:
    model: Checkpoint
    polisher: Polisher


class Run:
    def __init__(
        self,
        plan: Plan,
        output: Output,
        journal: Journal,
        progress: Progress,
        fleet: Fleet,
        settings: EngineSettings,
        hold: Hold,
    ) -> None:
        self.plan, self.output, self.journal, self.progress = plan, output, journal, progress
        self.out, self.fleet, self.settings = output.folder, fleet, settings
        self.store = Store(plan.job.store)
        #: Both are replaced once the experts have answered the validation rows.
        self.objective = Objective(plan.job)
        self._grader = Grader({task.name: task for task in plan.tasks}, with_closeness=False)
        self.space = _space(plan)
        #: Pieces of statistics that were `computed` and `reused`.
        self.statistics: Counter[str] = Counter(computed=0, reused=0)
        self._course = Course.of(plan, self.store, self.settings)
        self._preparation = Preparation.of(plan, self.store, self.settings.on_gpu, self._course)
        self._runner = TaskRunner(fleet.on_single_gpus(), progress)
        self._stages = Stages(self._preparation, self._runner)
        self._rungs = row_sets(plan, "validation")
        self._cache = ReplyCache(plan, self.settings, self.store, self._key_of)
        self._last_round: Round | None = None
        #: Tells apart two makings of that round, which may differ by more than rounding.
        self._making: str | None = None
        self._is_resumed = bool(journal.trials)
        self._hold = hold
        #: The rounds and the polish, whose keys no other job is likely to share.
        self._own_entries: list[Entry] = []
        shared = (*self._course.note_entries, *self._preparation.entries)
        hold.add([*(entry.name for entry in shared), *_planned_entries(plan)])

    def prepare(self) -> None:
        self.statistics.update(self._stages.compute_statistics(self.plan))
        writers = ScorerSetup.of(self.plan, self.settings, self.fleet, layers=[])
        self.statistics.update(teaching.take_notes(self._course, writers, self.fleet, self._runner))
        self._stages.build_anchors()

    def given_anchor(self, name: str | None = None) -> Candidate:
        """At the job's scale, or else the method's usual one."""
        name = name or next(iter(self.plan.anchors))
        anchor = self.plan.anchors[name]
        usual = method_of(anchor).usual_scale
        return Candidate(name, usual if anchor.scale is None else anchor.scale)

    def given_change(self) -> Solve | Blend | None:
        """What the job's `method` does to the anchor, with no search."""
        method = self.plan.job.method
        if method.is_two_sided:
            emphasis = (method.emphasis.get(lesson.name, 0.0) for lesson in self.plan.lessons)
            return Blend(method.scale, method.reach, tuple(emphasis))
        is_anchor = not method.solves and all(set(block) == {1} for block in method.scale)
        return None if is_anchor else Solve(method.ridge, method.scale, method.mix)

    @contextmanager
    def scorers(self, setup: ScorerSetup) -> Iterator[Evaluation]:
        with ScorerPool(setup, self.fleet) as pool:
            yield Evaluation(self.plan, pool, self._grader, self._cache, self.progress)

    def consult_references(self, evaluation: Evaluation) -> None:
        # The paper's searcher sees nothing but the score.
        with_closeness = self.plan.job.preset != "paper"
        references = evaluation.consult_references(with_closeness)
        self._grader, self.objective = evaluation.grader, Objective(self.plan.job, references)

    def choose_anchor(self) -> Choice:
        with self.scorers(self._setup(None, None)) as evaluation:
            self.consult_references(evaluation)
            if recorded := self.journal.anchor:
                return Choice(Candidate(recorded["name"], recorded["scale"]), grades_in(recorded))
            candidates = self._anchor_candidates()
            choice = selection.choose_anchor(
                candidates,
                len(self._rungs),
                partial(evaluation.rungs, "Anchors"),
                self.objective,
                is_only_a_start=self.plan.job.method.is_two_sided,
            )
        name, scale = choice.candidate.anchor, choice.candidate.anchor_scale
        value = self.objective.value(choice.marks)
        self.journal.append(
            "anchor", name=name, scale=scale, objective=value, **vars(choice.grades)
        )
        score = self.objective.mean(choice.marks)
        self.progress.say(
            f"The anchor, {name} at scale {scale:g}, scores {score:.4f} on validation."
        )
        scales = [each.anchor_scale for each in candidates]
        is_at_edge = len(scales) > 1 and scale in (min(scales), max(scales))
        if is_at_edge and not self.plan.job.method.is_two_sided:
            key = "method.scale" if self.plan.job.method.is_plain else "method.anchor.scale"
            self.progress.say(f"That is the edge of its grid: try `{key}` with another --out.")
        return choice

    def solve(self, anchor: Candidate) -> ScorerSetup:
        """Put all that trials share into the object store, after the two-sided rounds if any."""
        plan, method, solved = self.plan, self.plan.job.method, None
        if method.is_two_sided:
            rank, responds = sizing.moment_rank(plan), sizing.has_responses(plan)
            self.progress.say(f"Moments: {f'compact, of rank {rank}' if rank else 'dense'}.")
            start = Iterate(self._preparation.anchor_entries[anchor.anchor], anchor.anchor_scale)
            rounds = plan_rounds(
                self._course, self.store, start, method.rounds, rank, method.ridge, responds
            )
            last = self._last_round = rounds[-1]
            entries = [entry for own in rounds for entry in (*own.moment_entries, own.path)]
            with self._making_alone(entries, "rounds"):
                solved, counts = teaching.run_rounds(rounds, start, self.store, self._runner)
                self._making = self.store.recall("makings", last.path.key)
            self.statistics.update(counts)
        return self._setup(anchor, solved)

    def search(self, setup: ScorerSetup, anchor: Choice) -> None:
        journal, objective, asked = self.journal, self.objective, self.plan.job.search
        budget = Budget(self.plan.trials, asked.time, partial(self.fleet.has_spent, TRIALS_SHARE))
        table = Refresher(self._write_trials)
        table.refresh()
        if budget.is_spent(len(journal.ended), journal.search_seconds):
            return
        rungs, grader = self._rungs, self._grader
        problem = Problem(setup, asked, self.space, anchor.candidate, rungs, grader, objective)
        completed = [objective.value(t.marks) for t in journal.ended if t.status == "completed"]
        start = objective.value(anchor.marks)
        allowed = asked.time and asked.time - journal.search_seconds
        with self.progress.stage("Trials", budget.trials, len(journal.ended), allowed) as advance:

            def on_ended(trial: Trial) -> None:
                table.note_change()
                if trial.error:
                    self.progress.say(f"Trial {trial.number} failed: {trial.error}")
                if trial.status == "completed":
                    completed.append(objective.value(trial.marks))
                advance(f"Best {max(completed, default=0):.4f}, anchor {start:.4f}.")

            try:
                hooks = on_ended, table.refresh_if_due, self._trackers()
                run_trials(problem, self.fleet, journal, budget, *hooks)
            except BaseException:
                # The first error is the one to see.
                with suppress(RaymergeError):
                    table.refresh()
                raise
            table.refresh()
        self.output.add(TRACKERS)
        if budget.is_out_of_money():
            self.progress.say("No more trials start: the rest of the GPU-hours is for finishing.")

    def choose_winner(self, setup: ScorerSetup, anchor: Choice) -> Choice:
        with self.scorers(setup) as evaluation:
            finalists = selection.score_finalists(
                anchor.candidate,
                self.journal.ended,
                self.space,
                self.plan.job.search.finalists,
                len(self._rungs),
                partial(evaluation.rungs, "Finalists"),
                self.objective,
            )
            if not self.plan.correlations:
                return selection.choose_winner(anchor, finalists, self.objective)
            finalists.sort(key=lambda own: selection.merit(own.marks, self.objective), reverse=True)
            choices = [anchor, *finalists[: self.plan.job.search.finalists]]
            exact = [
                replace(own, grades=replace(own.grades, marks=self.marks_of(evaluation, own)))
                for own in choices
            ]
        return choices[exact.index(selection.choose_winner(exact[0], exact[1:], self.objective))]

    def marks_of(self, evaluation: Evaluation, choice: Choice) -> Marks:
        """Return its marks on all validation rows, as `raymerge eval` would give them.

        A correlation isn't the mean of its rungs', and a resumed run may have remade its rounds.
        """
        is_remade = self._is_resumed and isinstance(choice.candidate.change, Blend)
        if self.plan.correlations or is_remade:
            return evaluation.whole("Finalists on validation rows", choice.candidate, "validation")
        return choice.marks

    def polish(self, setup: ScorerSetup, start: Candidate) -> Polished | None:
        plan = self.plan
        if plan.polish is None:
            return None
        rank, seed = sizing.polish_rank(plan), plan.job.search.seed
        options = polish_steps(plan), plan.polish.learning_rate, rank, seed
        # The anchor's recipe has no rounds, and so no moments to whiten the steps with.
        last_round = self._last_round if start.change else None
        polisher = Polisher(self._course, *options, last_round)
        measured = last_round and last_round.path.key
        entry = self.store.entry(
            "polished", self._key_of(start), self._course.key, options, measured
        )
        may_give_up = plan.polish.keep == "if-better"

        def gives_up() -> bool:
            return may_give_up and self.fleet.has_spent(POLISH_SHARE)

        with self._making_alone([entry], "polish"):
            is_there = places.size_of(entry.folder / places.MODEL_MARK) is not None
            if not (is_there and Checkpoint(places.readable_model(entry.folder)).is_whole()):
                entry.remove()
                if rank:
                    self.progress.say(
                        f"The polish trains changes of rank {rank}, not whole weights."
                    )
                work = polisher, setup.layers, start, entry.folder
                if not teaching.run_polish(*work, self._runner, gives_up):
                    self.progress.say("The polish was given up: the GPU-hours are nearly spent.")
                    return None
        return Polished(Checkpoint(places.readable_model(entry.folder)), polisher)

    def drop_own_entries(self) -> None:
        if self._own_entries and not self.plan.job.resources.keep_rounds:
            self._hold.drop(self._own_entries)

    @contextmanager
    def _making_alone(self, entries: list[Entry], stage: str) -> Iterator[None]:
        """Hold these entries, and wait for any other run that is making them."""
        self._hold.add(entry.name for entry in entries)
        self._own_entries += entries

        def on_waiting() -> None:
            self.progress.give_notice(f"Waiting for another run on this store to end its {stage}.")
            self.fleet.update_bill()

        with locked(self.store.place / LOCKS / entries[-1].key, on_waiting):
            yield

    def _setup(self, chosen: Candidate | None, solved: Iterate | None) -> ScorerSetup:
        layers = self._stages.place_layers(chosen, solved)
        return ScorerSetup.of(self.plan, self.settings, self.fleet, layers)

    def _anchor_candidates(self) -> list[Candidate]:
        """The usual one first, and then those nearest to it, which is how ties are broken."""
        candidates = []
        for name, anchor in self.plan.anchors.items():
            usual = self.given_anchor(name).anchor_scale
            scales = method_of(anchor).scales
            if len(self.plan.anchors) > 1 and self.plan.job.method.is_two_sided:
                # The rounds undo most of a poor scale, so a coarse grid will do.
                scales = scales[1:-1:2]
            ordered = sorted({usual, *scales}, key=lambda scale: (abs(scale - usual), scale))
            candidates += [
                Candidate(name, x) for x in (ordered if anchor.scale is None else [usual])
            ]
        return candidates

    def _key_of(self, model: Model) -> object:
        if isinstance(model, Checkpoint):
            return self.store.fingerprint(model)
        sources: list[str] = []
        if isinstance(model.change, Solve):
            sources = [entry.key for entry in self._preparation.moment_entries.values()]
        elif model.change and self._last_round:
            sources = [self._last_round.path.key, *filter(None, [self._making])]
        if (layout := self.plan.layout).dtype != layout.base_dtype:
            sources.append(str(layout.dtype))
        return self._preparation.anchor_entries[model.anchor].key, asdict(model), sources

    def _trackers(self) -> list[TrackerRelay]:
        asked, say = self.plan.job.trackers, self.progress.say
        if not asked.model_fields_set:
            return []
        return [TrackerRelay(asked, self.out / TRACKERS, self.journal, self.objective, say)]

    def _write_trials(self) -> None:
        tasks = [task.name for task in self.plan.tasks_with("validation")]
        ended, names = self.journal.ended, self.space.dimensions
        write_trials(self.out / "trials.csv", ended, self.objective, tasks, names)
        self.output.publish("trials.csv")


def _planned_entries(plan: Plan) -> set[str]:
    """Name the pixels and CLIP heads that the check has put in the store."""
    rows = [row for task in plan.tasks for own in task.examples.values() for row in own]
    tokens = [row.tokens for row in (*rows, *(row for own in plan.lessons for row in own.rows))]
    tokens += [row for expert in plan.experts for row in expert.calibration]
    heads = [task.head for task in plan.tasks if task.head and plan.layout.family == "clip"]
    albums = {own["picture"].album.file.stem for own in tokens if "picture" in own}
    return {f"pixels/{key}" for key in albums} | {f"heads/{head.folder.name}" for head in heads}


def _space(plan: Plan) -> Space:
    shape = plan.job, plan.layout.generates, plan.layout.depth
    if not plan.job.method.is_two_sided:
        return BmmSpace(*shape)
    lessons = [lesson.name for lesson in plan.lessons] if sizing.has_responses(plan) else []
    return TwoSidedSpace(*shape, lessons)
