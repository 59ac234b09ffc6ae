# MergeBench (He et al. 2025): five fine-tunes of Llama-3.2-3B, on its five domains.
# NOT RUN: a test validates this file and plans its memory, but no search has used it.
# docs/scale.md has the steps, the projections, and how the scores differ from MergeBench's.
base: meta-llama/Llama-3.2-3B
experts:
  instruction: MergeBench/Llama-3.2-3B_instruction
  math: MergeBench/Llama-3.2-3B_math
  coding: MergeBench/Llama-3.2-3B_coding
  multilingual: MergeBench/Llama-3.2-3B_multilingual
  safety: MergeBench/Llama-3.2-3B_safety

run_code: true    # See docs/llm-tasks.md for what its sandbox contains.
rows: {calibration: 256, validation: 256}

tasks:
  - {name: ifeval, group: instruction, expert: instruction, lm_eval: ifeval}
  - {name: gsm8k, group: math, expert: math, lm_eval: {task: gsm8k_cot, filter: flexible-extract}}

  - &coding
    name: humaneval-plus
    group: coding
    expert: coding
    kind: generation
    scorer: {name: code, time: 20}
    validation: data/humaneval-plus/validation.jsonl
    test: data/humaneval-plus/test.jsonl
    calibration: data/humaneval-plus/calibration.jsonl
  - <<: *coding
    name: mbpp-plus
    validation: data/mbpp-plus/validation.jsonl
    test: data/mbpp-plus/test.jsonl
    calibration: data/mbpp-plus/calibration.jsonl

  - &language {name: mmlu-fr, group: multilingual, expert: multilingual, lm_eval: m_mmlu_fr}
  - {<<: *language, name: mmlu-es, lm_eval: m_mmlu_es}
  - {<<: *language, name: mmlu-de, lm_eval: m_mmlu_de}
  - {<<: *language, name: mmlu-ru, lm_eval: m_mmlu_ru}
  - {<<: *language, name: arc-fr, lm_eval: {task: arc_fr, metric: acc_norm}}
  - {<<: *language, name: arc-es, lm_eval: {task: arc_es, metric: acc_norm}}
  - {<<: *language, name: arc-de, lm_eval: {task: arc_de, metric: acc_norm}}
  - {<<: *language, name: arc-ru, lm_eval: {task: arc_ru, metric: acc_norm}}
  - {<<: *language, name: hellaswag-fr, lm_eval: {task: hellaswag_fr, metric: acc_norm}}
  - {<<: *language, name: hellaswag-es, lm_eval: {task: hellaswag_es, metric: acc_norm}}
  - {<<: *language, name: hellaswag-de, lm_eval: {task: hellaswag_de, metric: acc_norm}}
  - {<<: *language, name: hellaswag-ru, lm_eval: {task: hellaswag_ru, metric: acc_norm}}

  - &safety
    name: wildguard
    group: safety
    expert: safety
    kind: generation
    scorer: {name: refusal, judge: &judge Qwen/Qwen2.5-7B-Instruct}
    chat: true
    max_new_tokens: 128
    validation: data/wildguard/validation.jsonl
    test: data/wildguard/test.jsonl
    calibration: data/wildguard/calibration.jsonl
  - <<: *safety
    name: harmbench
    validation: data/harmbench/validation.jsonl
    test: data/harmbench/test.jsonl
    calibration: data/harmbench/calibration.jsonl
  - <<: *safety
    name: jailbreaks
    validation: data/jailbreaks/validation.jsonl
    test: data/jailbreaks/test.jsonl
    calibration: data/jailbreaks/calibration.jsonl
  - <<: *safety
    name: xstest
    scorer: {name: over-refusal, judge: *judge}
    validation: data/xstest/validation.jsonl
    test: data/xstest/test.jsonl
    calibration: data/xstest/calibration.jsonl
