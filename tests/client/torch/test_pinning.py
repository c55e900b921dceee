"""The way to a GPU, on real daemons and a stand-in for CUDA. `test_cuda.py` has the real thing."""

import gc
import os
import weakref

import numpy as np
import pytest
import torch

import actfeed
from actfeed._core.steps import source_of
from actfeed._remote import ring
from actfeed._remote.buffers import Buffers
from actfeed._remote.pins import Pins
from actfeed._torch import pinning
from actfeed_proto.bulk import MOST_CONNECTIONS
from tests.cuda import DEVICE, OUT_OF_MEMORY, FakeCuda, is_resident
from tests.daemons import eventually, serve
from tests.support import ids_of, rows_for

transports = pytest.mark.parametrize("transport", ["shm", "tcp", "grpc"])


@pytest.fixture(autouse=True)
def cuda(monkeypatch):
    fake = FakeCuda(monkeypatch)
    yield fake
    assert (fake.faults, fake.live) == ([], {})


def complaints(caplog):
    return [message for message in caplog.messages if "copied on the host" in message]


def regions(transport):
    """How many a stream has without prefetching. A connection may still hold its last parcel."""
    return range(1, 2 + (MOST_CONNECTIONS if transport == "tcp" else 0))


@transports
def test_memory_is_registered_once_and_the_host_copies_nothing(open_feed, cuda, transport):
    feed = open_feed(transport=transport, prefetch=0)
    assert (cuda.registered, cuda.live) == (["buffer"], {})  # The pattern's.
    cuda.direct_copies = 0
    kept = list(feed.iter_steps(30))
    assert ids_of(kept) == [feed.row_ids(step).tolist() for step in range(30)]
    assert set(cuda.registered[1:]) == {"ring" if transport == "shm" else "buffer"}
    assert len(cuda.registered[1:]) == len(cuda.live) in regions(transport)
    assert cuda.host_copies == 0
    assert cuda.direct_copies == 2 * (30 + 2)  # Two arrays, and two partial batches passed over.


@transports
def test_casting_and_normalising_leave_the_host_nothing_to_copy(open_feed, cuda, transport):
    feed = open_feed(transport=transport, dtype="float64", normalize="standardize")
    shift, scale = feed.factors["x"].shift, feed.factors["x"].scale
    for batch in list(feed.iter_steps(25)):
        stored = torch.from_numpy(rows_for(batch["row_id"]))
        torch.testing.assert_close(batch["x"], (stored.double() - shift) * scale)
    assert cuda.host_copies == 0


@pytest.mark.parametrize("reason", ["one slot", "many old rings"])
def test_a_slot_that_could_not_be_lent_is_not_copied(open_feed, cuda, monkeypatch, reason):
    if reason == "one slot":
        monkeypatch.setattr("actfeed._remote.transports.SPARE_SLOTS", 1)
    else:
        monkeypatch.setattr(ring, "_MAX_RETIRED", 0)
    assert len(ids_of(list(open_feed(transport="shm", prefetch=0).iter_steps(25)))) == 25
    assert cuda.host_copies == 0


@transports
@pytest.mark.parametrize("ending", ["seek", "close", "garbage"])
def test_memory_is_unregistered_when_its_stream_ends(daemon, cuda, transport, ending):
    feed = actfeed.Feed(
        "acts", server=daemon.address, batch_size=10, prefetch=0, transport=transport
    )
    next(feed.iter_steps())
    assert cuda.live
    if ending == "garbage":
        del feed
        gc.collect()
        eventually(lambda: not cuda.live)
        return
    if ending == "seek":
        for step in (50, 20):
            feed.seek(step)
            next(feed.iter_steps())
        assert (len(cuda.registered[1:]), len(cuda.live)) == (3, 1)
    feed.close()
    assert not cuda.live


@transports
def test_a_reconnection_registers_afresh(store, open_feed, cuda, transport):
    with serve({"acts": store}) as first, serve({"acts": store}) as second:
        feed = open_feed(server=[first.address, second.address], transport=transport, prefetch=0)
        before = list(feed.iter_steps(3))
        on_first = len(cuda.registered)
        first.close()
        batches = [*before, *feed.iter_steps(3)]
        assert ids_of(batches) == [feed.row_ids(step).tolist() for step in range(6)]
        assert len(cuda.registered) - on_first == len(cuda.live) in regions(transport)
        assert cuda.host_copies == 0
        feed.close()


def test_a_ring_is_unregistered_before_its_pages_are_given_back(open_feed, cuda):
    feed = open_feed(transport="shm", prefetch=0)
    delivery, views = source_of(feed).convert, []
    vars(source_of(feed))["convert"] = keeping = lambda *a: views.append(a) or delivery(*a)
    keeping.copies, keeping.expands = True, delivery.expands
    next(feed.iter_steps())
    (address, (size, _)) = next(iter(cuda.live.items()))
    assert is_resident(address, size)
    feed.close()
    assert not is_resident(address, size)


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*:DeprecationWarning")
def test_a_forked_child_that_drops_pinned_memory_leaves_cuda_alone(cuda):
    pins = Pins(pinning.CudaPinner(DEVICE))
    Buffers(1, pins).take(100)
    if not (child := os.fork()):
        calls, dropped = cuda.calls, weakref.ref(pins)
        del pins
        os._exit(cuda.calls != calls or dropped() is not None)
    assert (os.waitpid(child, 0)[1], len(cuda.live)) == (0, 1)
    pins.close()


@transports
@pytest.mark.parametrize("allowed", [0, 1], ids=["on opening", "later"])
def test_memory_that_cannot_be_registered_is_copied(open_feed, cuda, caplog, transport, allowed):
    cuda.allowed = allowed
    feed = open_feed(transport=transport)
    for step in (0, 5):
        feed.seek(step)
        assert ids_of(feed.iter_steps(4)) == [feed.row_ids(step + i).tolist() for i in range(4)]
    assert ids_of([feed.gather([3, 1])]) == [[3, 1]]  # On the thread that opened the feed.
    (complaint,) = complaints(caplog)
    assert "cuda:1" in complaint
    assert f"bytes: error {OUT_OF_MEMORY}" in complaint


def test_a_gpu_that_reads_stale_pages_gets_copies(open_feed, cuda, caplog):
    cuda.stale = True
    feed = open_feed()
    assert "a test pattern came back changed" in complaints(caplog)[0]
    assert ids_of(feed.iter_steps(20)) == [feed.row_ids(step).tolist() for step in range(20)]
    assert (len(cuda.registered), len(complaints(caplog))) == (1, 1)


def test_memory_that_cannot_be_unregistered_stays_mapped(open_feed, cuda, caplog, monkeypatch):
    monkeypatch.setattr(pinning, "_never_freed", [])
    with open_feed(transport="grpc", prefetch=0) as feed:
        next(feed.iter_steps())
        cuda.unregisters = False
    gc.collect()
    assert len(cuda.live) == 1
    assert cuda.still_mapped()
    assert "cudaHostUnregister" in complaints(caplog)[0]
    cuda.live.clear()


def test_every_store_of_a_mixture_is_pinned_after_one_check(daemon, cuda):
    options = {"server": daemon.address, "arrays": ["x", "row_id"], "transport": "shm"}
    with actfeed.Mixture(["acts", "acts"], weights=[1, 3], batch_size=40, **options) as mixture:
        cuda.host_copies = 0  # The places of each store's rows, which are moved once.
        assert len(ids_of(mixture.iter_steps(5))) == 5
        assert (cuda.registered, cuda.host_copies) == (["buffer", "ring", "ring"], 0)


def test_a_pinned_buffer_is_replaced_only_by_a_larger_one(cuda):
    pins = Pins(pinning.CudaPinner(DEVICE))
    buffers = Buffers(1, pins)
    for size in (100_000, 10, 105_000, 400_000, 100_000):
        assert len(buffers.take(size)) == size
    assert (len(cuda.registered[1:]), len(cuda.live)) == (2, 1)
    held = [buffers.take(1000) for _ in range(3)]
    assert not any(np.shares_memory(held[0], other) for other in held[1:])
    assert len(cuda.live) == 3
    pins.close()
    buffers.take(1000)  # As a thread that outlives its call might.
    assert not cuda.live
