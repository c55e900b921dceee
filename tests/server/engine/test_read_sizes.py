"""Reads into the cache stay small enough to be stopped."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from actfeed_server.engine import loader as loading
from actfeed_server.memory.chunks import ChunkCache, Want
from actfeed_storage.format.arrays import ArrayInfo

MIB, WORKERS, CHUNKS = 1 << 20, 16, 1024
INFO = ArrayInfo("x", "uint8", (MIB,), 1)


@pytest.fixture
def plan(monkeypatch):
    """Makes the tasks for 1 GiB, whose reads touch no memory and take no time; and their sizes."""
    monkeypatch.setattr(loading, "time", SimpleNamespace(perf_counter=lambda: 0.0))
    reads = []
    reader = SimpleNamespace(info=INFO, read=lambda chunks, _: reads.append(len(chunks)) or 0)
    limits = loading.ReadLimits(WORKERS, 6 * MIB, MIB, 0)
    loader = loading.Loader(limits, ThreadPoolExecutor(1), lambda *_: None)
    want = Want("x", INFO, CHUNKS, np.arange(CHUNKS))
    with (lock := threading.Lock()):
        (pinned,) = ChunkCache(lock).pin([want], 2 * CHUNKS * MIB, 2 * CHUNKS * MIB)
    return lambda ended: loader.chunk_tasks(reader, want, pinned, ended), reads


def test_quick_reads_grow_only_until_the_workers_have_256_mib_in_flight(plan):
    tasks, reads = plan
    tasks(lambda: False)[0]()
    for task in tasks(lambda: False):
        task()
    assert sum(reads) == CHUNKS
    assert max(reads) * WORKERS == 256


def test_a_task_stops_between_reads_once_its_lease_has_ended(plan):
    tasks, reads = plan
    tasks(lambda: bool(reads))[0]()
    assert reads == [1]
