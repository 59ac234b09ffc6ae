"""The time and the memory that it takes to draw 1,024 rows from a large file, in each format.

python -m benchmarks.rows DIR/text/agnews/train.jsonl --mb 100 1000
"""

import argparse
import csv
import gzip
import json
import multiprocessing
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from benchmarks.train_experts import read_rows
from raymerge.config.tasks import TaskSpec
from raymerge.tasks.data.separation import Separation
from raymerge.tasks.kinds import kind_of

_SUFFIXES = ("jsonl", "jsonl.gz", "csv", "parquet")
_ROWS_AT_ONCE = 20_000


def copies(rows: list[dict[str, str]], size: float) -> Iterator[dict[str, str]]:
    """Yield distinct rows that take this many bytes as JSON Lines."""
    count = int(size * len(rows) / sum(len(json.dumps(row)) + 9 for row in rows))
    numbered = enumerate(islice(cycle(rows), count))
    return (row | {"text": f"{row['text']} {number:07}"} for number, row in numbered)


def save(rows: Iterator[dict[str, str]], path: Path) -> None:
    if path.suffix == ".parquet":
        schema = pyarrow.schema([("text", "string"), ("label", "string")])
        with pyarrow.parquet.ParquetWriter(path, schema) as writer:
            while some := list(islice(rows, _ROWS_AT_ONCE)):
                writer.write_table(pyarrow.Table.from_pylist(some, schema))
        return
    is_packed = path.suffix == ".gz"
    with gzip.open(path, "wt", 1) if is_packed else path.open("w", newline="") as file:
        if path.suffix == ".csv":
            (table := csv.DictWriter(file, ["text", "label"])).writeheader()
            table.writerows(rows)
        else:
            file.writelines(json.dumps(row) + "\n" for row in rows)


def peak_bytes() -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(1024 * int(line.split()[1]) for line in lines if line.startswith("VmHWM"))


def cost(path: Path, key: str) -> tuple[float, float]:
    """Return the processor seconds, and the MB that are added to the process's peak."""
    keys: dict[str, Any] = {"name": "task", "kind": "text-classification", key: path}
    kind = kind_of(spec := TaskSpec.model_validate(keys))
    assert spec.calibration
    started, before = time.process_time(), peak_bytes()
    rows = kind.read_rows(spec.calibration, spec)
    Separation().choose_rows("calibration", spec.calibration, spec, 1024, rows)
    return time.process_time() - started, (peak_bytes() - before) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure drawing rows from large files.")
    parser.add_argument("file", type=Path, help="JSON Lines, with `text` and `label`")
    parser.add_argument("--mb", type=float, nargs="+", default=[100, 1000])
    options = parser.parse_args()
    rows, spawn = read_rows(options.file), multiprocessing.get_context("spawn")
    cases = [*((suffix, "calibration") for suffix in _SUFFIXES), ("jsonl", "data")]
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as fresh,
    ):
        for suffix, key in cases:
            cells = []
            for size in options.mb:
                if not (path := Path(folder, f"{size}.{suffix}")).exists():
                    save(copies(rows, size * 1e6), path)
                cells.append("{:.0f} s, {:.0f} MB".format(*fresh.submit(cost, path, key).result()))
            print(f"| {suffix} as `{key}` | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
