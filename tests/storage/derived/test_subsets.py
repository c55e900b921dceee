import json
import shutil
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import zarr

import actfeed
from actfeed_proto.errors import (
    CorruptDataError,
    InvalidArgumentError,
    MismatchError,
    NotFoundError,
    StoreExistsError,
)
from actfeed_storage.derived.subsets import (
    delete_subset,
    list_subsets,
    load_subset,
    save_subset,
    subset_info,
)
from actfeed_storage.order.selection import Prefix, from_sorted_ids
from actfeed_storage.read.opening import open_store
from tests.support import rows_for, write_store

ODD = from_sorted_ids(np.arange(1, 1000, 2))
FILES = "_actfeed/subsets/files"


@pytest.fixture
def path(tmp_path):
    return write_store(tmp_path / "s.zarr")


def ids_of(path, name):
    selection = load_subset(open_store(path), name)
    return selection.select(np.arange(selection.count)).tolist()


@pytest.mark.parametrize("ids", [[*range(1000)], [*range(1, 1000, 2)], [5, 5, 999]])
def test_a_subset_keeps_its_rows_when_the_store_grows(path, ids):
    saved = save_subset(path, "train", from_sorted_ids(np.array(ids)), where="True")
    write_store(path, 50, mode="a")
    assert ids_of(path, "train") == ids
    assert list_subsets(open_store(path)) == [saved]
    assert (saved.count, saved.store_rows, saved.where) == (len(ids), 1000, "True")


def test_a_subset_is_replaced_only_when_asked_and_leaves_no_file_behind(path):
    save_subset(path, "a", ODD)
    save_subset(path, "b", ODD)
    with pytest.raises(StoreExistsError, match="--overwrite"):
        save_subset(path, "a", Prefix(2))
    assert len(ids_of(path, "a")) == 500
    save_subset(path, "a", Prefix(2), overwrite=True)
    assert (ids_of(path, "a"), len(ids_of(path, "b"))) == ([0, 1], 500)
    delete_subset(path, "b")
    assert {f.name for f in (path / FILES).iterdir()} == {"index.json", "lock", Prefix(2).digest}


def test_of_many_savers_none_is_lost_and_one_wins_a_name(path):
    def save(count):
        save_subset(path, f"own {count}", Prefix(count))
        try:
            return save_subset(path, "shared", Prefix(count))
        except StoreExistsError:
            return None

    with ThreadPoolExecutor(6) as pool:
        (winner,) = filter(None, pool.map(save, range(1, 7)))
    assert len(ids_of(path, "shared")) == winner.count
    assert [len(ids_of(path, f"own {count}")) for count in range(1, 7)] == [*range(1, 7)]


def test_saving_works_while_a_writer_and_a_reader_have_the_store_open(path):
    reader = open_store(path)
    with actfeed.Writer(path, "a") as writer:
        writer.append({"x": rows_for([1000]), "token": np.zeros(1, np.int32)})
        save_subset(path, "odd", ODD)
    assert load_subset(reader, "odd").digest == ODD.digest
    assert subset_info(open_store(path), "odd").store_rows == 1000


def test_zarr_lists_a_store_with_subsets_without_a_warning(path):
    save_subset(path, "odd", ODD)
    with warnings.catch_warnings(action="error"):
        members = dict(zarr.open_group(path, mode="r").members(max_depth=None))
    assert members["_actfeed/subsets"][:].shape == (0,)


def test_a_name_is_never_a_path(path, tmp_path):
    save_subset(path, "../../../../out", ODD)
    assert [entry.name for entry in tmp_path.iterdir()] == ["s.zarr"]
    assert len(ids_of(path, "../../../../out")) == 500
    for name in ("../../../zarr.json", ODD.digest, "\0"):
        with pytest.raises(NotFoundError, match=r"it has '\.\./.*out'"):
            ids_of(path, name)


@pytest.mark.parametrize(
    ("name", "selection", "message"),
    [
        ("", ODD, "cannot name"),
        ("a\nb", ODD, "cannot name"),
        ("\udcff", ODD, "cannot name"),
        ("a", Prefix(0), "selects no rows"),
        ("a", Prefix(1001), "includes row 1,000"),
    ],
)
def test_a_bad_name_or_selection_is_not_saved(path, name, selection, message):
    with pytest.raises(InvalidArgumentError, match=message):
        save_subset(path, name, selection)
    assert list_subsets(open_store(path)) == []


def test_a_diverged_copy_does_not_believe_the_others_subset(path, tmp_path):
    copy = shutil.copytree(path, tmp_path / "copy.zarr")
    write_store(path, 1, mode="a")
    with actfeed.Writer(copy, "a") as writer:
        writer.append({"x": rows_for([7]), "token": np.zeros(1, np.int32)})
    save_subset(path, "odd", ODD)
    shutil.copytree(path / "_actfeed", copy / "_actfeed", dirs_exist_ok=True)
    assert list_subsets(open_store(copy)) == []
    with pytest.raises(MismatchError, match="make it again"):
        ids_of(copy, "odd")


def test_an_overwritten_store_takes_no_subset_of_its_old_rows(path):
    old = open_store(path)
    save_subset(path, "odd", ODD)
    write_store(path, mode="w")
    assert list_subsets(open_store(path)) == []
    with pytest.raises(MismatchError, match="overwritten"):
        save_subset(path, "odd", ODD, source=old)


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-1], lambda b: b"\x55" + b[1:]])
def test_a_damaged_subset_is_an_error_that_names_its_file(path, damage):
    file = path / FILES / save_subset(path, "odd", ODD).digest
    file.write_bytes(damage(file.read_bytes()[:-3]))
    with pytest.raises(CorruptDataError, match=ODD.digest):
        ids_of(path, "odd")


@pytest.mark.parametrize(
    "change", [{"digest": "../../zarr.json"}, {"count": "3"}, {"name": []}, {"extra": 1}]
)
def test_a_damaged_index_is_an_error_that_names_it(path, change):
    save_subset(path, "odd", ODD)
    index = path / FILES / "index.json"
    (entry,) = json.loads(index.read_text())["subsets"]
    index.write_text(json.dumps({"subsets": [entry | change]}))
    with pytest.raises(CorruptDataError, match=r"index\.json"):
        ids_of(path, "odd")
