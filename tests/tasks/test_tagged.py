"""A tagger's sentences are the same in every layout, and its entities in every scheme."""

from itertools import product

import datasets
import numpy as np
import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from seqeval.metrics.sequence_labeling import get_entities

from raymerge.errors import RaymergeError
from raymerge.tasks.data import files
from raymerge.tasks.data.formats.literals import parse_literal
from raymerge.tasks.entities import entities
from tests.suites import write_rows
from tests.tasks.reading import notices_of, rows_of, write_table

KIND = "token-classification"
SENTENCES = [
    (["word", '"', "Ann", "Lee", '"', ","], ["O", "O", "B-PER", "I-PER", "O", "O"]),
    (["#tag", "1", "2", "it's", "#"], ["B-X", "O", "O", "O", "O"]),
    (["Oslo"], ["B-LOC"]),
    (["[", "3", "]", "NA"], ["O", "O", "O", "B-LOC"]),
]
WORDS = [
    {"id": number, "at": at, "word": word, "tag": tag}
    for number, sentence in enumerate(SENTENCES)
    for at, (word, tag) in enumerate(zip(*sentence, strict=True), 1)
]


def read(path, **keys):
    return [(row.texts("tokens"), row.texts("tags")) for row in rows_of(KIND, path, **keys)]


def as_text(line, header="", between="\n", comment=""):
    blocks = (
        comment + "".join(line.format(**x) + "\n" for x in WORDS if x["id"] == number)
        for number in range(len(SENTENCES))
    )
    return header + between.join(blocks)


LAYOUTS = {
    "plain.conll": as_text("{word} NN B-NP {tag}", "-DOCSTART- -X- -X- O\n\n"),
    "comments.conll": as_text("{word} _ _ {tag}", comment="# newdoc\n# sent_id = 1\n"),
    "tag-first.bio": as_text("{tag}\t{word}"),
    "counted.iob2": as_text("{at}\t{word}\t{tag}"),
    "floats.tsv": as_text("{at}.0\t{word}\t{tag}"),
    "quoted.tsv": as_text('"{at}"\t"{word}"\t"{tag}"').replace('"""', '""""'),
    "counted-only.txt": as_text("{at} {word} {tag}", between=""),
    "chunks.txt": as_text("{at} {word} NN B-NP {tag}"),
    "universal.iob2": as_text("{at}\t{word}\t{tag}\t-\tann", comment="# text = a b\n"),
    "nested.tsv": as_text("{at}\t{word}\t{tag}\tO", comment="#\tsome.page\t[2009]\n"),
    "ids.tsv": as_text("s{id}\t{word}\t{tag}", between=""),
    "ids-counted.txt": as_text("doc s{id} {at} {word} {tag}"),
    "a.conllu": as_text("{at}\t{word}\t_\t{tag}" + "\t_" * 6, comment="1-2\tdu" + "\t_" * 8 + "\n"),
    "header.tsv": as_text("{word}\t{tag}", "tokens\ttags\n"),
    "spaced.txt": as_text("{word} NN {tag}", "My corpus\n\nWord POS NER\n"),
    "turned.conll": as_text("{tag}\t{at}\t{word}", "label\tid\ttoken\n", between=""),
    "header-ids.tsv": as_text("{id}\t{word}\t{tag}", "sentence_id\twords\tlabels\n", between=""),
}


@pytest.mark.parametrize("held_bytes", [-1, 10**6])
@pytest.mark.parametrize("name", LAYOUTS)
def test_a_word_a_line_gives_sentences(tmp_path, monkeypatch, name, held_bytes):
    monkeypatch.setattr(files, "HELD_BYTES", held_bytes)
    (tmp_path / name).write_text(LAYOUTS[name])
    assert read(tmp_path / name) == SENTENCES
    assert ["column_4" in x for x in notices_of(KIND, tmp_path / name)] == [True] * (
        "nested" in name
    )


def test_a_word_a_row_gives_sentences_in_every_format(tmp_path):
    rows = [{"sentence_id": x["id"], "words": x["word"], "labels": x["tag"]} for x in WORDS]
    dataset = datasets.Dataset.from_list(rows)
    dataset.to_csv(tmp_path / "a.csv")
    dataset.to_csv(tmp_path / "a.tsv", sep="\t")
    dataset.to_parquet(tmp_path / "a.parquet")
    dataset.save_to_disk(str(tmp_path / "saved"))
    write_rows(tmp_path / "a.jsonl", rows)
    firsts = ([f"Sentence: {x['id']}" * (x["at"] == 1), x["word"], "NN", x["tag"]] for x in WORDS)
    write_table(tmp_path / "firsts.csv", [["Sentence #", "Word", "POS", "Tag"], *firsts])
    parted = [line for x in WORDS for line in [[]] * (x["at"] == 1) + [[x["word"], x["tag"]]]]
    write_table(tmp_path / "blanks.csv", [["token", "tag"], *parted], delimiter=";")
    book = openpyxl.Workbook()
    for line in [["token", "tag"], *parted]:
        book.active.append(line)
    book.save(tmp_path / "a.xlsx")
    for path in tmp_path.iterdir():
        assert (read(path), notices_of(KIND, path)) == (SENTENCES, []), path


def test_a_sentence_a_row_reads_as_each_tool_writes_it(tmp_path):
    sentences = [*SENTENCES, (["long"] * 40, ["O"] * 40), (["[", "1", "]"], ["O"] * 3)]
    dataset = datasets.Dataset.from_list([{"tokens": x, "ner_tags": y} for x, y in sentences])
    dataset.to_csv(tmp_path / "numpy.csv")
    dataset.to_csv(tmp_path / "numpy.tsv", sep="\t")
    write_table(tmp_path / "python.csv", [("tokens", "tags"), *sentences])
    write_table(
        tmp_path / "spaces.csv", [("tokens", "tags"), *(map(" ".join, x) for x in sentences)]
    )
    for path in tmp_path.iterdir():
        assert read(path) == sentences, path


@given(st.lists(st.text("a '\"\\,[\né", min_size=1), min_size=1, max_size=30), st.integers(-9, 9))
def test_a_list_reads_as_numpy_prints_it(texts, number):
    assert parse_literal(str(np.array(texts, object))) == texts
    assert parse_literal(str(np.array([number, 0.5, -1]))) == [number, 0.5, -1]
    nested = np.array([{"a": np.array(texts, object)}, {"b": np.int64(number)}])
    assert parse_literal(str(nested)) == [{"a": texts}, {"b": number}]


@pytest.mark.parametrize(
    ("name", "content", "problem"),
    [
        ("a.csv", "word,tag\na,O\nb,O\n\n", r"a.csv:2: .*where a sentence ends"),
        ("a.tsv", "word\ttag\na\tO\nb\n\nc\tO\n", r"a.tsv:3: 1 columns"),
        ("a.csv", "sentence_id,word,tag\n1,a,O\n1,b,\n", r"a.csv:3: 'tag' is empty"),
        ("a.iob2", "#REF! a O\n2 b O\n3 c O\n", r"a.iob2:1: '#REF!' stands where"),
        ("a.iob2", "1 a O\n2 b O\n3 c O\nd e O\n", r"a.iob2:4: 'd' stands where"),
        ("a.csv", "tokens\n['a' 'b']\n['a' ... 'b']\n", r"a.csv:3: 'tokens' isn't a whole list"),
    ],
)
def test_a_line_that_does_not_fit_is_refused(tmp_path, name, content, problem):
    (tmp_path / name).write_text(content)
    with pytest.raises(RaymergeError, match=problem):
        list(rows_of(KIND, tmp_path / name))


@pytest.mark.parametrize(
    ("scheme", "form"),
    [*product(["BIIB", "BIES", "BILU", "BMES"], ["{}-{}", "{}_{}"]), ("BIES", "{1}-{0}")],
)
@given(st.lists(st.tuples(st.sampled_from(["O", "PER", "A-B_c"]), st.integers(1, 4)), max_size=5))
def test_every_scheme_marks_seqevals_entities(scheme, form, spans):
    def tags(letters, form):
        first, middle, last, only = letters
        return [
            "O" if name == "O" else form.format(position, name)
            for name, length in spans
            for position in (only if length == 1 else first + middle * (length - 2) + last)
        ]

    found = [(x.type, x.start, x.end - 1) for x in entities(tags(scheme, form))]
    assert found == get_entities(tags("BIIB", "{}-{}"))


def test_bare_tags_mark_words_of_several_characters_or_parts_of_speech():
    assert [x[1:] for x in entities(list("BMMES"))] == [(0, 4), (4, 5)]
    assert [x.type for x in entities(["NN", "M", "M"])] == ["NN", "M", "M"]
