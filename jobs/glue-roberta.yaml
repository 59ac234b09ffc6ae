# Eight GLUE tasks on RoBERTa. Put a fine-tune for each task in experts/, beside this file.
# NOT RUN: a test validates this file's keys, but its models and data sets have not been loaded.
# GLUE's test labels are hidden, so its validation rows are the test rows here.
base: FacebookAI/roberta-base
rows: {validation: 512}
tasks:
  - name: cola
    kind: text-classification
    expert: experts/cola
    columns: {text: sentence}
    calibration: &cola {dataset: nyu-mll/glue, config: cola, split: train}
    validation: *cola
    test: {<<: *cola, split: validation}
  - name: mnli
    kind: text-classification
    expert: experts/mnli
    columns: {text: premise, text_pair: hypothesis}
    calibration: &mnli {dataset: nyu-mll/glue, config: mnli, split: train}
    validation: *mnli
    test: {<<: *mnli, split: validation_matched}
  - name: mrpc
    kind: text-classification
    expert: experts/mrpc
    columns: {text: sentence1, text_pair: sentence2}
    calibration: &mrpc {dataset: nyu-mll/glue, config: mrpc, split: train}
    validation: *mrpc
    test: {<<: *mrpc, split: validation}
  - name: qnli
    kind: text-classification
    expert: experts/qnli
    columns: {text: question, text_pair: sentence}
    calibration: &qnli {dataset: nyu-mll/glue, config: qnli, split: train}
    validation: *qnli
    test: {<<: *qnli, split: validation}
  - name: qqp
    kind: text-classification
    expert: experts/qqp
    columns: {text: question1, text_pair: question2}
    calibration: &qqp {dataset: nyu-mll/glue, config: qqp, split: train}
    validation: *qqp
    test: {<<: *qqp, split: validation}
  - name: rte
    kind: text-classification
    expert: experts/rte
    columns: {text: sentence1, text_pair: sentence2}
    calibration: &rte {dataset: nyu-mll/glue, config: rte, split: train}
    validation: *rte
    test: {<<: *rte, split: validation}
  - name: sst2
    kind: text-classification
    expert: experts/sst2
    columns: {text: sentence}
    calibration: &sst2 {dataset: nyu-mll/glue, config: sst2, split: train}
    validation: *sst2
    test: {<<: *sst2, split: validation}
  - name: stsb
    kind: text-regression
    expert: experts/stsb
    columns: {text: sentence1, text_pair: sentence2}
    calibration: &stsb {dataset: nyu-mll/glue, config: stsb, split: train}
    validation: *stsb
    test: {<<: *stsb, split: validation}
