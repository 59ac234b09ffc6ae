"""The number and code scorers against published marks: the figures of docs/llm-tasks.md.

    python -m benchmarks.check_scorers DIR

DIR holds gsm8k-model-solutions.jsonl (Cobbe et al. 2021) and HumanEval.jsonl.gz (Chen et al. 2021).
"""

import argparse
import gzip
import json
import re
from pathlib import Path

from transformers import AutoTokenizer

from raymerge.config.scorers import ScorerSpec
from raymerge.config.tasks import Columns
from raymerge.tasks.data.row import Row
from raymerge.tasks.example import Example, Prediction
from raymerge.tasks.prompts import Prompter
from raymerge.tasks.scorers import make_scorer
from raymerge.tasks.scorers.mathematics import final_number


def check_gsm8k(path: Path) -> None:
    scorer, count, agreed = make_scorer(ScorerSpec(name="final-number")), 0, 0
    for number, line in enumerate(path.read_text().splitlines(), start=1):
        row = json.loads(line)
        answer = scorer.expected(Row(f"{path}:{number}", row), Columns(answer="ground_truth"))
        for model, given in row.items():
            if isinstance(given, dict):
                row_score = scorer.statistic(Example({}, answer), Prediction(given["solution"]))
                count, agreed = count + 1, agreed + (row_score == given["is_correct"])
                if row_score != given["is_correct"]:
                    read, end = final_number(given["solution"]), given["solution"][-90:]
                    print(f"Line {number}, {model}: wants {answer}, read {read} from {end!r}")
    print(f"GSM8K: {agreed} of {count} marks agree.")


def check_humaneval(path: Path) -> None:
    rows = [json.loads(line) for line in gzip.decompress(path.read_bytes()).splitlines()]
    scorer = make_scorer(ScorerSpec(name="code"))
    prompter = Prompter(AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M"))
    examples = [scorer.example(Row(row["task_id"], row), Columns(), prompter, True) for row in rows]
    solutions = [row["canonical_solution"] for row in rows]
    variants = {
        "reference": solutions,
        "an empty body": ["    pass\n"] * len(rows),
        "an early exit": ["    raise SystemExit(0)\n"] * len(rows),
        "the next problem's solution": solutions[1:] + solutions[:1],
        "each result negated": [
            re.sub(r"\breturn ", "return not ", solution) for solution in solutions
        ],
    }
    for name, texts in variants.items():
        row_scores = scorer.statistics(examples, list(map(Prediction, texts)))
        passed = [
            row["task_id"] for row, row_score in zip(rows, row_scores, strict=True) if row_score
        ]
        print(
            f"HumanEval, {name}: {len(passed)} of {len(rows)} pass.",
            *passed[: 5 * (len(passed) < 9)],
        )


def main() -> None:
    parser = argparse.ArgumentParser(description="Check scorers against published marks.")
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    check_gsm8k(folder / "gsm8k-model-solutions.jsonl")
    check_humaneval(folder / "HumanEval.jsonl.gz")


if __name__ == "__main__":
    main()
