"""Each column and shard is used or named, and a file has one form throughout."""

import json
import zipfile

import datasets
import pytest
from hypothesis import given
from hypothesis import strategies as st

from raymerge.config.values import HubData
from raymerge.errors import RaymergeError
from raymerge.tasks.data import files
from raymerge.tasks.data.formats.beir import read_documents
from raymerge.tasks.data.labels import class_indices
from raymerge.tasks.data.pairs import IRRELEVANT, RELEVANT
from raymerge.tasks.data.questions import Questions
from raymerge.tasks.kinds import kind_named
from tests.suites import write_rows
from tests.tasks.reading import notices_of, rows_of, spec_of, write_table

CLASSES = ["x", "y", "z", "u"]


def label_sets(folder, cells, classes=CLASSES, taken=slice(None)):
    path = write_table(folder / "labels.csv", [("text", "label"), *(("a", x) for x in cells)])
    rows, spec = list(rows_of("multi-label", path)), spec_of("multi-label", classes=classes)
    return kind_named("multi-label").answers(rows[taken], spec, "expert")


@given(
    st.lists(st.sets(st.integers(0, 3)), min_size=1, max_size=4),
    st.sampled_from([",", ", ", " ", "; ", " | ", "\t"]),
    st.sampled_from(["{}", "[{}]", "( {} )"]),
    st.sampled_from([("0", "1"), ("0.", "1.0"), ("False", "TRUE"), ("no", "yes"), "name", "index"]),
)
def test_labels_and_flags_read_in_any_spelling(tmp_path_factory, sets, between, around, spelling):
    def items(held):
        if isinstance(spelling, tuple):
            return [spelling[at in held] for at in range(4)]
        return [CLASSES[at] if spelling == "name" else str(at) for at in held]

    cells = [around.format(between.join(items(held))) for held in sets]
    assert label_sets(tmp_path_factory.getbasetemp(), cells) == list(map(sorted, sets))


@pytest.mark.parametrize(
    "cells", [["0010", "1001"], ["['z']", "['x' 'u']"], ['{"z": 1, "x": 0}', "{'u', 'x'}"]]
)
def test_rarer_spellings_of_labels(tmp_path, cells):
    assert label_sets(tmp_path, cells) == [[2], [0, 3]]


@pytest.mark.parametrize("odd", ["", "[]", "0, 1, 0", "0, 2, 0, 0", "x"])
def test_a_row_that_is_not_flags_among_flags_is_refused(tmp_path, odd):
    with pytest.raises(RaymergeError, match=r"labels.csv:3: .*each of the 4 classes"):
        label_sets(tmp_path, ["0, 0, 1, 0", odd, "1, 0, 0, 1"])


def test_flags_for_another_number_of_classes_are_refused(tmp_path):
    with pytest.raises(RaymergeError, match="each of the 4 classes"):
        label_sets(tmp_path, ["0, 0, 1", "1, 0, 0"])


def test_a_sample_has_the_form_of_its_whole_file(tmp_path):
    assert label_sets(tmp_path, ["0,1", "0", "1"], ["x", "y"], slice(1)) == [[0, 1]]
    assert label_sets(tmp_path, ["0,1", "1,1"], ["x", "y"], slice(1)) == [[1]]


def documents(path):
    rows = list(rows_of("retrieval", path))
    return [[x for row in rows for x in row.cells[side]] for side in (RELEVANT, IRRELEVANT)]


@pytest.mark.parametrize(
    "rows",
    [
        [{"anchor": "q", "positive": "a", "negative_1": "b", "Negative 2": "c", "negative_3": ""}],
        [{"query": "q", "pos": ["a"], "neg": ["b", "c"]}],
        [{"query": "q", "positive_1": "a", "negative": "b", "hard_negatives": ["c"]}],
        [{"query": "q", "positive_passages": [{"text": "a"}], "negatives": ["b", "c"]}],
        [{"query": "q", "docs": ["b", "a", "c"], "labels": [0, 1, 0]}],
        *(
            [{"question": "q", "answer": x, column: no if x > "a" else yes} for x in "abc"]
            for column, yes, no in [("label", 1, 0), ("Score", 1.0, -1), ("relevant", True, False)]
        ),
    ],
)
def test_only_relevant_documents_count_and_all_join_the_corpus(tmp_path, rows):
    datasets.Dataset.from_list(rows).to_csv(tmp_path / "numpy.csv")
    write_table(tmp_path / "python.csv", [rows[0], *(row.values() for row in rows)])
    write_rows(tmp_path / "a.jsonl", rows)
    for path in tmp_path.iterdir():
        assert (documents(path), notices_of("retrieval", path)) == ([["a"], ["b", "c"]], []), path


@pytest.mark.parametrize(
    ("scores", "relevant", "said"),
    [
        ([2, 0], ["0"], "read as a grade"),
        ([0.7, 0.2], ["0", "1"], "isn't used"),
        ([40, 0], ["0", "1"], "isn't used"),
    ],
)
def test_a_score_that_may_be_no_judgement_is_named(tmp_path, scores, relevant, said):
    lines = (("q", at, score) for at, score in enumerate(scores))
    path = write_table(tmp_path / "a.csv", [("query", "positive", "score"), *lines])
    (notice,) = notices_of("retrieval", path)
    assert documents(path)[0] == relevant and "'score'" in notice and said in notice


def test_a_pair_that_does_not_fit_its_file_is_refused(tmp_path):
    path, header = tmp_path / "a.csv", ("query", "positive", "label")
    texts = ["a", '["b", "c"]', "[1] d"]
    assert documents(write_table(path, [header, *(("q", x, 1) for x in texts)]))[0] == texts
    for last, problem in ((("['b", 1), "isn't a whole list"), ((["b"], ""), "doesn't say of each")):
        with pytest.raises(RaymergeError, match=f"a.csv:3: .* {problem}"):
            documents(write_table(path, [header, ("q", ["a"], 1), ("q", *last)]))


def test_a_beir_corpus_is_read_from_all_its_shards(tmp_path):
    for at in range(2):
        write_rows(tmp_path / f"corpus-{at}.jsonl", [{"_id": at, "text": "a", "body": "b"}])
    assert list(read_documents(tmp_path, notices := [])) == [("0", "a"), ("1", "a")]
    assert "the column 'body' isn't used" in notices[0]


ASKED = [("system", "S"), ("user", "Hi"), ("assistant", "Hello"), ("user", "Who?\n\nAnn did.")]


@pytest.mark.parametrize(
    "row",
    [
        {"instruction": "Who?", "context": "Ann did.", "response": "Ann", "category": "qa"},
        {"instruction": "Who?", "input": "Ann did.", "output": "Ann"},
        {"prompt": ASKED[-1][1], "answer": "Ann"},
    ],
)
@pytest.mark.parametrize(
    "earlier",
    [
        {"system": "S", "history": [["Hi", "Hello"]]},
        {"system_prompt": "S", "history": [{"role": x, "content": y} for x, y in ASKED[1:3]]},
    ],
)
def test_context_and_history_reach_the_prompt(tmp_path, row, earlier):
    datasets.Dataset.from_list([row | earlier]).to_csv(tmp_path / "a.csv")
    for path in (tmp_path / "a.csv", write_rows(tmp_path / "a.jsonl", [row | earlier])):
        (read,) = rows_of("generation", path)
        assert [(x["role"], x["content"]) for x in read.cell("prompt").messages] == ASKED
        assert (read.get("answer"), notices_of("generation", path)) == ("Ann", [])


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        ({"messages": "[]", "system": "S"}, "no user's turn"),
        ({"prompt": "[]", "system": "S"}, "no user's turn"),
        ({"instruction": "a", "history": [["b"]]}, "'history' isn't a list of pairs"),
    ],
)
def test_a_conversation_with_turns_missing_is_refused(tmp_path, row, problem):
    with pytest.raises(RaymergeError, match=f"a.jsonl:1: {problem}"):
        list(rows_of("generation", write_rows(tmp_path / "a.jsonl", [row])))


@pytest.mark.parametrize("held_bytes", [-1, 10**6])
@pytest.mark.parametrize(
    ("kind", "row", "keys"),
    [
        ("text-classification", {"Body": "a", "label": 1}, {"columns": {"text": "Body"}}),
        ("multi-label", {"text": "a", "label": [1]}, {}),
        ("sentence-similarity", {"sentence1": "a", "sentence2": "b", "score": 1}, {}),
        ("token-classification", {"tokens": ["a"], "ner_tags": [0], "pos_tags": [3]}, {}),
        ("retrieval", {"anchor": "a", "positive": "b"}, {}),
        ("image-classification", {"image": "a.png", "label": 1}, {}),
        ("generation", {"prompt": "a", "completion": "b"}, {}),
        ("generation", {"prompt": "a", "choices": ["b"]}, {"scorer": "multiple-choice"}),
    ],
)
def test_an_unused_column_is_named_and_an_id_is_not(
    tmp_path, monkeypatch, kind, row, keys, held_bytes
):
    monkeypatch.setattr(files, "HELD_BYTES", held_bytes)
    row = row | {"id": 1, "Task ID": "a", "Unnamed: 0": 0, "notes": " ", "tools": []}
    assert notices_of(kind, write_rows(tmp_path / "a.jsonl", [row]), **keys) == []
    path = write_rows(tmp_path / "b.jsonl", [row, row | {"Title": "c"}])
    (notice,) = notices_of(kind, path, **keys)
    assert notice.startswith(f"{path}: the column 'title' isn't used.")


def test_each_file_of_a_folder_is_read_or_named(tmp_path):
    shards = ["a.jsonl", "licence/b.jsonl", "license.jsonl", "license_renewals.jsonl"]
    for name in (*shards, "_later.jsonl", "part-00000"):
        write_rows(tmp_path / name, [{"text": name}])
    for name in ("README.md", "LICENSE", "LICENSE.txt", "_SUCCESS", ".hidden.jsonl", "~$a.xlsx"):
        (tmp_path / name).write_text("Not rows.")
    assert [row.get("text") for row in rows_of("text-classification", tmp_path)] == shards
    (notice,) = notices_of("text-classification", tmp_path)
    assert "the files _later.jsonl, part-00000 aren't read" in notice


def test_each_shard_has_its_own_order_of_classes(tmp_path):
    orders = [["high", "low"], ["low", "high"], ["other", "high", "low"]]
    for at, names in enumerate(orders):
        shard = datasets.Dataset.from_dict({"text": ["a", "b"], "label": ["low", "high"]})
        shard = shard.cast_column("label", datasets.ClassLabel(names=names))
        shard.to_parquet(tmp_path / "parquet" / f"{at}.parquet")
        shard.save_to_disk(str(tmp_path / "arrow" / str(at)))
    for source in (tmp_path / "parquet", tmp_path / "arrow" / "*" / "*.arrow"):
        rows = list(rows_of("text-classification", source))
        assert class_indices(rows, "label", ["low", "high"], "expert") == [0, 1] * 3
        with pytest.raises(RaymergeError, match="row 1: this shard has the classes of 'label' in"):
            class_indices(rows, "label", ["LABEL_0", "LABEL_1"], "expert")
    with pytest.raises(RaymergeError, match=r"1.parquet has the classes of 'label' in another"):
        rows_of("text-classification", HubData(dataset=str(tmp_path / "parquet"), split="train"))


@pytest.mark.parametrize(("offset", "value", "problem"), [(10, 9, "Deflate64"), (8, 1, "password")])
def test_a_zip_that_cannot_be_opened_is_refused(tmp_path, offset, value, problem):
    with zipfile.ZipFile(path := tmp_path / "a.zip", "w") as archive:
        archive.writestr("a.jsonl", json.dumps({"text": "a"}))
    content = bytearray(path.read_bytes())
    # The method and the flags, in the archive's directory.
    content[content.rindex(b"PK\x01\x02") + offset] = value
    path.write_bytes(content)
    with pytest.raises(RaymergeError, match=f"a.zip .*{problem}.* Unpack it"):
        rows_of("text-classification", path)


def question_of(folder, kind, row, **keys):
    (read,) = rows_of(kind, path := write_rows(folder / "a.jsonl", [row]), **keys)
    return kind_named(kind).question(read, path, spec_of(kind, **keys))


def chat(*turns):
    return {"messages": [{"role": role, "content": text} for role, text in turns]}


def test_a_prompt_is_its_own_twin_in_every_form(tmp_path):
    own = question_of(tmp_path, "generation", chat(("system", "S"), ("user", "Q: a")))
    for row, keys, is_twin in [
        (chat(("user", "Q: a")), {"system": "S"}, True),
        (chat(("developer", "s"), ("user", "Q: a"), ("assistant", "b")), {}, True),
        ({"prompt": "q:  A"}, {}, True),
        ({"prompt": "S\n\nQ: a"}, {}, True),
        ({"prompt": "a"}, {"template": "Q: {prompt}"}, True),
        ({"instruction": "Q:", "input": "a", "system": "S"}, {}, True),
        (chat(("system", "Another"), ("user", "Q: a")), {}, False),
        (chat(("user", "Hi"), ("assistant", "Hello"), ("user", "Q: a")), {}, False),
    ]:
        other = question_of(tmp_path, "generation", row, **keys)
        assert (other in Questions([own]), own in Questions([other])) == (is_twin, is_twin), row


@pytest.mark.parametrize("kind", ["sentence-similarity", "text-classification"])
def test_a_swapped_pair_is_a_twin_only_for_similarity(tmp_path, kind):
    first, swapped, other = (
        question_of(tmp_path, kind, {"text": a, "text_pair": b}) for a, b in ("ab", "ba", "ac")
    )
    assert (swapped in Questions([first])) == (kind == "sentence-similarity")
    assert other not in Questions([first])
