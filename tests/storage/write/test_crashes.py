import errno
import json
import os
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from actfeed import Writer
from actfeed_proto.errors import StorageError
from actfeed_storage.derived.moments import cached_moments
from actfeed_storage.order.selection import Prefix
from actfeed_storage.read.opening import open_store
from actfeed_storage.tools.verify import verify
from actfeed_storage.write.bulk import write_job
from actfeed_storage.write.rows import WriteOptions
from tests.s3 import loopback_env
from tests.storage.write import victim
from tests.storage.write.helpers import (
    SMALL,
    batch,
    commit_often,
    committed_rows,
    facts_at,
    linked_copy,
    litter,
    read,
    shards,
)
from tests.support import rows_for


@pytest.fixture(scope="module")
def run_victim():
    command = [sys.executable, "-m", victim.__name__]
    root = Path(__file__).parents[3]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=root, text=True, **pipes) as process:

        def run(kind, path, number, fatal):
            """The last number that the writer printed after each word."""
            env = {name: os.environ[name] for name in loopback_env(0, root) if name in os.environ}
            print(json.dumps([kind, str(path), number, fatal, env]), file=process.stdin, flush=True)
            said = {}
            while "exit" not in said:
                word, value = process.stdout.readline().split()
                said[word] = int(value)
            return said

        yield run


@pytest.mark.slow
@pytest.mark.parametrize(("place", "calls"), [("tmp_path", 200), ("bucket_url", 900)])
def test_fifty_kills_lose_no_committed_row_and_expose_no_partial_one(
    request, run_victim, place, calls
):
    root = request.getfixturevalue(place)
    random = np.random.default_rng(0)
    fruitful = 0
    for run in range(50):
        if run % 10 == 0:  # Some kills must fall while a store is being made.
            path, runs = f"{root}/{run}.zarr", []
        fatal = int(random.integers(calls if run % 10 else 0.3 * calls))
        said = run_victim("append", path, run, fatal)
        assert said["exit"] == -signal.SIGKILL
        rows = committed_rows(path)
        assert rows in (said.get("done", len(runs)), said.get("begun"))
        fruitful += rows > len(runs)
        runs += [run] * (rows - len(runs))
        if rows:
            store = open_store(path)
            np.testing.assert_array_equal(read(path, "x"), rows_for(range(rows)))
            assert read(path, "id").tolist() == list(range(rows))
            assert read(path, "run").tolist() == runs
            assert store.item_ends(store.items)[-1] == rows
            assert not store.finished
            moments = cached_moments(store, "x", rows, Prefix(rows))
            np.testing.assert_allclose(moments.mean, rows_for(range(rows)).mean(0, np.float64))
    assert fruitful >= 15
    Writer(path, "a").close()
    assert list(verify(open_store(path))) == []
    if place == "tmp_path":
        assert litter(path) == []


@pytest.mark.slow
def test_a_job_in_a_bucket_is_finished_in_spite_of_kills(bucket_url, run_victim):
    random, kills = np.random.default_rng(1), 0
    while run_victim("job", bucket_url, 0, int(random.integers(100, 300 + 20 * kills)))["exit"]:
        kills += 1
        if rows := committed_rows(bucket_url):
            np.testing.assert_array_equal(read(bucket_url, "x"), rows_for(range(rows)))
    assert kills >= 3
    np.testing.assert_array_equal(read(bucket_url, "x"), rows_for(range(300)))
    assert open_store(bucket_url).item_ends(7).tolist() == list(range(0, 301, 50))
    assert list(verify(open_store(bucket_url))) == []


def test_a_job_killed_again_and_again_ends_as_an_unbroken_one(tmp_path, run_victim):
    path, unbroken = tmp_path / "a.zarr", tmp_path / "b.zarr"
    random = np.random.default_rng(1)
    kills = 0
    while run_victim("job", path, 0, int(random.integers(20, 90 + 5 * kills)))["exit"]:
        kills += 1
        if rows := committed_rows(path):
            np.testing.assert_array_equal(read(path, "x"), rows_for(range(rows)))
            if not unbroken.exists():
                shutil.copytree(path, unbroken)
                write_job(unbroken, victim.job(), WriteOptions(**SMALL))
    assert kills >= 3
    assert shards(path) == shards(unbroken)
    assert open_store(path).identity(300) == open_store(unbroken).identity(300)
    assert open_store(path).item_ends(7).tolist() == list(range(0, 301, 50))


@pytest.mark.slow
def test_a_kill_while_commits_move_to_pages_loses_none_of_them(tmp_path, run_victim, last_listed):
    source, facts = last_listed
    versions = set()
    # The first calls publish shards, pages and packs. The later ones remove the packed files.
    for fatal in [*range(0, 44, 3), 70]:
        path = linked_copy(source, tmp_path / str(fatal))
        assert run_victim("commit", path, 0, fatal)["exit"] == -signal.SIGKILL
        versions.add(bool(open_store(path).manifest.pages))
        for _ in range(2):
            store = open_store(path)
            assert all(facts_at(store, rows) == facts[rows] for rows in facts)
            commit_often(path, 1)
        assert litter(path) == []
    assert versions == {False, True}


@pytest.fixture
def small_disk(tmp_path):
    """A folder that fills up, the error that it gives, and a way to make room."""
    mount = ["mount", "-t", "tmpfs", "-o", "size=256k", "tmpfs", tmp_path]
    if shutil.which("mount") and not subprocess.run(mount, capture_output=True).returncode:
        enlarge = ["mount", "-o", "remount,size=16m", tmp_path]
        yield tmp_path, errno.ENOSPC, lambda: subprocess.run(enlarge, check=True)
        subprocess.run(["umount", "--lazy", tmp_path], check=True)
    else:
        pytest.skip("a small file system cannot be mounted here")


def append_until_it_fails(path):
    """The error, and the rows that had been committed."""
    writer, committed = Writer(path, chunk_rows=64, shard_rows=1 << 16), 0

    def fill():
        nonlocal committed
        for start in range(0, 1 << 16, 500):
            writer.append(batch(np.arange(start, start + 500)))
            writer.commit()
            committed = writer.num_rows

    with pytest.raises(StorageError, match="committed rows are safe") as caught:
        fill()
    return caught.value, committed


def check_it_carries_on(path, committed):
    assert open_store(path).rows == committed > 0
    assert litter(path) == []
    with Writer(path, "a") as writer:
        writer.append(batch(np.arange(committed, 9000)))
    np.testing.assert_array_equal(read(path, "x"), rows_for(range(9000)))


def test_a_full_disk_keeps_the_committed_rows(small_disk):
    folder, code, make_room = small_disk
    error, committed = append_until_it_fails(folder / "a.zarr")
    assert error.errno == code
    make_room()
    check_it_carries_on(folder / "a.zarr", committed)


def test_a_write_that_is_cut_short_keeps_the_committed_rows(tmp_path):
    script = (
        "import resource, sys\n"
        f"from {__name__} import append_until_it_fails\n"
        f"resource.setrlimit({resource.RLIMIT_FSIZE}, (100_000, 100_000))\n"
        "error, committed = append_until_it_fails(sys.argv[1])\n"
        "print(error.errno, committed)"
    )
    command = [sys.executable, "-c", script, tmp_path / "a.zarr"]
    code, committed = subprocess.check_output(command, cwd=Path(__file__).parents[3]).split()
    assert int(code) == errno.EFBIG
    check_it_carries_on(tmp_path / "a.zarr", int(committed))
