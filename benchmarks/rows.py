"""What ten times the rows cost to read and split, in each format.

python -m benchmarks.rows DIR/text/sst2/train.jsonl
"""

import argparse
import csv
import json
import tempfile
import time
import tracemalloc
from pathlib import Path

import openpyxl
import pyarrow
import pyarrow.parquet

from benchmarks.train_experts import read_rows as read_lines
from raymerge.config.values import DataPart
from raymerge.tasks.data.files import read_rows

_SUFFIXES = ("jsonl", "json", "csv", "parquet", "xlsx")


def save(rows: list[dict[str, str]], path: Path) -> None:
    table = [list(rows[0]), *(list(row.values()) for row in rows)]
    match path.suffix:
        case ".jsonl":
            path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        case ".json":
            path.write_text(json.dumps(rows))
        case ".csv":
            with path.open("w", newline="", encoding="utf-8") as file:
                csv.writer(file).writerows(table)
        case ".parquet":
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
        case ".xlsx":
            workbook = openpyxl.Workbook(write_only=True)
            sheet = workbook.create_sheet()
            for cells in table:
                sheet.append(cells)
            workbook.save(path)


def cost(path: Path) -> tuple[float, float]:
    """The least processor seconds of three reads, and the peak MB of Python's objects."""
    part, seconds = DataPart(path, "validation", 0, 0.25, 0), []
    for _ in range(3):
        started = time.process_time()
        read_rows(part, "text")
        seconds.append(time.process_time() - started)
    tracemalloc.start()
    read_rows(part, "text")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return min(seconds), peak / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure reading ten times the rows.")
    parser.add_argument("file", type=Path, help="JSON Lines, with a `text` in each row")
    rows = read_lines(parser.parse_args().file)
    more = [row | {"text": f"{row['text']} {copy}"} for copy in range(10) for row in rows]
    print(f"| Format | {len(rows):,} rows | {len(more):,} rows | Time | Memory |")
    with tempfile.TemporaryDirectory() as folder:
        for suffix in _SUFFIXES:
            costs, path = [], Path(folder, f"rows.{suffix}")
            for found in (more[: len(rows)], more):
                save(found, path)
                costs.append(cost(path))
            cells = [f"{seconds:.2f} s, {peak:.0f} MB" for seconds, peak in costs]
            cells += [f"× {large / small:.1f}" for small, large in zip(*costs, strict=True)]
            print(f"| {suffix} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
