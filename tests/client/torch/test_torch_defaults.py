import contextlib

import pytest
import torch

import actfeed
from actfeed import sparse


@contextlib.contextmanager
def default_dtype():
    torch.set_default_dtype(torch.float16)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.fixture(scope="module")
def grids(tmp_path_factory):
    path = tmp_path_factory.mktemp("grids") / "s"
    coords = torch.ones(2, 2, 2).nonzero()
    with actfeed.Writer(path) as writer:
        writer.append({"x": coords.float(), "coords": coords}, lengths=[8])
    return path


def tensors_of(store, grids, data):
    options = {"arrays": ["x", "row_id"], "batch_size": 8}
    with actfeed.Feed(store, normalize="standardize", **options) as feed:
        yield from vars(feed.factors["x"]).values()
        feed.load_state_dict(feed.state_dict())
        yield from vars(feed.factors["x"]).values()
        yield from (feed.row_ids(0), *feed.gather([3]).values(), *next(iter(feed)).values())
    with actfeed.Feed(store, normalize=feed.factors, dtype="bfloat16", **options) as given:
        yield from (given.factors["x"].scale, next(iter(given))["x"])
    options["arrays"] = ["x", "source_id"]
    with actfeed.Mixture([store] * 2, weights=[1, 3], normalize="standardize", **options) as mixed:
        yield from (*mixed.row_ids(0), *next(iter(mixed)).values(), mixed.factors["x"].shift)
    with actfeed.Feed(grids, unit="items", neighbor_maps=[{}]) as feed:
        voxels = next(iter(feed))
    yield from (voxels.feats, voxels.coords, sparse.neighbor_map(voxels, 5))
    yield actfeed.Pieces(data.numpy(), [4, 3], [[0, 0]], [[0, 0]], [[4, 3]]).as_tensor()
    with torch.inference_mode(False):  # These are operations on the caller's own tensors.
        yield next(iter(actfeed.TensorBuffer(data, 2, [0, 1, 3], seed=0)))
        yield from (voxels.seqlen, *voxels.to_padded(), sparse.subdivide(voxels).coords)
        yield sparse.downsample(voxels, mode="mean").feats
        yield sparse.channel2spatial(sparse.spatial2channel(voxels)).feats


@pytest.mark.parametrize(
    "setting", [lambda: torch.device("meta"), default_dtype, torch.inference_mode, torch.no_grad]
)
def test_torchs_settings_do_not_change_our_tensors(store, grids, setting):
    data = torch.randn(4, 3)
    with setting():
        found = list(tensors_of(store, grids, data))
    for tensor, expected in zip(found, tensors_of(store, grids, data), strict=True):
        torch.testing.assert_close(tensor, expected, rtol=0, atol=0)
        assert not tensor.is_inference()


def test_a_buffers_epoch_can_leave_inference_mode():
    data = torch.ones(4, 1, requires_grad=True)
    batches = iter(actfeed.TensorBuffer(data, 2))
    with torch.inference_mode():
        next(batches)
    next(batches).sum().backward()
    assert data.grad.sum() == 2
