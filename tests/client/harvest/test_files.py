import gzip
import json

import datasets
import numcodecs
import numpy as np
import pandas
import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest

import actfeed
from actfeed._harvest.corpus import Corpus, FileRecords, ObjectRecords, find_files, open_dataset
from actfeed_proto.errors import ActfeedWarning

TEXTS = ["w5 café w6", "w7", "w8 w9"]
RECORDS = [{"id": number, "text": text} for number, text in enumerate(TEXTS)]
LINES = {
    "txt": TEXTS,
    "jsonl": [json.dumps({"text": t}, ensure_ascii=False) for t in TEXTS],
    "json": json.dumps(RECORDS, ensure_ascii=False, indent=1).splitlines(),
    "csv": ["id,text", *(f"{number},{text}" for number, text in enumerate(TEXTS))],
}
SAVED = {
    "bom": lambda lines: "\n".join(lines).encode("utf-8-sig"),
    "joined files": lambda lines: b"".join(f"{line}\n".encode("utf-8-sig") for line in lines),
    "crlf": lambda lines: "\r\n".join([*lines, ""]).encode(),
    "cr": lambda lines: "\r".join(lines).encode(),
    "blank lines": lambda lines: "\n\n \t\n".join(["", *lines, ""]).encode(),
    "utf-16": lambda lines: "\r\n".join(lines).encode("utf-16"),
    "utf-16 unmarked": lambda lines: "\n".join(lines).encode("utf-16-be"),
    "utf-32": lambda lines: "\n".join(lines).encode("utf-32"),
}


@pytest.fixture
def check(harvested):
    expected = harvested(documents=TEXTS)
    return lambda **options: np.testing.assert_equal(harvested(**options), expected)


def read(path, field=None, others=(), encoding=None):
    return Corpus(FileRecords(find_files(path), encoding), field, others)


def contents(documents):
    return [getattr(d.content, "tolist", lambda d=d: d.content)() for d in documents]


@pytest.mark.parametrize("kind", LINES)
@pytest.mark.parametrize("way", SAVED)
def test_files_as_people_save_them_give_the_same_documents(tmp_path, kind, way):
    path = tmp_path / f"corpus.{kind}"
    path.write_bytes(SAVED[way](LINES[kind]))
    assert contents(read(path)) == TEXTS


def _zstd(lines):
    """A frame for each line, as parallel compressors and `cat` leave them."""
    return b"".join(numcodecs.Zstd().encode(f"{line}\n".encode()) for line in lines)


FRAME = pandas.DataFrame(RECORDS)
WRITERS = {
    "c.jsonl.zst": lambda path: path.write_bytes(_zstd(LINES["jsonl"])),
    "c.csv.zst": lambda path: path.write_bytes(_zstd(LINES["csv"])),
    "c.csv.gz": FRAME.to_csv,
    "semicolons.csv": lambda path: FRAME.to_csv(path, sep=";"),
    "c.tsv": lambda path: FRAME.to_csv(path, sep="\t"),
    "commas.tsv": FRAME.to_csv,
    "records.json": lambda path: FRAME.to_json(path, orient="records"),
    "lines.json": lambda path: FRAME.to_json(path, orient="records", lines=True),
    "strings.json": lambda path: path.write_text(json.dumps(TEXTS)),
    "c.parquet": lambda path: FRAME.to_parquet(path, row_group_size=2),
    "c.feather": lambda path: FRAME.to_feather(path, chunksize=2),
    "saved": lambda path: datasets.Dataset.from_list(RECORDS).save_to_disk(path, num_shards=2),
    "wiki.train.raw": lambda path: path.write_text("\n".join(TEXTS), "utf-8"),
}


@pytest.mark.parametrize("name", WRITERS)
def test_each_format_gives_its_documents_in_order_and_by_number(tmp_path, name):
    WRITERS[name](tmp_path / name)
    for corpus in (read(tmp_path / name), read(tmp_path)):
        assert (contents(corpus), corpus.count()) == (TEXTS, 3)
        assert contents(corpus.take([0, 2])) == TEXTS[::2]


@pytest.mark.parametrize(
    ("documents", "indexed", "count"),
    [
        (TEXTS, True, 3),
        (FRAME.set_axis([2, 0, 1]), True, 3),
        (pyarrow.Table.from_pylist(RECORDS), True, 3),
        ({"text": TEXTS}, True, 3),
        (datasets.Dataset.from_list(RECORDS), True, 3),
        (dict(enumerate(TEXTS)).values(), False, 3),
        (datasets.Dataset.from_list(RECORDS).to_iterable_dataset(), False, None),
    ],
)
def test_objects_give_documents_by_number(documents, indexed, count):
    corpus = Corpus(ObjectRecords(documents), None)
    assert (corpus.records.indexed, corpus.count()) == (indexed, count)
    assert contents(corpus.take(np.array([1, 2]))) == TEXTS[1:]


def test_a_dataset_streamed_from_a_folder_can_be_counted(tmp_path):
    FRAME.to_parquet(tmp_path / "train.parquet")
    assert Corpus(ObjectRecords(open_dataset(str(tmp_path), None, None)), None).count() == 3


def test_cells_stay_text_unless_they_are_ids_or_other_fields(tmp_path):
    texts = ["NA", "007", "", 'a "b",\nc', "[1, 2]"]
    others = [1, 2.5, True, "007", None]
    table = {"text": texts, "input_ids": [[5, 6]] * 5, "x": pandas.Series(others, dtype=object)}
    pandas.DataFrame(table).to_csv(tmp_path / "c.csv")
    assert contents(read(tmp_path)) == texts
    assert contents(read(tmp_path, "input_ids")) == [[5, 6]] * 5
    assert [document.fields["x"] for document in read(tmp_path, others=["x"])] == others


@pytest.mark.parametrize("title", ["sep=,", "Report,\n,", "# By: a, b\n\n# On: c", ",Values"])
def test_a_title_above_the_header_is_skipped_with_a_warning(tmp_path, title):
    (tmp_path / "c.csv").write_text("\n".join([title, *LINES["csv"]]), "utf-8")
    with pytest.warns(ActfeedWarning, match="the lines above it are skipped"):
        assert contents(read(tmp_path)) == TEXTS


@pytest.mark.parametrize("table", ["body,kind\nw5,text\nw6,code", ",body\n0,text\n1,w6"])
def test_a_row_is_not_taken_for_the_header(tmp_path, table):
    (tmp_path / "c.csv").write_text(table)
    with pytest.raises(actfeed.Error, match=r"no field 'text'.*'body'"):
        list(read(tmp_path))


def test_a_tsv_of_one_column_keeps_its_commas(tmp_path):
    (tmp_path / "c.tsv").write_text("text\nw5, w6\n")
    assert contents(read(tmp_path)) == ["w5, w6"]


def test_a_json_file_of_one_list_of_ids_is_one_document(tmp_path):
    (tmp_path / "c.json").write_text("[5, 6]")
    assert contents(read(tmp_path)) == [[5, 6]]


def test_ids_saved_as_a_batch_of_one_are_one_document(harvested, tmp_path):
    table = pyarrow.table({"input_ids": [[[5, 6, 9]]], "attention_mask": [[[1, 1, 0]]]})
    pyarrow.parquet.write_table(table, tmp_path / "c.parquet")
    for corpus in ({"files": tmp_path / "c.parquet"}, {"documents": table.to_pandas()}):
        assert harvested(**corpus)["token"].tolist() == [5, 6]


@pytest.mark.parametrize("dtype", [object, "str", "string"])
def test_a_null_gives_no_rows_and_keeps_its_number(harvested, dtype):
    frame = pandas.DataFrame({"text": [None, "w5", None, "w6"]}, dtype=dtype)
    with pytest.warns(ActfeedWarning, match="document 0 is null") as said:
        assert harvested(documents=frame)["doc"].tolist() == [1, 3]
    assert len(said) == 1


def test_a_downloaded_dataset_is_read_past_its_metadata(check, tmp_path):
    (data := tmp_path / "download" / "data").mkdir(parents=True)
    WRITERS["c.jsonl.zst"](data / "train.jsonl.zst")
    for name in ("README.md", "dataset_infos.json", ".gitattributes"):
        (data.parent / name).write_text("{}")
    check(files=data.parent)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"train-0.txt": "w5", "test-0.txt": "w6"}, "splits 'test', 'train'"),
        ({"c.data": '{"text": "w5"}'}, "read as plain text"),
        ({"c.tsv": 'id\ttext\n1\t"w5\n2\tw6\n'}, "starts with a quote"),
        ({"c.csv": 'id,text\n1,"w5\n2,w6\n'}, "starts with a quote"),
        ({"c.csv": 'text,note\nw5,"a\nw6,b "c" d\n'}, "starts with a quote"),
        ({"c.csv": "id, text\n1, w5\n"}, "a space after each ','"),
    ],
)
def test_a_corpus_that_is_probably_not_what_was_meant_is_noted(tmp_path, files, message):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    with pytest.warns(ActfeedWarning, match=message):
        list(read(tmp_path))


def test_another_encoding_can_be_named(check, tmp_path):
    (tmp_path / "old.TXT").write_text("\n".join(TEXTS), "cp1252")
    check(files=tmp_path / "old.TXT", encoding="cp1252")


def test_a_folder_of_mixed_files_is_read_in_natural_order(check, tmp_path):
    folder = tmp_path / "corpus"
    (folder / "part-11").mkdir(parents=True)
    (folder / "part-2.jsonl.gz").write_bytes(gzip.compress(LINES["jsonl"][0].encode()))
    pyarrow.parquet.write_table(pyarrow.table({"tokens": [[7]]}), folder / "part-10.parquet")
    (folder / "part-11" / "a.txt").write_text(TEXTS[2])
    for ignored in (".hidden.txt", "notes.md", "a.csv", "part-11/b.csv"):
        (folder / ignored).write_text("w20")
    with pytest.warns(ActfeedWarning, match="skipped 3 .*a.csv and 1 more of its kind, notes.md"):
        check(files=folder)


def test_a_folder_with_no_corpus_file_says_what_it_holds(harvested, tmp_path):
    for name in ("a.pdf", "b.docx"):
        (tmp_path / name).write_bytes(b"")
    with pytest.raises(actfeed.Error, match=r"only a\.pdf, b\.docx"):
        harvested(files=tmp_path)


def test_a_set_of_files_is_read_in_natural_order(check, tmp_path):
    paths = [tmp_path / f"{number}.txt" for number in (2, 10, 11)]
    for path, text in zip(paths, TEXTS, strict=True):
        path.write_text(text, "utf-8")
    check(files=set(paths))


def test_the_field_can_be_chosen(check, tmp_path):
    table = pyarrow.table({"text": ["w20"] * 3, "body": TEXTS})
    pyarrow.parquet.write_table(table, tmp_path / "c.parquet")
    check(files=[tmp_path / "c.parquet"], field="body")


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("c.jsonl", b'{"text": "w5"}\n\n{"text": ', r"c.jsonl, line 3 is not valid JSON"),
        ("c.jsonl", b'{"body": "w5"}', r"c.jsonl, line 1 has no field 'text'.*it has 'body'"),
        ("c.jsonl", b'"w5"\n{"text": 1.5}', r"c.jsonl, line 2 holds 1.5"),
        ("c.jsonl", b'{"text": "\\ud83d"}', r"c.jsonl, line 1 holds half of a surrogate"),
        ("c.txt", b"w5\nw6\ncaf\xe9\n", r"c.txt, line 3 is not utf-8 text.*encoding="),
        ("c.txt", "w5\nw6".encode("utf-16")[:-1], r"c.txt, line 2 is not utf-16"),
        ("c.txt", b"w5 w6 w7 w8 w9 w10\nw5\0", r"c.txt, line 2 .* NUL"),
        ("c.txt.gz", gzip.compress(b"w5\n" * 99)[:-9], r"cannot read .*c.txt.gz"),
        ("c.parquet", b"w5", r"cannot read .*c.parquet as Parquet"),
        ("c.jsonl.zst", _zstd(LINES["jsonl"])[:-3], r"cannot read .*c.jsonl.zst"),
        ("c.arrow", b"w5", r"cannot read .*c.arrow as Arrow"),
        ("c.json", b'[\n\n"w5",\n"w6"\n"w7"]', r"c.json, line 5 is not valid JSON"),
        ("c.csv", b"id,text\n1,w5,w6", r"c.csv as a table .*1,w5,w6.*quote"),
        ("c.csv", b"text,text\nw5,w6", r"two columns named 'text'"),
        ("c.csv", b"text\nw5\ncaf\xe9", r"c.csv as a table .*encoding="),
        ("c.csv", b"input_ids\n[5 6]", r"c.csv, record 1 .* JSON list"),
        ("c.xlsx", b"PK\3\4\x14\0" + b"w" * 99, r"convert the file if it is not text"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_a_bad_record_is_reported_with_its_place(harvested, tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(actfeed.Error, match=message):
        harvested(files=tmp_path / name)


@pytest.mark.parametrize("cell", ["[5, 6]", "[[5, 6]]", "[{'role': 'user', 'content': 'w5'}]"])
def test_a_list_that_is_read_as_text_is_pointed_out(tmp_path, cell):
    pandas.DataFrame({"x": ["[1] A note [2]", cell, cell]}).to_csv(tmp_path / "c.csv")
    with pytest.warns(ActfeedWarning, match="record 2 has a list written as text in 'x'") as said:
        assert contents(read(tmp_path, "x"))[1] == cell
    assert len(said) == 1
