"""A code stands for the same name at every commit, whoever wrote the rows."""

import dataclasses

import numpy as np
import pytest
import zarr

from actfeed import Writer
from actfeed_proto.errors import (
    InvalidArgumentError,
    LimitError,
    MismatchError,
    NotFoundError,
    StoreExistsError,
)
from actfeed_storage.derived.where import RowFilter, evaluate_where
from actfeed_storage.format.arrays import ArrayInfo
from actfeed_storage.format.manifest import Commit
from actfeed_storage.read.opening import open_store
from actfeed_storage.write.bulk import Job, write_job
from actfeed_storage.write.job import Note, OpenJob
from actfeed_storage.write.names import MOST_NAMES, Codebook
from tests.storage.write.helpers import OPTIONS, on_ranks, read, snapshot

ROLES = ("template", "user", "assistant")
ODD = ["it's", 'a "b"', "back\\slash", "line\nbreak", "größe", "", "nul\0", "AND"]


def texts(path, column):
    return [open_store(path).names[column][code] for code in read(path, column)]


def chosen(path, where):
    store = open_store(path)
    selection = evaluate_where(store, where, store.rows)
    return selection.select(np.arange(selection.count)).tolist()


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    path = tmp_path_factory.mktemp("names") / "chat.zarr"
    with Writer(path, names={"role": ROLES}) as writer:
        writer.append({"role": np.uint8([0, 1, 1, 2]), "odd": ODD[:4], "n": [0, 1, 2, 3]})
        writer.append({"role": ["user", "assistant"] * 2, "odd": ODD[4:], "n": [4, 5, 6, 7]})
    return path


def test_a_named_column_is_plain_integers_in_a_version_1_store(chat):
    group = zarr.open_group(chat, mode="r")
    manifest = group.attrs["actfeed"]
    assert (manifest["format_version"], manifest["open_names"]) == (1, ["odd"])
    assert manifest["names"] == {"role": list(ROLES), "odd": ODD}
    assert (group["role"].dtype, group["odd"].dtype) == (np.uint8, np.int16)
    assert group["role"][:].tolist() == [0, 1, 1, 2, 1, 2, 1, 2]


@pytest.mark.parametrize(
    ("where", "rows"),
    [
        ("role == 'assistant'", [3, 5, 7]),
        ('"user" != role', [0, 3, 5, 7]),
        ("role in ['template', 'assistant'] and n < 4", [0, 3]),
        ("role not in ('user', 2)", [0]),
        ("role == 1", [1, 2, 4, 6]),
        *((f"odd == {name!r}", [row]) for row, name in enumerate(ODD)),
    ],
)
def test_filters_compare_with_names(chat, where, rows):
    assert chosen(chat, where) == rows


@pytest.mark.parametrize(
    ("where", "error", "message"),
    [
        ("role == 'asistant'", NotFoundError, "'asistant'; its names are 'assistant', 'template'"),
        ("odd not in ['größe', 'x']", NotFoundError, "named 'x' so far; its names are '', 'AND'"),
        ("role == assistant", NotFoundError, "in quotes, as in 'assistant'"),
        ("n == 'user'", InvalidArgumentError, r"named values \('odd', 'role'\)"),
        ("role < 'user'", InvalidArgumentError, "character 8: text goes only with"),
        ("role + 0 == 'user'", InvalidArgumentError, "text goes only with"),
        ("'user' == 'user'", InvalidArgumentError, "text goes only with"),
        ("role == 'user' == n", InvalidArgumentError, "text goes only with"),
        ("role == 'user' in [0]", InvalidArgumentError, "text goes only with"),
        ("role == 'user' or 'assistant'", InvalidArgumentError, "character 19: text goes"),
        ("role == 'user", InvalidArgumentError, "close the quotes"),
        ("role == '\\xg'", InvalidArgumentError, "malformed"),
    ],
)
def test_a_wrong_use_of_a_name_is_refused(chat, where, error, message):
    with pytest.raises(error, match=message):
        chosen(chat, where)


def test_names_become_visible_with_their_rows_and_outlast_their_writer(tmp_path):
    with Writer(tmp_path, names={"role": ROLES}) as writer:
        writer.append({"lang": ["en", "fr"], "role": ["user"] * 2})
        writer.commit()
        writer.append({"lang": np.array(["de"]), "role": ["user"]})
        with pytest.raises(InvalidArgumentError, match="row 3 is 'tool'"):
            writer.append({"lang": ["refused"], "role": ["tool"]})
        assert open_store(tmp_path).names["lang"] == ("en", "fr")
    with Writer(tmp_path, "a", names={"role": [*ROLES, "tool"]}) as writer:
        writer.append({"lang": ["ja", "en"], "role": ["tool", "user"]})
    assert open_store(tmp_path).names["lang"] == ("en", "fr", "de", "ja")
    assert texts(tmp_path, "lang") == ["en", "fr", "de", "ja", "en"]
    assert chosen(tmp_path, "role == 'tool'") == [3]


@pytest.mark.parametrize(
    ("names", "rows", "error", "message"),
    [
        (None, {"role": np.uint8([3])}, InvalidArgumentError, "row 8 is 3, but it has 3 names"),
        (None, {"odd": np.int16([0])}, InvalidArgumentError, "takes its names from the rows"),
        (None, {"odd": [["a"]]}, InvalidArgumentError, "one name a row"),
        (None, {"odd": ["\ud800"]}, InvalidArgumentError, "is not text"),
        (None, {"n": ["a"]}, InvalidArgumentError, "'n' is text"),
        ({"role": ROLES[::-1]}, {}, MismatchError, "give those first"),
        ({"n": list("abcdefghi")}, {}, InvalidArgumentError, "plain numbers"),
        ({"rôle": ROLES}, {}, InvalidArgumentError, "the arrays are 'n', 'odd', 'role'"),
        ({"role": [*ROLES, *map(str, range(254))]}, {}, InvalidArgumentError, "of 257 names"),
        ({"role": set(ROLES)}, {}, InvalidArgumentError, "in the order"),
        ({"role": ["a", "a"]}, {}, InvalidArgumentError, "'a' twice"),
        (ROLES, {}, InvalidArgumentError, "give a dict"),
    ],
)
def test_rows_or_names_that_do_not_fit_change_nothing(chat, names, rows, error, message):
    before = snapshot(chat)
    with pytest.raises(error, match=message), Writer(chat, "a", names=names) as writer:
        writer.append({"role": ["user"], "odd": ["new"], "n": [8], **rows})
    assert snapshot(chat) == before


@pytest.mark.parametrize("values", [["a", None], ["a", float("nan")], [1, "a"]])
def test_a_missing_name_is_not_spelled_out(tmp_path, values):
    with pytest.raises(InvalidArgumentError, match="is not text"), Writer(tmp_path) as writer:
        writer.append({"lang": values})


def test_too_many_names_are_refused():
    book = Codebook("url", map(str, range(MOST_NAMES)))
    assert book.codes([book.names[-1]]).tolist() == [MOST_NAMES - 1]
    with pytest.raises(LimitError, match="'url' passes the limit of 32,768"):
        book.code("one more")
    with pytest.raises(LimitError, match="MiB of text"):
        Codebook("text", (letter * 500_000 for letter in "abc"))


def test_a_job_declares_its_names_and_resumes_only_with_them(tmp_path):
    roles = np.array(ROLES)[np.arange(100) % 3]
    job = Job(100, {}, lambda start, stop: iter([{"role": roles[start:stop]}]))
    options = dataclasses.replace(OPTIONS, names={"role": ROLES})
    assert on_ranks(2, lambda team: write_job(tmp_path, job, options, team=team)) == [100, 100]
    assert texts(tmp_path, "role") == roles.tolist()
    with pytest.raises(StoreExistsError, match="names is"):
        write_job(tmp_path, job, dataclasses.replace(OPTIONS, names={"role": ROLES[::-1]}))


def label(row):
    return f"name {row * 7 % (row // 9 + 1)}"


class Finding(OpenJob):
    """It looks further ahead than it is asked to, as a harvest does."""

    key, expected_rows = {}, None

    def __init__(self, path, fail_at=None):
        manifest = open_store(path).manifest if (path / "zarr.json").exists() else None
        self.after = manifest.head if manifest else Commit(0, 0, "")
        self._book = Codebook("label", manifest.names["label"] if manifest else ())
        self._fail_at, self.known = fail_at, self.after.rows
        self._codes, self._counts = {}, {}
        self.advance(0, self.known + 1)

    def total(self, done):
        return 200

    def advance(self, start, stop):
        for row in range(self.known, stop + 20):
            self._codes[row], self._counts[row + 1] = self._book.code(label(row)), len(self._book)
        self.known = min(200, max(self.known, stop + 20))
        return self.known

    def read(self, start, stop):
        for row in range(start, stop):
            if row == self._fail_at:
                raise KeyError("the source broke")
            yield {"label": np.int16([self._codes[row]])}

    def note(self, rows):
        return Note(np.zeros(0, "i8"), names={"label": self._book.names[: self._counts[rows.stop]]})


def test_found_names_get_the_same_codes_under_any_ranks_and_after_a_resume(tmp_path):
    alone, many = tmp_path / "alone", tmp_path / "many"
    write_job(alone, Finding(alone), OPTIONS)
    with pytest.raises(KeyError):
        write_job(many, Finding(many, fail_at=100), OPTIONS)
    rows = open_store(many).rows
    assert 0 < rows <= 100
    assert open_store(many).names["label"] == tuple(dict.fromkeys(map(label, range(rows))))
    jobs = [Finding(many) for _ in range(3)]
    assert on_ranks(3, lambda t: write_job(many, jobs[t.rank], OPTIONS, team=t)) == [200] * 3
    assert texts(many, "label") == list(map(label, range(200)))
    assert open_store(many).names == open_store(alone).names
    assert read(many, "label").tolist() == read(alone, "label").tolist()


def test_rows_in_memory_are_filtered_as_their_names_come():
    arrays = {name: ArrayInfo(name, "int16", (), 1) for name in ("lang", "role")}
    where = RowFilter("lang == 'fr' and role != 'user'", arrays, {"role": ROLES}, {"lang"})
    rows = {"lang": np.int16([0, 0]), "role": np.int16([1, 2])}
    assert where.passes(rows, 2, {"lang": ["en"]}).tolist() == [False, False]
    with pytest.raises(NotFoundError, match="'fr' so far; its names are 'de', 'en'"):
        where.check_names({"lang": ["en", "de"]})
    rows["lang"] = np.int16([2, 2])
    assert where.passes(rows, 2, {"lang": ["en", "de", "fr"]}).tolist() == [False, True]
    where.check_names({"lang": ["en", "de", "fr"]})
    for later in ("row_id > 1", "lang < median(lang)"):
        with pytest.raises(InvalidArgumentError, match="once the rows are stored"):
            RowFilter(later, arrays, {})
