"""Train and cache the experts of a suite whose tasks differ in kind, and write its job file.

python -m benchmarks.train_kinds encoders4 --data DIR
"""

import argparse
import multiprocessing
import os
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import yaml

from benchmarks.generation_training import train_generator
from benchmarks.kinds_training import (
    train_embedder,
    train_labeller,
    train_lora_classifier,
    train_tagger,
)
from benchmarks.train_experts import DEFAULT_CACHE, ENCODER, read_rows
from raymerge.cli.demo.training import train_classifier
from raymerge.report.progress import silence_libraries
from raymerge.tasks.data.formats.beir import read_documents, read_queries
from raymerge.tasks.data.pairs import RELEVANT

SMOL, INSTRUCT = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"
DISTILBERT = "distilbert/distilbert-base-uncased"
_FILES = {"calibration": "train", "validation": "validation", "test": "test"}


class Task(NamedTuple):
    folder: str
    #: Given the task's folder and the expert's, or None where `keys` name a published expert.
    train: Callable[[Path, Path], None] | None
    keys: dict[str, Any]


def _on_rows(train: Callable[..., None], folder: Path, out: Path) -> None:
    train(ENCODER, read_rows(folder / "train.jsonl"), out)


def _lora(folder: Path, out: Path, targets: list[str]) -> None:
    train_lora_classifier(DISTILBERT, read_rows(folder / "train.jsonl"), out, targets)


def _many_epochs(folder: Path, out: Path) -> None:
    train_classifier(DISTILBERT, read_rows(folder / "train.jsonl")[:2000], out, epochs=10)


def _retriever(folder: Path, out: Path) -> None:
    documents = dict(read_documents(folder, []))
    queries = read_queries(folder / "qrels" / "train.tsv", folder, "text")
    pairs = [{"text": x.get("text"), "text_pair": documents[x.cell(RELEVANT)[0]]} for x in queries]
    train_embedder(ENCODER, pairs, out)


def _generator(folder: Path, out: Path, **options: Any) -> None:
    rows, validation = (read_rows(folder / f"{name}.jsonl") for name in ("train", "validation"))
    train_generator(SMOL, rows, validation[:16], out, **options)


_TAGS = {"kind": "token-classification"}
_CLASSES = {"kind": "text-classification", "max_length": 64}
_EVERY_MATRIX = ["q_lin", "k_lin", "v_lin", "out_lin", "lin1", "lin2"]
_BY_F1 = _CLASSES | {"metric": "macro-f1"}
_INSTRUCTIONS = {
    "expert": INSTRUCT, "kind": "generation", "scorer": "instructions", "chat": True,
    "max_new_tokens": 384,
}  # fmt: skip
SUITES = {
    "encoders4": (ENCODER, [
        Task("tokens/crossner-music", partial(_on_rows, train_tagger), _TAGS),
        Task("tokens/crossner-science", partial(_on_rows, train_tagger), _TAGS),
        Task("multi-label/go-emotions", partial(_on_rows, train_labeller), _CLASSES),
        Task("text/sms-spam", partial(_on_rows, train_classifier), _BY_F1),
    ]),
    "embedders2": (ENCODER, [
        Task("embedding/stsb", partial(_on_rows, train_embedder), {"kind": "sentence-similarity"}),
        Task("embedding/scifact", _retriever, {"kind": "retrieval"}),
    ]),
    "published4": (DISTILBERT, [
        Task("text/hwu64", _many_epochs, _CLASSES),
        Task("text/sst2", None, _CLASSES | {"expert": f"{DISTILBERT}-finetuned-sst-2-english"}),
        Task("text/trec", partial(_lora, targets=["q_lin", "v_lin"]), _CLASSES),
        Task("text/tweet-emotion", partial(_lora, targets=_EVERY_MATRIX), _CLASSES),
    ]),
    "chat3": (SMOL, [
        Task("chat/ifeval", None, _INSTRUCTIONS),
        Task(
            "chat/service-calls", partial(_generator, steps=50, chat=INSTRUCT, batch_rows=8),
            {"kind": "generation", "max_new_tokens": 128},
        ),
        Task("generation/hwu64-intent", partial(_generator, steps=90), {"kind": "generation"}),
    ]),
}  # fmt: skip


def train_expert(data: Path, experts: Path, task: Task) -> None:
    if task.train is None or (out := experts / task.folder).exists():
        return
    # One thread an expert, so that the weights don't depend on the number of cores.
    torch.set_num_threads(1)
    silence_libraries()
    started, unfinished = time.monotonic(), out.with_suffix(".partial")
    task.train(data / task.folder, unfinished)
    unfinished.rename(out)
    print(f"{task.folder}: trained in {time.monotonic() - started:.0f} s", flush=True)


def task_keys(data: Path, experts: Path, task: Task) -> dict[str, Any]:
    folder = data / task.folder
    files = {use: str(folder / f"{name}.jsonl") for use, name in _FILES.items()}
    keys = {"name": folder.name, "expert": str(experts / task.folder), **task.keys}
    if keys["expert"] == INSTRUCT:
        files["calibration"] = str(data / "chat/open-prompts/train.jsonl")
    return keys | ({"data": str(folder)} if (folder / "qrels").is_dir() else files)


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a suite's experts and write its job file.")
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("--data", type=Path, required=True, help="holds tokens/ and so on")
    parser.add_argument("--cache", type=Path, default=DEFAULT_CACHE)
    parser.add_argument("--workers", type=int, default=min(4, os.cpu_count() or 1))
    options = parser.parse_args()
    base, tasks = SUITES[options.suite]
    places = options.data.resolve(), options.cache.resolve() / "experts" / options.suite
    with ProcessPoolExecutor(options.workers, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(partial(train_expert, *places), tasks))
    job: dict[str, Any] = {"base": base, "tasks": [task_keys(*places, task) for task in tasks]}
    if base == SMOL:
        # As its published expert is. Ours are saved in float32.
        job["export"] = {"dtype": "base"}
    (path := options.cache / f"{options.suite}.yaml").write_text(
        yaml.safe_dump(job, sort_keys=False)
    )
    print(f"Job file: {path}")


if __name__ == "__main__":
    main()
