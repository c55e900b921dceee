import dataclasses
import os
import shutil
import threading

import numpy as np
import pytest

from actfeed import Writer
from actfeed_proto.errors import (
    InvalidArgumentError,
    MismatchError,
    StorageError,
    StoreExistsError,
)
from actfeed_storage.derived.moments import cached_moments
from actfeed_storage.order.selection import Prefix
from actfeed_storage.read.opening import open_store
from actfeed_storage.write.bulk import Job, write_job
from actfeed_storage.write.rows import WriteOptions
from tests.storage.write.helpers import (
    ENDS,
    OPTIONS,
    batch,
    broken,
    committed_rows,
    job,
    litter,
    on_ranks,
    read,
    shards,
    snapshot,
)
from tests.support import rows_for, write_store


@pytest.mark.filterwarnings("ignore:.*the store has no rows")
@pytest.mark.parametrize(("size", "rows"), [(1, 0), (1, 1), (1, 203), (2, 64), (3, 900), (5, 40)])
def test_any_team_writes_every_row_and_its_moments(tmp_path, size, rows):
    assert (
        on_ranks(size, lambda t: write_job(tmp_path, job(rows), OPTIONS, team=t)) == [rows] * size
    )
    store = open_store(tmp_path)
    assert (store.rows, store.finished, litter(tmp_path)) == (rows, True, [])
    if rows:
        x = rows_for(range(rows))
        np.testing.assert_array_equal(read(tmp_path, "x"), x)
        moments = cached_moments(store, "x", rows, Prefix(rows))
        np.testing.assert_allclose(moments.variance, x.var(0, np.float64))


def test_one_rank_reads_each_row_once_and_reports_progress(tmp_path):
    log, done = [], []
    write_job(tmp_path, job(log=log), OPTIONS, progress=lambda *both: done.append(both))
    assert log == list(range(203))
    assert done == sorted(done)
    assert (done[0], done[-1]) == ((0, 203), (203, 203))


def test_reading_runs_ahead_of_a_slow_disk_but_only_so_far(tmp_path, monkeypatch):
    ahead, written, leads = threading.Event(), [], []

    def writev(descriptor, buffers, real=os.writev):
        if len(buffers) > 1:  # A chunk and its trailer, rather than metadata.
            assert ahead.wait(60)
            written.append(descriptor)
        return real(descriptor, buffers)

    def pieces(start, stop):
        for row in range(start, stop):
            leads.append(row - len(written))
            if row == 50:
                ahead.set()
            yield {"id": np.array([row])}

    monkeypatch.setattr(os, "writev", writev)
    write_job(tmp_path, Job(500, {}, pieces), WriteOptions(chunk_rows=1, shard_rows=501))
    assert 50 <= max(leads) <= 70
    assert read(tmp_path, "id").tolist() == list(range(500))


def test_a_job_resumes_under_any_world_size_to_the_same_store(tmp_path):
    start = broken(tmp_path / "start", item_ends=ENDS)
    store = open_store(start)
    assert (store.rows, store.items, store.finished) == (64, 4, False)
    results = []
    for size in (1, 2, 3):
        path, log = shutil.copytree(start, tmp_path / str(size)), []
        rest = job(log=log, step=7 * size, item_ends=ENDS)
        on_ranks(size, lambda team: write_job(path, rest, OPTIONS, team=team))  # noqa: B023
        assert sorted(log) == list(range(64, 203))
        store = open_store(path)
        assert store.item_ends(store.items).tolist() == ENDS.tolist()
        assert cached_moments(store, "x", 203, Prefix(203)).mean[0] == pytest.approx(101)
        results.append((shards(path), store.identity(203)))
    assert results[0] == results[1] == results[2]
    np.testing.assert_array_equal(read(path, "x"), rows_for(range(203)))


def test_a_finished_job_is_left_as_it_is(tmp_path):
    write_job(tmp_path, job(key={"hooks": ("a", "b")}), OPTIONS)
    before = snapshot(tmp_path)
    assert write_job(tmp_path, job(fail_at=0, key={"hooks": ("a", "b")}), OPTIONS) == 203
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize(
    ("other", "options", "message"),
    [
        (job(key={"model": "b"}), OPTIONS, "model is 'a' there and 'b' here"),
        (job(204), OPTIONS, "rows is 203 there and 204 here"),
        (job(item_ends=ENDS), OPTIONS, "item_boundaries"),
        (job(), dataclasses.replace(OPTIONS, dtype="bfloat16"), "dtype is None there"),
    ],
)
def test_another_job_is_refused_by_its_difference(tmp_path, other, options, message):
    before = snapshot(broken(tmp_path))
    with pytest.raises(StoreExistsError, match=message):
        write_job(tmp_path, other, options)
    assert snapshot(tmp_path) == before
    assert write_job(tmp_path, other, options, overwrite=True) == open_store(tmp_path).rows


def test_a_store_with_rows_from_a_writer_is_no_jobs(tmp_path):
    write_job(tmp_path / "a", job(), OPTIONS)
    with Writer(tmp_path / "a", "a") as writer:
        writer.append(batch(np.arange(203, 210)))
    for path in (tmp_path / "a", write_store(tmp_path / "b", 10)):
        with pytest.raises(StoreExistsError, match="in another way"):
            write_job(path, job(), OPTIONS)
    assert read(tmp_path / "a", "id").tolist() == list(range(210))


def test_a_writer_does_not_append_inside_an_unfinished_item(tmp_path):
    with pytest.raises(InvalidArgumentError, match="unfinished"):
        Writer(broken(tmp_path, item_ends=np.array([100, 203])), "a")


@pytest.mark.parametrize("fail_at", [0, 45, 202])
def test_a_failure_on_one_rank_raises_on_all(tmp_path, fail_at):
    failing = job(fail_at=fail_at)
    errors = on_ranks(3, lambda team: write_job(tmp_path, failing, OPTIONS, team=team))
    assert sorted(type(e).__name__ for e in errors) == ["KeyError", *["StorageError"] * 2]
    assert all("the source broke" in str(error) for error in errors)
    assert committed_rows(tmp_path) == fail_at // 32 * 32
    assert litter(tmp_path) == []


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("row", [0, 100, 202])
def test_a_bad_value_is_named_and_never_committed(tmp_path, size, row):
    def pieces(start, stop):
        for piece in job().read(start, stop):
            piece["x"][piece["id"] == row] = np.nan
            yield piece

    errors = on_ranks(size, lambda t: write_job(tmp_path, Job(203, {}, pieces), OPTIONS, team=t))
    assert [type(error) for error in errors] == [InvalidArgumentError] * size
    assert all(f"'x', row {row} holds NaN" in str(error) for error in errors)
    assert committed_rows(tmp_path) <= row


@pytest.mark.parametrize("rows", [90, 104, 110])
def test_a_source_with_other_rows_than_it_promised_is_refused(tmp_path, rows):
    promised = Job(91, {}, lambda start, stop: job().read(start, rows))
    with pytest.raises(InvalidArgumentError, match="the source gave rows"):
        write_job(tmp_path, promised, OPTIONS)
    assert not open_store(tmp_path).finished


def test_ranks_must_agree_on_the_job_and_the_folder(tmp_path):
    errors = on_ranks(2, lambda team: write_job(tmp_path, job(9 + team.rank), OPTIONS, team=team))
    assert [type(error) for error in errors] == [MismatchError] * 2
    errors = on_ranks(2, lambda t: write_job(tmp_path / str(t.rank), job(), OPTIONS, team=t))
    assert all(isinstance(e, StorageError) and "all share" in str(e) for e in errors)


def test_a_small_job_gets_shards_that_ranks_can_share(tmp_path):
    options = WriteOptions(chunk_rows=1)
    logs = [[], []]
    on_ranks(2, lambda t: write_job(tmp_path, job(512, log=logs[t.rank]), options, team=t))
    assert open_store(tmp_path).manifest.shard_rows == 128
    assert len(logs[1]) == 256
