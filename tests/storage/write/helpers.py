"""Ways to look at a written store, and ranks that are threads of one process."""

import json
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from actfeed import Writer
from actfeed_proto.errors import NotFoundError
from actfeed_storage.derived.moments import cached_moments
from actfeed_storage.order.selection import Prefix
from actfeed_storage.read.opening import open_store
from actfeed_storage.write.appender import Appender
from actfeed_storage.write.bulk import Job, write_job
from actfeed_storage.write.rows import WriteOptions
from tests.support import rows_for

SMALL = {"chunk_rows": 8, "shard_rows": 32}
OPTIONS = WriteOptions(**SMALL)
ENDS = np.array([0, 5, 64, 64, 200, 203])


def read(path, name):
    store = open_store(path)
    return store.reader(name).read_rows(0, store.rows)


def committed_rows(path):
    try:
        return open_store(path).rows
    except NotFoundError:
        return 0


def batch(ids):
    return {"x": rows_for(ids), "id": ids}


def job(rows=203, *, fail_at=None, log=None, step=13, **fields):
    def pieces(start, stop):
        for first in range(start, stop, step):
            ids = np.arange(first, min(stop, first + step))
            if fail_at in ids:
                raise KeyError("the source broke")
            if log is not None:
                log.extend(ids.tolist())
            yield batch(ids)

    return Job(rows, fields.pop("key", {"model": "a"}), pieces, **fields)


def broken(path, **fields):
    with pytest.raises(KeyError):
        write_job(path, job(fail_at=70, **fields), OPTIONS)
    return path


def by_appends(path, arrays, options, team, lengths=None):
    appender = Appender(path, "a", options, team)
    try:
        appender.append(lambda: (arrays if team.rank == team.size - 1 else {}, lengths))
        appender.close()
    finally:
        appender.leave()


def with_listed_commits(path, count, *, items=True, shard_rows=256):
    """A version 1 store that lists a commit for each row, of which only the last was made."""
    with Writer(path, chunk_rows=8, shard_rows=shard_rows) as writer:
        writer.append(batch(np.arange(count)), lengths=[1] * count if items else None)
    document = json.loads((path / "zarr.json").read_text())
    earlier = [[rows, rows * items, f"{rows:032x}"] for rows in range(1, count)]
    document["attributes"]["actfeed"]["commits"][:0] = earlier
    (path / "zarr.json").write_text(json.dumps(document))
    return path


def commit_often(path, commits):
    """Commits of an item of 0 to 2 rows. Returns what the store said of each length at the time."""
    store = open_store(path)
    facts = {store.rows: facts_at(store, store.rows)}
    # Syncing would take most of the time, and no test cuts the power.
    with mock.patch("os.fsync"), Writer(path, "a") as writer:
        for count in np.arange(1, commits + 1) % 3:
            writer.append(batch(writer.num_rows + np.arange(count)), lengths=[count])
            writer.commit()
            facts.setdefault(writer.num_rows, facts_at(open_store(path), writer.num_rows))
    return facts


def facts_at(store, rows):
    """What a feed that is pinned to `rows` rows depends on."""
    moments = cached_moments(store, "x", rows, Prefix(rows))
    return store.identity(rows), store.items_at(rows), moments.variance.tobytes()


def linked_copy(source, target):
    """Quick, and as good as a copy, since a writer changes no file in place."""
    return shutil.copytree(source, target, copy_function=os.link)


def snapshot(path, pattern="*"):
    files = (file for file in Path(path).rglob(pattern) if file.is_file())
    return {str(file.relative_to(path)): file.read_bytes() for file in files}


def shards(path):
    return {name: data for name, data in snapshot(path).items() if "/c/" in name}


def litter(path):
    return sorted(file.name for file in Path(path).rglob(".*"))


class ThreadRank:
    def __init__(self, rank, slots, barrier):
        self.rank, self.size = rank, len(slots)
        self._slots, self._barrier = slots, barrier

    def share(self, value):
        self._slots[self.rank] = value
        self._barrier.wait()
        values = list(self._slots)
        self._barrier.wait()
        return values


def on_ranks(size, work):
    """What `work(team)` returned or raised on each rank. A hang becomes a BrokenBarrierError."""
    slots, barrier = [None] * size, threading.Barrier(size, timeout=60)
    with ThreadPoolExecutor(size) as pool:
        futures = [pool.submit(work, ThreadRank(rank, slots, barrier)) for rank in range(size)]
    return [future.exception() or future.result() for future in futures]
