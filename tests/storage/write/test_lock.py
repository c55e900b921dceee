import errno
import fcntl
import json
import os
import subprocess
import sys

import numpy as np
import pytest

from actfeed import Writer
from actfeed_proto.errors import StorageError, StoreLockedError
from actfeed_storage.write import lock
from tests.storage.write.helpers import SMALL, batch, litter, read


@pytest.fixture(params=["absent", "local to each host"])
def useless_flock(request, monkeypatch):
    """Makes `flock` act as on a shared file system where it says nothing of other hosts."""

    def flock(file, operation):
        if request.param == "absent":
            raise OSError(errno.ENOLCK, "No locks available")

    hosts = iter(range(1000))
    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr(lock, "machine", lambda: {"host": f"node{next(hosts)}", "boot": ""})
    monkeypatch.setattr(lock, "_BEAT_SECONDS", 0.05)


@pytest.mark.parametrize("mode", ["x", "a", "w"])
def test_a_second_writer_is_refused_and_the_first_carries_on(tmp_path, mode):
    with Writer(tmp_path, **SMALL) as writer:
        writer.append(batch(np.arange(40)))
        with pytest.raises(StoreLockedError, match=f"process {os.getpid()}"):
            Writer(tmp_path, mode)
    assert read(tmp_path, "id").tolist() == list(range(40))
    assert litter(tmp_path) == []


def test_a_live_writer_on_another_host_is_known_by_its_heartbeat(tmp_path, useless_flock):
    with Writer(tmp_path) as writer:
        with pytest.raises(StoreLockedError, match="node0"):
            Writer(tmp_path, "a")
        writer.append(batch(np.arange(3)))
    assert read(tmp_path, "id").tolist() == [0, 1, 2]


@pytest.mark.parametrize("age", [0, 3600, -3600])
def test_a_dead_writer_on_another_host_loses_the_lock(tmp_path, monkeypatch, useless_flock, age):
    monkeypatch.setattr(lock, "_LEASE_SECONDS", 0.2)
    path = tmp_path / lock.LOCK_FILE
    path.write_text(json.dumps({"token": "t", "pid": 1, "flock": True, "host": "gone"}))
    os.utime(path, (0, path.stat().st_mtime - age))
    with Writer(tmp_path, "a") as writer:
        writer.append(batch(np.arange(3)))
    assert read(tmp_path, "id").tolist() == [0, 1, 2]
    assert litter(tmp_path) == []


def test_a_stalled_writer_cannot_harm_the_one_that_took_over(tmp_path, monkeypatch, useless_flock):
    monkeypatch.setattr(lock, "_BEAT_SECONDS", 3600)
    stalled = Writer(tmp_path, **SMALL)
    stalled.append(batch(np.arange(10)))
    stalled.commit()
    os.utime(tmp_path / lock.LOCK_FILE, (0, 0))
    with Writer(tmp_path, "a") as writer:
        writer.append(batch(np.arange(10, 20)))
        writer.commit()
        stalled.append(batch(np.arange(500, 515)))
        with pytest.raises(StoreLockedError, match="no longer holds"):
            stalled.close()
        assert (tmp_path / lock.LOCK_FILE).exists()
    assert read(tmp_path, "id").tolist() == list(range(20))


def test_a_forked_child_neither_writes_nor_keeps_the_lock(tmp_path):
    script = """
import os, signal, sys, actfeed
writer = actfeed.Writer(sys.argv[1])
writer.append([1, 2])
writer.commit()
ready, done = os.pipe()
if os.fork() == 0:
    try:
        writer.append([3])
    except actfeed.Error as error:
        writer.close()
        print(type(error).__name__, flush=True)
    os.write(done, b".")
    sys.exit(sys.stdin.read() or 0)
os.read(ready, 1)
os.kill(os.getpid(), signal.SIGKILL)
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script, tmp_path], text=True, **pipes) as parent:
        parent.wait()
        assert parent.stdout.readline().strip() == StorageError.__name__
        with Writer(tmp_path, "a") as writer:
            writer.append([4])
    assert read(tmp_path, "activations").tolist() == [1, 2, 4]
