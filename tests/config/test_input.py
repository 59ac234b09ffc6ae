"""Jobs and data files, as people write and save them."""

import csv
import io
import json
import pickle

import jsonschema
import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from raymerge.config.job_file import load_job, parse_overrides
from raymerge.config.schema import job_schema
from raymerge.errors import RaymergeError
from raymerge.tasks.data.files import read_rows
from raymerge.tasks.data.labels import class_index
from raymerge.tasks.data.row import Row
from raymerge.tasks.kinds import kind_of

JOB = """\
base: base
tasks:
  - name: sst2
    expert: experts/sst2
    kind: text-classification
    validation: data/rows.jsonl
method:
  ridge: 1e-4
"""
ALIASES = "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(20))


@pytest.fixture
def job(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "rows.jsonl").touch()
    (tmp_path / "job.yaml").write_text(JOB)
    return tmp_path / "job.yaml"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("validation:", "validaton:", r"job.yaml:6: tasks.0.validaton: .*mean 'validation'"),
        ("method:", "methods:", r"job.yaml:7: methods: unknown key. Did you mean 'method'"),
        ("rows.jsonl", "gone.jsonl", r"job.yaml:6: tasks.0.validation: there is no file .*gone"),
        ("data/rows.jsonl", "{path: data, encoding: ansii}", r":6: .*encoding: 'ansii' isn't an"),
        ("data/rows.jsonl", "{path: data, quoting: all}", r":6: .*quoting: .*'standard' or 'none'"),
        ("data/rows.jsonl", "{encoding: gbk}", r":6: .*validation.path: this is required"),
        ("1e-4", "-1", r"job.yaml:8: method.ridge: .*greater than 0, not -1"),
        ("1e-4", "{mlp_in: 1}", "add a value for attention_in"),
        ("1e-4", "{mlp-in: 1}", "Did you mean 'mlp_in'"),
        ("ridge: 1e-4", "anchor: tvs", r"job.yaml:8: method.anchor.name: .*'tsv'"),
        ("ridge: 1e-4", "anchor: {name: tsv, alpha: 1}", "`alpha` belongs to regmean"),
        ("    kind: text-classification\n", "", r"job.yaml:3: tasks.0.kind: this is required"),
        ("name: sst2", "name: ../up", r"job.yaml:3: tasks.0.name: use up to"),
        ("method:", "base: other\nmethod:", r"job.yaml:7: 'base' is given twice"),
        ("  ridge", "\tridge", r"job.yaml:8: .*Indent with spaces"),
        ("method:", "format: 2\nmethod:", "Upgrade raymerge"),
        ("method:", "search: {scale: [2, 1]}\nmethod:", "lower bound first"),
        ("ridge: 1e-4", "{name: bmm, rounds: 2}", "`rounds` belongs to two-sided"),
        ("ridge: 1e-4", "{name: two-sided, mix: 1}", "`mix` belongs to bmm"),
        ("ridge: 1e-4", "{moments: dense, rank: 4}", "`rank` belongs to compact"),
        ("method:", "objective: best\nmethod:", r"job.yaml:7: objective.name: .*'worst'"),
        ("method:", "objective: {floor: 95}\nmethod:", r"objective.floor: .*0.95"),
        ("method:", "polish: {step: 5}\nmethod:", r"job.yaml:7: polish.step: .*mean 'steps'"),
        (JOB, "", "a job is a YAML mapping"),
        ("base: base", 'base: "C:\\Users"', r"job.yaml:1: .*Windows path in single quotes"),
        ("1e-4", "[" * 40 + "]" * 40, "job.yaml:8: this is nested over 32 deep"),
        ("1e-4", "&a [*a]", "job.yaml:8: this contains itself"),
        pytest.param("method:", f"{ALIASES}method:", "over 1,000,000 values", id="aliases"),
        pytest.param("method:", "#" * 10**6, "the limit is 1", id="size"),
    ],
)
def test_a_wrong_job_is_refused_with_place_and_fix(job, old, new, message):
    job.write_text(JOB.replace(old, new))
    with pytest.raises(RaymergeError, match=message):
        load_job(job)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_job_saved_on_windows_reads_the_same(job, encoding):
    clean = load_job(job).job
    text = "# café\n" + JOB.replace("data/rows", "data\\rows")
    job.write_text(text, encoding=encoding, newline="\r\n")
    assert load_job(job).job == clean
    assert clean.method.ridge == ((1e-4,) * 4,)


def test_overrides_reach_tasks_and_shorthands(job):
    flags = ["tasks.sst2.weight=2", "method.anchor.scale=1.2", "search.time=2h", "base.revision=v1"]
    loaded = load_job(job, parse_overrides(flags)).job
    assert loaded.tasks[0].weight == 2
    assert (loaded.method.anchor.name, loaded.method.anchor.scale) == ("weighted-tsv", 1.2)
    assert loaded.search.time == 7200
    assert (loaded.base.checkpoint, loaded.base.revision) == ("base", "v1")
    with pytest.raises(RaymergeError, match=r"search.trails \(overridden\): .*mean 'trials'"):
        load_job(job, {"search.trails": 3})
    with pytest.raises(RaymergeError, match="write key=value"):
        parse_overrides(["search.trials"])


@pytest.mark.parametrize(
    ("keys", "name"),
    [
        ({}, "two-sided"),
        ({"method.rounds": 2, "method.anchor": "ties"}, "two-sided"),
        ({"method.anchor": "ties"}, "two-sided"),
        ({"method.ridge": 0.1}, "two-sided"),
        ({"method.ridge": 0.1, "preset": "paper"}, "bmm"),
        ({"method.statistics": "data-free"}, "bmm"),
        ({"preset": "paper"}, "bmm"),
    ],
)
def test_a_method_with_no_name_follows_from_its_keys(keys, name):
    assert load_job({"base": "b"}, keys).job.method.name == name


values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=5), inner),
    max_leaves=5,
)


KEYS = ["base", "tasks", "experts", "method", "method.ridge", "search.time", "objective", "polish"]


@given(st.sampled_from(KEYS), values)
def test_any_value_gives_a_job_or_an_error_that_names_its_key(key, value):
    try:
        base = load_job({"base": "b"}, {key: value}).job.base
        assert base.checkpoint if base else (key, value) == ("base", None)
    except RaymergeError as error:
        assert key in str(error)


texts = st.text(st.sampled_from("ab é,;\"'\n\t=7\u2028"), min_size=1).map(lambda t: f"x{t}x")


@given(
    st.lists(texts | st.sampled_from(["NA", "007", "1.50"]), min_size=1, max_size=5),
    st.sampled_from(["jsonl", "json", ",", ";", "\t"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from(["\n", "\r\n"]),
)
def test_rows_read_the_same_however_they_were_saved(tmp_path_factory, cells, form, encoding, end):
    rows = [{"text": text, "label": "1"} for text in cells]
    if form == "jsonl":
        content = "\n\n".join(json.dumps(row, ensure_ascii=False) for row in rows)
    elif form == "json":
        content = json.dumps(rows, indent=1)
    else:
        table = io.StringIO()
        lines = [["My data"], [], [" Text ", "LABEL"], *(row.values() for row in rows), ["", ""]]
        csv.writer(table, delimiter=form, lineterminator="\n").writerows(lines)
        content = table.getvalue()
    path = tmp_path_factory.getbasetemp() / f"rows.{form if form.isalpha() else 'csv'}"
    path.write_text(content, encoding=encoding, newline=end)
    assert [(row.get("text"), row.get("label")) for row in read_rows(path, "text")] == [
        (text, "1") for text in cells
    ]


def cells_of(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return [(row.get("text"), row.get("label")) for row in read_rows(path, "text")]


@given(st.integers(0, 30), st.integers(33, 63), st.sampled_from(["", 'a "b" c', '"a" b', '"a']))
def test_stray_quotes_in_a_tsv_are_text(tmp_path_factory, first, last, other):
    texts = [f"row {number}" for number in range(64)]
    texts[first], texts[31], texts[last] = '"Opens', other or "plain", 'a nail of 2"'
    content = "text\tlabel\n" + "".join(f"{text}\t1\n" for text in texts)
    assert cells_of(tmp_path_factory.getbasetemp() / "a.tsv", content) == [(t, "1") for t in texts]


@pytest.mark.parametrize(("name", "encoding"), [("a.tsv", "utf-8"), ("a.txt", "utf-16")])
def test_excels_tab_separated_files_are_read(tmp_path, name, encoding):
    rows = [('say "hi"', "1"), ("two\nlines", "0"), ('"all"', "1"), ("a\ttab, é", "0")]
    table = io.StringIO()
    csv.writer(table, "excel-tab").writerows([("text", "label"), *rows])
    assert cells_of(tmp_path / name, table.getvalue().encode(encoding)) == rows


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.tsv", 'text\tlabel\na\t1\n"b\t1\nc"\t0\n'),
        ("a.tsv", 'text\na\n"b\nc\nd"\n'),
        ("a.tsv", 'text\tlabel\na\t1\n"b\t1\nc\t1\nd"\t0\n"e\nf"\t1\n'),
    ],
)
def test_quotes_that_can_be_read_both_ways_are_refused_by_line(tmp_path, name, content):
    with pytest.raises(RaymergeError, match=f"{name}:3: the quote here .*quoting: none"):
        cells_of(tmp_path / name, content)


@pytest.mark.parametrize("cell", ["Hi,\nyes, do\nBo", "b,1\nc,1\nd"])
def test_quotes_in_a_csv_enclose_a_cell_whatever_it_holds(tmp_path, cell):
    assert cells_of(tmp_path / "a.csv", f'text,label\n"{cell}",1\n') == [(cell, "1")]


def rows_named(source, kind="text-classification"):
    """Read a source as a worker does, from a job that was checked, written out and pickled."""
    keys = {"base": "b", "tasks": [{"name": "t", "kind": kind, "test": source}]}
    jsonschema.validate(keys, json.loads(job_schema()))
    task = load_job(keys).job.tasks[0]
    if kind != "retrieval":
        keys["tasks"] = [task.model_dump(mode="json", exclude_unset=True)]
    spec = pickle.loads(pickle.dumps(load_job(keys).job.tasks[0]))
    return kind_of(spec).read_rows(spec.test, spec)


@pytest.mark.parametrize("name", ["a.tsv", "a.csv"])
@pytest.mark.parametrize(("quoting", "count"), [("none", 2), ("standard", 1)])
def test_the_job_settles_what_quotes_mean(tmp_path, name, quoting, count):
    content = 'text,label\n"b,1\nc",0\n'
    (tmp_path / name).write_text(content.replace(",", "\t") if "tsv" in name else content)
    assert len(rows_named({"path": str(tmp_path / name), "quoting": quoting})) == count


@pytest.mark.parametrize("name", ["a.csv", "*.csv", "."])
@pytest.mark.parametrize("encoding", ["cp1251", "koi8-r", "utf-16-le"])
def test_the_job_settles_an_encoding(tmp_path, name, encoding):
    (tmp_path / "a.csv").write_text("text,label\nда,1\n", encoding=encoding)
    rows = rows_named({"path": str(tmp_path / name), "encoding": encoding})
    assert (rows.first.get("text"), rows.notices) == ("да", ())


def test_an_encoding_holds_for_a_whole_beir_folder(tmp_path):
    (tmp_path / "qrels").mkdir()
    for name in ("train", "dev", "test"):
        table = "query-id\tcorpus-id\tscore\nя\td\t1\n"
        (tmp_path / "qrels" / f"{name}.tsv").write_text(table, encoding="koi8-r")
    (tmp_path / "queries.jsonl").write_text('{"_id": "я", "text": "да"}', encoding="koi8-r")
    for path in (tmp_path, tmp_path / "qrels" / "test.tsv"):
        rows = rows_named({"path": str(path), "encoding": "koi8-r"}, "retrieval")
        assert rows.first.get("query") == "да"


@pytest.mark.parametrize("offset", range(8190, 8193))
def test_a_lone_utf8_accent_survives_where_a_long_line_is_cut(tmp_path, offset):
    text = ("the plain words " * 600)[: offset - 4] + " café au lait"
    assert cells_of(tmp_path / "a.csv", f"text,label\n{text},1\n") == [(text, "1")]


SENTENCES = {
    "cp1251": "Это был прекрасный фильм и очень смешной",
    "cp1252": "Le café était très bon – c’est génial",
    "cp1253": "Η ταινία ήταν υπέροχη και συγκινητική",
    "cp1254": "Çok güzel bir ürün ve kargo hızlı geldi",
    "shift_jis": "この映画はとても面白かったです",
    "utf-8": "One café",
}


@pytest.mark.parametrize("plain_rows", [0, 20_000])
@pytest.mark.parametrize("encoding", SENTENCES)
def test_text_is_read_in_its_own_encoding(tmp_path, encoding, plain_rows):
    texts = ["a row in plain English"] * plain_rows + [SENTENCES[encoding]] * 2
    content = "text,label\n" + "".join(f"{text},1\n" for text in texts)
    assert cells_of(tmp_path / "a.csv", content.encode(encoding)) == [(text, "1") for text in texts]
    notices = read_rows(tmp_path / "a.csv", "text").notices
    assert any("is a guess" in notice for notice in notices) == (encoding != "utf-8")


@pytest.mark.parametrize("sentence", SENTENCES.values())
def test_utf8_with_a_stray_byte_is_refused_by_line(tmp_path, sentence):
    with pytest.raises(RaymergeError, match=r"a.csv:3: this line isn't UTF-8"):
        cells_of(tmp_path / "a.csv", f"text,label\n{sentence},1\n".encode() + b"it\x92s,1\n")
    with pytest.raises(RaymergeError, match=r"b.csv:2: this line isn't UTF-8"):
        cells_of(tmp_path / "b.csv", b"text,label\nit\x92s,1\n" + f"{sentence},1\n".encode())


def test_an_encoding_that_cannot_be_told_is_refused(tmp_path):
    with pytest.raises(RaymergeError, match=r"a.csv:2: .*as UTF-8.*encoding: "):
        cells_of(tmp_path / "a.csv", "text,label\nда,1\n".encode("cp1251"))


def test_a_workbook_reads_as_it_shows(tmp_path):
    book, path = openpyxl.Workbook(), tmp_path / "a.xlsx"
    book.active.append(["Notes on the data"])
    sheet = book.create_sheet("Rows")
    lines = [["My data"], [], [None, " Text", "LABEL "], [None, "NA", 1.0], [], [None, "007", 0]]
    for line in [*lines, [None, 7, "Yes"], [None, "x", "#N/A"]]:
        sheet.append(line)
    sheet["B7"].number_format = "000"
    book.save(path)
    rows = read_rows(path, "text")
    assert [(row.get("text"), row.get("label")) for row in rows] == [
        ("NA", "1"), ("007", "0"), ("007", "Yes"), ("x", None),
    ]  # fmt: skip
    with pytest.raises(RaymergeError, match=r"a.xlsx, sheet Rows, row 8: 'label' is empty"):
        list(rows)[-1].require("label")
    book.copy_worksheet(sheet)
    book.save(path)
    with pytest.raises(RaymergeError, match="the sheets Rows, Rows Copy all have"):
        read_rows(path, "text")


def test_a_file_past_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "a.json").open("wb") as file:
        file.write(b"[" + b'{"text": "a"},\n' * 10**5)
        file.truncate(2 * 10**9)
    with pytest.raises(RaymergeError, match=r"holds 2,000.0 MB, and the limit is 1,000"):
        read_rows(tmp_path / "a.json", "text")


def test_parquet_is_read(tmp_path):
    pyarrow.parquet.write_table(
        pyarrow.table({"text": ["a"], "label": [1]}), tmp_path / "a.parquet"
    )
    assert read_rows(tmp_path / "a.parquet", "text").first.get("label") == "1"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"text": "a"}\n{"text": ', r"a.jsonl:2: invalid JSON"),
        ("a.jsonl", '{"text": "a"}\n"b"', r"a.jsonl:2: a row must be an object"),
        ("a.jsonl", "\n", "has no rows"),
        ("a.csv", "text,label\na,b,c\n", r"a.csv:2: more cells than headings"),
        ("a.csv", 'text,label\n"a,b\nc,d\n', "Put the cell in quotes"),
        ("a.csv", "sentence,label\na,b\n", "no header with a column 'text'"),
        ("a.parquet", "text", "isn't a whole Parquet file"),
        ("a.xlsx", "text", "isn't a whole xlsx file"),
        ("a.jsonl", '{"text": ' + "[" * 100 + "]" * 100 + "}", "a.jsonl:1: nested over 100 deep"),
    ],
)
def test_a_broken_data_file_is_refused(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(RaymergeError, match=message):
        read_rows(tmp_path / name, "text")


def test_labels_are_names_or_ids():
    def index(label, labels=("negative", "positive")):
        return class_index(Row("a.csv:2", {"label": label}), "label", list(labels), "expert")

    assert [index(label) for label in ("positive", " Positive", 1, "1.0", "0")] == [1, 1, 1, 1, 0]
    assert index("1.0", ("1", "2")) == 0
    assert index(f"{1:.18e}") == 1  # As NumPy saves it.
    for label, labels in (("2", "ab"), ("-1", "ab"), ("0.5", "ab"), ("0", "12")):
        with pytest.raises(RaymergeError, match=r"a.csv:2: the label"):
            index(label, labels)


@pytest.mark.parametrize(("true", "false"), [(True, False), ("TRUE", "false"), ("Yes", "no")])
def test_a_truth_goes_by_the_classes_names(true, false):
    def indices(*labels):
        rows = (Row("a.csv:2", {"label": label}) for label in (true, false))
        return [class_index(row, "label", list(labels), "expert") for row in rows]

    for names in ("yes no", "True False", "spam not_spam", "positive negative", "1 0"):
        assert indices(*names.split()) == [0, 1]
        assert indices(*names.split()[::-1]) == [1, 0]
    assert indices("LABEL_0", "LABEL_1") == [1, 0]
    with pytest.raises(RaymergeError, match=r"a.csv:2: the label .*cat, dog"):
        indices("cat", "dog")


@pytest.mark.parametrize("keys", [{"method.name": "bmm"}, {"method.mix": 0.2}, {"preset": "paper"}])
def test_an_anchors_option_leaves_bmm_its_own_default_anchor(keys):
    job = load_job({"base": "b", "experts": {"e": "e"}}, {"method.anchor.scale": 1.2} | keys).job
    assert (job.method.name, job.method.anchor.name) == ("bmm", "tsv")
