"""Methods that see the whole model, their options and searches, and merging part of a model."""

import json
import os
import sys

import numpy as np
import pytest
import torch
import yaml
from transformers import AutoModel, AutoModelForSequenceClassification
from typer.testing import CliRunner

from raymerge.cli.commands import app
from raymerge.config.anchor import METHOD_OPTIONS
from raymerge.config.job_file import load_job
from raymerge.errors import RaymergeError
from raymerge.methods.assembly.anchors import AnchorBuilder
from raymerge.methods.assembly.preparation import Preparation
from raymerge.methods.rules import rule_named
from raymerge.storage.store.artifacts import Store
from raymerge.training.fisher import fisher_diagonal
from tests import reference
from tests.helpers import CPU, distillation_of, merged_weights, plan_of, resident, run, solve_rounds
from tests.suites import calibration, encode_texts, make_tokenizer

QUICK = {"steps": 2, "rows": 4}


def quick(name):
    return {"name": name} | {
        key: each for key, each in QUICK.items() if key in METHOD_OPTIONS[name]
    }


def few_enough_tasks(job, name):
    return {"tasks": yaml.safe_load(job.read_text())["tasks"][: rule_named(name).max_models]}


def start_and_deltas(job):
    start = reference.load_weights(job.parent / "base")
    experts = map(reference.load_weights, calibration(job))
    return start, [{name: expert[name] - start[name] for name in start} for expert in experts]


def is_linear(name):
    return name.endswith(("query.weight", "key.weight", "value.weight", "dense.weight"))


@pytest.mark.parametrize("name", sorted(METHOD_OPTIONS))
def test_every_method_is_a_plain_merge_and_an_anchor_of_bmm(text_job, name):
    keys = {"rows.calibration": 16} | few_enough_tasks(text_job, name)
    plain = merged_weights(text_job, keys | {"method": quick(name)})
    solved = merged_weights(text_job, keys | {"method.anchor": quick(name)})
    kept = merged_weights(text_job, keys | {"method.anchor": quick(name), "method.ridge": 1e9})
    torch.testing.assert_close(kept, plain, atol=1e-6, rtol=0)
    assert all(weight.isfinite().all() for weight in solved.values())
    assert any(not solved[key].allclose(plain[key], atol=1e-4) for key in plain)


@pytest.mark.parametrize("name", sorted(METHOD_OPTIONS))
def test_a_search_tries_each_methods_options_with_the_usual_ones_first(text_job, name):
    anchors = list(
        plan_of(
            text_job, {"method": name} | few_enough_tasks(text_job, name), "search"
        ).anchors.values()
    )
    assert anchors[0].options == {}
    assert len(anchors) == np.prod([len(each) for each in rule_named(name).searched.values()])
    assert rule_named(name).defaults.keys() <= set(METHOD_OPTIONS[name])


def test_given_options_are_fixed_and_listed_ones_are_tried(text_job):
    def tried(keys):
        return [anchor.options for anchor in plan_of(text_job, keys, "search").anchors.values()]

    assert tried({"method": {"name": "ties", "density": 0.3}}) == [{"density": 0.3}]
    listed = {"method.anchor": "ties", "search.options": {"combine": ["sum", "mean"]}}
    assert tried(listed) == [{}, {"combine": "mean"}]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"method": "regmean+"}, "no method 'regmean\\+'. Did you mean"),
        ({"method": {"name": "tsv", "drop": 0.5}}, "`drop` belongs to dare, dare-ties"),
        ({"method": "ties", "search.options": {"densty": [0.1]}}, "Did you mean 'density'"),
        ({"method": "ties", "search.options": {"density": [2]}}, "options.density.*less than"),
        ({"only.layers": "1-3"}, "there is no layer 3"),
        ({"only.components": "mpl"}, "'mpl' isn't a component"),
        ({"method": "tsv", "posterior": True}, "posterior.*`method: bmm`"),
    ],
)
def test_a_mistake_in_a_methods_keys_is_named(text_job, keys, message):
    with pytest.raises(RaymergeError, match=message):
        plan_of(text_job, keys, "search")


def test_ties_can_trim_over_the_whole_model(text_job):
    start, deltas = start_and_deltas(text_job)
    trimmed = []
    for delta in deltas:
        sizes = np.sort(np.concatenate([np.abs(each).ravel() for each in delta.values()]))
        cutoff = sizes[-round(0.2 * len(sizes))] * (1 - 1e-7)
        trimmed.append({name: each * (np.abs(each) >= cutoff) for name, each in delta.items()})
    expected = {}
    for name in start:
        stacked = np.stack([each[name] for each in trimmed])
        expected[name] = (stacked * (np.sign(stacked) == np.sign(stacked.sum(axis=0)))).sum(axis=0)
    method = {"name": "ties", "trim": "model", "tensors": "all"}
    reference.assert_matches(merged_weights(text_job, {"method": method}), start, expected)


def test_regmean_in_sequence_equals_whole_passes_through_the_merged_layers(text_job, tmp_path):
    rows, (start, deltas) = calibration(text_job), start_and_deltas(text_job)
    expected = {name: np.mean([delta[name] for delta in deltas], axis=0) for name in start}
    model = AutoModel.from_pretrained(text_job.parent / "base")
    for layer in (
        "encoder.layer.0.",
        "encoder.layer.1.",
        "encoder.layer.2.",
        "pooler.dense.weight",
    ):
        grams = []
        for delta, found in zip(deltas, rows.values(), strict=True):
            chosen = {n: (delta if n.startswith(layer) else expected)[n] + start[n] for n in start}
            model.load_state_dict({name: torch.tensor(weight) for name, weight in chosen.items()})
            model.save_pretrained(tmp_path / "so-far")
            make_tokenizer(encoder=True).save_pretrained(tmp_path / "so-far")
            grams.append(reference.activation_grams(tmp_path / "so-far", found))
        for name in (name for name in grams[0] if name.startswith(layer)):
            shrunk = [0.95 * gram[name] + 0.05 * np.diag(np.diag(gram[name])) for gram in grams]
            cross = sum(delta[name] @ gram for delta, gram in zip(deltas, shrunk, strict=True))
            expected[name] = cross @ np.linalg.inv(sum(shrunk))
    reference.assert_matches(merged_weights(text_job, {"method": "regmean++"}), start, expected)


def test_fisher_information_is_the_expectation_over_classes(text_job):
    plan = plan_of(text_job, {"method": "fisher", "rows.calibration": 2})
    distillation, name = distillation_of(plan), "encoder.layer.1.output.dense.weight"
    student, teacher_outputs = distillation.student(resident(plan)), distillation.teacher_outputs(1)
    student.load(
        (n, plan.layout.read(plan.experts[1].checkpoint, n, plan.base)) for n in plan.layout.shapes
    )
    drawn = [
        fisher_diagonal(student, [name], teacher_outputs, 2, seed)[name] for seed in range(150)
    ]
    expert = AutoModelForSequenceClassification.from_pretrained(plan.experts[1].checkpoint.folder)
    expected, weight = 0, expert.bert.get_parameter(name)
    for example in teacher_outputs.examples:
        for log in expert(torch.tensor([example.tokens["input_ids"]])).logits[0].log_softmax(dim=0):
            (gradient,) = torch.autograd.grad(log, weight, retain_graph=True)
            expected += log.exp().item() * gradient.square() / 2
    assert (sum(drawn) / len(drawn) - expected).norm() < 0.1 * expected.norm()


def test_adamerging_takes_the_steps_that_autograd_does(text_job):
    method = {"name": "adamerging", "steps": 3, "batch": 256, "learning_rate": 0.01}
    (start, deltas), rows = start_and_deltas(text_job), calibration(text_job)
    stacks = {name: torch.tensor(np.stack([d[name] for d in deltas], -1)).float() for name in start}
    coefficients = {name: torch.full([3], 0.3, requires_grad=True) for name in start}
    experts = [AutoModelForSequenceClassification.from_pretrained(folder) for folder in rows]
    optimizer, tokenizer = torch.optim.Adam(coefficients.values(), 0.01), make_tokenizer(True)
    for _ in range(3):
        optimizer.zero_grad()
        for expert, found in zip(experts, rows.values(), strict=True):
            weights = {
                f"bert.{name}": torch.tensor(start[name]).float()
                + stacks[name] @ coefficients[name]
                for name in start
            }
            inputs = dict(encode_texts(tokenizer, found))
            logs = torch.func.functional_call(expert, weights, (), inputs).logits.log_softmax(dim=1)
            (-(logs.exp() * logs).sum(dim=1).mean()).backward()
        optimizer.step()
    expected = {name: (stacks[name] @ coefficients[name]).detach().numpy() for name in start}
    merged = merged_weights(text_job, {"method": method})
    # A key's bias cancels in the softmax, so Adam would follow its gradient's rounding noise.
    names = [name for name in start if not name.endswith("key.bias")]
    reference.assert_matches(*({n: each[n] for n in names} for each in (merged, start, expected)))


def test_adamerging_can_start_from_doge(text_job):
    unstarted = {"name": "adamerging", "start": "doge", "steps": 0}
    torch.testing.assert_close(
        merged_weights(text_job, {"method": unstarted}),
        merged_weights(text_job, {"method": "doge"}),
    )


@pytest.mark.parametrize("rest", ["average", "base"])
@pytest.mark.parametrize(
    "method", [{"name": "bmm", "scale": 1.3}, "regmean++", quick("adamerging")]
)
def test_only_the_chosen_part_is_merged_whatever_the_scale(text_job, method, rest):
    only = {"layers": ["0-0", -1], "components": ["mlp", "attention_out"], "rest": rest}
    keys = {"method": method, "rows.calibration": 16}
    weights = merged_weights(text_job, keys | {"only": only}, anchor_scale=1.5)
    start, deltas = start_and_deltas(text_job)
    for name, weight in weights.items():
        is_chosen = ".dense." in name and name.startswith(("encoder.layer.0", "encoder.layer.2"))
        left = start[name] + np.mean([delta[name] for delta in deltas], axis=0) * (
            rest == "average"
        )
        assert np.allclose(weight, left, atol=1e-6) != is_chosen, name


def test_the_rounds_leave_alone_what_is_left_out(text_job):
    only = {"components": "mlp_in", "rest": "base"}
    plan = plan_of(text_job, {"method": {"rounds": 1}, "only": only})
    reached = solve_rounds(plan)[0].iterate
    for layer in plan.layout.layers:
        for name in layer.shapes:
            assert bool(reached.delta(layer, name).any()) == ("intermediate" in name), name


def test_an_added_expert_leaves_the_others_statistics_in_place(text_job, tmp_path):
    def artifacts(count):
        tasks = [task.model_dump(exclude_unset=True) for task in load_job(text_job).job.tasks]
        plan = plan_of(text_job, {"tasks": tasks[:count], "method.anchor": quick("fisher")})
        distillation = distillation_of(plan)
        preparation = Preparation.of(plan, Store(tmp_path), distillation)
        return (
            preparation.gram_artifacts,
            preparation.anchors["fisher"].survey.artifacts,
            distillation.output_artifacts,
        )

    for before, after in zip(artifacts(2), artifacts(3), strict=True):
        assert (len(after), after[:2]) == (3, before)


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """A package of one file, as pip would leave it."""
    (tmp_path / "own_merge.py").write_text(
        "import torch\n"
        "def largest(deltas, grams, power=1.0):\n"
        "    return torch.stack(list(deltas)).amax(dim=0) * power * (len(grams) == len(deltas))\n"
        "largest.searched = {'power': [0.5, 1.0]}\n"
    )
    (tmp_path / "own_merge-1.dist-info").mkdir()
    (tmp_path / "own_merge-1.dist-info/METADATA").write_text("Name: own-merge\nVersion: 1\n")
    points = "[raymerge.methods]\nlargest = own_merge:largest\n"
    (tmp_path / "own_merge-1.dist-info/entry_points.txt").write_text(points)
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path / "own_merge.py"
    rule_named.cache_clear()
    sys.modules.pop("own_merge", None)


def test_a_users_method_is_found_by_its_entry_point(text_job, installed, tmp_path):
    keys, (start, deltas) = {"method": {"name": "largest", "power": 2}}, start_and_deltas(text_job)
    stacks = {name: np.stack([delta[name] for delta in deltas]) for name in start}
    expected = {n: 2 * each.max(0) if is_linear(n) else each.mean(0) for n, each in stacks.items()}
    reference.assert_matches(merged_weights(text_job, keys), start, expected)
    tried = plan_of(text_job, {"method": "largest"}, "search").anchors
    assert list(tried) == ["largest", "largest with power 0.5"]
    with pytest.raises(RaymergeError, match=r"no option 'powr'. Did you mean 'power'"):
        plan_of(text_job, {"method": {"name": "largest", "powr": 2}})

    def key():
        plan = plan_of(text_job, keys)
        return AnchorBuilder.of(
            plan.anchors["largest"], plan, Store(tmp_path), [], None
        ).artifact.key

    before = key()
    installed.write_text(installed.read_text().replace("amax", "amin"))
    rule_named.cache_clear()
    assert key() != before


def test_compare_tunes_each_method_and_its_recipes_give_its_models(cluster, text_job, tmp_path):
    methods = ["ties", "{name: adamerging, start: doge, steps: 2}"]
    command = ["compare", str(text_job), "--out", str(tmp_path), "--set", "resources.workers=1"]
    command += ["--set", "tasks.0.max_length=4"]
    ran = CliRunner().invoke(app, command + [f"--method={method}" for method in methods])
    assert ran.exit_code == 0, ran.output
    notices = [line for line in ran.stderr.splitlines() if "rows are cut" in line]
    assert len(notices) == len(set(notices)) > 0
    rows = json.loads((tmp_path / "compare.json").read_text())["methods"]
    assert list(rows) == ["ties", "adamerging"]
    for name, row in rows.items():
        assert f"{100 * row['test']:.1f}" in next(x for x in ran.stdout.split("\n") if name in x)
        assert row["seconds"] > 0
    plan = plan_of(tmp_path / "ties/recipe.yaml")
    scale = plan.job.method.anchor.scale
    assert plan.job.method.anchor.options | {"scale": scale} == rows["ties"]["chosen"]
    model = dict(AutoModel.from_pretrained(tmp_path / "ties/model").named_parameters())
    torch.testing.assert_close(
        merged_weights(tmp_path / "ties/recipe.yaml", None, scale, CPU), model
    )


def test_compare_does_not_wait_for_its_own_ray_to_grow(text_job, tmp_path):
    command = [
        "compare",
        text_job,
        "--out",
        tmp_path,
        "--method=average",
        "--set=resources.cpus=999",
    ]
    environment = {key: value for key, value in os.environ.items() if not key.startswith("RAY_")}
    finished = run(*command, env=environment)
    assert finished.returncode == 1
    assert "Lower `resources.cpus`" in finished.stderr
