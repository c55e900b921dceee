import gzip
import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

import actfeed
from actfeed_proto.errors import ActfeedWarning

TEXTS = ["w5 café w6", "w7", "w8 w9"]
LINES = {"txt": TEXTS, "jsonl": [json.dumps({"text": t}, ensure_ascii=False) for t in TEXTS]}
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


@pytest.mark.parametrize("kind", LINES)
@pytest.mark.parametrize("way", SAVED)
def test_files_as_people_save_them_give_the_same_rows(check, tmp_path, kind, way):
    path = tmp_path / f"corpus.{kind}"
    path.write_bytes(SAVED[way](LINES[kind]))
    check(files=path)


def test_another_encoding_can_be_named(check, tmp_path):
    (tmp_path / "old.TXT").write_text("\n".join(TEXTS), "cp1252")
    check(files=tmp_path / "old.TXT", encoding="cp1252")


def test_a_folder_of_mixed_files_is_read_in_natural_order(check, tmp_path):
    folder = tmp_path / "corpus"
    (folder / "part-11").mkdir(parents=True)
    (folder / "part-2.jsonl.gz").write_bytes(gzip.compress(LINES["jsonl"][0].encode()))
    pyarrow.parquet.write_table(pyarrow.table({"tokens": [[7]]}), folder / "part-10.parquet")
    (folder / "part-11" / "a.txt").write_text(TEXTS[2])
    for ignored in (".hidden.txt", "README.md", "a.csv", "part-11/b.csv"):
        (folder / ignored).write_text("w20")
    with pytest.warns(ActfeedWarning, match="skipped 3 .*a.csv and 1 more of its kind, README.md"):
        check(files=folder)


def test_a_folder_with_no_corpus_file_says_what_it_holds(harvested, tmp_path):
    (tmp_path / "a.jsonl.zst").write_bytes(b"")
    with pytest.raises(actfeed.Error, match=r"only a\.jsonl\.zst"):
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
        ("c.jsonl", b'"w5"\n{"text": null}', r"c.jsonl, line 2 holds None"),
        ("c.jsonl", b'{"text": "\\ud83d"}', r"c.jsonl, line 1 holds half of a surrogate"),
        ("c.txt", b"w5\nw6\ncaf\xe9\n", r"c.txt, line 3 is not utf-8 text.*encoding="),
        ("c.txt", "w5\nw6".encode("utf-16")[:-1], r"c.txt, line 2 is not utf-16"),
        ("c.txt", b"w5 w6 w7 w8 w9 w10\nw5\0", r"c.txt, line 2 .* NUL"),
        ("c.txt.gz", gzip.compress(b"w5\n" * 99)[:-9], r"cannot read .*c.txt.gz"),
        ("c.parquet", b"w5", r"cannot read .*c.parquet as Parquet"),
        ("c.csv", b"text\nw5", r"cannot tell how to read .*c.csv"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_a_bad_record_is_reported_with_its_place(harvested, tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(actfeed.Error, match=message):
        harvested(files=tmp_path / name)
