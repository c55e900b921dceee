"""A quantised store is served exactly like a plain one that holds its expanded values."""

import contextlib

import ml_dtypes
import numpy as np
import pytest
import torch

import actfeed
from actfeed._torch.expanding import Expansion
from actfeed._torch.tensors import to_torch
from actfeed_storage.base.dtypes import as_bytes
from actfeed_storage.read.opening import open_store
from tests.cuda import FakeCuda
from tests.daemons import metric, serve
from tests.following import in_background
from tests.quantized import LAYOUT, activations, assert_same_bits, read, served, write

pytestmark = pytest.mark.filterwarnings("ignore:.*of its variance at 4 bits")
transports = pytest.mark.parametrize("transport", ["shm", "tcp", "grpc"])
LENGTHS = [0, 3, 1, 700, 12, 7, 0, 40, 2, 135] * 2
ROWS = sum(LENGTHS)


@pytest.fixture(scope="module", params=[8, 6, 4])
def twins(request, tmp_path_factory):
    folder, bits = tmp_path_factory.mktemp("twins"), request.param
    exact = {
        "x": activations(ROWS),
        "y": activations(ROWS, seed=1),
        "layers": activations(ROWS, (3, 21), ml_dtypes.bfloat16),
    }
    columns = {"token": np.arange(ROWS) % 97}
    expanded = {name: served(rows, bits) for name, rows in exact.items()}
    return {
        "packed": write(folder / "packed", exact | columns, bits, lengths=LENGTHS),
        "plain": write(folder / "plain", expanded | columns, None, lengths=LENGTHS),
    }


@pytest.fixture(scope="module")
def daemon(twins):
    with serve(twins) as running:
        yield running


@pytest.fixture
def open_both(daemon):
    with contextlib.ExitStack() as stack:

        def opener(**options):
            options = {"server": daemon.address, "batch_size": 100, "arrays": "x", **options}
            return [stack.enter_context(actfeed.Feed(n, **options)) for n in ("packed", "plain")]

        yield opener


def assert_same(found, expected):
    assert len(expected)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


CASES = [
    {},
    {"arrays": {"both": ["x", "y"], "token": "token", "id": "row_id", "layers": "layers"}},
    {"arrays": ["layers[1]", "y"], "where": "token % 7 == 0", "batch_size": 30},
    {"dtype": "float32", "shuffle": False},
]


@transports
def test_every_transport_gives_the_same_bits(open_both, transport):
    for options in CASES:
        packed, plain = open_both(transport=transport, **options)
        assert_same(list(packed), list(plain))
        assert_same(packed.gather([5, 0, 5, ROWS - 1]), plain.gather([5, 0, 5, ROWS - 1]))
        assert_same([packed.gather([])], [plain.gather([])])
        assert packed.stats()["transport"] == transport


@transports
def test_a_device_is_sent_packed_rows_and_expands_them_to_the_same_bits(
    open_both, monkeypatch, transport
):
    cuda, sent = FakeCuda(monkeypatch), set()
    copy = cuda._copy
    monkeypatch.setattr(cuda, "_copy", lambda t, **o: sent.add((t.dtype, t.ndim)) or copy(t, **o))
    for options in CASES:
        packed, plain = open_both(transport=transport, **options)
        expected = list(plain)
        plain.close()
        sent.clear()
        assert_same(list(packed), expected)
        assert options or sent == {(torch.uint8, 2), (torch.float32, 3)}  # Rows, and centres.
        assert_same(packed.gather([9, 2]), open_both(**options)[1].gather([9, 2]))
    assert cuda.faults == []


@pytest.mark.parametrize("device", [None, pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("name", ["x", "layers"])
def test_torch_expands_to_the_kernels_bits(twins, name, device):
    store = open_store(twins["packed"])
    stored = to_torch(store.stored_reader(name).read_rows(0, ROWS)).to(device)
    expansion = Expansion([store.coding(name)], store.array(name).row_shape, stored.device)
    found = expansion(stored).cpu().flatten(1).view(torch.uint8).numpy()
    assert_same_bits(found, as_bytes(read(twins["plain"], name)))


@pytest.mark.cuda
@transports
def test_a_gpu_gives_the_hosts_bits(open_both, transport):
    there, _ = open_both(device="cuda", transport=transport)
    _, here = open_both()
    assert_same([batch.cpu() for batch in there], list(here))


@transports
def test_items_keep_their_rows(open_both, transport):
    packed, plain = open_both(unit="items", batch_size=3, transport=transport)
    assert_same([each.feats for each in packed], [each.feats for each in plain])


def test_moments_are_those_of_the_rows_served(open_both):
    for where in (None, "token > 50"):
        packed, plain = open_both(normalize="standardize", dtype="float32", where=where)
        np.testing.assert_allclose(packed.moments().mean, plain.moments().mean, rtol=1e-6)
        torch.testing.assert_close(list(packed), list(plain))


def test_numpy_gets_the_same_bits(daemon, twins):
    options = {"arrays": "layers", "batch_size": 500, "shuffle": False, "transport": "tcp"}
    with actfeed.NumpyFeed("packed", server=daemon.address, **options) as feed:
        assert_same_bits(np.concatenate(list(feed)), read(twins["plain"], "layers"))


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    x = activations(12_000, (1024,))
    path = write(tmp_path_factory.mktemp("wide") / "s", {"x": x}, 6, chunk_rows=64)
    return path, torch.from_numpy(served(x, 6))


@transports
@pytest.mark.filterwarnings("ignore:this feed's shuffle window takes 9.8 MiB")
@pytest.mark.parametrize("memory", ["8MiB", "64MiB"])
def test_rows_are_read_and_sent_packed_whatever_the_memory(wide, transport, memory):
    path, expected = wide
    options = {"arrays": ["x", "row_id"], "batch_size": 200, "transport": transport, "prefetch": 0}
    with serve({"s": path}, memory) as daemon:
        with actfeed.Feed("s", server=daemon.address, **options) as feed:
            batches = [{key: rows.clone() for key, rows in batch.items()} for batch in feed]
        ids = torch.cat([batch["row_id"] for batch in batches])
        assert sorted(ids.tolist()) == list(range(len(expected)))
        assert_same(torch.cat([batch["x"] for batch in batches]), expected[ids])
        sent = metric(daemon, "actfeed_served_bytes_total") / expected.nbytes
        assert sent == pytest.approx(1 if transport == "shm" else 6.5 / 16, abs=0.02)


def test_a_follower_gets_every_row_under_a_disk_limit(tmp_path):
    x, path = activations(12_000), tmp_path / "s"
    options = {"quantize": 8, "keep": 400_000, **LAYOUT, "shard_rows": 64}
    writer = actfeed.Writer(path, **options)

    def fill():
        with writer:
            for piece in np.split(x, 40):
                writer.append({"x": piece})

    filling = in_background(fill)
    following = {"follow": True, "arrays": ["x", "row_id"], "batch_size": 250}
    with (
        serve({"s": path}) as daemon,
        actfeed.Feed("s", server=daemon.address, **following) as feed,
    ):
        batches = [{key: rows.clone() for key, rows in batch.items()} for batch in feed]
    filling.result()
    manifest = open_store(path).manifest
    ids = torch.cat([batch["row_id"] for batch in batches])
    assert manifest.dropped
    assert sorted(ids.tolist()) == list(range(len(x)))
    expected = torch.from_numpy(served(x, 8, min(4096, manifest.span_rows)))
    assert_same(torch.cat([batch["x"] for batch in batches]), expected[ids])
