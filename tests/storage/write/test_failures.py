"""A write that fails before it has rows leaves the folder as it found it."""

import numpy as np
import pytest

from actfeed import Writer, add_column
from actfeed_proto.errors import Error, InvalidArgumentError, StoreLockedError
from actfeed_storage.read.opening import open_store
from actfeed_storage.write.bulk import write_job
from actfeed_storage.write.rows import WriteOptions
from tests.storage.write.helpers import (
    ENDS,
    OPTIONS,
    SMALL,
    batch,
    broken,
    by_appends,
    job,
    on_ranks,
    read,
    snapshot,
)

BAD = {**batch(np.arange(9)), "id": np.full(9, np.nan)}


def refused_append(path, mode):
    with pytest.raises(InvalidArgumentError), Writer(path, mode, provenance={"try": 2}) as writer:
        writer.append(BAD)


def dropped(path, mode):
    with pytest.warns(ResourceWarning):
        Writer(path, mode)


def refused_on_ranks(path, mode):
    errors = on_ranks(2, lambda team: by_appends(path, BAD, WriteOptions(), team))
    assert [type(error) for error in errors] == [InvalidArgumentError] * 2


def failed_job(path, mode):
    failing = job(fail_at=0, key={"another": 1})
    overwrite = mode == "w"
    errors = on_ranks(2, lambda t: write_job(path, failing, OPTIONS, overwrite=overwrite, team=t))
    assert all(isinstance(error, KeyError | Error) for error in errors)


def refused_column(path, mode):
    with pytest.raises(Error):
        add_column(path, "new", np.full(203, np.nan))


@pytest.mark.parametrize("mode", ["a", "w"])
@pytest.mark.parametrize(
    "fail", [refused_append, dropped, refused_on_ranks, failed_job, refused_column]
)
def test_a_failure_before_any_row_changes_nothing(tmp_path, fail, mode):
    path = tmp_path / "s.zarr"
    fail(path, mode)
    assert not path.exists()
    write_job(path, job(), OPTIONS)
    before = snapshot(path)
    fail(path, mode)
    assert snapshot(path) == before


@pytest.mark.parametrize("size", [1, 3])
def test_a_job_that_fails_before_its_first_commit_leaves_nothing(tmp_path, size):
    failing = job(fail_at=20, item_ends=ENDS)
    errors = on_ranks(size, lambda team: write_job(tmp_path / "s", failing, OPTIONS, team=team))
    assert all("the source broke" in str(error) for error in errors)
    assert list(tmp_path.iterdir()) == []


def test_a_failed_overwrite_keeps_a_users_files_and_can_be_tried_again(tmp_path):
    write_job(tmp_path, job(), OPTIONS)
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(KeyError):
        write_job(tmp_path, job(fail_at=20), OPTIONS, overwrite=True)
    assert write_job(tmp_path, job(50), OPTIONS) == open_store(tmp_path).rows
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_a_store_is_unfinished_from_a_writers_first_rows(tmp_path):
    write_job(tmp_path, job(), OPTIONS)
    with Writer(tmp_path, "a", **SMALL) as writer:
        writer.append(batch(np.arange(0)))
        writer.commit()
        assert open_store(tmp_path).finished
        writer.append(batch(np.arange(203, 210)))
        assert not open_store(tmp_path).finished
    assert open_store(tmp_path).finished


def test_a_job_that_a_writer_marked_finished_still_gets_its_other_rows(tmp_path):
    Writer(broken(tmp_path), "a").close()
    assert write_job(tmp_path, job(), OPTIONS) == 203
    assert read(tmp_path, "id").tolist() == list(range(203))


def test_tasks_that_each_believe_they_write_alone_are_told_how_to_join(tmp_path):
    def second_task(done, total):
        if not done:
            with pytest.raises(StoreLockedError, match=r"srun or mpirun.*set RANK, WORLD_SIZE"):
                write_job(tmp_path / "s", job(), OPTIONS)
            refused.append(done)

    refused = []
    write_job(tmp_path / "s", job(), OPTIONS, progress=second_task)
    assert refused
    assert read(tmp_path / "s", "id").tolist() == list(range(203))
