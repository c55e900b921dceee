import os
import shutil
import signal
import socket
import threading
import warnings

import numpy as np
import pytest
import zarr

import actfeed
from actfeed.errors import MismatchError, UnavailableError
from actfeed_storage.read.opening import open_store
from actfeed_storage.write.column import add_arrays
from actfeed_storage.write.job import Job
from actfeed_storage.write.rows import WriteOptions
from benchmarks import chaos
from tests.daemons import DaemonProcess, eventually, metric, serve
from tests.s3 import S3Server
from tests.support import ids_of, rows_for, write_store

SUBSET = np.arange(1000) % 7 > 0


@pytest.fixture
def nobody():
    """An address that is ours, and that nothing listens on."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{held.getsockname()[1]}"


@pytest.mark.slow
def test_four_ranks_lose_nothing_while_two_replicas_are_killed_and_stopped(tmp_path):
    outcome = chaos.run_chaos(tmp_path, faults=6, seed=0)
    assert set(outcome.faults) == set(chaos.FAULTS)
    assert outcome.recoveries > 0
    assert outcome.identical


def test_a_daemon_that_is_not_there_is_an_error_that_names_each_address(nobody, tmp_path):
    with pytest.raises(ConnectionError, match=f"{nobody}.*unix:.*actfeed serve"):
        actfeed.Feed("acts", server=[nobody, f"unix:{tmp_path}/none"], timeout=0.3)


def test_a_feed_with_a_timeout_waits_for_a_daemon_that_starts_late(store, tmp_path, open_feed):
    address, started = f"unix:{tmp_path}/s", []
    timer = threading.Timer(0.5, lambda: started.append(serve({"acts": store}, listen=address)))
    timer.start()
    try:
        assert ids_of(open_feed(server=address, timeout=60)) == ids_of(open_feed())
    finally:
        timer.join()
        started[0].close()


def test_kept_batches_outlive_the_daemon_and_the_feed_resumes_when_it_returns(store, open_feed):
    expected = ids_of(open_feed(subset=SUBSET).iter_steps(400))
    with DaemonProcess(store) as daemon:
        feed = open_feed(server=daemon.address, subset=SUBSET, timeout=1)
        batches = list(feed.iter_steps(3))
        daemon.kill()
        with pytest.raises(UnavailableError, match=daemon.address):
            batches.extend(feed.iter_steps(until=400))
        daemon.start()
        assert ids_of([*batches, *feed.iter_steps(until=400)]) == expected


def test_a_hung_daemon_is_an_error_and_not_a_hang(store, open_feed):
    with DaemonProcess(store) as daemon:
        feed = open_feed(server=daemon.address, timeout=1, prefetch=0)
        next(iter(feed))
        os.kill(daemon.process.pid, signal.SIGSTOP)
        with pytest.raises(UnavailableError, match=r"no (answer|progress)"):
            next(iter(feed))


def test_a_replica_with_other_data_is_refused_and_a_copy_is_used(store, tmp_path, open_feed):
    other, copy = write_store(tmp_path / "other"), shutil.copytree(store, tmp_path / "copy")
    with serve({"acts": store}) as a, serve({"acts": other}) as b, serve({"acts": copy}) as c:
        feed = open_feed(
            server=[a.address, b.address, c.address], subset=SUBSET, prefetch=0, timeout=2
        )
        batches = list(feed.iter_steps(2))
        a.close()
        batches += feed.iter_steps(2)
        assert ids_of(batches) == ids_of(open_feed(subset=SUBSET).iter_steps(4))
        assert metric(b, "actfeed_served_rows_total") == 0
        c.close()
        with pytest.raises(MismatchError, match=f"{b.address}.*other data"):
            next(iter(feed))


@pytest.mark.parametrize("bits", [8, None])
def test_gather_refuses_a_replica_that_was_given_another_array(tmp_path, open_feed, bits):
    """Its rows would be wrong, and quantised ones would be expanded about the first's centre."""
    first = write_store(tmp_path / "first", 50)
    other = shutil.copytree(first, tmp_path / "other")
    for shift, path in enumerate((first, other)):
        job = Job(50, {}, lambda a, b, shift=shift: iter([{"y": rows_for(range(a, b)) + shift}]))
        add_arrays(path, open_store(path).manifest, job, WriteOptions(quantize=bits))
    copy = shutil.copytree(first, tmp_path / "copy")
    with serve({"acts": first}) as a, serve({"acts": other}) as b, serve({"acts": copy}) as c:
        replicas = [a.address, b.address, c.address]
        feed = open_feed(server=replicas, arrays="y", batch_size=10, prefetch=0, timeout=0.3)
        expected = feed.gather([7]).tolist()
        a.close()
        assert feed.gather([7]).tolist() == expected
        c.close()
        with pytest.raises(MismatchError, match="an array that was added later"):
            feed.gather([7])


def test_a_refusing_replica_does_not_end_the_wait_for_a_good_one(store, tmp_path, open_feed):
    address, restarted = f"unix:{tmp_path}/s", []
    timer = threading.Timer(0.5, lambda: restarted.append(serve({"acts": store}, listen=address)))
    with serve({"acts": store}, listen=address) as good, serve({}) as empty:
        feed = open_feed(server=[address, empty.address], prefetch=0, timeout=60)
        batches = list(feed.iter_steps(2))
        good.close()
        timer.start()
        batches += feed
    timer.join()
    restarted[0].close()
    assert ids_of(batches) == ids_of(open_feed())


def test_damage_on_every_replica_is_an_error_however_long_they_read(
    tmp_path, open_feed, monkeypatch
):
    monkeypatch.setattr("actfeed_server.rpc.call.HEARTBEAT_SECONDS", 0.001)
    path = write_store(tmp_path / "s", 60_000)
    (path / "x/c/14/0").unlink()
    with serve({"s": path}, "1MiB") as a, serve({"s": path}, "1MiB") as b:
        feed = open_feed("s", server=[a.address, b.address])
        with warnings.catch_warnings(action="ignore"), pytest.raises(OSError, match="x/c/14/0"):
            next(iter(feed))


def test_other_programs_stores_that_share_their_widest_array_are_told_apart(tmp_path, open_feed):
    for name, labels in (("a", np.arange(500) % 2), ("b", 1 - np.arange(500) % 2)):
        group = zarr.create_group(tmp_path / name)
        group.create_array("x", data=rows_for(range(500)), chunks=(50, 16))
        group.create_array("label", data=labels, chunks=(50,))
    stores = {name: tmp_path / name for name in "ab"}
    with serve(stores) as first, serve({"a": stores["b"]}) as second:
        for name in "ab":
            (batch,) = open_feed(
                name, server=first.address, arrays="label", where="label == 1", batch_size=500
            )
            assert batch.tolist() == [1] * 250
        feed = open_feed("a", server=[first.address, second.address], arrays="label", timeout=1)
        first.close()
        with pytest.raises(MismatchError, match="an array differs"):
            next(iter(feed))


def test_neighbouring_ranks_share_a_replica(store, open_feed):
    with serve({"acts": store}) as a, serve({"acts": store}) as b:
        for rank, on_first in enumerate([1, 2, 2, 2]):
            next(iter(open_feed(server=[a.address, b.address], rank=rank, world_size=4)))
            counts = [metric(daemon, "actfeed_open_streams") for daemon in (a, b)]
            assert counts == [on_first, rank + 1 - on_first]


def test_a_daemon_that_cannot_share_memory_uses_its_bulk_port(store, open_feed, monkeypatch):
    monkeypatch.setattr("actfeed._remote.transports._BRIEF_DIAL_SECONDS", 60)
    with serve({"acts": store}) as daemon:
        daemon.rings._listener.shutdown(socket.SHUT_RDWR)  # As if on another host.
        feed = open_feed(server=daemon.address)
        assert ids_of(feed) == ids_of(open_feed())
        assert feed.stats()["transport"] == "tcp"
        with pytest.raises(ValueError, match="cannot share memory"):
            next(iter(open_feed(server=daemon.address, transport="shm")))


@pytest.mark.slow
def test_a_stream_outlasts_a_restart_of_the_object_store(tmp_path, open_feed, monkeypatch):
    path = write_store(tmp_path / "s", 8192, 256, shard_rows=1024)
    with S3Server(tmp_path / "s3") as s3:
        for name, value in s3.env.items():
            monkeypatch.setenv(name, value)
        with serve({"s": s3.upload(path, "s.zarr")}, "4MiB") as daemon:
            options = {"shuffle": actfeed.Window(rows=1024), "batch_size": 64}
            feed = open_feed("s", server=daemon.address, **options)
            batches = list(feed.iter_steps(10))
            s3.kill()
            assert metric(daemon, "actfeed_read_bytes_total") < 8192 * 1024 / 2
            restart = threading.Timer(1, s3.start)
            restart.start()
            batches += feed
            restart.join()
            feed.close()
            eventually(lambda: not metric(daemon, "actfeed_open_streams"))
    assert ids_of(batches) == ids_of(open_feed(path, server=None, **options))
