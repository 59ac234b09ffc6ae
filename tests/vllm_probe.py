"""Prints what one vLLM engine generates.

python -m tests.vllm_probe swap|fresh JOB MODEL DEVICE [SHARDS]

`swap` loads two candidates in turn and exports the second. `fresh` starts from that export.
"""

import json
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest

from benchmarks.fresh_engine import FreshEngine
from benchmarks.staging import worker_with
from raymerge.evaluation.engines import vllm_engine
from raymerge.evaluation.engines.vllm_likelihoods import read_likelihoods
from raymerge.models.checkpoints.checkpoint import Checkpoint, load_tokenizer
from raymerge.models.device import DeviceSettings
from raymerge.models.export.writer import export_model
from raymerge.tasks.example import LoglikelihoodRequest
from raymerge.tasks.prompts import with_answer
from tests.helpers import candidate_of, plan_of, prepare_layers

SHOWN = "It is five."


def observe(engine, plan):
    from vllm import SamplingParams

    task, tokenizer = plan.tasks[0], load_tokenizer(plan.tokenizer or plan.base)
    rows = [example.tokens for example in task.examples["validation"]]
    shown = [with_answer(tokenizer, row["input_ids"], SHOWN, 10**6) for row in rows]
    (predictions,), likelihoods = engine.answer([(task, rows)], shown)
    prompts = [{"prompt_token_ids": row["input_ids"]} for row in rows]
    sampling = SamplingParams(temperature=0, max_tokens=4, logprobs=0)
    results = engine._llm.generate(prompts, sampling, use_tqdm=False)
    # Every other row is shown the start of its own reply.
    echoes = [
        LoglikelihoodRequest([*row["input_ids"], *each], len(each))
        for row, result in zip(rows, results, strict=True)
        for each in [result.outputs[0].token_ids[:2]]
    ]
    mixed = [each if at % 2 else echoes[at] for at, each in enumerate(shown)]
    with mock.patch.object(vllm_engine, "read_likelihoods", wraps=read_likelihoods) as read:
        beside_replies = engine.answer([(task, rows)], mixed).likelihoods
    assert read.call_args.args[1] == mixed[1::2]
    for found, alone in zip(beside_replies, engine.answer([], mixed).likelihoods, strict=True):
        assert found.by_token == pytest.approx(alone.by_token, abs=1e-3)
        assert found.is_greedy == alone.is_greedy
    return {
        "texts": [prediction.answer for prediction in predictions],
        "logprobs": [result.outputs[0].cumulative_logprob for result in results],
        "likelihoods": [each.by_token for each in likelihoods],
    }


def main(mode, job, model, device, shards="1"):
    plan = plan_of(job)
    settings = DeviceSettings("vllm", "float32", device == "cuda", int(shards))
    if mode == "fresh":
        exported = Checkpoint(Path(model))
        # The export is untied already.
        layout = replace(plan.layout, unties=False)
        fresh = replace(plan, base=exported, tokenizer=exported, layout=layout)
        with closing(FreshEngine(settings, fresh)) as engine:
            return [observe(engine, plan)]
    with closing(worker_with(plan, settings, prepare_layers(plan))) as worker:
        seen, last = [], candidate_of(plan)
        for candidate in (replace(last, change=replace(last.change, scale=((0.2,) * 4,))), last):
            # As between two stages. On a GPU, this drops its weights.
            worker.runner.sleep()
            worker.load(candidate)
            seen.append(observe(worker.runner.engine, plan))
        layers = (worker.layer_weights(candidate, at) for at in range(len(plan.layout.layers)))
        weights = (item for layer in layers for item in layer.items())
        export_model(Path(model), weights, plan.base, plan.layout, plan.tokenizer, {})
    return seen


if __name__ == "__main__":
    print("\n" + json.dumps(main(*sys.argv[1:])))
