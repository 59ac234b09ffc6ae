import pytest
import torch
from safetensors.torch import load_file

import raymerge
from raymerge.evaluation.calibration_error import calibration_error
from raymerge.methods.assembly.assembler import Assembler
from raymerge.methods.assembly.candidate import Candidate
from raymerge.methods.linalg.factor_cache import FactorCache
from raymerge.solvers.bmm.params import PosteriorDraw
from tests.helpers import CPU, candidate_of, plan_of, prepare_layers
from tests.suites import encode_texts, make_tokenizer, read_rows


def test_calibration_error_weighs_each_bins_gap_by_its_rows():
    probabilities = torch.tensor([[0.9, 0.1], [0.9, 0.1], [0.45, 0.55], [1.0, 0.0]])
    error = calibration_error(probabilities, torch.tensor([0, 1, 1, 0]))
    assert error == pytest.approx((2 * 0.4 + 0.45) / 4)


def test_draws_have_the_posteriors_covariance_in_the_last_matrix_alone(text_job):
    plan = plan_of(text_job)
    layers, mean, name = prepare_layers(plan), candidate_of(plan), plan.layout.last_matrix
    assembler = Assembler(plan.layout, layers, FactorCache(10**8), CPU)
    centre, rows = dict(assembler.weights(mean))[name], []
    for seed in range(300):
        draw = Candidate(mean.anchor, 1.0, PosteriorDraw(**vars(mean.change), beta=50.0, seed=seed))
        ((changed, weight),) = assembler.weights(draw, previous=mean)
        rows.append(weight - centre)
    assert changed == name == "encoder.layer.2.output.dense.weight"
    gram = torch.tensor(layers[2].solved["gram", "activations", name])
    expected = torch.linalg.inv(gram + 0.01 * torch.eye(len(gram))) / 50
    assert (torch.cat(rows).T.cov() - expected).norm() < 0.1 * expected.norm()


def test_the_saved_draws_give_the_reported_calibration_error(text_job, tmp_path):
    keys = {"posterior": 3, "resources.workers": 1}
    reported = raymerge.merge(text_job, tmp_path, overrides=keys)["posterior"]["test"]
    model, rows = raymerge.load_classifier(tmp_path / "model", "third"), []
    examples = read_rows(text_job.parent / "third/test.jsonl")
    inputs = encode_texts(make_tokenizer(encoder=True), examples)
    labels = torch.tensor(["abc".index(row["label"]) for row in examples])
    with torch.no_grad():
        single = model(**inputs).logits.softmax(dim=1)
        for key, matrix in load_file(tmp_path / "posterior.safetensors").items():
            model.base_model.get_parameter(key.partition("/")[2]).copy_(matrix)
            rows.append(model(**inputs).logits.softmax(dim=1))
    assert len(rows) == 3
    assert not rows[0].allclose(rows[1])
    for name, probabilities in (("merged", single), ("draws", sum(rows) / 3)):
        error = reported[name]["tasks"]["third"]["calibration_error"]
        assert error == pytest.approx(calibration_error(probabilities, labels), abs=1e-3)
