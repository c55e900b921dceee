import os

import numpy as np
import pytest
import torch
import zarr

from actfeed import Writer
from actfeed._write.column import add_column
from actfeed_proto.errors import (
    InvalidArgumentError,
    NotFoundError,
    StorageError,
    StoreExistsError,
    StoreLockedError,
)
from actfeed_storage.read.opening import open_store
from tests.storage.write.helpers import read, shards, snapshot
from tests.support import rows_for, write_store


def test_a_column_changes_nothing_that_fixes_an_order(tmp_path):
    old, files = open_store(write_store(tmp_path, 5000)), shards(tmp_path)
    add_column(tmp_path, "score", torch.arange(10_000.0)[::2])
    new = open_store(tmp_path)
    for fact in ("rows", "block_rows", "window_rows", "finished"):
        assert getattr(new, fact) == getattr(old, fact)
    assert new.identity(5000) == old.identity(5000)
    assert files.items() < shards(tmp_path).items()
    assert read(tmp_path, "score").tolist() == list(range(0, 10_000, 2))
    np.testing.assert_array_equal(zarr.open_group(tmp_path)["score"][:], read(tmp_path, "score"))


def test_its_digest_follows_its_values_and_outlasts_an_append(tmp_path):
    write_store(tmp_path, 3)
    for name, values in (("a", [1, 2, 3]), ("b", [1, 2, 3]), ("c", [1, 2, 4])):
        add_column(tmp_path, name, values)
    arrays = open_store(tmp_path).arrays
    assert "" != arrays["a"].digest == arrays["b"].digest != arrays["c"].digest
    with Writer(tmp_path, "a") as writer:
        writer.append({"x": rows_for([3]), "token": np.int32([3]), "a": [9], "b": [9], "c": [9]})
    assert open_store(tmp_path).arrays == arrays
    assert read(tmp_path, "c").tolist() == [1, 2, 4, 9]


@pytest.mark.parametrize(
    ("name", "values", "error", "message"),
    [
        ("a", [1, 2], InvalidArgumentError, "each of the store's 3 rows"),
        ("a", np.ones((3, 2)), InvalidArgumentError, r"shape \[3, 2\]"),
        ("a", [1, 2, np.nan], InvalidArgumentError, "'a', row 2 holds NaN"),
        ("a", ["x", "y", None], InvalidArgumentError, "None is not text"),
        ("../a", [1, 2, 3], InvalidArgumentError, "cannot name an array"),
        ("token", [1, 2, 3], StoreExistsError, "already has an array 'token'"),
    ],
)
def test_a_refused_column_leaves_the_store_as_it_was(tmp_path, name, values, error, message):
    before = snapshot(write_store(tmp_path, 3))
    with pytest.raises(error, match=message):
        add_column(tmp_path, name, values)
    assert snapshot(tmp_path) == before


def test_a_column_takes_text_or_codes_with_their_names(tmp_path):
    write_store(tmp_path, 3)
    add_column(tmp_path, "found", ["b", "a", "b"])
    add_column(tmp_path, "declared", ["b", "a", "b"], names=["a", "b", "c"])
    add_column(tmp_path, "coded", torch.tensor([1, 0, 1]), names=["no", "yes"])
    store = open_store(tmp_path)
    assert store.names == {"found": ("b", "a"), "declared": ("a", "b", "c"), "coded": ("no", "yes")}
    assert store.open_names == ("found",)
    assert [read(tmp_path, name).tolist() for name in store.names] == [[0, 1, 0], *[[1, 0, 1]] * 2]
    with pytest.raises(InvalidArgumentError, match="row 2 is 2, but it has 2 names"):
        add_column(tmp_path, "a", [0, 1, 2], names=["no", "yes"])


def test_the_store_must_exist_and_be_free(tmp_path):
    with pytest.raises(NotFoundError):
        add_column(tmp_path / "typo", "a", [1])
    assert os.listdir(tmp_path) == []
    with Writer(write_store(tmp_path, 1), "a"), pytest.raises(StoreLockedError):
        add_column(tmp_path, "a", [1])


def test_a_column_that_fails_before_its_commit_can_be_added_again(tmp_path, monkeypatch):
    def replace(source, target, real=os.replace):
        if os.fspath(target) == f"{tmp_path}/zarr.json":
            raise OSError("the disk failed")
        real(source, target)

    write_store(tmp_path, 3)
    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", replace)
        with pytest.raises(StorageError, match="the disk failed"):
            add_column(tmp_path, "a", [1, 2, 3])
    assert "a" not in open_store(tmp_path).arrays
    add_column(tmp_path, "a", [4, 5, np.nan], allow_nonfinite=True)
    np.testing.assert_array_equal(read(tmp_path, "a"), [4, 5, np.nan])
