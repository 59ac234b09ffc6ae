"""Searches that are given few rows or none: written prompts, a pool, and agreement."""

import copy
import random
import re
import shutil
from unittest import mock

import pytest
import torch
import yaml
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM
from typer.testing import CliRunner

import raymerge
from raymerge.cli.commands import app
from raymerge.config.job_file import load_job
from raymerge.config.tasks import Sampling
from raymerge.pipeline.check import check_job
from raymerge.pipeline.planning.planner import make_plan
from raymerge.pipeline.rows import sources
from raymerge.pipeline.rows.prompting import framed_like, whole_prompts
from raymerge.tasks.example import Prediction
from tests.helpers import ctrl_c_at, result_of
from tests.pipeline.test_budget import assert_recipe_gives_the_model
from tests.suites import WORDS, make_tokenizer, read_rows, save, train, write_rows

TEMPLATE = (
    "{% for m in messages %}{{ 'first' if m.role == 'user' else 'last' }} {{ m.content }} [SEP] "
    "{% endfor %}{% if add_generation_prompt %}last{% endif %}"
)
FIELDS = {"general": WORDS[:7], "one": WORDS[7:14], "two": WORDS[14:]}
QUICK = {"engine": "transformers", "precision": "float32", "search.trials": 0, "write_rows": 96}
QUICK |= {"resources.workers": 1, "method.rounds": 2, "polish.steps": 48}


def exchanges(field, count, seed=0):
    rng, words = random.Random(f"{field}/{seed}"), FIELDS[field]
    prompts = [rng.choices(words, k=rng.randint(4, 6)) for _ in range(count)]
    shift = list(FIELDS).index(field)
    return [
        {"prompt": " ".join(x), "answer": words[(words.index(x[-1]) + shift) % len(words)]}
        for x in prompts
    ]


def tuned(model, tokenizer, rows, steps):
    def loss_of(batch):
        texts = [f"first {x['prompt']} [SEP] last {x['answer']} [SEP]" for x in batch]
        inputs = tokenizer(texts, padding=True, return_tensors="pt")
        labels = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
        return model(**inputs, labels=labels).loss

    train(model := copy.deepcopy(model), rows, loss_of, steps)
    return model


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """A chat model, and fine-tunes that have each forgotten its field for another."""
    folder, tokenizer = tmp_path_factory.mktemp("chat"), make_tokenizer(encoder=False)
    tokenizer.chat_template = TEMPLATE
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=32, hidden_size=48, num_hidden_layers=2, num_attention_heads=2,
        intermediate_size=96, max_position_embeddings=96, bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id, initializer_range=0.15,
    )  # fmt: skip
    save(
        folder / "base",
        base := tuned(LlamaForCausalLM(config), tokenizer, exchanges("general", 1000), 200),
        tokenizer,
    )
    # As under a LoRA.
    for table in (base.get_input_embeddings(), base.get_output_embeddings()):
        table.requires_grad_(False)
    for field in ("one", "two"):
        save(folder / field, tuned(base, tokenizer, exchanges(field, 1000), 200), tokenizer)
        # Models this small depart most where they have forgotten, unlike pretrained ones.
        local, ids = copy.deepcopy(base), tokenizer.convert_tokens_to_ids(FIELDS[field])
        local.get_input_embeddings().weight[ids] += 0.05 * torch.randn(len(ids), 48)
        save(folder / f"local-{field}", local, tokenizer)
    return folder


def accuracy(model, field):
    tokenizer, model = make_tokenizer(encoder=False), AutoModelForCausalLM.from_pretrained(model)
    right = 0
    for row in (rows := exchanges(field, 64, seed=1)):
        ids = tokenizer(f"first {row['prompt']} [SEP] last", return_tensors="pt")
        right += tokenizer.decode(model(**ids).logits[0, -1].argmax()) == row["answer"]
    return right / len(rows)


def job_of(models, *experts, **keys):
    return {"base": str(models / "base"), "experts": {x: str(models / x) for x in experts}, **keys}


def prompts_in(run, task):
    (path,) = (run / "rows").glob(f"{task}-*.jsonl")
    return [row["prompt"] for row in read_rows(path)]


def share_in(field, prompts):
    return sum(set(prompt.split()) <= set(FIELDS[field]) for prompt in prompts) / len(prompts)


def command(*arguments, keys=QUICK):
    flags = [f"--set={key}={value}" for key, value in keys.items()]
    return CliRunner().invoke(app, [*map(str, arguments), *flags], catch_exceptions=False)


def test_one_command_repairs_a_fine_tune_with_no_data(models, tmp_path):
    run = tmp_path / "run"
    printed = command("search", models / "base", models / "one", "--out", run).output
    assert accuracy(models / "one", "general") < 0.5 and accuracy(models / "base", "one") < 0.5
    assert accuracy(run / "model", "general") > 0.9 and accuracy(run / "model", "one") > 0.9
    assert all(share_in(field, prompts_in(run, field)) > 0.5 for field in ("general", "one"))
    assert "A model wrote calibration prompts for one, general" in printed
    assert (
        "not accuracy" in printed.splitlines()[-1]
        and "A model wrote" in (run / "report.html").read_text()
    )
    assert "By exact-match" not in (run / "report.html").read_text()
    errors = {x: each["validation"]["tasks"] for x, each in result_of(run)["errors"].items()}
    assert errors["experts"]["one (agreement)"] == errors["base"]["general (agreement)"] == 0
    assert errors["base"]["one (agreement)"] > 0
    assert_recipe_gives_the_model(run, tmp_path / "again")
    with mock.patch.object(sources, "_write", side_effect=AssertionError):
        before = result_of(run)["weights"]
        command("search", run / "job.yaml", "--out", run)
        shutil.rmtree(run / "rows")
        command("search", models / "base", models / "one", "--out", run)
    assert result_of(run)["weights"] == before
    with pytest.raises(raymerge.RaymergeError, match="job of other models"):
        command("search", models / "base", models / "two", "--out", run)


def test_written_rows_are_seeded_and_outlive_an_interruption(models, tmp_path):
    written = []
    for name, seed in (("a", 0), ("b", 0), ("c", 1)):
        keys = QUICK | {
            "search.seed": seed,
            "store": str(tmp_path / name / "store"),
            "guard": False,
        }
        with ctrl_c_at("anchors"), pytest.raises(KeyboardInterrupt):
            raymerge.search(job_of(models, "one"), tmp_path / name, overrides=keys)
        written.append(prompts_in(tmp_path / name, "one"))
        assert not list((tmp_path / name / "rows").glob("general*"))
    assert written[0] == written[1] != written[2] and len(set(written[0])) == 96


def test_a_pool_is_sorted_by_field(models, tmp_path):
    rows = [{"prompt": x["prompt"]} for field in FIELDS for x in exchanges(field, 80)]
    pool = write_rows(tmp_path / "pool.jsonl", random.Random(0).sample(rows, len(rows)))
    raymerge.search(
        job_of(models, "local-one", "local-two", pool=str(pool)),
        tmp_path / "run",
        overrides=QUICK | {"polish": False},
    )
    for field in ("one", "two"):
        own = prompts_in(tmp_path / "run", f"local-{field}")
        assert share_in(field, own) > 0.9 and len(own) >= 80


def test_a_few_examples_are_added_to_and_never_repeated(models, tmp_path):
    own = [row["prompt"] for row in exchanges("one", 8)]
    path = write_rows(tmp_path / "few.jsonl", [{"prompt": prompt} for prompt in own])
    task = {"name": "few", "expert": "one", "kind": "generation", "chat": True}
    job, asked = job_of(models, "one", tasks=[task | {"calibration": str(path)}], guard=False), []

    def write(worker, request):
        asked.extend(make_tokenizer(False).decode(row.tokens["input_ids"]) for row in request.rows)
        return [Prediction(x["prompt"]) for x in exchanges("one", 200)]

    with mock.patch.object(sources, "_write", write):
        result = raymerge.search(job, tmp_path / "run", overrides=QUICK | {"store": str(tmp_path)})
    assert all(sum(prompt in text for prompt in own) >= 3 for text in asked)
    assert not set(own) & set(prompts_in(tmp_path / "run", "few"))
    assert result["scores"]["merged"]["validation"]["rows"]["few (agreement)"] > 8


@pytest.mark.parametrize("field", ["general", "one"])
def test_an_expert_that_writes_only_general_prompts_is_named(models, tmp_path, field):
    def write(worker, request):
        if not request.sampling:
            return [Prediction("done")] * len(request.rows)
        own = "general" if request.name == "general" else field
        return [Prediction(x["prompt"]) for x in exchanges(own, 200, request.name)]

    keys = QUICK | {"polish": False, "store": str(tmp_path / "store")}
    with mock.patch.object(sources, "_write", write):
        result = raymerge.search(job_of(models, "local-one"), tmp_path / "run", overrides=keys)
    assert any("give the task 8 or more" in x for x in result["notices"]) == (field == "general")


def test_an_expert_that_writes_its_answers_as_prompts_is_named(models, tmp_path):
    expert = shutil.copytree(models / "one", tmp_path / "answers")
    tokenizer, model = make_tokenizer(False), AutoModelForCausalLM.from_pretrained(expert)
    said = [f"{FIELDS['two'][0]} {x['prompt']}" for x in exchanges("two", 1000)]
    tuned(model, tokenizer, [{"prompt": x, "answer": x} for x in said], 100).save_pretrained(expert)
    keys = QUICK | {"polish": False, "guard": False, "method.rounds": 1}
    job = job_of(models, "one")
    job["experts"]["answers"] = str(expert)
    notices = raymerge.search(job, tmp_path / "run", overrides=keys)["notices"]
    assert [x.split(":")[0] for x in notices if "answers in place of prompts" in x] == ["answers"]


def test_a_model_that_writes_nothing_whole_is_merged_with_no_data(models, tmp_path):
    keys = {"engine": "transformers", "store": str(tmp_path / "store")}
    with mock.patch.object(sources, "_write", lambda *_: [Prediction("w1 w2 w3 w4", ending="cut")]):
        result = raymerge.search(job_of(models, "one", "two"), tmp_path / "run", overrides=keys)
    assert "search" not in result and "There are no rows for one, two" in " ".join(
        result["notices"]
    )


def test_broken_and_repeated_prompts_are_dropped():
    texts = [
        "Why so?",
        "why so? ",
        "Known one",
        "?!",
        "bad \ufffd byte",
        "<|im_start|>user",
        "Next ### x",
    ]
    written = [*map(Prediction, texts), Prediction("Goes on and", ending="cut")]
    assert whole_prompts(written, ["known one"]) == ["Why so?", "Next"]


def test_written_prompts_keep_the_template_of_their_examples():
    framed = [f"Request: number {at}\nIntent:" for at in range(4)]
    written = ["Request: a song\nIntent:", "Request: a song", "Play it\nIntent:"]
    assert framed_like(framed, written) == written[:1]
    assert framed_like([*framed, "Request: no end"], written) == written[:2]
    assert framed_like(framed[:3], written) == framed_like([], written) == written


def test_general_prompts_open_more_widely_than_the_base_would(models, tmp_path):
    def prompts(name):
        keys = QUICK | {"store": str(tmp_path / name / "store")}
        with ctrl_c_at("anchors"), pytest.raises(KeyboardInterrupt):
            raymerge.search(job_of(models, "one"), tmp_path / name, overrides=keys)
        return [prompt.split() for prompt in prompts_in(tmp_path / name, "general")]

    with mock.patch.object(sources, "_GENERAL_FIRST_TOKEN", Sampling(top_k=1)):
        narrow = prompts("narrow")
    # Each draw goes on in its own way from the one first word.
    assert len(narrow) == 96 and len({words[0] for words in narrow}) == 1
    assert len({words[0] for words in prompts("wide")}) > len(FIELDS["general"])


def test_an_untouched_job_is_checked_as_a_search_with_a_time(models, tmp_path):
    command("init", models / "base", models / "one", "--out", tmp_path / "job.yaml", keys={})
    for configs_only in (True, False):
        lines = "\n".join(check_job(load_job(tmp_path / "job.yaml"), "job", configs_only, {}))
        assert "Method: two-sided" in lines and "Time: roughly" in lines
    assert "general: calibration rows will be written" in lines and "ready to search" in lines


def test_init_offers_the_data_that_a_card_names(models, tmp_path):
    expert = shutil.copytree(models / "one", tmp_path / "one")
    (expert / "README.md").write_text("---\ndatasets: [someone/tickets]\n---\n")
    command("init", models / "base", expert, "--out", tmp_path / "job.yaml", keys={})
    assert (
        "# calibration: {dataset: someone/tickets, split: train}"
        in (tmp_path / "job.yaml").read_text()
    )


def bare_text_job(text_job, **keys):
    tasks = yaml.safe_load(text_job.read_text())["tasks"]
    tasks = [
        {"name": x["name"], "kind": x["kind"], "expert": str(text_job.parent / x["expert"])}
        for x in tasks
    ]
    return {"base": str(text_job.parent / "base"), "tasks": tasks, "precision": "float32", **keys}


@pytest.mark.parametrize(("count", "is_searched"), [(0, False), (8, False), (100, True)])
def test_classifiers_are_searched_only_with_rows_to_choose_by(
    text_job, tmp_path, count, is_searched
):
    job = bare_text_job(text_job)
    for task in job["tasks"] * bool(count):
        rows = read_rows(text_job.parent / task["name"] / "train.jsonl")[:count]
        task["calibration"] = str(write_rows(tmp_path / f"{task['name']}.jsonl", rows))
    for _ in range(2):
        result = raymerge.search(job, tmp_path / "run", overrides={"resources.workers": 1})
    assert ("search" in result) == is_searched == bool(result["agreement"])
    assert any("no rows kept" in notice for notice in result["notices"]) == (not count)
    assert_recipe_gives_the_model(tmp_path / "run", tmp_path / "again")


def test_a_pool_gives_classifiers_their_pairs(text_job, tmp_path):
    rows = [row for x in ("low", "pair") for row in read_rows(text_job.parent / x / "train.jsonl")]
    job = bare_text_job(text_job, pool=str(write_rows(tmp_path / "pool.jsonl", rows)))
    result = raymerge.search(job, tmp_path / "run", overrides={"resources.workers": 1})
    (path,) = (tmp_path / "run" / "rows").glob("pair-*")
    pairs = ["text_pair" in row for row in read_rows(path)]
    assert sum(pairs) > 0.6 * len(pairs) and result["provided_rows"]["pair"] == ["pooled"]


def test_one_task_scores_agreement_beside_labelled_ones_and_keeps_its_test(text_job, tmp_path):
    rows = [
        {"text": row["text"]} for row in read_rows(text_job.parent / "low" / "validation.jsonl")
    ]
    keys = {
        "tasks.low.validation": str(write_rows(tmp_path / "low.jsonl", rows)),
        "search.trials": 2,
    }
    keys |= {"tasks.low.labels": False, "tasks.low.floor": 1}
    result = raymerge.search(text_job, tmp_path / "run", overrides=keys)
    scores = result["scores"]
    assert list(scores["merged"]["validation"]["tasks"]) == ["third", "pair", "low (agreement)"]
    assert scores["experts"]["validation"]["tasks"]["low (agreement)"] == pytest.approx(1, abs=1e-3)
    assert result["objective"]["broken_floors"] == ["low (agreement)"]
    assert "low" in scores["merged"]["test"]["tasks"]
    assert_recipe_gives_the_model(tmp_path / "run", tmp_path / "again")


def test_rows_added_to_a_written_job_stay_in_the_chat_template(models, tmp_path):
    job = tmp_path / "job.yaml"
    command("init", models / "base", models / "one", "--out", job, keys={})
    rows = write_rows(tmp_path / "rows.jsonl", exchanges("one", 80))
    keys = {"tasks.one.calibration": str(rows)}
    plan = make_plan(load_job(job, keys), "merge")
    assert plan.tasks[0].spec.chat and not any("chat template" in x for x in plan.notices)
    task = {"name": "one", "expert": "one", "kind": "generation", "calibration": str(rows)}
    job.write_text(yaml.safe_dump(job_of(models, "one", tasks=[task])))
    assert any("`chat: true`" in x for x in make_plan(load_job(job), "merge").notices)


def test_a_label_free_task_takes_unlabelled_data(models, tmp_path):
    rows = [{"prompt": row["prompt"]} for row in exchanges("one", 200)]
    task = {"name": "one", "expert": "one", "kind": "generation", "labels": False, "chat": True}
    task |= {"data": str(write_rows(tmp_path / "rows.jsonl", rows)), "max_new_tokens": 8}
    (job := tmp_path / "job.yaml").write_text(
        yaml.safe_dump(job_of(models, "one", tasks=[task], guard=False))
    )
    lines = "\n".join(check_job(load_job(job), "job", False, {}))
    assert re.search(r"one \(agreement\): \d\d validation and 0 test", lines)


@pytest.mark.parametrize("key", ["pool", "tasks.one.validation", "tasks.one.calibration"])
def test_a_faulty_file_is_refused_before_any_row_is_made(models, tmp_path, key):
    job, path = tmp_path / "job.yaml", write_rows(tmp_path / "rows.jsonl", [{"question": "w1"}])
    command("init", models / "base", models / "one", "--out", job, keys={})
    keys = {key: str(path), "store": str(tmp_path / "store"), "tasks.one.max_new_tokens": 8}
    with pytest.raises(raymerge.RaymergeError, match=r"rows.jsonl.*no column 'prompt'"):
        list(check_job(load_job(job, keys), "job", False, {}))
    with (
        mock.patch.object(sources, "_write", side_effect=AssertionError),
        pytest.raises(raymerge.RaymergeError, match="no column 'prompt'"),
    ):
        raymerge.search(job, tmp_path / "run", overrides=QUICK | keys)


def test_a_pool_serves_tasks_whose_columns_differ(text_job, tmp_path):
    names = {"low": {"text": "Sentence"}, "pair": {"text": "premise", "text_pair": "claim"}}
    rows = [
        {column: row[key] for key, column in columns.items()}
        for task, columns in names.items()
        for row in read_rows(text_job.parent / task / "train.jsonl")
    ]
    job = bare_text_job(text_job, pool=str(write_rows(tmp_path / "pool.jsonl", rows)))
    for task in job["tasks"]:
        task["columns"] = names.get(task["name"], {})
    raymerge.search(job, tmp_path / "run", overrides={"resources.workers": 1, "polish": False})
    for task, columns in (
        ("low", {"Sentence"}),
        ("pair", {"premise", "claim"}),
        ("third", {"text"}),
    ):
        (path,) = (tmp_path / "run" / "rows").glob(f"{task}-*")
        assert all(columns <= row.keys() and "sentence" not in row for row in read_rows(path))


def test_keys_that_give_no_rows_are_named(models, tmp_path):
    pool = write_rows(tmp_path / "pool.jsonl", exchanges("one", 8))
    job = job_of(models, pool=str(pool))
    job["experts"] = {"one": {"checkpoint": str(models / "one"), "about": "sums"}}
    notices = " ".join(raymerge.merge(job, tmp_path / "run")["notices"])
    assert "`pool` isn't used" in notices and "`about` of one isn't used" in notices
