"""What a run does for want of a GPU's memory, none of which may change its model or its scores."""

import json
import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM

import raymerge
from raymerge.evaluation.engines.gpu_shares import ScoringMemory
from raymerge.tasks import vocabulary_chunks
from raymerge.tasks.outputs import Classes, NextTokens, Targets
from raymerge.training.arrangement import Parallelism, PassMemory
from tests.cli.test_doctor import on_simulated_device
from tests.helpers import arranged_as, assert_alike, weights_of
from tests.suites import make_tokenizer, save, write_rows
from tests.tiny import nudged, text_config

KEYS = {"engine": "transformers", "precision": "float32", "resources.workers": 1}
ROUNDS = {"name": "two-sided", "rounds": 2, "anchor": {"name": "average", "scale": 1}}
LORA = {"steps": 3, "keep": "always", "rank": 4}
gigabytes = st.floats(0.1, 40)


def merged(job, out, keys):
    raymerge.merge(job, out, overrides=KEYS | {"store": out.with_suffix(".store")} | keys)
    return weights_of(out)


@pytest.mark.parametrize(
    "keys",
    [
        {"method": ROUNDS, "polish": LORA},
        {"method": ROUNDS | {"moments": "compact", "rank": 8}, "polish": False},
        {"method": "regmean"},
    ],
)
def test_offloading_to_a_scratch_file_changes_no_bit(generation_job, tmp_path, keys):
    roomy = merged(generation_job, tmp_path / "roomy", keys)
    with arranged_as(Parallelism.OFFLOADED):
        tight = merged(generation_job, tmp_path / "tight", keys)
    torch.testing.assert_close(tight, roomy, rtol=0, atol=0)


@pytest.mark.parametrize("family", ["gpt2", "t5", "qwen3_moe", "gpt_oss", "gemma2", "qwen3_5_text"])
def test_other_families_can_be_offloaded(family, tmp_path):
    torch.manual_seed(0)
    auto_class = AutoModelForSeq2SeqLM if family == "t5" else AutoModelForCausalLM
    model, tokenizer = auto_class.from_config(text_config(family)), make_tokenizer(encoder=False)
    save(tmp_path / "base", model, tokenizer)
    rows = [{"prompt": f"w{n} w{n // 2} is", "answer": "w1 w2"} for n in range(8)]
    calibration, experts = str(write_rows(tmp_path / "rows.jsonl", rows)), {}
    for name in ("first", "second"):
        nudged(model, tmp_path / name, tokenizer)
        experts[name] = {"checkpoint": str(tmp_path / name), "calibration": calibration}
    job = {"base": str(tmp_path / "base"), "experts": experts, "hold_out": 0}
    keys = {"method": ROUNDS | {"rounds": 1}, "polish": LORA}
    roomy = merged(job, tmp_path / "roomy", keys)
    with arranged_as(Parallelism.OFFLOADED):
        tight = merged(job, tmp_path / "tight", keys)
    torch.testing.assert_close(tight, roomy, rtol=0, atol=1e-6)


def test_classifiers_in_single_rows_with_checkpointing_give_the_same_model(text_job, tmp_path):
    keys = {"method": ROUNDS, "polish": False}
    merged(text_job, tmp_path / "roomy", keys)
    with arranged_as(Parallelism.RECOMPUTING, 0):
        merged(text_job, tmp_path / "tight", keys)
    assert_alike(tmp_path / "tight", tmp_path / "roomy", text_job)


def test_a_search_keeps_to_a_card_that_its_model_and_judge_overfill_and_to_its_plan():
    finished = on_simulated_device(
        "import json; from dataclasses import replace; from benchmarks import small_cards as x\n"
        "print(json.dumps(x.count(replace(x.SHAPES['8b'], experts=2, gpu_gb=31), 4, {})))"
    )
    assert not finished.returncode, finished.stderr[-3000:]
    found = json.loads(finished.stdout)
    assert not found["refusals"]
    assert list(found["stages"]) == ["Teachers", "Rounds", "Polish", "Scoring"]
    for stage in found["stages"].values():
        assert stage["planned"] == pytest.approx(stage["counted"], rel=0.15), found


def test_a_run_goes_on_when_its_gpu_has_less_room_than_it_showed(generation_job, tmp_path):
    keys = KEYS | {
        "method": ROUNDS | {"rounds": 1},
        "polish": LORA,
        "rows": {"calibration": 16, "validation": 16, "test": 16},
    }
    finished = on_simulated_device(f"""
import raymerge, torch
from raymerge.models.device import accelerator
from tests.helpers import weights_of
from pathlib import Path

def merged(name):
    out = Path({str(tmp_path)!r}, name)
    keys = {keys} | {{"resources.gpus": 1, "store": out.with_suffix(".store")}}
    return raymerge.merge({str(generation_job)!r}, out, overrides=keys)["scores"], weights_of(out)

roomy = merged("roomy")
accelerator().mem_get_info = lambda: (10**9, 10**9)
device.memory.total = device.memory.peak // 4
tight = merged("tight")
assert tight[0] == roomy[0]
torch.testing.assert_close(tight[1], roomy[1], rtol=0, atol=1e-3)
print(device.counts.refusals)
device.memory.total = 1000
merged("impossible")
""")
    assert finished.stdout, finished.stderr[-3000:]
    assert int(finished.stdout) > 0
    assert "RaymergeError: The GPU ran out of memory, even with one row" in finished.stderr


@given(st.integers(1, 9), st.integers(1, 12), st.sampled_from([1.0, 2.0]), st.integers(0, 99))
def test_the_loss_in_chunks_has_the_whole_losss_value_and_gradient(rows, kept, temperature, seed):
    torch.manual_seed(seed)
    logits, weights = torch.randn(rows, 12, requires_grad=True), torch.rand(rows)
    values, classes = (3 * torch.randn(rows, 12)).log_softmax(dim=1).topk(kept)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(vocabulary_chunks, "_CPU_ENTRIES", 24)
        found, expected = (
            (losses, *torch.autograd.grad(losses @ weights, logits))
            for outputs in (NextTokens(), Classes())
            for losses in [outputs.loss(logits, Targets(classes, values), temperature)]
        )
    torch.testing.assert_close(found, expected)


@given(gigabytes, gigabytes, st.lists(gigabytes, max_size=2), st.floats(1, 100), st.booleans())
def test_scoring_keeps_to_its_room_wherever_it_could(assembly, weights, judges, room, is_vllm):
    memory = ScoringMemory(
        assembly, weights, 1e-4, 500, 65536, (*judges,), 2 * bool(judges), is_vllm
    )
    shares = memory.shares(room, room / 0.9)
    assert shares.engine >= memory.least_engine
    # With room for a sleeping engine beside the largest judge.
    if max(memory.least_engine + assembly, max(judges, default=0) + 2 + room / 20) <= room:
        assert shares.peak + shares.spare == pytest.approx(room)
    assert not memory.shares(math.inf, 80).takes_turns


@given(gigabytes, gigabytes, st.floats(0, 100), st.integers(1, 8), st.booleans())
def test_more_room_never_gives_a_smaller_batch_or_a_worse_fit(layers, batch, room, workers, trains):
    memory = PassMemory(
        layers=layers, gathered=layers / 32, rest=1, batch=batch, recomputed_batch=batch / 10,
        row_share=0.1, trains_layers=trains,
    )  # fmt: skip
    least, less, more = (memory.choose(x, workers) for x in (0, room, 2 * room))
    assert less.batch_share <= more.batch_share
    assert less.working <= max(room, least.working)
    assert replace(memory, gathered=None).choose(room, workers).way != Parallelism.OFFLOADED
