"""The steps that the commands share, on one plan and one Ray session."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from raymerge.assembly.candidate import Candidate
from raymerge.assembly.preparation import Preparation
from raymerge.checkpoints.export import export_model
from raymerge.checkpoints.heads import is_classifier
from raymerge.cluster.scorers import ScorerPool, ScorerSetup
from raymerge.cluster.session import cluster_nodes
from raymerge.cluster.stages import Stages
from raymerge.cluster.trial_actor import Problem
from raymerge.cluster.tuning import Budget, run_trials
from raymerge.engines import choose_engine
from raymerge.engines.protocol import EngineSettings
from raymerge.errors import RaymergeError
from raymerge.evaluation import Evaluation, MarkCache, row_sets
from raymerge.job import SPLITS
from raymerge.methods import METHODS, SCALES_NEAR_ONE
from raymerge.plan import Plan
from raymerge.progress import Progress
from raymerge.protocol import paper_protocol
from raymerge.report.recipe import write_recipe
from raymerge.report.result import RESULT_FORMAT, Result
from raymerge.report.trials import write_trials
from raymerge.searching.journal import Journal, Trial
from raymerge.searching.selection import Choice, choose_anchor_scale, choose_winner
from raymerge.searching.space import Space
from raymerge.sizing import Workers, size_workers, worker_bytes
from raymerge.statistics.store import Store
from raymerge.tasks.metrics import Marks, Objective


def choose_hardware(
    plan: Plan, progress: Progress, embedded: bool
) -> tuple[Workers, EngineSettings]:
    nodes = cluster_nodes()
    workers = size_workers(plan.job.resources, nodes, worker_bytes(plan))
    if not any(node.cpus >= workers.cpus and node.gpus >= workers.gpus for node in nodes):
        shortage = f"No node has room for a worker of {workers.cpus} CPU and {workers.gpus} GPU."
        if embedded:
            raise RaymergeError(f"{shortage} Lower `resources.cpus` or `resources.gpus`.")
        progress.say(f"{shortage} Waiting for the cluster to add one.")
    settings, notice = choose_engine(plan.job, plan.layout, bool(workers.gpus))
    if notice:
        progress.say(notice)
    progress.say(f"Workers: {workers}. Engine: {settings.name}, {settings.precision}.")
    return workers, settings


class Run:
    def __init__(
        self, plan: Plan, out: Path, journal: Journal, progress: Progress, embedded: bool
    ) -> None:
        self.plan, self.out, self.journal, self.progress = plan, out, journal, progress
        self.workers, self.settings = choose_hardware(plan, progress, embedded)
        self.store = Store(plan.job.store)
        self.objective = Objective(plan.job.tasks)
        self.space = Space(plan.job, plan.layout.generates, plan.layout.depth)
        preparation = Preparation.of(plan, self.store, self.settings.on_gpu)
        self.stages = Stages(preparation, self.workers, progress)
        self._rungs = row_sets(plan, "validation")
        self._cache = MarkCache(plan, self.settings, preparation, self.store)

    @property
    def given_anchor_scale(self) -> float:
        """The job's scale, or else the method's usual one."""
        anchor = self.plan.job.method.anchor
        if anchor.scale is not None:
            return anchor.scale
        return METHODS[anchor.name].usual_scale if anchor.name else 1.0

    def place_layers(self, anchor_scale: float | None) -> ScorerSetup:
        layers = self.stages.place_layers(anchor_scale)
        return ScorerSetup(self.plan, self.settings, self.workers, layers)

    @contextmanager
    def scorers(self, setup: ScorerSetup) -> Iterator[Evaluation]:
        with ScorerPool(setup) as pool:
            yield Evaluation(self.plan, pool, self._cache, self.progress)

    def choose_anchor(self) -> Choice:
        if recorded := self.journal.anchor:
            return Choice(Candidate(recorded["scale"]), recorded["marks"])
        anchor = self.plan.job.method.anchor
        scales = METHODS[anchor.name].scales if anchor.name else SCALES_NEAR_ONE
        with self.scorers(self.place_layers(None)) as evaluation:
            choice = choose_anchor_scale(
                scales if anchor.scale is None else (),
                self.given_anchor_scale,
                len(self._rungs),
                partial(evaluation.rungs, "Anchor scale"),
                self.objective,
            )
        scale, score = choice.candidate.anchor_scale, self.objective.mean(choice.marks)
        self.journal.append("anchor", scale=scale, marks=choice.marks)
        self.progress.say(f"The anchor, at scale {scale:g}, scores {score:.4f} on validation rows.")
        if anchor.scale is None and scale in (min(scales), max(scales)):
            self.progress.say("That is the edge of its grid: try others with method.anchor.scale.")
        return choice

    def search(self, setup: ScorerSetup, anchor: Choice) -> None:
        search, journal = self.plan.job.search, self.journal
        default = None if search.time else paper_protocol(self.plan.layout.generates).trials
        budget = Budget(search.trials or default, search.time)
        self._write_trials()
        is_plain_merge = self.plan.job.method.name != "bmm"
        if is_plain_merge or budget.is_spent(len(journal.ended), journal.search_seconds):
            return
        scale = anchor.candidate.anchor_scale
        problem = Problem(setup, self.space, scale, self._rungs, self.objective)
        with self.progress.stage("Trials", budget.trials, len(journal.ended)) as advance:

            def on_ended(trial: Trial) -> None:
                self._write_trials()
                if trial.error:
                    self.progress.say(f"Trial {trial.number} failed: {trial.error}")
                completed = [t.marks for t in journal.ended if t.status == "completed"]
                best = max(map(self.objective.mean, completed), default=0)
                advance(f"Best {best:.4f}, anchor {self.objective.mean(anchor.marks):.4f}.")

            run_trials(problem, journal, budget, on_ended)

    def choose_winner(self, evaluation: Evaluation, anchor: Choice) -> Choice:
        return choose_winner(
            anchor,
            self.journal.ended,
            self.space,
            self.plan.job.search.finalists,
            len(self._rungs),
            partial(evaluation.rungs, "Finalists"),
            self.objective,
        )

    def export(self, evaluation: Evaluation, candidate: Candidate) -> None:
        plan = self.plan
        heads = {task.name: task.head for task in plan.tasks if task.head}
        used = set(heads.values())
        for expert in plan.experts:
            # An expert with no task keeps its head too, under its own name.
            if expert.checkpoint not in used and is_classifier(expert.checkpoint):
                heads.setdefault(expert.name, expert.checkpoint)
        with self.progress.stage("Export"):
            # The last result describes the last model, so it mustn't outlive it.
            (self.out / "result.json").unlink(missing_ok=True)
            weights = evaluation.pool.weights(candidate)
            export_model(self.out / "model", weights, plan.base, plan.layout, plan.tokenizer, heads)
            write_recipe(self.out / "recipe.yaml", plan, candidate)

    def report(self, evaluation: Evaluation, merged: Choice, anchor: Choice) -> Result:
        """Score the models that are chosen. This is the only step that scores test rows."""
        if self.plan.tasks_with("test"):
            self.journal.append("tested")
        marks: dict[str, dict[str, Marks]] = {}
        for name, choice in (("merged", merged), ("anchor", anchor)):
            test = evaluation.whole(f"{name.title()} on test rows", choice.candidate, "test")
            marks[name] = {"validation": choice.marks, "test": test}
        marks["experts"] = {split: evaluation.experts(split) for split in SPLITS}
        return {
            "format": RESULT_FORMAT,
            "engine": self.settings.name,
            "precision": self.settings.precision,
            "scores": {
                name: {split: self.objective.summary(rows) for split, rows in by_split.items()}
                for name, by_split in marks.items()
            },
            "test_scorings": self.journal.test_scorings,
            "anchor_scale": anchor.candidate.anchor_scale,
            "experts_merged": [expert.name for expert in self.plan.experts],
            "workers": vars(self.workers),
            "seconds": self.progress.seconds,
        }

    def _write_trials(self) -> None:
        tasks = [task.name for task in self.plan.tasks_with("validation")]
        ended, names = self.journal.ended, self.space.dimensions
        write_trials(self.out / "trials.csv", ended, self.objective, tasks, names)
