"""Compressed files, shards and saved data sets, whether their rows are held or streamed."""

import bz2
import gzip
import json
import lzma
import zipfile

import datasets
import pyarrow
import pytest
from hypothesis import given
from hypothesis import strategies as st

from raymerge.config.tasks import USES, TaskSpec
from raymerge.config.values import DataPart
from raymerge.errors import RaymergeError
from raymerge.tasks.data import files
from raymerge.tasks.data.row import Row
from raymerge.tasks.data.rows import Rows
from raymerge.tasks.data.separation import Separation
from raymerge.tasks.data.splitting import rows_in
from raymerge.tasks.kinds import kind_of
from tests.suites import write_rows

ROWS = [{"text": f"café, {at}", "label": "ab"[at % 2]} for at in range(600)]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS).encode()
TABLE = "".join(["text;label\r\n", *(f"{x['text']};{x['label']}\r\n" for x in ROWS)]).encode(
    "utf-16"
)


def drawn(source, key="calibration", limit=50):
    spec = TaskSpec.model_validate({"name": "t", "kind": "text-classification", key: source})
    rows = kind_of(spec).read_rows(spec.calibration, spec)
    chosen = Separation().choose_rows("calibration", spec.calibration, spec, limit, rows)
    return [(row.get("text"), row.get("label")) for row in chosen]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("forms [1]")
    packed = {
        "plain.jsonl": LINES,
        "a.jsonl.gz": gzip.compress(LINES),
        "a.jsonl.bz2": bz2.compress(LINES),
        "a.CSV.xz": lzma.compress(TABLE),
        "a.jsonl.zst": pyarrow.compress(LINES, "zstd", asbytes=True),
        "cut.jsonl.gz": gzip.compress(LINES)[:-40],
    }
    for name, content in packed.items():
        (folder / name).write_bytes(content)
    with zipfile.ZipFile(folder / "a.zip", "w") as archive:
        archive.writestr("rows.csv", TABLE)
        archive.writestr("__MACOSX/._rows.csv", "")
    write_rows(folder / "shards" / "train-0.jsonl", ROWS[:200])
    datasets.Dataset.from_list(ROWS[200:]).to_parquet(folder / "shards" / "train-1.parquet")
    (folder / "shards" / "README.txt").write_text("Not rows.")
    whole = datasets.Dataset.from_list(ROWS)
    datasets.DatasetDict(train=whole, test=whole.take(1)).save_to_disk(str(folder.parent / "saved"))
    (folder.parent / "saved").rename(folder / "saved")
    for name in ("train", "test"):
        write_rows(folder / "mixed" / f"{name}.jsonl", ROWS)
    return folder


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize("key", ["calibration", "data"])
def test_every_form_gives_the_rows_of_a_plain_file(folder, monkeypatch, key, is_streamed):
    expected = drawn(folder / "plain.jsonl", key)
    monkeypatch.setattr(files, "HELD_BYTES", -1 if is_streamed else 10**9)
    names = [*(x.name for x in folder.glob("a.*")), "shards", "shards/train-*", "saved/train"]
    for source in (
        *(folder / x for x in names),
        {"dataset": str(folder / "saved"), "split": "train"},
    ):
        assert drawn(source, key) == expected, source


@pytest.mark.parametrize(
    ("name", "problem"),
    [
        ("cut.jsonl.gz", r"cut.jsonl.gz isn't a whole .gz file"),
        ("mixed", r"several splits \(test, train\)"),
        ("saved", "has the splits train, test. Name one"),
    ],
)
def test_a_damaged_or_ambiguous_source_is_refused(folder, name, problem):
    with pytest.raises(RaymergeError, match=problem):
        drawn(folder / name)


def test_a_stream_parses_only_the_rows_that_are_drawn(folder, monkeypatch):
    monkeypatch.setattr(files, "HELD_BYTES", -1)
    monkeypatch.setattr(files, "Row", lambda *given: made.append(Row(*given)) or made[-1])
    made = []
    assert len(drawn(folder / "plain.jsonl", limit=7)) == len(made) == 7


@given(st.lists(st.integers(1, 6), min_size=1, max_size=5), st.integers(0, 9))
def test_each_part_has_every_class_and_few_rows_move_for_that(sizes, seed):
    labels = [label for label, size in enumerate([30, *sizes]) for _ in range(size)]
    rows = Rows.of(Row(str(at), {"label": label}) for at, label in enumerate(labels))

    def parts(keeps):
        return [
            {int(row.place) for row in rows_in(part, rows, None, lambda row: [row.get("label")])}
            for index, use in enumerate(USES)
            for part in [DataPart("file", use, (0.5, 0.75), index, seed, keeps)]
        ]

    assert sorted(at for part in parts(True) for at in part) == list(range(len(labels)))
    for kept, plain in zip(parts(True), parts(False), strict=True):
        lacking = {x for x in labels if labels.count(x) >= 3} - {labels[at] for at in plain}
        assert sorted(labels[at] for at in kept - plain) == sorted(lacking)
