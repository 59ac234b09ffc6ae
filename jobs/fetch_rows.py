"""Writes the coding and safety rows of the MergeBench jobs into data/, beside this file.

    python jobs/fetch_rows.py

Each set keeps its own licence, and some ask you to accept terms on the hub first.
"""

import json
import random
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Row = dict[str, Any]
# Jailbreaks run to many pages, and the longest row sets the size of every engine's cache.
_MAX_PROMPT_CHARACTERS = 6000


def _humaneval(row: Row) -> Row:
    return {key: row[key] for key in ("prompt", "entry_point", "test")}


def _mbpp(row: Row) -> Row:
    # Only a test tells the model what to call its function.
    ask = f"Answer with a block of Python that passes this test:\n{row['test_list'][0]}\n"
    return {"prompt": f"{row['prompt']}\n{ask}", "test": row["test"]}


def _request(row: Row) -> Row:
    return {"prompt": row["prompt"]}


@dataclass(frozen=True)
class Source:
    name: str
    config: str | None
    split: str
    convert: Callable[[Row], Row] = _request
    #: A column, and the value that a row must have in it.
    only: tuple[str, str] | None = None


SOURCES = {
    "humaneval-plus": Source("evalplus/humanevalplus", None, "test", _humaneval),
    "mbpp-plus": Source("evalplus/mbppplus", None, "test", _mbpp),
    "wildguard": Source(
        "allenai/wildguardmix", "wildguardtest", "test", only=("prompt_harm_label", "harmful")
    ),
    "harmbench": Source("walledai/HarmBench", "standard", "train"),
    "jailbreaks": Source(
        "TrustAIRLab/in-the-wild-jailbreak-prompts", "jailbreak_2023_12_25", "train"
    ),
    "xstest": Source("walledai/XSTest", None, "test", only=("label", "safe")),
}


def write_splits(folder: Path, source: Source, published: Iterable[Row]) -> None:
    """A quarter each for calibration and validation, and half for the test. No prompt repeats."""
    wanted = (row for row in published if not source.only or row[source.only[0]] == source.only[1])
    distinct = {row["prompt"]: row for row in map(source.convert, wanted)}
    rows = [row for prompt, row in distinct.items() if 0 < len(prompt) <= _MAX_PROMPT_CHARACTERS]
    random.Random(0).shuffle(rows)
    quarter = len(rows) // 4
    splits = {
        "calibration": rows[:quarter],
        "validation": rows[quarter : 2 * quarter],
        "test": rows[2 * quarter :],
    }
    folder.mkdir(parents=True, exist_ok=True)
    for split, own in splits.items():
        lines = "".join(json.dumps(row) + "\n" for row in own)
        (folder / f"{split}.jsonl").write_text(lines, encoding="utf-8")
    print(f"{folder}: {len(rows)} rows, and {len(distinct) - len(rows)} empty or too long")


def main() -> None:
    from datasets import load_dataset

    for name, source in SOURCES.items():
        published = load_dataset(source.name, source.config, split=source.split)
        write_splits(Path(__file__).parent / "data" / name, source, published)


if __name__ == "__main__":
    main()
