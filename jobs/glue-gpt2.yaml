# Seven GLUE tasks, on FusionBench's fine-tunes of GPT-2.
# NOT RUN: a test validates this file's keys, but its models and data sets have not been loaded.
# GLUE's test labels are hidden, so its validation rows are the test rows here.
base: openai-community/gpt2
rows: {validation: 512}
tasks:
  - name: cola
    kind: text-classification
    expert: tanganke/gpt2_cola
    columns: {text: sentence}
    calibration: &cola {dataset: nyu-mll/glue, config: cola, split: train}
    validation: *cola
    test: {<<: *cola, split: validation}
  - name: mnli
    kind: text-classification
    expert: tanganke/gpt2_mnli
    columns: {text: premise, text_pair: hypothesis}
    calibration: &mnli {dataset: nyu-mll/glue, config: mnli, split: train}
    validation: *mnli
    test: {<<: *mnli, split: validation_matched}
  - name: mrpc
    kind: text-classification
    expert: tanganke/gpt2_mrpc
    columns: {text: sentence1, text_pair: sentence2}
    calibration: &mrpc {dataset: nyu-mll/glue, config: mrpc, split: train}
    validation: *mrpc
    test: {<<: *mrpc, split: validation}
  - name: qnli
    kind: text-classification
    expert: tanganke/gpt2_qnli
    columns: {text: question, text_pair: sentence}
    calibration: &qnli {dataset: nyu-mll/glue, config: qnli, split: train}
    validation: *qnli
    test: {<<: *qnli, split: validation}
  - name: qqp
    kind: text-classification
    expert: tanganke/gpt2_qqp
    columns: {text: question1, text_pair: question2}
    calibration: &qqp {dataset: nyu-mll/glue, config: qqp, split: train}
    validation: *qqp
    test: {<<: *qqp, split: validation}
  - name: rte
    kind: text-classification
    expert: tanganke/gpt2_rte
    columns: {text: sentence1, text_pair: sentence2}
    calibration: &rte {dataset: nyu-mll/glue, config: rte, split: train}
    validation: *rte
    test: {<<: *rte, split: validation}
  - name: sst2
    kind: text-classification
    expert: tanganke/gpt2_sst2
    columns: {text: sentence}
    calibration: &sst2 {dataset: nyu-mll/glue, config: sst2, split: train}
    validation: *sst2
    test: {<<: *sst2, split: validation}
