import json
import math
import subprocess
import sys

import numpy as np
import pytest
import torch

import actfeed
from actfeed._core.arrays import to_numpy
from actfeed.errors import InvalidArgumentError
from tests.daemons import serve

KINDS = ["float16", "bfloat16", "float8_e4m3fn", "float64"]
ROWS = torch.randn(200, 4, generator=torch.Generator().manual_seed(0)) * 3 + 1
LENGTHS = [3, 7] * 20


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    path, extreme = tmp_path_factory.mktemp("kinds") / "s", ROWS.clone()
    extreme[1:4, 2] = torch.tensor([math.nan, math.inf, 1e5])
    with actfeed.Writer(path, allow_nonfinite=True) as writer:
        arrays = {kind: ROWS.to(getattr(torch, kind)) for kind in KINDS}
        writer.append({**arrays, "extreme": extreme}, lengths=LENGTHS)
    return path


@pytest.fixture(scope="module")
def daemon(store):
    with serve({"acts": store}) as running:
        yield running


@pytest.fixture
def numpy_feed(daemon):
    return lambda **options: actfeed.NumpyFeed(
        "acts", **{"server": daemon.address, "batch_size": 96, **options}
    )


def assert_same(arrays, tensors):
    assert list(arrays) == list(tensors)
    for key, array in arrays.items():
        expected = to_numpy(tensors[key], key)
        assert type(array) is np.ndarray
        assert (array.dtype, array.shape) == (expected.dtype, expected.shape)
        assert array.tobytes() == expected.tobytes()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"dtype": "bfloat16"},
        {"normalize": "standardize"},
        {"normalize": "mean_norm_sqrt_d", "dtype": np.float32},
    ],
    ids=str,
)
def test_it_gives_a_feeds_batches_bit_for_bit(numpy_feed, open_feed, options):
    arrays = {kind: kind for kind in KINDS} | {"stack": ["bfloat16"] * 2, "id": "row_id"}
    options = {"arrays": arrays, "rank": 1, "world_size": 3, **options}
    feed = open_feed(**options)
    with numpy_feed(**options) as plain:
        for mine, theirs in zip(plain, feed, strict=True):
            assert_same(mine, theirs)
        assert_same(plain.gather([5, 0]), feed.gather([5, 0]))
        assert plain.row_ids(3).tolist() == feed.row_ids(3).tolist()
        assert plain.state_dict() == feed.state_dict()


def test_it_exchanges_states_and_factors_with_a_feed(numpy_feed, open_feed):
    scaled = {"arrays": ["float16"], "normalize": "standardize"}
    with numpy_feed(**scaled) as first:
        feed = open_feed(arrays=["float16"], normalize=first.factors)
    list(feed.iter_steps(3))
    with numpy_feed(arrays=["float16"], normalize=feed.factors) as resumed:
        resumed.load_state_dict(json.loads(json.dumps(feed.state_dict())))
        assert_same(next(resumed.iter_steps()), next(feed.iter_steps()))


@pytest.mark.parametrize("dtype", ["float16", "float8_e4m3fn"])
def test_a_value_that_does_not_fit_is_an_error(numpy_feed, dtype):
    with numpy_feed(arrays="extreme", dtype=dtype) as feed:
        assert np.isfinite(feed.gather([0, 1, 2])[:, 2]).tolist() == [True, False, False]
        with pytest.raises(InvalidArgumentError, match="'extreme' holds 100000, which does not"):
            list(feed)


def test_items_come_with_their_lengths(numpy_feed):
    with numpy_feed(arrays="row_id", unit="items", batch_size=40) as feed:
        ((ids, lengths),) = feed
    items = [item.tolist() for item in np.split(ids, lengths.cumsum()[:-1])]
    stored = np.split(np.arange(200), np.cumsum(LENGTHS)[:-1])
    assert items != sorted(items) == [item.tolist() for item in stored]


def test_torchs_arguments_are_refused(numpy_feed):
    with pytest.raises(InvalidArgumentError, match="NumpyFeed has no argument 'device'"):
        numpy_feed(device="cuda")


def test_it_never_imports_torch(store):
    script = """
import sys, actfeed
with actfeed.NumpyFeed(sys.argv[1], arrays="bfloat16", normalize="standardize") as feed:
    (x,) = feed
print(x.dtype, x.shape, "torch" in sys.modules)
"""
    said = subprocess.check_output([sys.executable, "-c", script, store], text=True)
    assert said == "bfloat16 (200, 4) False\n"
