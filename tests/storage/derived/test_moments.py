import os
import pickle
import shutil
import tracemalloc
import warnings
from fractions import Fraction

import numpy as np
import pytest
import zarr

from actfeed import Writer
from actfeed_proto.errors import CorruptDataError, InvalidArgumentError
from actfeed_storage.base.dtypes import DTYPES
from actfeed_storage.derived import kept
from actfeed_storage.derived.moments import (
    Accumulator,
    cached_moments,
    compute_moments,
    moments_bytes,
)
from actfeed_storage.format.arrays import ArrayInfo
from actfeed_storage.order.selection import Prefix, from_sorted_ids
from actfeed_storage.read.opening import open_store
from tests.support import rows_for, write_store

ODD = from_sorted_ids(np.arange(1, 1000, 2))


@pytest.fixture(autouse=True)
def user_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "actfeed" / "moments"


@pytest.fixture
def path(tmp_path):
    return write_store(tmp_path / "s.zarr", shard_rows=256)


def accumulated(rows):
    accumulator = Accumulator(ArrayInfo("x", rows.dtype.name, rows.shape[1:], 1))
    accumulator.add(rows)
    return accumulator


def assert_moments_of(moments, rows):
    rows = rows.astype(np.float64)
    squares = (rows**2).sum(axis=-1) if rows.ndim > 1 else rows**2
    assert moments.rows == len(rows)
    for found, expected in [
        (moments.mean, rows.mean(axis=0)),
        (moments.variance, rows.var(axis=0)),
        (moments.mean_norm, np.sqrt(squares).mean(axis=0)),
        (moments.mean_squared_norm, squares.mean(axis=0)),
    ]:
        assert (found.shape, found.dtype) == (expected.shape, np.float64)
        np.testing.assert_allclose(found, expected, rtol=1e-11, atol=1e-14)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(), (200,), (3, 5)])
def test_moments_match_float64_for_every_type_and_shape(dtype, shape):
    values = np.random.default_rng(0).uniform(0 if "u" in dtype else -20, 90, (2100, *shape))
    rows = values.astype(DTYPES[dtype])
    assert_moments_of(accumulated(rows).result(), rows)


def test_every_finite_float16_is_widened_exactly():
    values = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    row = values[np.isfinite(values)]
    assert np.array_equal(accumulated(row[None]).result().mean, row.astype(np.float64))


@pytest.mark.parametrize(
    ("dtype", "mean", "step"),
    [("float16", 60000, 32), ("bfloat16", 2**40, 2**33), ("float32", 1e7, 1), ("float64", 1e9, 1)],
)
def test_a_large_mean_does_not_swamp_a_small_variance(dtype, mean, step):
    rare = np.random.default_rng(0).random((3001, 1)) < 0.01
    share = Fraction(int(rare.sum()), len(rare))
    variance = accumulated((mean + float(step) * rare).astype(DTYPES[dtype])).result().variance
    assert variance[0] == pytest.approx(float(share * (1 - share) * step**2), rel=1e-8)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("row", [0, 7])
def test_an_infinity_spoils_only_its_own_dimension(dtype, row):
    rows = np.ones((10, 2), dtype)
    rows[row, 0] = np.inf
    moments = accumulated(rows).result()
    assert not np.isfinite([moments.mean[0], moments.variance[0], moments.mean_norm]).any()
    assert (moments.mean[1], moments.variance[1]) == (1, 0)


def test_pickled_parts_merge_into_the_whole():
    rows = rows_for(range(3000))
    whole = accumulated(rows[:0])
    for part in np.split(rows, [1, 1, 1700]):
        whole.merge(pickle.loads(pickle.dumps(accumulated(part))))
    assert_moments_of(whole.result(), rows)


def test_rows_of_another_shape_are_refused():
    with pytest.raises(InvalidArgumentError, match=r"float32 \[16\], not float32 \[8\]"):
        accumulated(rows_for([1])).add(rows_for([1, 2], 8))


@pytest.mark.parametrize(
    "ids", [np.arange(700), np.arange(1, 1000, 2), np.repeat([0, 17, 999], [1, 70_000, 3])]
)
def test_a_selection_counts_its_repeats(path, ids):
    moments = compute_moments(open_store(path), "x", 1000, from_sorted_ids(ids))
    assert_moments_of(moments, rows_for(ids))
    assert not moments.sampled


def test_only_the_selected_chunks_are_read(path):
    shutil.rmtree(path / "x/c/1")
    ids = np.array([3, 255, 512, 900])
    assert_moments_of(
        compute_moments(open_store(path), "x", 1000, from_sorted_ids(ids)), rows_for(ids)
    )
    with pytest.raises(CorruptDataError):
        compute_moments(open_store(path), "x", 1000, ODD)


def test_memory_stays_within_the_stated_bound(tmp_path):
    store = open_store(write_store(tmp_path / "s.zarr", 150_000, 64, chunk_rows=256))
    tracemalloc.start()
    moments = compute_moments(store, "x", store.rows, from_sorted_ids(np.arange(5, store.rows)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert moments.mean[0] == pytest.approx((5 + store.rows - 1) / 2, rel=1e-12)
    assert peak < moments_bytes(store, "x") < store.rows * 64 * 4


@pytest.mark.parametrize(
    ("selection", "sample", "message"),
    [(Prefix(0), None, "no rows"), (Prefix(1001), None, "row 1,000"), (ODD, 0, "1 or more")],
)
def test_impossible_requests_are_refused(path, selection, sample, message):
    with pytest.raises(InvalidArgumentError, match=message):
        compute_moments(open_store(path), "x", 1000, selection, sample)


def test_a_sample_depends_on_its_seed_and_not_on_the_cache(path, tmp_path):
    store, copy = open_store(path), open_store(shutil.copytree(path, tmp_path / "copy.zarr"))
    exact = compute_moments(store, "x", 1000, ODD)
    first, again, other = (
        compute_moments(source, "x", 1000, ODD, 100, seed)
        for source, seed in [(store, 0), (copy, 0), (store, 1)]
    )
    assert (first.rows, first.sampled) == (100, True)
    assert first.mean[0] == again.mean[0] != other.mean[0]
    assert first.mean[0] == pytest.approx(exact.mean[0], abs=2)
    assert cached_moments(store, "x", 1000, ODD, 100).sampled
    assert not compute_moments(store, "x", 1000, ODD, 500).sampled


def test_a_cancelled_scan_caches_nothing(path):
    def cancel(done, total):
        raise TimeoutError(f"{done} of {total}")

    with pytest.raises(TimeoutError, match="500 of 500"):
        compute_moments(open_store(path), "x", 1000, ODD, progress=cancel)
    assert cached_moments(open_store(path), "x", 1000, ODD) is None


def test_cached_moments_outlive_an_append_and_need_no_rows(path, user_cache):
    compute_moments(open_store(path), "x", 1000, ODD)
    write_store(path, 10, mode="a", shard_rows=256)
    with warnings.catch_warnings(action="error"):
        assert "x" in dict(zarr.open_group(path, mode="r").members(max_depth=None))
    shutil.rmtree(path / "x/c")
    found = compute_moments(open_store(path), "x", 1010, ODD)
    assert_moments_of(found, rows_for(range(1, 1000, 2)))
    assert not user_cache.exists()


def test_a_read_only_store_is_cached_for_the_user_until_it_is_overwritten(path, user_cache):
    before = sorted(path.rglob("*"))
    path.chmod(0o555)
    compute_moments(open_store(path), "x", 1000, ODD)
    path.chmod(0o755)
    assert (sorted(path.rglob("*")), len(os.listdir(user_cache))) == (before, 1)
    assert cached_moments(open_store(path), "x", 1000, ODD).rows == 500
    write_store(path, mode="w")
    assert cached_moments(open_store(path), "x", 1000, ODD) is None


def test_moments_are_still_given_with_nowhere_to_cache_them(path, tmp_path):
    (tmp_path / "cache").touch()
    (path / "x/moments").touch()
    assert compute_moments(open_store(path), "x", 1000, ODD).rows == 500


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-8], lambda b: b[:-1] + b"\x01"])
def test_a_damaged_cache_file_is_computed_again(path, damage):
    store = open_store(path)
    compute_moments(store, "x", 1000, ODD)
    (file,) = (path / "x/moments").iterdir()
    file.write_bytes(damage(file.read_bytes()))
    assert cached_moments(store, "x", 1000, ODD) is None
    assert_moments_of(compute_moments(store, "x", 1000, ODD), rows_for(range(1, 1000, 2)))
    assert cached_moments(store, "x", 1000, ODD) is not None


def test_the_cache_keeps_a_bounded_number_of_files(path, monkeypatch):
    monkeypatch.setattr(kept, "MOST_FILES", 2)
    for count in range(1, 5):
        compute_moments(open_store(path), "x", 1000, Prefix(count))
    assert len(os.listdir(path / "x/moments")) == 2


def test_the_committed_moments_survive_later_commits_and_those_that_never_happen(path):
    before = (path / "zarr.json").read_bytes()
    with Writer(path, "a") as writer:
        writer.append({"x": -rows_for(range(10)), "token": np.zeros(10, np.int32)})
    (path / "zarr.json").write_bytes(before)  # As after a crash just before the commit point.
    for _ in range(3):
        write_store(path, 10, mode="a", shard_rows=256)
    for rows in (1000, 1010):
        found = cached_moments(open_store(path), "x", rows, Prefix(rows))
        assert_moments_of(found, rows_for(range(rows)))
