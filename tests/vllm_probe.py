"""Prints what one vLLM engine generates.

python -m tests.vllm_probe swap|fresh JOB MODEL DEVICE [SHARDS]

`swap` loads two candidates in turn and exports the second. `fresh` starts from that export.
"""

import json
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest

from raymerge.checkpoints.export import export_model
from raymerge.checkpoints.reading import Checkpoint
from raymerge.engines import start_engine
from raymerge.engines.protocol import EngineSettings
from raymerge.scorer import Scorer
from raymerge.tasks.example import Reading
from raymerge.tasks.prompts import with_answer
from tests.local import anchor_of, candidate_of, plan_of, prepare_layers

SHOWN = "It is five."


def observe(engine, task):
    from vllm import SamplingParams

    rows = [example.tokens for example in task.examples["validation"]]
    shown = [with_answer(engine._tokenizer, row["input_ids"], SHOWN, 10**6) for row in rows]
    (replies,), likelihoods = engine.answer([(task, rows)], shown)
    prompts = [{"prompt_token_ids": row["input_ids"]} for row in rows]
    sampling = SamplingParams(temperature=0, max_tokens=4, logprobs=0)
    results = engine._llm.generate(prompts, sampling, use_tqdm=False)
    # Every other row is shown the start of its own reply.
    echoes = [
        Reading([*row["input_ids"], *own], len(own))
        for row, result in zip(rows, results, strict=True)
        for own in [result.outputs[0].token_ids[:2]]
    ]
    mixed = [own if at % 2 else echoes[at] for at, own in enumerate(shown)]
    with mock.patch.object(engine, "_read", wraps=engine._read) as read:
        beside_replies = engine.answer([(task, rows)], mixed).likelihoods
    assert read.call_args.args[0] == mixed[1::2]
    for own, alone in zip(beside_replies, engine.answer([], mixed).likelihoods, strict=True):
        assert own.by_token == pytest.approx(alone.by_token, abs=1e-3)
        assert own.is_greedy == alone.is_greedy
    return {
        "texts": [reply.answer for reply in replies],
        "logprobs": [result.outputs[0].cumulative_logprob for result in results],
        "likelihoods": [each.by_token for each in likelihoods],
    }


def main(mode, job, model, device, shards="1"):
    plan = plan_of(job)
    settings = EngineSettings("vllm", "float32", device == "cuda", int(shards))
    if mode == "fresh":
        exported = Checkpoint(Path(model))
        # The export is untied already. An engine that has to untie reads no weights at its start.
        layout = replace(plan.layout, unties=False)
        engine = start_engine(settings, exported, exported, layout, plan.tasks, 0.3)
        return [observe(engine, plan.tasks[0])]
    scorer, seen = Scorer(plan, settings, prepare_layers(plan)), []
    for candidate in (anchor_of(plan, 0.2), candidate_of(plan)):
        scorer.load(candidate)
        seen.append(observe(scorer.engine, plan.tasks[0]))
    layers = (scorer.layer_weights(index, candidate) for index in range(len(plan.layout.layers)))
    weights = (item for layer in layers for item in layer.items())
    export_model(Path(model), weights, plan.base, plan.layout, plan.tokenizer, {})
    return seen


if __name__ == "__main__":
    print("\n" + json.dumps(main(*sys.argv[1:])))
