"""Train and cache a suite's experts, and write its job file.

    python -m benchmarks.train_experts text8 --data DIR

The recipes are fixed: every published share of the experts' score depends on them.
"""

import argparse
import json
import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
import transformers
import yaml

from benchmarks.generation_training import train_generator
from benchmarks.image_training import train_image_classifier
from raymerge.cli.demo.training import train_classifier

DEFAULT_CACHE = Path.home() / ".cache" / "raymerge-benchmarks"
#: The suffix of a generation suite's second job, whose calibration rows keep their answers.
WITH_ANSWERS = ".with-answers.yaml"
GENERATION_STEPS = {
    "mawps": 110,
    "e2e-slots": 100,
    "spanish-inflection": 200,
    "hwu64-intent": 250,
    "scan": 150,
}


@dataclass(frozen=True)
class Suite:
    base: str
    folder: str
    kind: str
    tasks: tuple[str, ...]
    suffix: str = "jsonl"


ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
TEXT8 = ("banking77", "cola", "sick", "snips", "sst2", "subj", "trec", "tweet-emotion")
TEXT20 = (
    *TEXT8,
    *("agnews", "atis", "clinc150", "customer-reviews", "hwu64", "medical-titles"),
    *("mpqa", "mrpc", "sms-spam", "trecqa", "tweet-irony", "tweet-sentiment"),
)
IMAGES4 = ("cifar10", "fashion-mnist", "mnist", "omniglot-alphabets")
SUITES = {
    "text8": Suite(ENCODER, "text", "text-classification", TEXT8),
    "text20": Suite(ENCODER, "text", "text-classification", TEXT20),
    "generation5": Suite(
        "HuggingFaceTB/SmolLM2-135M", "generation", "generation", tuple(GENERATION_STEPS)
    ),
    "images4": Suite("facebook/dinov2-small", "images", "image-classification", IMAGES4, "parquet"),
}


def read_rows(path: Path) -> list[dict[str, str]]:
    with path.open(encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def write_rows(path: Path, rows: list[dict[str, str]]) -> str:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def train_expert(suite: Suite, data: Path, experts: Path, task: str) -> None:
    if (experts / task).exists():
        return
    # One thread an expert, so that the weights don't depend on the number of cores.
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    started = time.monotonic()
    unfinished = experts / f"{task}.partial"
    train = data / task / f"train.{suite.suffix}"
    if suite.kind == "image-classification":
        train_image_classifier(suite.base, train, unfinished)
    elif suite.kind == "generation":
        rows, validation = read_rows(train), read_rows(data / task / "validation.jsonl")
        train_generator(suite.base, rows, validation, unfinished, GENERATION_STEPS[task])
    else:
        train_classifier(suite.base, read_rows(train), unfinished)
    unfinished.rename(experts / task)
    print(f"{task}: trained in {time.monotonic() - started:.0f} s", flush=True)


def write_prompts(suite: Suite, data: Path, folder: Path) -> None:
    """The training rows without their answers, which calibration would use as labels."""
    for task in suite.tasks:
        rows = read_rows(data / task / "train.jsonl")
        (folder / task).mkdir(parents=True, exist_ok=True)
        lines = (json.dumps({"prompt": row["prompt"]}) + "\n" for row in rows)
        (folder / task / "train.jsonl").write_text("".join(lines))


def write_job(suite: Suite, data: Path, calibration: Path, experts: Path, path: Path) -> None:
    limits = {"generation": {"max_new_tokens": 32}, "text-classification": {"max_length": 64}}
    tasks = [
        {
            "name": task,
            "expert": str(experts / task),
            "kind": suite.kind,
            "calibration": str(calibration / task / f"train.{suite.suffix}"),
            "validation": str(data / task / f"validation.{suite.suffix}"),
            "test": str(data / task / f"test.{suite.suffix}"),
            **limits.get(suite.kind, {}),
        }
        for task in suite.tasks
    ]
    path.write_text(yaml.safe_dump({"base": suite.base, "tasks": tasks}, sort_keys=False))


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a suite's experts and write its job file.")
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("--data", type=Path, required=True, help="holds text/ and so on")
    parser.add_argument("--cache", type=Path, default=DEFAULT_CACHE)
    parser.add_argument("--workers", type=int, default=min(4, os.cpu_count() or 1))
    options = parser.parse_args()
    suite = SUITES[options.suite]
    data = options.data.resolve() / suite.folder
    for task in suite.tasks:
        if not (path := data / task / f"train.{suite.suffix}").is_file():
            parser.error(f"{path} is missing; see docs/benchmarks.md")
    experts = options.cache.resolve() / "experts" / suite.folder
    experts.mkdir(parents=True, exist_ok=True)
    with ProcessPoolExecutor(options.workers, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(partial(train_expert, suite, data, experts), suite.tasks))
    job = options.cache / f"{options.suite}.yaml"
    calibration = data
    if suite.kind == "generation":
        write_job(suite, data, data, experts, job.with_suffix(WITH_ANSWERS))
        calibration = options.cache.resolve() / "prompts"
        write_prompts(suite, data, calibration)
    write_job(suite, data, calibration, experts, job)
    print(f"Job file: {job}")


if __name__ == "__main__":
    main()
