"""Two-sided moments, their solve, and the polish, without Ray."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from raymerge.errors import RaymergeError
from raymerge.models.checkpoints.checkpoint import Checkpoint
from raymerge.models.memory import FreeMemory
from raymerge.solvers.two_sided.measuring import add_to_moments, moment_widths_of
from raymerge.solvers.two_sided.moments import (
    DenseSum,
    Moment,
    SketchedSum,
    sketch_probes,
    weighted_mean,
)
from raymerge.solvers.two_sided.rounds import PROBED_STEPS, best_step, round_rows
from raymerge.solvers.two_sided.system import System, Term
from raymerge.solvers.two_sided.whitening import whiteners
from raymerge.storage.store.artifacts import Store
from raymerge.tasks.outputs import Classes, Targets
from raymerge.training.arrangement import Arrangement
from raymerge.training.distiller import Checkpoints, Distiller
from raymerge.training.group import Group
from raymerge.training.held_out import held_out_rows
from raymerge.training.schedule import Schedule
from raymerge.training.trained_parameters import LowRankChanges, WholeWeights
from tests.helpers import (
    CPU,
    distillation_of,
    divergences_of,
    merged_weights,
    plan_of,
    resident,
    solve_rounds,
    solved_weights,
)

TWO_SIDED = {"method": {"name": "two-sided", "anchor": "average", "rounds": 3}}


def whole(moment):
    return weighted_mean([moment], [1.0])


def random_system(seed, shape, count, ridge):
    torch.manual_seed(seed)

    def moment(width, compact):
        factor = torch.randn(width, 2)
        parts = {"factor": factor} if compact else {"dense": factor @ factor.T}
        return Moment(0.2 + torch.rand(width), **parts)

    terms = [
        Term(1.0 + t, moment(shape[0], t % 2), moment(shape[1], t % 3), torch.randn(shape).clone)
        for t in range(count)
    ]
    sides = [term.outputs for term in terms], [term.inputs for term in terms]
    factors = (torch.linalg.cholesky(weighted_mean(side, [1.0] * count)) for side in sides)
    return System(terms, ridge, *factors)


@given(
    st.integers(0, 99),
    st.tuples(st.integers(1, 5), st.integers(1, 5)),
    st.integers(1, 4),
    st.sampled_from([0.0, 0.5, 100.0]),
)
def test_conjugate_gradients_reach_the_kronecker_solution(seed, shape, count, ridge):
    system = random_system(seed, shape, count, ridge)
    anchor, start = torch.randn(2, *shape)
    blocks = [t.weight * torch.kron(whole(t.outputs), whole(t.inputs)) for t in system.terms]
    left = sum(blocks) + ridge * torch.eye(anchor.numel())
    right = sum(b @ t.delta().flatten() for b, t in zip(blocks, system.terms, strict=True))
    expected = torch.linalg.solve(left.double(), (right + ridge * anchor.flatten()).double())
    found = system.solve(anchor, start, steps=60)
    torch.testing.assert_close(found.flatten().double(), expected, atol=2e-3, rtol=1e-3)


def test_the_preconditioner_is_exact_for_one_expert():
    system = random_system(0, (4, 5), 1, ridge=0.0)
    found = system.solve(torch.zeros(4, 5), torch.zeros(4, 5), steps=1)
    torch.testing.assert_close(found, system.terms[0].delta(), atol=1e-4, rtol=1e-4)


def test_a_response_leads_toward_the_solution_with_that_weight_doubled():
    system, zero = random_system(0, (4, 5), 3, ridge=0.1), torch.zeros(4, 5)
    solution = system.solve(zero, zero, 60)
    for term in system.terms:
        doubled = System([*system.terms, term], 0.1, system.output_factor, system.input_factor)
        target = doubled.solve(zero, zero, 60)
        moved = solution + system.response(term, solution)
        assert (moved - target).norm() < 0.6 * (solution - target).norm()


def summed(total, vectors):
    for part in vectors.split(7):
        total.add(part)
    return whole(total.moment())


@pytest.mark.parametrize("width", [5, 1027])
def test_a_dense_sum_is_the_gram_at_unit_trace(width):
    vectors = torch.randn(20, width, generator=torch.Generator().manual_seed(0))
    expected = vectors.T @ vectors / vectors.square().sum()
    torch.testing.assert_close(summed(DenseSum(width, CPU), vectors), expected)


@given(st.integers(0, 99), st.integers(0, 12), st.integers(1, 14))
def test_a_sketch_keeps_the_diagonal_and_all_of_a_low_rank_moment(seed, true_rank, rank):
    torch.manual_seed(seed)
    vectors = torch.randn(30, true_rank) @ torch.randn(true_rank, 12)
    exact, sketched = (
        summed(DenseSum(12, CPU), vectors),
        summed(SketchedSum(sketch_probes(12, rank, CPU)), vectors),
    )
    torch.testing.assert_close(sketched.diagonal(), exact.diagonal(), atol=5e-3, rtol=0)
    if rank > true_rank:
        torch.testing.assert_close(sketched, exact, atol=5e-3, rtol=0)


def test_an_earlier_factor_sharpens_a_sketch():
    torch.manual_seed(0)
    basis = torch.linalg.qr(torch.randn(64, 64)).Q
    vectors = torch.randn(400, 64) / torch.arange(1, 65).sqrt() @ basis
    exact, first = summed(DenseSum(64, CPU), vectors), SketchedSum(sketch_probes(64, 8, CPU))
    cold = summed(first, vectors)
    warm = summed(SketchedSum(sketch_probes(64, 8, CPU, first.moment().factor)), vectors)
    assert (warm - exact).norm() < 0.8 * (cold - exact).norm()


@pytest.mark.parametrize("suite", ["text_job", "generation_job"])
def test_moments_agree_with_plain_transformers_on_one_row_at_a_time(suite, request):
    plan = plan_of(request.getfixturevalue(suite), TWO_SIDED)
    distillation, generates = distillation_of(plan), plan.layout.generates
    calibration_set, teacher_outputs, student = (
        plan.calibration_sets[0],
        distillation.teacher_outputs(0),
        distillation.student(resident(plan)),
    )
    student.load_checkpoint(plan.base)
    widths = {k: width for x in plan.layout.layers for k, width in moment_widths_of(x).items()}
    sums = {name: DenseSum(width, CPU) for name, width in widths.items()}
    add_to_moments(
        student, plan.layout, teacher_outputs, [(range(12), 1)], lambda x, y: sums[x].add(y)
    )
    auto_class = AutoModelForCausalLM if generates else AutoModelForSequenceClassification
    teacher, model = (auto_class.from_pretrained(calibration_set.teacher.folder) for _ in range(2))
    backbone = model if generates else model.base_model
    backbone.load_state_dict(student.backbone.state_dict())
    name, matrix = list(plan.layout.layers[0].matrices.items())[-1]
    seen, inputs, gradients = [], [], []
    backbone.get_submodule(name.removesuffix(".weight")).register_forward_hook(
        lambda _, given, output: seen.extend([given[0], output])
    )
    for row, example in zip(calibration_set.rows[:12], teacher_outputs.examples, strict=False):
        tokens = {key: torch.tensor([ids]) for key, ids in example.tokens.items()}
        ours, theirs = model(**tokens).logits, teacher(**tokens).logits
        if generates:
            start = len(row.tokens["input_ids"])
            assert tokens["input_ids"].shape[1] == start + len(row.answer.split())
            ours, theirs = ours[0, start - 1 :], theirs[0, start - 1 :]
        direction = torch.nn.functional.normalize(ours.softmax(-1) - theirs.softmax(-1), dim=-1)
        (gradient,) = torch.autograd.grad(ours, seen.pop(), direction)
        gradients.append(gradient[0])
        inputs.append(seen.pop()[0].detach() * gradient[0].norm(dim=1, keepdim=True))
    for key, vectors in ((f"out/{name}", gradients), (f"in/{matrix.source}", inputs)):
        expected = torch.cat(vectors).T @ torch.cat(vectors)
        torch.testing.assert_close(
            sums[key].moment().dense, expected / expected.trace(), atol=1e-5, rtol=1e-3
        )


@given(st.integers(0, 99), st.integers(1, 9))
def test_targets_cut_to_the_likeliest_classes_still_lead_to_the_teacher(seed, kept):
    torch.manual_seed(seed)
    teacher, logits = (3 * torch.randn(4, 9)).log_softmax(dim=1), torch.randn(4, 9)
    top = teacher.topk(kept)
    targets = Targets(top.indices, top.values)
    exact = (teacher.exp() * (teacher - logits.log_softmax(dim=1))).sum(dim=1)
    torch.testing.assert_close(Classes().loss(teacher, targets), torch.zeros(4), atol=1e-5, rtol=0)
    completed = Classes().completed(logits, targets)
    torch.testing.assert_close(completed.topk(kept).values, top.values)
    assert (completed.exp().sum(dim=1) <= 1 + 1e-5).all()
    assert (Classes().loss(logits, targets) > 0).all()
    if kept == 9:
        torch.testing.assert_close(Classes().loss(logits, targets), exact)


@given(st.floats(-1, 2), st.floats(0.01, 10))
def test_the_step_is_the_least_of_a_parabola(minimum, bend):
    step = best_step([bend * (probe - minimum) ** 2 + 1 for probe in PROBED_STEPS])
    assert step == pytest.approx(min(max(minimum, 0), 1), abs=0.006)


def test_a_step_is_never_taken_into_nan_or_uphill():
    assert best_step([0.3, 0.2, float("nan")]) == 0.4
    assert best_step([0.3, 0.6, 0.7]) == 0


@given(st.integers(2, 3000), st.integers(0, 20))
def test_no_round_measures_the_rows_that_choose_its_step(count, number):
    rows, held_out = round_rows(count, number), held_out_rows(count)
    assert held_out
    assert len(set(rows)) == len(rows) > 0
    assert max(rows) < min(held_out)


@pytest.mark.parametrize(
    ("suite", "rank", "precision"),
    [("text_job", None, "float32"), ("text_job", 8, "bfloat16"), ("generation_job", 16, "float32")],
)
def test_rounds_bring_the_model_toward_its_experts(suite, rank, precision, request, tmp_path):
    keys = TWO_SIDED | {"method.rank": rank, "store": str(tmp_path)}
    _, divergences = solve_rounds(plan_of(request.getfixturevalue(suite), keys), precision)
    assert min(divergences[-1]) < 0.75 * divergences[0][0]


def test_a_heavier_task_ends_nearer_to_its_expert(text_job):
    def divergences(weight):
        plan = plan_of(text_job, TWO_SIDED | {"tasks.third.weight": weight, "method.rounds": 1})
        solution, _ = solve_rounds(plan)
        weights = solved_weights(plan, solution)
        return divergences_of(solution.last_round.distillation, resident(plan), weights)[1]

    assert divergences(20) < 0.8 * divergences(0.05)


@pytest.mark.parametrize("on_gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("form", ["whitened", "adam", "low-rank"])
@pytest.mark.parametrize("suite", ["text_job", "generation_job"])
def test_the_polish_writes_a_model_nearer_to_the_experts(suite, form, on_gpu, request, tmp_path):
    plan = plan_of(request.getfixturevalue(suite), TWO_SIDED | {"method.rounds": 1})
    distillation, layout = distillation_of(plan, on_gpu=on_gpu), plan.layout
    model, sides = resident(plan, distillation.settings.device), {}
    if form == "whitened":
        sides = whiteners(solve_rounds(plan, on_gpu=on_gpu)[0].last_round)

    def divergence(weights):
        return sum(divergences_of(distillation, model, weights))

    start = merged_weights(request.getfixturevalue(suite), {"method": "tsv"})
    before = divergence(start)
    rank = 4 * (form == "low-rank")
    parameters = LowRankChanges(rank, 0) if rank else WholeWeights(lambda: sides)
    distiller = Distiller(distillation, Schedule(40), parameters)
    alone = Group(FreeMemory(None, 0)), Arrangement()
    checkpoints = Checkpoints(Store(tmp_path).artifact("polish-checkpoints", 0), 1e9)
    steps = distiller.polish(
        model, start.items(), lambda _: tmp_path / "model", *alone, checkpoints
    )
    assert len(list(steps)) == 40
    written = Checkpoint(tmp_path / "model")
    polished = {name: layout.read(written, name, plan.base) for name in layout.shapes}
    assert divergence(polished) < 0.7 * divergence(start)
    # Training has left nothing in the resident model.
    assert divergence(start) == before
    for name in layout.layers[0].matrices:
        change = polished[name] - start[name]
        assert (torch.linalg.matrix_rank(change, rtol=1e-3) <= 4) == bool(rank)


def test_a_job_with_no_method_falls_back_to_what_its_data_allow(text_job):
    plan = plan_of(text_job, {"method": None}, "search")
    assert (plan.job.method.name, len(plan.anchors), bool(plan.polish)) == ("two-sided", 1, True)
    bare = {f"tasks.{name}.calibration": None for name in ("low", "third", "pair")}
    plan = plan_of(text_job, {"method": None} | bare, "search")
    assert (plan.job.method.name, plan.job.method.statistics, plan.polish) == (
        "bmm",
        "data-free",
        None,
    )


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"tasks.low.calibration": None}, "tasks.0.expert: 'low' has no calibration rows"),
        ({"method.emphasis": {"lwo": 1}}, "method.emphasis.lwo.*mean 'low'"),
        ({"preset": "paper"}, "preset.*is bmm"),
        (
            {"polish": True} | {f"tasks.{index}.validation": None for index in range(3)},
            "polish.*`polish.keep: always`",
        ),
    ],
)
def test_a_job_that_cannot_be_taught_is_refused(text_job, keys, message):
    with pytest.raises(RaymergeError, match=message):
        plan_of(text_job, TWO_SIDED | keys)
