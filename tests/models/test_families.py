"""Each family of text model, against transformers' own use of it."""

import itertools
import shutil
import textwrap

import pytest
import torch
import yaml
from scipy.stats import pearsonr, spearmanr
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoModelForSequenceClassification,
    Gemma3Config,
    Gemma3ForConditionalGeneration,
)

import raymerge
from raymerge.errors import RaymergeError
from raymerge.evaluation.grading import EvalRequest, Grader
from raymerge.pipeline.stages import finalists, polish_choice
from raymerge.searching import selection
from raymerge.tasks.data.row import Row
from tests.helpers import (
    candidate_of,
    exported,
    grams_of,
    load_without_warning,
    plan_of,
    predictions_of,
    solve_rounds,
    worker_of,
)
from tests.suites import WORDS, encode_texts, make_tokenizer, read_rows, save, write_rows
from tests.tiny import nudged, text_config, vision_config

GENERATORS = [
    "gpt2",
    "qwen2",
    "qwen3",
    "mistral",
    "gpt_neox",
    "t5",
    "flan-t5",
    "mixtral",
    "gpt_oss",
    "qwen3_moe",
    "qwen3_5_text",
]


def generator_job(family, data_job, folder, names=("first",)):
    """Gives the job and its experts."""
    torch.manual_seed(0)
    tokenizer, is_t5 = make_tokenizer(encoder=False), family.endswith("t5")
    keys = (
        {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False} if "-" in family else {}
    )
    auto_class = AutoModelForSeq2SeqLM if is_t5 else AutoModelForCausalLM
    base = auto_class.from_config(text_config(family.removeprefix("flan-"), **keys))
    if keys:
        base.lm_head.weight = torch.nn.Parameter(torch.randn_like(base.lm_head.weight))
    save(folder / "base", base)
    save(folder / "words", base, tokenizer)
    # Some families would replace the tokenizer's class with their own.
    text_config("llama").save_pretrained(folder / "words")
    experts = [nudged(base, folder / "experts" / name) for name in names]
    job = yaml.safe_load(data_job.read_text())
    for name in names:
        shutil.copytree(data_job.parent / name, folder / name)
    job |= {"tasks": job["tasks"][: len(names)], "tokenizer": "words", "engine": "transformers"}
    job["rows"] = {"calibration": 40, "validation": 8, "test": 8}
    (folder / "job.yaml").write_text(yaml.safe_dump(job))
    return folder / "job.yaml", auto_class, experts


@pytest.mark.parametrize("method", ["bmm", "regmean++"])
@pytest.mark.parametrize("family", GENERATORS)
def test_a_merge_of_one_generator_is_that_generator(generation_job, tmp_path, family, method):
    job, auto_class, (expert,) = generator_job(family, generation_job, tmp_path)
    keys = {} if method == "bmm" else {"method": method}
    model = load_without_warning(auto_class, exported(job, tmp_path / "model", keys))
    inputs = {"input_ids": torch.tensor([[4, 9, 12, 6]])}
    inputs |= {"decoder_input_ids": torch.tensor([[0, 8]])} if family.endswith("t5") else {}
    torch.testing.assert_close(model(**inputs).logits, expert(**inputs).logits, atol=1e-3, rtol=0)


@pytest.mark.parametrize("family", ["gpt2", "flan-t5"])
def test_batches_generate_and_read_as_single_rows_do(generation_job, tmp_path, family):
    job, _, (expert,) = generator_job(family, generation_job, tmp_path)
    plan, tokenizer = plan_of(job), make_tokenizer(encoder=False)
    worker, (task,) = worker_of(plan), plan.tasks
    predictions = predictions_of(worker, candidate_of(plan), task)
    assert len({prediction.answer for prediction in predictions}) > 1
    for row, prediction in zip(task.examples["validation"], predictions, strict=True):
        prompt = torch.tensor([row.tokens["input_ids"]])
        written = expert.generate(prompt, max_new_tokens=6, do_sample=False)[0]
        written = written[1 if family == "flan-t5" else prompt.shape[1] :]
        assert prediction.answer == tokenizer.decode(written, skip_special_tokens=True)

    plan = plan_of(job, {"tasks.first.scorer": "perplexity"})
    (task,) = plan.tasks
    predictions = predictions_of(worker_of(plan), candidate_of(plan), task)
    for row, prediction in zip(task.examples["validation"], predictions, strict=True):
        ids, scored = (
            torch.tensor([row.loglikelihood_requests[0].ids]),
            row.loglikelihood_requests[0].scored,
        )
        if family == "flan-t5":
            loss = expert(ids[:, :-scored], labels=ids[:, -scored:]).loss
        else:
            labels = ids.clone()
            labels[:, :-scored] = -100
            loss = expert(ids, labels=labels).loss
        assert prediction.loglikelihoods[0][0] == pytest.approx(-scored * loss.item(), abs=1e-3)


def test_t5s_grams_leave_out_the_padding_of_prompts_and_of_answers(generation_job, tmp_path):
    job, _, _ = generator_job("t5", generation_job, tmp_path)
    plan = plan_of(job)
    rows = [
        {"input_ids": [4, 9, 12], "decoder_input_ids": [0]},
        {"input_ids": [5], "decoder_input_ids": [0, 8, 9]},
    ]
    together = grams_of(plan, plan.experts[0].checkpoint, rows)
    first, second = (grams_of(plan, plan.experts[0].checkpoint, [row]) for row in rows)
    assert len(together) == 2 * 4 + 2 * 7
    expected = {source: gram + second[source] for source, gram in first.items()}
    torch.testing.assert_close(together, expected, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("family", ["gpt2", "t5", "qwen3_moe"])
def test_two_sided_rounds_bring_a_generator_nearer_its_experts(generation_job, tmp_path, family):
    job, _, _ = generator_job(family, generation_job, tmp_path, ("first", "last"))
    plan = plan_of(job, {"method": {"anchor": "average", "rounds": 2}, "rows.calibration": 128})
    _, (first, second) = solve_rounds(plan)
    assert second[0] < 0.85 * first[0]


@pytest.mark.parametrize("method", ["bmm", {"rounds": 1}])
def test_text_rows_solve_the_language_model_beside_a_tower(generation_job, tmp_path, method):
    job, _, _ = generator_job("llama", generation_job, tmp_path, ("first", "last"))
    text = text_config("gemma3_text", head_dim=16).to_dict()
    tower = vision_config("siglip_vision_model").to_dict()
    base = Gemma3ForConditionalGeneration(
        Gemma3Config(text_config=text, vision_config=tower, mm_tokens_per_image=4)
    )
    save(tmp_path / "base", base)
    experts = [nudged(base, tmp_path / "experts" / name) for name in ("first", "last")]
    keys = {"method": method, "method.anchor": "average", "polish": {"steps": 2, "keep": "always"}}
    raymerge.merge(job, tmp_path / "out", overrides=keys)
    model = load_without_warning(Gemma3ForConditionalGeneration, tmp_path / "out/model")
    for name, weight in model.named_parameters():
        mean = sum(expert.get_parameter(name) for expert in experts) / 2
        if name.endswith("proj.weight"):
            assert weight.allclose(mean, atol=1e-5) == ("vision_tower" in name), name


def test_experts_in_a_stack_run_as_in_transformers_and_are_solved(generation_job, tmp_path):
    job, auto_class, experts = generator_job("gpt_oss", generation_job, tmp_path, ("first", "last"))
    plan, tokens = plan_of(job), torch.tensor([[4, 9, 12, 6, 7, 15]])
    apart = plan.layout.load(plan.experts[0].checkpoint, torch.float32)
    torch.testing.assert_close(apart(tokens).logits, experts[0](tokens).logits, atol=1e-4, rtol=0)
    keys = {"method": {"anchor": "average", "rounds": 1}, "polish": {"steps": 2, "keep": "always"}}
    for out, more in (("solved", {"polish": False}), ("polished", {})):
        raymerge.merge(job, tmp_path / out, overrides=keys | more)
    solved, polished = (
        load_without_warning(auto_class, tmp_path / out / "model") for out in ("solved", "polished")
    )
    for stack in ("gate_up_proj", "down_proj"):
        name = f"model.layers.0.mlp.experts.{stack}"
        mean = sum(expert.get_parameter(name) for expert in experts) / 2
        assert not solved.get_parameter(name).allclose(mean, atol=1e-4)
        assert not solved.get_parameter(name).allclose(polished.get_parameter(name), atol=1e-5)


def test_stacked_experts_that_are_only_averaged_are_named(generation_job, tmp_path):
    job, _, _ = generator_job("llama4_text", generation_job, tmp_path)
    assert any("experts.gate_up_proj" in notice for notice in plan_of(job).notices)
    assert not plan_of(job, {"method": "task-arithmetic"}).notices


@pytest.mark.parametrize(
    ("keys", "share", "words_share"),
    [
        ({}, 1, 0.5),
        ({"control_tokens": "mean"}, 0.5, 0.5),
        ({"method": "average"}, 0.5, 0.5),
        ({"method": "weighted-tsv"}, 1, 1),
    ],
)
def test_an_end_tokens_row_follows_the_expert_that_changed_it(
    generation_job, tmp_path, keys, share, words_share
):
    job, auto_class, (chat, other) = generator_job(
        "llama", generation_job, tmp_path, ("first", "last")
    )
    base = auto_class.from_pretrained(tmp_path / "base")
    end, word, tables = 3, 9, ("lm_head.weight", "model.embed_tokens.weight")
    for name in tables:
        other.get_parameter(name).data.copy_(base.get_parameter(name))
    save(tmp_path / "experts/last", other)
    raymerge.merge(job, tmp_path / "out", overrides={"method": "tsv"} | keys)
    raymerge.merge(tmp_path / "out/recipe.yaml", tmp_path / "again")
    for out, name in itertools.product(("out", "again"), tables):
        merged = auto_class.from_pretrained(tmp_path / out / "model").get_parameter(name)
        start, own = base.get_parameter(name), chat.get_parameter(name)
        torch.testing.assert_close(merged[end], start[end].lerp(own[end], share))
        torch.testing.assert_close(merged[word], start[word].lerp(own[word], words_share))


def test_the_default_search_runs_on_t5(generation_job, tmp_path):
    """Its experts write the answers, for calibration and for validation."""
    job, auto_class, _ = generator_job("flan-t5", generation_job, tmp_path, ("first", "last"))
    write_rows(tmp_path / "first/train.jsonl", [{"prompt": f"first {word} is"} for word in WORDS])
    keys = {"method": {"anchor": {"name": "average", "scale": 1}, "rounds": 1}, "engine": "auto"}
    keys |= {"search": {"trials": 1, "first_rung": 4}, "objective": "label-free"}
    result = raymerge.search(job, tmp_path / "run", overrides=keys | {"polish.steps": 2})
    assert result["engine"] == "transformers"
    assert result["scores"]["experts"]["validation"]["mean"] == 1
    assert result["search"]["statuses"] == {"completed": 1}
    load_without_warning(auto_class, tmp_path / "run/model")


def test_a_routed_experts_gram_has_its_own_tokens_and_no_padding(generation_job, tmp_path):
    job, _, (expert,) = generator_job("mixtral", generation_job, tmp_path)
    plan, rows = plan_of(job), [{"input_ids": [4, 9, 12, 7, 7, 15]}, {"input_ids": [5]}]
    grams, seen = grams_of(plan, plan.experts[0].checkpoint, rows), []
    expert.model.layers[1].mlp.experts.register_forward_pre_hook(lambda _, x: seen.append(x[:2]))
    for row in rows:
        expert(torch.tensor([row["input_ids"]]))
    tokens, routes = map(torch.cat, zip(*seen, strict=True))
    for number in range(expert.config.num_local_experts):
        own = tokens[(routes == number).any(dim=1)].detach()
        found = grams[f"model.layers.1.mlp.experts.{number}:mlp_in"]
        torch.testing.assert_close(found, own.T @ own, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("is_trained", [True, False])
def test_the_export_is_untied_only_if_an_experts_head_is_its_own(
    generation_job, tmp_path, is_trained
):
    job = shutil.copytree(generation_job.parent, tmp_path / "suite") / "job.yaml"
    first, last = (
        AutoModelForCausalLM.from_pretrained(generation_job.parent / "experts" / name)
        for name in ("first", "last")
    )
    last.lm_head.weight = torch.nn.Parameter(last.lm_head.weight + 0.1 * is_trained)
    last.config.tie_word_embeddings = False
    last.save_pretrained(job.parent / "experts/last")
    folder = exported(job, tmp_path / "model", {"method": "average"})
    model = load_without_warning(AutoModelForCausalLM, folder)
    assert model.config.tie_word_embeddings != is_trained
    for name in ("lm_head.weight", "model.embed_tokens.weight"):
        mean = (first.get_parameter(name) + last.get_parameter(name)) / 2
        torch.testing.assert_close(model.get_parameter(name), mean)


def test_remote_code_runs_only_when_the_job_asks(generation_job, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "code")
    )
    job = shutil.copytree(generation_job.parent, tmp_path / "suite") / "job.yaml"
    code = f"""
        from pathlib import Path
        from transformers import LlamaConfig, LlamaForCausalLM
        Path({str(tmp_path / "ran")!r}).touch()
        class OwnConfig(LlamaConfig):
            model_type = "own"
        class OwnForCausalLM(LlamaForCausalLM):
            config_class = OwnConfig
    """
    classes = '{"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnForCausalLM"}'
    for config in job.parent.rglob("config.json"):
        config.with_name("own.py").write_text(textwrap.dedent(code))
        config.write_text(config.read_text().replace('"llama"', f'"own", "auto_map": {classes}'))
    with pytest.raises(RaymergeError, match="set `trust_remote_code: true`"):
        plan_of(job)
    assert not (tmp_path / "ran").exists()
    folder = exported(job, tmp_path / "model", {"trust_remote_code": True})
    model = load_without_warning(AutoModelForCausalLM, folder, trust_remote_code=True)
    assert type(model).__name__ == "OwnForCausalLM"


@pytest.mark.parametrize("family", ["roberta", "distilbert", "gpt2", "llama"])
def test_a_merge_of_one_classifier_is_that_classifier(own_job, tmp_path, family):
    """RoBERTa's has no pooler, DistilBERT's has a hidden layer, and decoders have no padding."""
    torch.manual_seed(0)
    folder, tokenizer = own_job.parent, make_tokenizer(encoder=False)
    config = text_config(family, **({"pad_token_id": None} if family in ("gpt2", "llama") else {}))
    save(folder / "other", AutoModel.from_config(config), tokenizer)
    start = AutoModelForSequenceClassification.from_pretrained(
        folder / "other", id2label=dict(enumerate("abc"))
    )
    expert = nudged(start, folder / "other-expert", size=0.1)
    task = yaml.safe_load(own_job.read_text())["tasks"][1] | {"expert": "other-expert"}
    keys = {"base": "other", "tasks": [task]}
    plan = plan_of(own_job, keys)
    predictions = predictions_of(worker_of(plan), candidate_of(plan), plan.tasks[0])
    rows = read_rows(folder / "third/validation.jsonl")
    logits = torch.cat([expert(**encode_texts(tokenizer, [row])).logits for row in rows])
    given = torch.tensor([prediction.log_probabilities for prediction in predictions])
    torch.testing.assert_close(given, logits.log_softmax(dim=1), atol=1e-3, rtol=0)
    folder = exported(own_job, tmp_path / "model", keys)
    # The base's pooler stays in the folder, for `AutoModel`, though RoBERTa's head doesn't use it.
    whole = AutoModelForSequenceClassification.from_pretrained(folder)
    found = torch.cat([whole(**encode_texts(tokenizer, [row])).logits for row in rows])
    torch.testing.assert_close(found, logits, atol=1e-3, rtol=0)
    assert not AutoModel.from_pretrained(folder, output_loading_info=True)[1]["missing_keys"]


@pytest.fixture
def regression_job(own_job):
    torch.manual_seed(0)
    folder, job = own_job.parent, yaml.safe_load(own_job.read_text())
    start = AutoModelForSequenceClassification.from_pretrained(folder / "base", num_labels=1)
    nudged(start, folder / "experts/low")
    for path in (folder / "low").iterdir():
        rows = [row | {"label": WORDS.index(row["text"].split()[0]) / 4} for row in read_rows(path)]
        write_rows(path, rows)
    job["tasks"][0]["kind"] = "text-regression"
    own_job.write_text(yaml.safe_dump(job))
    return own_job


@pytest.mark.parametrize(("name", "measure"), [("pearson", pearsonr), ("spearman", spearmanr)])
def test_a_regressors_marks_have_its_correlation_as_their_mean(regression_job, name, measure):
    plan = plan_of(regression_job, {"tasks.low.correlation": name})
    task = plan.tasks[0]
    predictions, rows = (
        predictions_of(worker_of(plan), task.expert, task),
        task.examples["validation"],
    )
    asked = EvalRequest("validation", {"low": range(len(rows))})
    row_scores = Grader({"low": task}, False).grade(asked, {"low": predictions}).row_scores["low"]
    expected = measure(
        [prediction.answer for prediction in predictions], [row.answer for row in rows]
    ).statistic
    assert sum(row_scores) / len(row_scores) == pytest.approx(expected)


def test_a_head_must_fit_its_tasks_kind(regression_job):
    with pytest.raises(RaymergeError, match=r"has 1 outputs, .*Use `kind: text-regression`"):
        plan_of(regression_job, {"tasks.low.kind": "text-classification"})
    write_rows(regression_job.parent / "low/test.jsonl", [{"text": "w1", "label": "1,234"}])
    with pytest.raises(RaymergeError, match=r"test.jsonl:1: '1,234' isn't a number"):
        plan_of(regression_job)


@pytest.mark.parametrize("cell", [-3.5, " -3.50 ", "-3,5", "\u22123.5", "-\uff13\uff0e\uff15"])
def test_a_regression_label_reads_however_it_is_typed(cell):
    assert Row("here", {"label": cell}).number("label") == -3.5


def test_a_search_mixes_regression_with_classification(regression_job, tmp_path):
    keys = {"method": {"anchor": "average", "rounds": 2}, "search.trials": 2, "polish.steps": 4}
    keys |= {"resources.workers": 1, "objective": "label-free"}
    scores = raymerge.search(regression_job, tmp_path / "run", overrides=keys)["scores"]
    rows, tokenizer = read_rows(regression_job.parent / "low/test.jsonl"), make_tokenizer(True)
    model = raymerge.load_classifier(tmp_path / "run/model", "low")
    given = model(**encode_texts(tokenizer, rows)).logits[:, 0].tolist()
    expected = pearsonr(given, [row["label"] for row in rows]).statistic
    assert scores["merged"]["test"]["tasks"]["low"] == pytest.approx(expected, abs=1e-4)
    agreement = {name: each["validation"]["tasks"]["low"] for name, each in scores.items()}
    assert agreement["experts"] == pytest.approx(1)
    assert agreement["anchor"] < agreement["merged"] < 1


def test_a_regressors_models_are_all_judged_by_the_correlation_of_all_rows(
    regression_job, tmp_path, monkeypatch
):
    """With rungs of two rows, a mean of their correlations is far from that."""
    judged = []

    def choose(choices, objective):
        judged.append([objective.summary(choice.row_scores) for choice in choices])
        return selection.choose_winner(choices, objective)

    for module in (polish_choice, finalists):
        monkeypatch.setattr(module, "choose_winner", choose)
    keys = {"method": {"anchor": {"name": "average", "scale": 1}, "rounds": 1}, "polish.steps": 2}
    keys |= {"search": {"trials": 1, "first_rung": 2}, "resources.workers": 1}
    result = raymerge.search(regression_job, tmp_path, overrides=keys)
    scores = {name: each["validation"] for name, each in result["scores"].items()}
    polish, search = judged
    assert polish == [scores["unpolished"], scores["polished"]]
    assert scores["anchor"] in search
    assert scores["merged"] in search
    evaluated = raymerge.evaluate(regression_job, tmp_path / "model", overrides=keys)
    assert evaluated["scores"]["model"]["validation"] == scores["merged"]
