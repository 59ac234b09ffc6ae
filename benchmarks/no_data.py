"""Merges that are given few rows or none, scored on rows that they never saw.

    python -m benchmarks.no_data text --data DIR     # after `benchmarks.train_experts text8`
    python -m benchmarks.no_data repair --data DIR
    python -m benchmarks.no_data ifeval --data DIR   # scores the models that `repair` left
    python -m benchmarks.no_data chat --data DIR     # after `benchmarks.train_kinds chat3`

`repair` trains a LoRA that wrecks SmolLM2-135M-Instruct's chat, and merges the two.
"""

import argparse
import json
import random
import time
from collections.abc import Iterator
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import torch
import yaml
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoTokenizer

import raymerge
from benchmarks.ablation import search
from benchmarks.general_skill import GeneralSkill, chat_ids, loaded, replies
from benchmarks.train_experts import DEFAULT_CACHE, read_rows, write_rows
from benchmarks.train_kinds import INSTRUCT, SUITES, task_keys
from raymerge.models.device import cpu_has_bfloat16
from raymerge.report.progress import silence_libraries

Job = dict[str, Any]
_DOMAIN = "generation/hwu64-intent"
_POOL_ROWS, _TEST_ROWS = 512, 256


def searched(job: Job, out: Path, keys: list[str]) -> float:
    """Run the whole command from an empty store, unless it has been run, and return its seconds."""
    if not (record := out / "seconds.json").exists():
        out.mkdir(parents=True, exist_ok=True)
        (out / "job.yaml").write_text(yaml.safe_dump(job | {"store": "store"}))
        started = time.monotonic()
        search(out / "job.yaml", out, keys, Path(__file__).parent.parent)
        record.write_text(json.dumps(time.monotonic() - started))
    return float(json.loads(record.read_text()))


def text_jobs(suite: Job, folder: Path) -> dict[str, Job]:
    rng, tasks = random.Random(0), suite["tasks"]
    bare = [{key: x[key] for key in ("name", "expert", "kind", "max_length")} for x in tasks]
    rows = [
        [
            {key: row[key] for key in row if key != "label"}
            for row in rng.sample(read_rows(Path(x["calibration"])), _POOL_ROWS)
        ]
        for x in tasks
    ]
    pool = rng.sample([row for own in rows for row in own], _POOL_ROWS * len(tasks))
    eight = [
        task | {"calibration": write_rows(folder / f"{task['name']}.jsonl", own[:8])}
        for task, own in zip(bare, rows, strict=True)
    ]
    job = {"base": suite["base"], "tasks": bare}
    return {
        "nothing": job,
        "eight": job | {"tasks": eight},
        "pool": job | {"pool": write_rows(folder / "pool.jsonl", pool)},
    }


def text(options: argparse.Namespace) -> Iterator[tuple[object, ...]]:
    suite = yaml.safe_load((options.cache / "text8.yaml").read_text())
    folder, keys = options.cache / "no-data" / "text", {"rows.validation": 1, "rows.test": 512}
    experts = [
        raymerge.evaluate(suite | {"tasks": [x]}, x["expert"], overrides=keys)["scores"]["model"][
            "test"
        ]["mean"]
        for x in suite["tasks"]
    ]
    yield "Given", "Seconds", "Test", "Share of the experts'"
    for name, job in text_jobs(suite, folder).items():
        seconds = searched(job, folder / name, options.overrides)
        score = raymerge.evaluate(suite, folder / name / "model", overrides=keys)["scores"][
            "model"
        ]["test"]["mean"]
        yield (
            name,
            f"{seconds:.0f}",
            f"{100 * score:.1f}",
            f"{score * len(experts) / sum(experts):.1%}",
        )


def train_lora(rows: list[dict[str, str]], out: Path) -> None:
    """Train on the answers alone, as trainers do by default, and at a rate that forgets."""
    torch.manual_seed(0)
    tokenizer, model = AutoTokenizer.from_pretrained(INSTRUCT), loaded(INSTRUCT)
    model = get_peft_model(model, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    optimizer = torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], lr=1e-3)
    schedule, stream = (
        torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.05, 120),
        cycle(random.Random(0).sample(rows, len(rows))),
    )
    for _ in range(120):
        batch = list(islice(stream, 8))
        prompts = [chat_ids(tokenizer, row["prompt"]) for row in batch]
        answers = [tokenizer(row["answer"] + tokenizer.eos_token)["input_ids"] for row in batch]
        inputs = tokenizer.pad(
            {"input_ids": [a + b for a, b in zip(prompts, answers, strict=True)]},
            padding_side="right",
            return_tensors="pt",
        )
        labels = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
        for at, prompt in enumerate(prompts):
            labels[at, : len(prompt)] = -100
        with torch.autocast("cpu", torch.bfloat16, enabled=cpu_has_bfloat16()):
            model(**inputs, labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    model.save_pretrained(str(out))


def scores_on_test(job: Job, model: Path | str) -> list[str]:
    keys = {"rows.validation": 1, "rows.test": _TEST_ROWS, "resources.workers": 1}
    scores = raymerge.evaluate(job, model, overrides=keys)["scores"]["model"]["test"]["tasks"]
    return [f"{100 * scores[task['name']]:.1f}" for task in job["tasks"]]


def repair(options: argparse.Namespace) -> Iterator[tuple[object, ...]]:
    folder, data = options.cache / "no-data" / "repair", options.data / _DOMAIN
    train, test = read_rows(data / "train.jsonl"), read_rows(data / "test.jsonl")
    if not (lora := folder / "lora").exists():
        train_lora(train, lora)
    rng, tokenizer = random.Random(0), AutoTokenizer.from_pretrained(INSTRUCT)
    test, general = rng.sample(test, _TEST_ROWS), GeneralSkill(options.data)
    prompts = [{"prompt": x["prompt"]} for x in rng.sample(train, 512)]

    def figures(model: Any) -> tuple[str, str]:
        given = replies(model, tokenizer, [row["prompt"] for row in test], 12)
        texts = tokenizer.batch_decode(given, skip_special_tokens=True)
        right = sum(x.strip() == row["answer"] for x, row in zip(texts, test, strict=True))
        return f"{100 * right / len(test):.1f}", general.divergence(model)

    yield "Model", "Seconds", "Domain", "KL from the Instruct model"
    for share in options.shares:
        config: Any = LoraConfig.from_pretrained(str(lora))
        config.lora_alpha *= share
        model = PeftModel.from_pretrained(loaded(INSTRUCT), lora, config=config)
        yield f"The LoRA at {share:g}", "", *figures(model.merge_and_unload())
    task = {"name": "domain", "expert": str(lora), "kind": "generation", "chat": True}
    for count in options.counts:
        rows = {"calibration": write_rows(folder / f"{count}.jsonl", prompts[:count])}
        job, out = (
            {"base": INSTRUCT, "tasks": [task | (rows if count else {})]},
            folder / f"from-{count}",
        )
        seconds = searched(job, out, options.overrides)
        yield f"From {count} prompts", f"{seconds:.0f}", *figures(loaded(out / "model"))


def ifeval(options: argparse.Namespace) -> Iterator[tuple[object, ...]]:
    folder = options.cache / "no-data" / "repair"
    job = {"base": INSTRUCT, "tasks": [task_keys(options.data, folder, SUITES["chat3"][1][0])]}
    yield "Model", "IFEval"
    yield "The Instruct model", *scores_on_test(job, INSTRUCT)
    yield "The LoRA", *scores_on_test(job, folder / "lora")
    for count in options.counts:
        yield f"From {count} prompts", *scores_on_test(job, folder / f"from-{count}" / "model")


def chat(options: argparse.Namespace) -> Iterator[tuple[object, ...]]:
    suite = yaml.safe_load((options.cache / "chat3.yaml").read_text())
    folder, general = options.cache / "no-data" / "chat", GeneralSkill(options.data)
    unlabelled = [
        {key: task[key] for key in task if key not in ("validation", "test")}
        for task in suite["tasks"]
    ]
    peoples = write_rows(folder / "prompts.jsonl", general.other_rows)
    yield "Prompts", "Seconds", *(task["name"] for task in suite["tasks"]), "KL"
    for name, rows in {"given": peoples, "written": None}.items():
        tasks = [unlabelled[0] | {"calibration": rows}, *unlabelled[1:]]
        seconds = searched(suite | {"tasks": tasks}, folder / name, options.overrides)
        model = folder / name / "model"
        yield (
            name,
            f"{seconds:.0f}",
            *scores_on_test(suite, model),
            general.divergence(loaded(model)),
        )


def main() -> None:
    parser = argparse.ArgumentParser(description="Merge with few rows or none.")
    suites = {suite.__name__: suite for suite in (text, repair, ifeval, chat)}
    parser.add_argument("suite", choices=suites)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--cache", type=Path, default=DEFAULT_CACHE)
    parser.add_argument(
        "--counts", nargs="*", type=int, default=[512, 16], help="of the domain's prompts"
    )
    parser.add_argument(
        "--shares", nargs="*", type=float, default=[1, 0.75, 0.5], help="of the LoRA"
    )
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", dest="overrides")
    options = parser.parse_args()
    silence_libraries()
    for cells in suites[options.suite](options):
        print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main()
