"""What keeps vLLM's scores true on a GPU, as far as real vLLM on a CPU can show it."""

import os
from contextlib import closing, contextmanager
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from transformers import AutoModelForCausalLM

from benchmarks.staging import worker_with
from raymerge.errors import RaymergeError
from raymerge.evaluation.engines import vllm_sizes
from raymerge.evaluation.engines.reference import Reference, reference_weights
from raymerge.evaluation.engines.vllm_worker import WorkerExtension
from raymerge.models.device import DeviceSettings
from raymerge.tasks.example import LoglikelihoodRequest
from tests.helpers import ON_CPU, job_of_rows, plan_of
from tests.suites import SMOL, make_tokenizer, save
from tests.tiny import text_config

IDS = [5 + at * 7 % 23 for at in range(40)]
WHOLE_ROW = LoglikelihoodRequest(IDS, len(IDS) - 1)
SIZES = {"hidden_size": 64, "head_dim": 32, "intermediate_size": 64}
ROUTED = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
ROUTED |= {"first_k_dense_replace": 0, "n_group": 1, "topk_group": 1}
FAMILIES = {"llama": SIZES, "glm4_moe": SIZES | ROUTED, "bloom": {"hidden_size": 64}}
FAMILIES["gpt_neox"] = FAMILIES["bloom"]
# The published model's routing and RoPE, which transformers' defaults leave out.
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
YARN |= {"mscale": 1.0, "mscale_all_dim": 1.0}
FAMILIES["deepseek_v3"] = ROUTED | {"hidden_size": 64, "q_lora_rank": 32, "rope_parameters": YARN}
FAMILIES["deepseek_v3"] |= {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}


def tiny_model(family):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(text_config(family, **FAMILIES.get(family, {})))
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.copy_(torch.tensor([0.6, -0.6, -0.3, 0.3]))
    return model.eval()


def plan_for(folder, model):
    save(folder / "base", model, make_tokenizer(encoder=False))
    rows = [{"prompt": f"w{n} w{n // 2} is", "answer": "w1"} for n in range(20)]
    return plan_of(job_of_rows(folder, folder / "base", rows), command="eval")


@contextmanager
def started(plan, engine="vllm", precision="float32"):
    with closing(worker_with(plan, DeviceSettings(engine, precision, False))) as worker:
        yield worker.runner.engine


def base_weights(plan):
    return plan.layout.read_all(plan.base, plan.base)


@torch.no_grad()
def log_probabilities(model, ids):
    predicted = model(torch.tensor([ids])).logits[0].log_softmax(dim=-1)
    return [float(predicted[at, token]) for at, token in enumerate(ids[1:])]


def sleep_as_on_a_gpu(engine):
    """A level-2 sleep keeps the model's buffers, and none of its other tensors."""

    def forget(model):
        for weight in model.parameters():
            weight.data.zero_()
        for module in model.modules():
            if (slopes := getattr(getattr(module, "impl", None), "alibi_slopes", None)) is not None:
                slopes.zero_()

    engine.sleep()
    engine._llm.apply_model(forget)


@pytest.mark.parametrize("family", ["glm4_moe", "deepseek_v3", "bloom"])
def test_router_biases_and_alibi_slopes_outlast_a_sleep(tmp_path, family):
    plan = plan_for(tmp_path, model := tiny_model(family))
    with started(plan) as engine:
        for _ in range(2):
            sleep_as_on_a_gpu(engine)
            engine.load(base_weights(plan))
            (found,) = engine.answer([], [WHOLE_ROW]).likelihoods
            assert found.by_token == pytest.approx(log_probabilities(model, IDS), abs=5e-3)


def test_a_model_that_vllm_runs_with_transformers_code_can_still_be_built(tmp_path):
    plan = plan_for(tmp_path, tiny_model("gpt_neox"))
    with started(plan) as engine:
        engine.load(base_weights(plan))
        (found,) = engine.answer([], [WHOLE_ROW]).likelihoods
        expected = log_probabilities(plan.layout.load(plan.base, torch.float32), IDS)
    assert found.by_token == pytest.approx(expected, abs=5e-3)


def test_what_a_sleep_loses_is_refused_at_every_load_after_it(tmp_path, monkeypatch):
    plan = plan_for(tmp_path, tiny_model("bloom"))
    monkeypatch.setattr(WorkerExtension, "restore_constants", lambda self: None)
    with started(plan) as engine:
        engine.load(base_weights(plan))
        sleep_as_on_a_gpu(engine)
        for _ in range(2):
            with pytest.raises(RaymergeError, match=r"after a sleep.*`engine: transformers`"):
                engine.load(base_weights(plan))


def test_a_swap_that_leaves_a_stale_copy_is_refused_at_the_start(tmp_path, monkeypatch):
    plan = plan_for(tmp_path, tiny_model("llama"))
    monkeypatch.setattr(WorkerExtension, "take_weights", lambda self, given: [*given] and [])
    with started(plan) as engine, pytest.raises(RaymergeError, match="after its start, vLLM's"):
        engine.load(base_weights(plan))


def test_a_weight_that_vllm_wasnt_given_is_an_error(tmp_path):
    plan = plan_for(tmp_path, tiny_model("glm4_moe"))
    with started(plan) as engine:
        # One part of a fused weight, and then one that transformers doesn't count as a weight.
        fewer = (item for item in base_weights(plan) if "1.self_attn.k_proj" not in item[0])
        with pytest.raises(RaymergeError, match=r"needs model.layers.1.self_attn.k_proj.weight"):
            engine.load(fewer)
        engine._plan = replace(plan, layout=replace(plan.layout, buffers=()))
        with pytest.raises(RaymergeError, match=r"needs .*e_score_correction_bias"):
            engine.load(base_weights(plan))


def test_half_precision_raises_no_false_alarm_on_a_published_model(tmp_path):
    rows = [
        {"prompt": f"Q: What is {n} and {n * n} together?\nA:", "answer": "-"} for n in range(9)
    ]
    plan = plan_of(job_of_rows(tmp_path, SMOL, rows), command="eval")
    with started(plan, precision="bfloat16") as engine:
        engine.load(base_weights(plan))
        reference = engine._reference
        (found,) = engine.answer([], [reference.request]).likelihoods
    # The base differs from the reference's model by a tenth of each matrix, which is noticed.
    with pytest.raises(RaymergeError, match="differ from transformers'"):
        reference.require_match(found.by_token, "The base's")


@pytest.mark.parametrize("family", ["gemma2", "glm4_moe", "gpt2", "gpt_oss", "qwen3_5_text"])
def test_the_reference_is_transformers_own_with_one_layer_held_at_a_time(tmp_path, family):
    plan, filled = plan_for(tmp_path, tiny_model(family)), []
    layers, skeleton = plan.layout.layers[:-1], type(plan.layout.family).skeleton

    def watched(*given):
        def count(*_):
            weights = (model.get_parameter(next(iter(x.shapes))) for x in layers)
            filled.append(sum(not weight.is_meta for weight in weights))

        model = skeleton(*given)
        for module in model.get_submodule(layers[-1].module).children():
            module.register_forward_pre_hook(count)
        return model

    with mock.patch.object(type(plan.layout.family), "skeleton", watched):
        reference = Reference.of(plan, ON_CPU)
    assert set(filled) == {1}
    whole = plan.layout.load(plan.base, torch.float32)
    whole.set_attn_implementation("eager")
    for name, tensor in reference_weights(plan, plan.layout.shapes):
        whole.get_parameter(name).copy_(tensor)
    expected = log_probabilities(whole, reference.request.ids)
    assert reference.by_token == pytest.approx(expected, abs=1e-4)


def test_an_engine_keeps_the_users_interface_and_wakes_before_it_closes(tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "=lo")
    calls = mock.Mock()
    with started(plan_for(tmp_path, tiny_model("llama"))) as engine:
        assert os.environ["NCCL_SOCKET_IFNAME"] == "=lo"
        engine._on_gpu, engine._llm.sleep, engine._llm.wake_up = True, calls.sleep, calls.wake_up
        engine._cleanup.callback(calls.shutdown)
        engine.sleep()
    assert [name for name, *_ in calls.mock_calls] == ["sleep", "wake_up", "shutdown"]


@pytest.mark.parametrize("engine_name", ["transformers", "vllm"])
def test_each_of_two_tied_top_tokens_is_greedy(tmp_path, engine_name):
    model, prompt = tiny_model("llama"), IDS[:6]
    with torch.no_grad():
        top = int(model(torch.tensor([prompt])).logits[0, -1].argmax())
        twin, other = [token for token in (29, 30, 31) if token != top][:2]
        model.lm_head.weight[twin] = model.lm_head.weight[top]
        requests = [LoglikelihoodRequest([*prompt, token], 1) for token in (top, twin, other)]
        # Longer answers, which vLLM reads another way.
        for ids in [request.ids for request in requests]:
            following = int(model(torch.tensor([ids])).logits[0, -1].argmax())
            requests.append(LoglikelihoodRequest([*ids, following], 2))
    with started(plan := plan_for(tmp_path, model), engine_name) as engine:
        engine.load(base_weights(plan))
        found = engine.answer([], requests).likelihoods
    assert [each.is_greedy for each in found] == [True, True, False] * 2


def test_a_judges_pass_makes_logits_only_for_its_verdicts(tmp_path):
    plan, made = plan_for(tmp_path, model := tiny_model("llama")), []
    requests = [LoglikelihoodRequest([*IDS[:n], end], 1) for n in (20, 30, 40) for end in (6, 7)]
    with started(plan, "transformers") as engine:
        engine.load(base_weights(plan))
        engine._model.lm_head.register_forward_hook(lambda _, __, x: made.append(x.numel()))
        found = engine.answer([], requests).likelihoods
    assert sum(made) == 3 * model.config.vocab_size
    expected = [log_probabilities(model, request.ids)[-1] for request in requests]
    assert [each.by_token[0] for each in found] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(("gpu_gb", "least"), [(24, 16), (80, 128)])
def test_a_hybrid_models_batch_has_no_more_sequences_than_its_cache_has_states(
    tmp_path, monkeypatch, gpu_gb, least
):
    properties = SimpleNamespace(total_memory=gpu_gb * 1e9)
    device = SimpleNamespace(get_device_properties=lambda _: properties)
    monkeypatch.setattr(vllm_sizes, "accelerator", lambda: device)
    settings = DeviceSettings("vllm", "bfloat16", True)
    plain = plan_for(tmp_path / "plain", tiny_model("llama"))
    assert "max_num_seqs" not in vllm_sizes.hardware_options(plain, settings)
    hybrid = plan_for(tmp_path / "hybrid", tiny_model("qwen3_5_text"))
    # 32 layers of 32 heads, each with a float32 state of 128 by 128.
    wide = {"hidden_size": 4096, "num_hidden_layers": 32, "linear_key_head_dim": 128}
    hybrid.model_config.update(wide)
    cache = vllm_sizes.USUAL_SHARE * gpu_gb * 1e9 - vllm_sizes.WORK_BYTES
    found = vllm_sizes.hardware_options(hybrid, settings)["max_num_seqs"]
    assert least <= found <= cache / (32 * 32 * 128 * 128 * 4)
