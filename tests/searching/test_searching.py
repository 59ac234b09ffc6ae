"""Rungs, the searcher, the choices and the journal, without Ray's processes."""

import json
import random
from statistics import fmean
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from raymerge.config.job import Job, Resources, Search
from raymerge.config.tasks import TaskSpec
from raymerge.errors import RaymergeError
from raymerge.evaluation.objective import Objective
from raymerge.evaluation.row_metrics import RowMetrics, join_row_metrics
from raymerge.methods.assembly.candidate import Candidate
from raymerge.runtime.sizing import Node, Workers, size_workers
from raymerge.runtime.tune.scheduler import StrictAsha
from raymerge.searching.front import pareto_front
from raymerge.searching.journal import Journal, Trial
from raymerge.searching.rungs import rung_rows
from raymerge.searching.searcher import BayesianSearcher
from raymerge.searching.selection import Choice, choose_anchor, choose_winner, score_finalists
from raymerge.solvers.bmm.solver import BmmSpace
from raymerge.solvers.two_sided.space import TwoSidedSpace
from raymerge.tasks.scorers.scorer import exact_match

TASKS = [TaskSpec(name="t", kind="generation")]
OBJECTIVE = Objective(Job(base="b", tasks=TASKS))
ANCHOR = Candidate("tsv", 1.0)


def row_metrics(*row_scores, proxy_score=None):
    return RowMetrics(
        {"t": list(row_scores)}, {"t": [proxy_score] * len(row_scores)} if proxy_score else {}
    )


def make_space(generates=True, **keys):
    return BmmSpace(Job(base="b", **{"method": "bmm"} | keys), generates, depth=6)


@given(
    st.dictionaries(st.sampled_from("abcd"), st.integers(1, 700), min_size=1),
    st.integers(1, 64),
    st.integers(2, 5),
)
def test_rungs_share_out_every_row_once(counts, first_rung, reduction):
    search = Search(first_rung=first_rung, reduction=reduction)
    rungs = rung_rows(counts, search)
    assert rungs == rung_rows(counts, search)
    assert rungs[0].keys() == counts.keys()
    assert all(rungs)
    for task, count in counts.items():
        assert sorted(row for rung in rungs for row in rung.get(task, [])) == list(range(count))


def test_rungs_grow_by_the_reduction_and_follow_the_seed():
    rungs = rung_rows({"a": 512, "b": 256}, Search())
    assert [(len(r["a"]), len(r["b"])) for r in rungs] == [(32, 16), (96, 48), (384, 192)]
    assert rungs != rung_rows({"a": 512, "b": 256}, Search(seed=1))


def test_the_default_space_is_the_papers():
    encoder, llama = make_space(generates=False), make_space()
    assert (len(encoder.dimensions), len(llama.dimensions)) == (15, 5)
    for space, bounds in ((encoder, [1e-4, 1]), (llama, [1e-3, 100])):
        corners = [torch.full([len(space.dimensions)], unit) for unit in (0.0, 1.0)]
        assert [space.point(corner)["ridge.0.mlp_in"] for corner in corners] == bounds


@given(st.lists(st.floats(-0.5, 1.5), min_size=11, max_size=11), st.sampled_from([0.003, 0.7, 50]))
def test_points_stay_in_range_and_survive_a_round_trip(units, high):
    search = {"blocks": 2, "ridge": (0.003, high)}
    space = make_space(search=search, method={"statistics": "mixed"})
    point = space.point(torch.tensor(units, dtype=torch.float64))
    assert space.point(space.units(point)) == point
    assert all(axis.low <= point[name] <= axis.high for name, axis in space.dimensions.items())


def test_the_two_sided_space_starts_at_the_solution():
    space = TwoSidedSpace(Job(base="b"), False, 6, ["a", "b"])
    start = space.change(space.start())
    assert (start.scale, start.reach, start.emphasis) == (((1,) * 4,) * 3, ((1,) * 4,) * 3, (0, 0))


def true_score(space, point):
    best = torch.tensor([0.8, 0.2, 0.7, 0.3, 0.75])
    return 0.9 - 0.5 * float((space.units(point) - best).square().sum())


def noisy_marks(score, rows, rng):
    return row_metrics(*(int(rng.random() < score) for _ in range(rows)))


def test_the_searcher_beats_random_search_from_stopped_trials():
    """Only trial 0 passes the first rung, whose rows are also harder than the rest."""
    space, found, drawn = make_space(), [], []
    for seed in range(5):
        rng, trials = random.Random(seed), []
        searcher = BayesianSearcher(space, OBJECTIVE, rung_count=2, seed=seed)
        for number in range(24):
            point = searcher.suggest(trials)
            score = true_score(space, point)
            rungs = [noisy_marks(score - 0.1, 400, rng), noisy_marks(score, 400, rng)]
            trials.append(Trial(number, point, "stopped", rungs[: 1 + (number == 0)]))
        assert len({tuple(trial.point.values()) for trial in trials}) == 24
        found.append(max(true_score(space, trial.point) for trial in trials))
        for _ in range(20):
            units = torch.tensor([[rng.random() for _ in range(5)] for _ in range(24)])
            drawn.append(max(true_score(space, space.point(row)) for row in units))
    assert 0.9 - fmean(found) < 0.7 * (0.9 - fmean(drawn))


def test_a_running_or_failed_trial_pushes_the_next_suggestion_away():
    space = make_space(search={"ridge": (1, 1)})
    rng, trials = random.Random(0), []
    for number, unit in enumerate((0.0, 0.05, 0.1, 0.15, 0.5, 0.85, 0.9, 0.95, 1.0)):
        point = space.point(torch.tensor([0, 0, 0, 0, unit]))
        score = 0.5 + 0.3 * torch.sin(torch.tensor(unit * 3 * torch.pi)).abs() * (unit != 0.5)
        trials.append(Trial(number, point, "stopped", [noisy_marks(score, 2000, rng)]))

    def suggest(*more):
        return BayesianSearcher(space, OBJECTIVE, 1, seed=0).suggest([*trials, *more])

    first = suggest()
    # One that ended with no rung is excluded too, but tells the model nothing.
    points = [suggest(Trial(9, first, status)) for status in ("failed", "running", "stopped")]
    failed, running, unknown = (abs(point["scale.0"] - first["scale.0"]) for point in points)
    assert failed > running > 2 * unknown > 0
    batch = BayesianSearcher(space, OBJECTIVE, 1, seed=0).suggest_many(trials, 3)
    assert batch[:2] == [first, points[1]]
    assert batch[2] not in batch[:2]


def test_the_searcher_ends_when_the_space_is_used_up():
    searcher = BayesianSearcher(
        make_space(search={"ridge": (1, 1), "scale": (1, 1)}), OBJECTIVE, 1, 0
    )
    assert searcher.suggest([Trial(0, searcher.suggest([]))]) is None


def standing(rungs):
    return {"score": OBJECTIVE.standing(join_row_metrics(rungs)), "effort": 4 ** (len(rungs) - 1)}


def decisions(scheduler, name, row_scores):
    trial, rungs = (
        SimpleNamespace(trial_id=name),
        [row_metrics(row_score) for row_score in row_scores],
    )
    scheduler.on_trial_add(None, trial)
    ends = range(1, len(rungs) + 1)
    return [scheduler.on_trial_result(None, trial, standing(rungs[:end])) for end in ends]


def test_asha_remembers_its_rungs():
    def resumed():
        scheduler = StrictAsha(3, 4)
        earlier = [Trial(n, {}, "stopped", [row_metrics(0.6), row_metrics(0.8)]) for n in range(4)]
        scheduler.replay([(trial, rungs) for trial in earlier for rungs in (1, 2)], standing)
        return scheduler

    assert decisions(StrictAsha(3, 4), "new", [0.5]) == ["CONTINUE"]
    assert decisions(resumed(), "new", [0.5]) == ["STOP"]
    assert decisions(resumed(), "new", [0.65, 0.7]) == ["CONTINUE", "STOP"]


def test_asha_keeps_its_share_once_the_searcher_has_found_the_leaders():
    """The 40 good trials are all in the top quarter, behind 120 poor ones."""
    scheduler, rng = StrictAsha(3, 4), random.Random(0)
    scores = [0.1 * rng.random() + (0.8 if number >= 120 else 0) for number in range(160)]
    verdicts = [decisions(scheduler, str(n), [score])[0] for n, score in enumerate(scores)]
    assert 5 <= verdicts[120:].count("CONTINUE") <= 16


def test_the_usual_anchor_scale_survives_an_unlucky_first_rung():
    first = {1.0: 0.1, 0.5: 0.9, 1.5: 0.8, 2.0: 0.7}
    candidates = [Candidate("tsv", scale) for scale in first]

    def score(asked):
        return [
            row_metrics(*[float(c.anchor_scale == 1)] * 3)
            if rung
            else row_metrics(first[c.anchor_scale])
            for c, rung in asked
        ]

    assert choose_anchor(candidates, 2, score, OBJECTIVE).candidate.anchor_scale == 1
    assert choose_anchor(candidates, 1, score, OBJECTIVE).candidate.anchor_scale == 0.5
    at_once = mock.Mock(side_effect=score)
    assert choose_anchor(candidates[:2], 2, at_once, OBJECTIVE).row_scores == {"t": [0.1, 1, 1, 1]}
    assert at_once.call_count == 1


@pytest.mark.parametrize(("rest", "winner"), [(0.0, None), (0.25, None), (0.5, 1)])
def test_a_stopped_finalist_is_judged_on_all_rows_and_must_beat_the_anchor(rest, winner):
    space = make_space()
    trials = [
        Trial(0, space.start(), "completed", [row_metrics(0.5), row_metrics(0.25)]),
        Trial(1, space.start(), "stopped", [row_metrics(0.75)]),
    ]
    finalists = score_finalists(
        ANCHOR, trials, space, 3, 2, lambda asked: [row_metrics(rest) for _ in asked], OBJECTIVE
    )
    choice = choose_winner([Choice(ANCHOR, row_metrics(0.5, 0.5)), *finalists], OBJECTIVE)
    assert (choice.trial and choice.trial.number) == winner


@pytest.mark.parametrize(
    ("won", "lost", "winner"), [(11, 9, "close"), (2, 0, "close"), (5, 0, "top"), (20, 5, "top")]
)
def test_a_lead_within_the_paired_noise_yields_to_closeness(won, lost, winner):
    choices = {
        "top": Choice(ANCHOR, row_metrics(*[1] * won, *[0] * lost, *[1] * 80, proxy_score=0.8)),
        "close": Choice(ANCHOR, row_metrics(*[0] * won, *[1] * lost, *[1] * 80, proxy_score=0.9)),
    }
    anchor = Choice(ANCHOR, row_metrics(*[0] * (80 + won + lost)))
    assert choose_winner([anchor, *choices.values()], OBJECTIVE) is choices[winner]


@pytest.mark.parametrize(("rows", "is_kept"), [(320, True), (32_000, False)])
def test_a_small_loss_yields_to_the_proxy_score_only_on_few_rows(rows, is_kept):
    won, lost, same = (share * rows // 320 for share in (8, 13, 299))
    before = Choice(ANCHOR, row_metrics(*[0] * won, *[1] * (lost + same), proxy_score=0.8))
    after = Choice(ANCHOR, row_metrics(*[1] * won, *[0] * lost, *[1] * same, proxy_score=0.805))
    assert (choose_winner([before, after], OBJECTIVE) is after) == is_kept


def test_a_trial_that_keeps_its_floors_beats_a_better_mean():
    tasks = [*TASKS, TaskSpec(name="guarded", kind="generation", floor=0.95)]
    objective = Objective(Job(base="b", tasks=tasks), {"t": [1], "guarded": [0.8]})
    anchor, high, safe = (
        Choice(ANCHOR, RowMetrics({"t": [each], "guarded": [guarded]}))
        for each, guarded in ((0.1, 0.1), (1, 0.75), (0.5, 0.76))
    )
    assert choose_winner([anchor, high, safe], objective) is safe
    assert choose_winner([anchor, high], objective) is high
    assert objective.broken_floors(high.row_scores) == ["guarded"]


def test_the_front_holds_the_completed_trials_that_none_dominates():
    rows = [(0.9, 0.1), (0.5, 0.5), (0.5, 0.4), (0.1, 0.9), (0.5, 0.5), (1, 1)]
    trials = [
        Trial(n, {}, "stopped" if a == 1 else "completed", [RowMetrics({"a": [a], "b": [b]})])
        for n, (a, b) in enumerate(rows)
    ]
    assert [trial.number for trial in pareto_front(trials)] == [0, 1, 3, 4]


def test_a_journal_cut_at_any_byte_opens_and_goes_on(tmp_path):
    journal = Journal(tmp_path / "journal.jsonl")
    journal.append("started", format=1)
    journal.append("suggested", trial=0, point={"x": 1}, at=1, seconds=0.1)
    journal.append("rung", trial=0, marks={"é": [1]}, closeness={}, costs={}, engine_id="e", at=2)
    journal.append("ended", trial=0, status="stopped", at=3)
    whole = journal.path.read_bytes()
    for length in range(len(whole) + 1):
        journal.path.write_bytes(whole[:length])
        Journal(journal.path).append("tested")
        reopened = Journal(journal.path)
        assert reopened.test_scorings == 1
        assert len(reopened.ended) == (length == len(whole))


@pytest.mark.parametrize(
    ("line", "message"),
    [("{oops", "jsonl:1: .*damaged"), (json.dumps({"event": "started", "format": 3}), "Upgrade")],
)
def test_an_unreadable_journal_is_refused(tmp_path, line, message):
    (tmp_path / "journal.jsonl").write_text(line + "\n")
    with pytest.raises(RaymergeError, match=message):
        Journal(tmp_path / "journal.jsonl")


def test_exact_match_ignores_only_outer_space_and_what_follows_a_stop():
    assert exact_match(" 42 \nQuestion:", "42", ["\n"]) == 1
    assert exact_match("42\nQuestion:", "42", []) == 0
    assert exact_match("Paris", "paris", []) == 0


@pytest.mark.parametrize(
    ("asked", "nodes", "expected"),
    [
        ({}, [Node(2, 0, 16)], Workers(2, 1, 0)),
        ({}, [Node(16, 0, 64)], Workers(4, 4, 0)),
        ({}, [Node(16, 0, 5)], Workers(1, 16, 0)),
        ({"workers": 1}, [Node(2, 0, 16)], Workers(1, 2, 0)),
        ({}, [Node(4, 0, 16), Node(16, 4, 64)], Workers(4, 4, 1)),
        ({"gpus": 0.5}, [Node(16, 2, 64)], Workers(4, 4, 0.5)),
        ({"gpus": 0.4}, [Node(16, 2, 64)], Workers(4, 4, 0.4)),
        ({"gpus": 0.1}, [Node(4, 1, 64)], Workers(4, 1, 0.1)),
        ({"gpus": 2}, [Node(64, 5, 64), Node(2, 1, 64)], Workers(2, 16, 2)),
        ({"gpus": 4}, [Node(8, 2, 64)], Workers(1, 1, 4)),
        ({"gpus": 0}, [Node(2, 1, 16)], Workers(2, 1, 0)),
    ],
)
def test_workers_fit_the_hardware(asked, nodes, expected):
    assert size_workers(Resources(**asked), nodes, bytes_each=4) == expected
