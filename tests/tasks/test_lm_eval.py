"""lm-eval's tasks on our engines, against lm-eval run alone."""

import random
import subprocess
import sys
from contextlib import closing
from statistics import fmean

import pytest
import yaml
from sacrebleu import corpus_bleu

from benchmarks.staging import worker_with
from raymerge import RaymergeError
from raymerge.evaluation.grading import EvalRequest, Grader, ScoreRequest
from raymerge.models.device import DeviceSettings
from raymerge.tasks.scorers.libraries import lm_eval_contained
from tests.helpers import plan_of, row_scores_of
from tests.suites import SMOL, write_lm_eval_task, write_rows

INSTRUCT = f"{SMOL}-Instruct"
GENERATIVE = {
    "doc_to_text": "What is {{a}} + {{b}}?\nAnswer:",
    "doc_to_target": "{{a + b}}",
    "generation_kwargs": {"until": ["\n"], "max_gen_toks": 16},
    "filter_list": [
        {
            "name": "last",
            "filter": [
                {"function": "regex", "regex_pattern": r"(\d+)", "group_select": -1},
                {"function": "take_first"},
            ],
        }
    ],
    "metric_list": [{"metric": "exact_match"}],
}
CHOICE = {
    "output_type": "multiple_choice",
    "doc_to_text": "{{a}} + {{b}} =",
    "doc_to_choice": "choices",
    "doc_to_target": "right",
    "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
}
ROLLING = {
    "output_type": "loglikelihood_rolling",
    "doc_to_text": "",
    "doc_to_target": "Add {{a}} and {{b}} to get {{a + b}}.",
    "metric_list": [{"metric": "word_perplexity"}],
}


def sums(count, seed=0):
    rng, rows = random.Random(seed), []
    for a, b in rng.sample([(a, b) for a in range(2, 18) for b in range(2, 18)], count):
        choices = rng.sample([a + b, a + b + 1, a + b - 2], 3)
        rows.append({"a": a, "b": b, "choices": list(map(str, choices))})
        rows[-1]["right"] = choices.index(a + b)
    return rows


def job_of(*tasks, base=INSTRUCT):
    return {"base": str(base), "tasks": [{"name": f"t{i}", **t} for i, t in enumerate(tasks)]}


def key(document):
    return document["a"], document["b"]


def documents(task, split):
    return [key(row.details["document"]) for row in task.examples[split]]


@pytest.mark.parametrize(("engine", "chat"), [("vllm", False), ("transformers", True)])
def test_every_row_is_marked_as_lm_eval_alone_marks_it(tmp_path, engine, chat):
    splits = {"train": sums(8, seed=1), "test": sums(20)}
    files = [
        write_lm_eval_task(tmp_path, "written", splits, **GENERATIVE, num_fewshot=2),
        write_lm_eval_task(tmp_path, "chosen", splits, **CHOICE, num_fewshot=1),
    ]
    with lm_eval_contained():
        from lm_eval import simple_evaluate
        from lm_eval.tasks import TaskManager

        alone = simple_evaluate(
            "hf",
            {"pretrained": INSTRUCT, "dtype": "float32"},
            ["written", "chosen"],
            device="cpu",
            batch_size=4,
            bootstrap_iters=0,
            apply_chat_template=chat,
            task_manager=TaskManager(include_path=tmp_path, include_defaults=False),
        )["samples"]
    plan = plan_of(job_of(*({"lm_eval": str(file), "chat": chat} for file in files)), None, "eval")
    tasks = {task.name: task for task in plan.tasks}
    asked = [
        EvalRequest(split, {name: range(10) for name in tasks}) for split in ("validation", "test")
    ]
    ours = {name: {} for name in tasks}
    with closing(worker_with(plan, DeviceSettings(engine, "float32", False))) as worker:
        for index, outcome in enumerate(worker.score(ScoreRequest(plan.base, x)) for x in asked):
            row_scores = Grader(tasks, False).grade(asked[index], outcome.predictions).row_scores
            for name, task in tasks.items():
                found = zip(row_scores[name], outcome.predictions[name], strict=True)
                ours[name].update(zip(documents(task, asked[index].split), found, strict=True))
    for name, theirs, metric in (("t0", "written", "exact_match"), ("t1", "chosen", "acc")):
        expected = {key(row["doc"]): row[metric] for row in alone[theirs]}
        assert {row: row_score for row, (row_score, _) in ours[name].items()} == expected
        assert set(expected.values()) == {0, 1}
    for row in alone["chosen"]:
        expected = [likelihood for likelihood, _ in row["filtered_resps"]]
        found = [likelihood for likelihood, _ in ours["t1"][key(row["doc"])][1].loglikelihoods]
        assert found == pytest.approx(expected, abs=2e-2)


@pytest.mark.parametrize("held", [["test"], ["validation", "test"]])
def test_search_and_calibration_rows_are_never_test_rows(tmp_path, held):
    """Though the data repeats its questions, within splits and across them."""
    rows = sums(50)
    given = {"train": rows[:30] + rows[40:], "validation": rows[:25], "test": rows[15:40] * 2}
    splits = {name: given[name] for name in ("train", *held)}
    file = write_lm_eval_task(tmp_path, "sums", splits, **CHOICE)
    job = job_of({"lm_eval": str(file), "expert": INSTRUCT}, base=SMOL)
    plans = [plan_of(job, {"search.seed": seed}) for seed in (0, 1)]
    searched, tested = (documents(plans[0].tasks[0], split) for split in ("validation", "test"))
    assert len(set(searched)) > 10 < len(set(tested))
    assert not set(searched) & set(tested)
    assert tested == documents(plans[1].tasks[0], "test")
    prompts = [row.tokens for row in plans[0].tasks[0].examples["test"]]
    assert plans[0].calibration_sets[0].rows
    assert not any(row.tokens in prompts for row in plans[0].calibration_sets[0].rows)


def test_one_of_lm_evals_own_tasks_is_found_by_name(tmp_path, monkeypatch):
    # `datasets` takes a folder of the data set's name before it asks the hub.
    folder = tmp_path / "openai" / "gsm8k"
    rows = [{"question": f"Add {r['a']}, {r['b']}.", "answer": "So.\n#### 7"} for r in sums(20)]
    files = [{"split": split, "path": f"{split}.jsonl"} for split in ("train", "test")]
    for file, found in zip(files, (rows[:10], rows[10:]), strict=True):
        write_rows(folder / file["path"], found)
    card = yaml.safe_dump({"configs": [{"config_name": "main", "data_files": files}]})
    (folder / "README.md").write_text(f"---\n{card}---\n")
    monkeypatch.chdir(tmp_path)
    flexible = {"task": "gsm8k", "filter": "flexible-extract"}
    strict, loose = plan_of(job_of({"lm_eval": "gsm8k"}, {"lm_eval": flexible}), None, "eval").tasks
    predictions = ["#### 7", "It is 7.", "It is 7.\nQuestion: 8"]
    assert (row_scores_of(strict, predictions), row_scores_of(loose, predictions)) == (
        [1, 0, 0],
        [1, 1, 1],
    )
    with pytest.raises(RaymergeError, match=r"no task 'gsm8kk'.*gsm8k"):
        plan_of(job_of({"lm_eval": "gsm8kk"}), None, "eval")


def test_a_long_text_is_read_in_windows_that_score_each_token_once(tmp_path):
    file = write_lm_eval_task(tmp_path, "texts", {"test": sums(4)}, **ROLLING)
    whole, windowed = (
        plan_of(job_of({"lm_eval": str(file), "max_length": maximum}), None, "eval")
        .tasks[0]
        .examples["test"][0]
        .loglikelihood_requests
        for maximum in (None, 4)
    )
    assert len(whole) == 1 < len(windowed)
    assert [token for ids, scored in windowed for token in ids[-scored:]] == whole[0].ids[1:]


@pytest.mark.parametrize(
    ("keys", "options", "message"),
    [
        ({"unsafe_code": True}, {}, "unconfined.*scorer: code"),
        ({"metric_list": [{"metric": "ter"}]}, {}, "isn't a number for which higher is better"),
        ({}, {"metric": "exact"}, "no metric 'exact'.*exact_match"),
        ({}, {"filter": "lost"}, "no filter 'lost'.*last"),
        ({"doc_to_text": "{{absent}}"}, {}, "absent"),
    ],
)
def test_a_task_that_cannot_be_searched_is_refused_at_the_check(tmp_path, keys, options, message):
    file = write_lm_eval_task(tmp_path, "sums", {"test": sums(6)}, **GENERATIVE | keys)
    with pytest.raises(RaymergeError, match=message):
        plan_of(job_of({"lm_eval": {"task": str(file), **options}}), None, "eval")


def test_a_metric_of_the_whole_corpus_is_sacrebleus(tmp_path):
    keys = {
        "doc_to_target": "The sum of {{a}} and {{b}} is {{a + b}}",
        "doc_to_text": "{{a}} {{b}}",
    }
    file = write_lm_eval_task(
        tmp_path, "sums", {"test": sums(80)}, **keys, metric_list=[{"metric": "bleu"}]
    )
    (task,) = plan_of(job_of({"lm_eval": str(file)}), None, "eval").tasks
    pairs = documents(task, "validation")
    references = [f"The sum of {a} and {b} is {a + b}" for a, b in pairs]
    replies = [f"The sum of {a} and 7" + f" is {a + b}" * (a % 2) for a, b in pairs]
    scores = row_scores_of(task, replies)
    assert 100 * fmean(scores) == pytest.approx(corpus_bleu(replies, [references]).score)
    assert len(set(scores)) > 1


def test_a_tasks_identity_is_the_same_in_another_process(tmp_path):
    """Or no run with a `!function` in its task could be resumed."""
    file = write_lm_eval_task(tmp_path, "sums", {"test": sums(6)}, **GENERATIVE)
    found = (
        "metric_list:\n- {metric: !function own.same, aggregation: mean, higher_is_better: true}"
    )
    settings = yaml.safe_load(file.read_text())
    del settings["metric_list"]
    file.write_text(yaml.safe_dump(settings) + found)
    (tmp_path / "own.py").write_text("def same(references, predictions):\n    return 1.0\n")
    program = (
        "import sys; from raymerge.config.tasks import LmEval; "
        "from raymerge.tasks.scorers.lm_eval import LmEvalScorer; "
        "from raymerge.storage.store.artifacts import digest; "
        "print(digest(LmEvalScorer(LmEval(task=sys.argv[1])).identity()))"
    )
    first, second = (
        subprocess.check_output([sys.executable, "-c", program, file]) for _ in range(2)
    )
    assert first == second
