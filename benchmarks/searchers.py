"""Our searcher against four others on the paper's space, with a surrogate in place of scoring.

    python -m benchmarks.searchers

Each seed splits the recorded rows in two. The searchers see one half, and their final choices are
judged on the other.
"""

import argparse
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean, stdev
from types import SimpleNamespace
from typing import Any, NamedTuple

import optuna
import torch

from benchmarks.surrogate import Surrogate, record_table
from benchmarks.train_experts import DEFAULT_CACHE
from raymerge.config.job import Job, Search
from raymerge.config.job_file import load_job
from raymerge.evaluation.objective import Objective
from raymerge.evaluation.row_metrics import RowMetrics
from raymerge.methods.assembly.candidate import Candidate
from raymerge.methods.lattice import Point
from raymerge.pipeline.planning.planner import make_plan
from raymerge.report.progress import silence_libraries
from raymerge.runtime.problem import standing
from raymerge.runtime.tune.scheduler import StrictAsha
from raymerge.searching.journal import Trial
from raymerge.searching.rungs import rung_rows
from raymerge.searching.searcher import BayesianSearcher
from raymerge.searching.selection import choose_winner, score_finalists
from raymerge.solvers.bmm.solver import BmmSpace
from raymerge.tasks.proxy_scores import class_proxy_score

ANCHOR = Candidate("tsv", 1.2)
OUR_SHARE_OF_ROWS = 0.2
Rows = dict[str, list[int]]


class Outcome(NamedTuple):
    held_out_accuracy: float
    rows: int
    seconds: float


class Simulation:
    """One searcher on one seed. It counts the seconds and the rows that a live run would spend."""

    def __init__(self, job: Job, space: BmmSpace, surrogate: Surrogate, seed: int) -> None:
        self._space, self._surrogate, self._table = space, surrogate, surrogate.table
        self._objective, self._search = Objective(job), Search(seed=seed)
        self._seen, self._held_out = {}, {}
        generator = torch.Generator().manual_seed(seed)
        for task, labels in self._table.labels.items():
            order = torch.randperm(len(labels), generator=generator)
            self._seen[task], self._held_out[task] = order.chunk(2)
        self._all_rows = {task: list(range(len(rows))) for task, rows in self._seen.items()}
        self.rows_a_trial = sum(map(len, self._seen.values()))
        self.seconds, self.rows = 0.0, 0

    def outcome(self, point: Point) -> Outcome:
        outputs, labels = self._surrogate.outputs(self._space.units(point)), self._table.labels
        accuracy = fmean(
            float((outputs[task].argmax(1) == labels[task])[rows].double().mean())
            for task, rows in self._held_out.items()
        )
        return Outcome(100 * accuracy, self.rows, self.seconds)

    def ours(self, most_rows: float) -> tuple[Point, Point]:
        """The winner, and the finalist with the best validation score."""
        search = self._search
        rungs = rung_rows({task: len(rows) for task, rows in self._seen.items()}, search)
        searcher = BayesianSearcher(self._space, self._objective, len(rungs), search.seed)
        scheduler: Any = StrictAsha(len(rungs), search.reduction)
        trials: list[Trial] = []
        completed = 0
        # Room is left for one more whole trial, and for any finalists that are yet to be scored.
        while self.rows + self.rows_a_trial * max(1, search.finalists - completed) <= most_rows:
            trial = Trial(len(trials), self._timed_suggestion(searcher, trials), "stopped")
            handle = SimpleNamespace(trial_id=trial.number)
            scheduler.on_trial_add(None, handle)
            for rows in rungs:
                trial.rungs.append(self._grade(trial.point, rows, with_proxy_score=True))
                result = standing(self._objective, search.reduction, trial.rungs)
                if scheduler.on_trial_result(None, handle, result) == "STOP":
                    break
            trials.append(trial)
            completed += len(trial.rungs) == len(rungs)
        points = {self._space.change(trial.point): trial.point for trial in trials}

        def score(asked: Sequence[tuple[Any, int]]) -> list[RowMetrics]:
            return [self._grade(points[each.change], rungs[rung], True) for each, rung in asked]

        finalists = score_finalists(
            ANCHOR, trials, self._space, search.finalists, len(rungs), score, self._objective
        )
        winner = choose_winner(finalists, self._objective)
        top = max(finalists, key=lambda choice: self._objective.value(choice.row_scores))
        assert winner.trial and top.trial
        return winner.trial.point, top.trial.point

    def gaussian_process(self) -> Iterator[tuple[float, Point]]:
        searcher = BayesianSearcher(self._space, self._objective, 1, self._search.seed)
        trials: list[Trial] = []
        while True:
            point = self._timed_suggestion(searcher, trials)
            trials.append(
                Trial(len(trials), point, "completed", [self._grade(point, self._all_rows)])
            )
            yield self._objective.value(trials[-1].row_scores), point

    def with_optuna(self, sampler: Any) -> Iterator[tuple[float, Point]]:
        study = optuna.create_study(direction="maximize", sampler=sampler(seed=self._search.seed))
        names = list(self._space.dimensions)
        # Every searcher starts from the job's own method.
        start = self._space.units(self._space.start()).tolist()
        study.enqueue_trial(dict(zip(names, start, strict=True)))
        while True:
            trial = study.ask()
            point = self._space.point(torch.tensor([trial.suggest_float(n, 0, 1) for n in names]))
            self.seconds += self._table.seconds_an_assembly
            value = self._objective.value(self._grade(point, self._all_rows).row_scores)
            study.tell(trial, value)
            yield value, point

    def _timed_suggestion(self, searcher: BayesianSearcher, trials: list[Trial]) -> Point:
        started = time.process_time()
        point = searcher.suggest(trials)
        assert point
        self.seconds += time.process_time() - started + self._table.seconds_an_assembly
        return point

    def _grade(self, point: Point, rows: Rows, with_proxy_score: bool = False) -> RowMetrics:
        outputs, row_metrics = self._surrogate.outputs(self._space.units(point)), RowMetrics({})
        for task, indices in rows.items():
            drawn = self._seen[task][indices]
            given, expert = outputs[task][drawn], self._table.experts[task][drawn]
            row_metrics.row_scores[task] = (
                (given.argmax(1) == self._table.labels[task][drawn]).int().tolist()
            )
            if with_proxy_score:
                row_metrics.proxy_score[task] = list(
                    map(class_proxy_score, given.tolist(), expert.tolist())
                )
            self.rows += len(indices)
            self.seconds += len(indices) * self._table.seconds_a_row
        return row_metrics


def compare(
    job: Job, space: BmmSpace, surrogate: Surrogate, seed: int, trials: int
) -> dict[str, Outcome]:
    """By searcher. The peers score `trials` candidates on all rows."""
    ours = Simulation(job, space, surrogate, seed)
    start = ours.outcome(space.start())
    winner, top = ours.ours(OUR_SHARE_OF_ROWS * trials * ours.rows_a_trial)
    found = {
        "The start": start,
        "Ours": ours.outcome(winner),
        "Ours, choosing the best validation score": ours.outcome(top),
    }
    samplers = {
        "Full-validation GP": None,
        "Random": optuna.samplers.RandomSampler,
        "TPE": optuna.samplers.TPESampler,
        "CMA-ES": optuna.samplers.CmaEsSampler,
    }
    for name, sampler in samplers.items():
        peer, scored = Simulation(job, space, surrogate, seed), []
        for result in peer.with_optuna(sampler) if sampler else peer.gaussian_process():
            scored.append(result)
            reached = peer.outcome(max(scored, key=lambda each: each[0])[1])
            if peer.seconds >= ours.seconds:
                found.setdefault(f"{name}, equal time", reached)
            if len(scored) == trials:
                found[f"{name}, equal trials"] = reached
                break
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description="Compare searchers on a surrogate.")
    parser.add_argument("--cache", type=Path, default=DEFAULT_CACHE)
    parser.add_argument("--points", type=int, default=28, help="candidates to record")
    parser.add_argument("--rows", type=int, default=512, help="rows a task and split to record")
    parser.add_argument("--trials", type=int, default=100, help="for each peer")
    parser.add_argument("--seeds", type=int, default=12)
    options = parser.parse_args()
    silence_libraries()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    torch.set_num_threads(1)
    keys = {"method": "bmm", "rows.validation": options.rows, "rows.test": options.rows}
    plan = make_plan(load_job(options.cache / "text8.yaml", keys), "search")
    space = BmmSpace(plan.job, False, plan.layout.depth)
    path = options.cache / f"table-{options.points}-{options.rows}.pt"
    surrogate = Surrogate(record_table(plan, space, ANCHOR, options.points, path))
    print(f"Left out in turn, a point has {surrogate.unexplained_share():.0%} unexplained.")
    runs = [
        compare(plan.job, space, surrogate, seed, options.trials) for seed in range(options.seeds)
    ]
    print("| Searcher | Accuracy | Less ours | Rows scored | Seconds |")
    for name in runs[0]:
        scores, rows, seconds = zip(*(run[name] for run in runs), strict=True)
        gaps = [run[name][0] - run["Ours"][0] for run in runs]
        gap = f"{fmean(gaps):+.2f} ± {stdev(gaps) / len(gaps) ** 0.5:.2f}"
        print(
            f"| {name} | {fmean(scores):.2f} | {gap} | {fmean(rows):,.0f} | {fmean(seconds):.0f} |"
        )


if __name__ == "__main__":
    main()
