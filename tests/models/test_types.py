"""The merged model's float type."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from raymerge.evaluation.engines import choose_engine
from tests.helpers import exported, plan_of
from tests.models.test_adapters import adapt, job_of
from tests.suites import save
from tests.tiny import nudged, text_config

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture
def base(tmp_path):
    torch.manual_seed(0)
    save(tmp_path / "base", AutoModelForCausalLM.from_config(text_config("llama")).bfloat16())
    return AutoModelForCausalLM.from_pretrained(tmp_path / "base", dtype=torch.float32)


def test_small_changes_to_a_bfloat16_base_are_exported_and_scored_whole(
    base, tmp_path, monkeypatch
):
    expert = nudged(base, tmp_path / "expert", size=1e-4)
    job = job_of(tmp_path / "base", expert=tmp_path / "expert")
    merged = AutoModelForCausalLM.from_pretrained(exported(job, tmp_path / "model"))
    torch.testing.assert_close(merged.state_dict(), expert.state_dict(), atol=1e-7, rtol=0)
    monkeypatch.setattr("raymerge.evaluation.engines.cpu_has_bfloat16", lambda: True)
    plan = plan_of(job)
    for on_gpu in (False, True):
        assert choose_engine(plan.job, plan.layout, on_gpu)[0].precision == "float32"


@pytest.mark.parametrize(
    ("expert", "asked", "expected"),
    [
        ("bfloat16", "auto", torch.bfloat16),
        ("float16", "auto", torch.float32),
        ("last layer in float32", "auto", torch.float32),
        ("adapter", "auto", torch.bfloat16),
        ("adapter", "float32", torch.float32),
        ("float32", "base", torch.bfloat16),
        ("float32", "float16", torch.float16),
    ],
)
def test_the_type_is_the_widest_of_the_whole_models_or_the_jobs(
    base, tmp_path, expert, asked, expected
):
    if expert == "adapter":
        adapt(base, tmp_path / "expert")
    elif hasattr(torch, expert):
        nudged(base.to(getattr(torch, expert)), tmp_path / "expert")
    else:
        base.bfloat16().model.layers[-1].float()
        nudged(base, tmp_path / "expert")
    job = job_of(tmp_path / "base", expert=tmp_path / "expert") | {"export": {"dtype": asked}}
    assert AutoModelForCausalLM.from_pretrained(exported(job, tmp_path / "model")).dtype == expected
