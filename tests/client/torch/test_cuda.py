"""The way to a GPU, on a real one."""

import pytest
import torch

import actfeed
from actfeed._remote.buffers import pinnable
from actfeed._torch.device import Mover, checked_device
from actfeed._torch.pinning import CudaPinner
from tests.daemons import serve
from tests.support import ids_of, write_store

pytestmark = pytest.mark.cuda
transports = pytest.mark.parametrize("transport", ["shm", "tcp", "grpc"])


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Batches of 4 MiB, whose copies last long enough for a slot to be reused too early."""
    path = write_store(tmp_path_factory.mktemp("wide") / "acts.zarr", rows=8192, width=1024)
    with serve({"acts": path}, memory="1GiB") as daemon:
        yield {"server": daemon.address, "batch_size": 1024}


@pytest.fixture
def was_pinned(monkeypatch):
    """For each tensor that is sent to the GPU, whether it could be read where it lay."""
    seen, moved = [], Mover.moved

    def recorded(mover, tensor):
        seen.append(tensor.is_pinned())
        return moved(mover, tensor)

    monkeypatch.setattr(Mover, "moved", recorded)
    return seen


def on_host(batches):
    return [{key: value.cpu() for key, value in batch.items()} for batch in batches]


def expected_ids(feed, steps):
    return [feed.row_ids(step).tolist() for step in steps]


@transports
def test_batches_reach_the_gpu_whole_with_no_copy_on_the_host(
    open_feed, wide, was_pinned, transport
):
    feed = open_feed(device="cuda", transport=transport, **wide)
    for start in (0, 100):
        feed.seek(start)
        kept = list(feed.iter_steps(64))
        assert all(batch["x"].is_cuda for batch in kept)
        assert ids_of(on_host(kept)) == expected_ids(feed, range(start, start + 64))
    assert set(was_pinned) == {True}


@transports
def test_the_gpu_casts_and_normalises_as_the_host_does(open_feed, wide, transport):
    options = {"transport": transport, "dtype": "bfloat16", "normalize": "standardize", **wide}
    there, here = open_feed(device="cuda", **options), open_feed(**options)
    torch.testing.assert_close(on_host(there.iter_steps(16)), list(here.iter_steps(16)))


def test_a_dropped_batch_lasts_until_a_busy_trainer_has_read_it(open_feed, wide):
    feed, read = open_feed(device="cuda", **wide), []
    for batch in feed.iter_steps(32):
        torch.cuda._sleep(10_000_000)
        read.append({key: value.clone() for key, value in batch.items()})
    assert ids_of(on_host(read)) == expected_ids(feed, range(32))


def test_memory_is_pinned_until_it_is_unpinned():
    memory = pinnable(1 << 20)
    unpin = CudaPinner(checked_device("cuda"))(memory)
    assert torch.from_numpy(memory[100:]).is_pinned()
    unpin()
    assert not torch.from_numpy(memory[100:]).is_pinned()


def test_a_refusal_to_register_leaves_no_error_for_the_next_kernel(caplog):
    memory, pinner = pinnable(1 << 20), CudaPinner(checked_device("cuda"))
    unpin = pinner(memory)
    assert pinner(memory) is None  # CUDA refuses to register it twice.
    assert torch.ones(8, device="cuda").sum().item() == 8
    unpin()
    assert "cudaHostRegister" in caplog.text


@transports
def test_batches_are_the_same_when_nothing_is_registered(
    open_feed, wide, was_pinned, monkeypatch, transport
):
    monkeypatch.setattr(CudaPinner, "__call__", lambda *_: None)
    feed = open_feed(device="cuda", transport=transport, **wide)
    was_pinned.clear()
    assert ids_of(on_host(feed.iter_steps(32))) == expected_ids(feed, range(32))
    assert set(was_pinned) == {False}


def test_a_mixture_is_joined_on_the_gpu(wide):
    options = {"weights": [1, 3], "arrays": ["x", "row_id"], **wide}
    with actfeed.Mixture(["acts", "acts"], device="cuda", **options) as mixture:
        served = ids_of(on_host(list(mixture.iter_steps(16))))
        assert served == [mixture.row_ids(step)[1].tolist() for step in range(16)]


def test_a_thread_local_capture_survives_a_feed_at_work(open_feed, wide):
    feed = open_feed(device="cuda", prefetch=16, **wide)
    steps = feed.iter_steps()
    static, graph = next(steps)["x"].clone(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        doubled = 2 * static
    x = next(steps)["x"]
    static.copy_(x)
    graph.replay()
    assert torch.equal(doubled, 2 * x)
