"""The demo's data, experts and job file."""

import json
from pathlib import Path

import yaml

from raymerge.cli.demo.data import TASKS, generate
from raymerge.cli.demo.training import train_classifier
from raymerge.errors import RaymergeError
from raymerge.models.checkpoints.finder import Finder
from raymerge.report.progress import Progress, silence_libraries
from raymerge.storage.files import write_text

BASE = "sentence-transformers/all-MiniLM-L6-v2"
_ROWS = {"train": 512, "validation": 96, "test": 192}
_MARK = "# Written by `raymerge demo`.\n"


def prepare_demo(folder: Path) -> Path:
    """Make whatever `folder` still lacks, and return the job file."""
    job = folder / "job.yaml"
    is_ours = job.is_file() and job.read_bytes().startswith(_MARK.encode())
    if not is_ours and folder.exists() and any(folder.iterdir()):
        raise RaymergeError(f"{folder} holds other files. Give the demo a new folder with --out.")
    silence_libraries()
    base = Finder(folder).find(BASE, None)
    if not is_ours:
        write_text(job, _MARK + yaml.safe_dump(_job(), sort_keys=False))
    with Progress().bar("Training experts", len(TASKS)) as advance:
        # A pair with one seed would have nearly one head, which can't give two answers to a text.
        for seed, task in enumerate(TASKS):
            if not (expert := folder / "experts" / task).exists():
                unfinished = expert.with_suffix(".partial")
                train_classifier(str(base.folder), _write_data(folder, task), unfinished, seed=seed)
                unfinished.rename(expert)
            advance(task)
    return job


def _write_data(folder: Path, task: str) -> list[dict[str, str]]:
    """Returns the training rows."""
    rows = iter(generate(task, sum(_ROWS.values())))
    splits = {split: [next(rows) for _ in range(count)] for split, count in _ROWS.items()}
    for split, examples in splits.items():
        lines = "".join(json.dumps(row) + "\n" for row in examples)
        write_text(folder / "data" / task / f"{split}.jsonl", lines)
    return splits["train"]


def _job() -> dict[str, object]:
    tasks = [
        {
            "name": task,
            "expert": f"experts/{task}",
            "kind": "text-classification",
            "calibration": f"data/{task}/train.jsonl",
            "validation": f"data/{task}/validation.jsonl",
            "test": f"data/{task}/test.jsonl",
        }
        for task in TASKS
    ]
    return {"base": BASE, "tasks": tasks, "polish": {"steps": 64}}
