import copy
import gc
import pickle
import weakref
from functools import partial

import pytest
import torch

from actfeed import sparse
from actfeed.sparse import SparseTensor, VarLenTensor
from actfeed_proto.errors import InvalidArgumentError
from tests.client.sparse.dense import voxels

TOP = 2**31 - 1


def test_items_and_shapes_follow_from_the_coordinates():
    x = voxels([[0, 4, 0, 1], [0, 1, 2, 3], [2, 4, 0, 1]])
    assert isinstance(x, VarLenTensor)
    assert x.layout == [slice(0, 2), slice(2, 2), slice(2, 3)]
    assert (x.batch_size, x.shape, x.spatial_shape, x.scale) == (3, (3, 3), (5, 3, 4), (1, 1, 1))
    assert x.coords.dtype == torch.int32


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.uint16, torch.uint32])
def test_other_integer_coordinates_are_converted(dtype):
    coords = voxels(torch.tensor([[0, 255, 0, 1]], dtype=dtype)).coords
    assert (coords.dtype, coords.tolist()) == (torch.int32, [[0, 255, 0, 1]])


def test_a_layout_adds_trailing_empty_items(x):
    assert x.batch_size == 5
    assert SparseTensor(x.feats, x.coords).batch_size == 4


@pytest.mark.parametrize(
    ("coords", "message"),
    [
        ([[0, 0, 0, 0]], "same number of rows"),
        ([[0, 0, 0], [0, 0, 1]], r"\[rows, 4\].*\[2, 3\]"),
        ([0, 1], r"\[rows, 4\]"),
        ([[0.0, 0, 0, 0], [0, 0, 0, 1]], "float32"),
        ([[0, 0, 0, 0], [0, 0, -1, 0]], r"coords\[1\].*negative"),
        ([[-1, 0, 0, 0], [0, 0, 0, 0]], r"coords\[0\].*negative"),
        ([[0, 0, 0, 0], [0, 2**32 + 1, 0, 0]], r"coords\[1\].*4294967297"),
        ([[0, 1, 2, 3], [0, 1, 2, 3]], r"rows 0 and 1.*duplicate.*\[0, 1, 2, 3\]"),
        ([[0, TOP, TOP, TOP], [0, TOP, TOP, TOP]], "duplicate"),
        ([[1, 0, 0, 0], [0, 0, 0, 0]], "interleaved"),
    ],
)
def test_bad_coordinates_are_refused(coords, message):
    with pytest.raises(InvalidArgumentError, match=message):
        SparseTensor(torch.zeros(2, 3), torch.tensor(coords))


def test_a_distant_duplicate_and_an_interleaved_item_are_found():
    with pytest.raises(InvalidArgumentError, match="rows 0 and 2"):
        voxels([[0, 5, 5, 5], [0, 1, 1, 1], [0, 5, 5, 5]])
    with pytest.raises(InvalidArgumentError, match=r"interleaved.*row 2"):
        voxels([[0, 0, 0, 0], [1, 0, 0, 0], [0, 0, 0, 1]])


def test_a_layout_must_agree_with_the_coordinates():
    coords = torch.tensor([[0, 0, 0, 0], [1, 0, 0, 0]])
    with pytest.raises(InvalidArgumentError, match="puts row 1 in item 0"):
        SparseTensor(torch.zeros(2, 1), coords, [slice(0, 2), slice(2, 2)])


def test_replace_shares_the_coordinates_and_their_cache(x):
    y = x.replace(torch.arange(len(x.feats), device=x.device))
    y.register_spatial_cache("order", "value")
    assert y.coords is x.coords
    assert (x.shape, y.shape) == ((5, 3), (5,))
    assert x.get_spatial_cache("order") == "value"
    assert x.to(torch.float16).get_spatial_cache("order") == "value"
    assert sparse.downsample(x, mode="max").get_spatial_cache("order") is None
    assert sparse.subdivide(x).get_spatial_cache("order") is None
    with pytest.raises(InvalidArgumentError, match="feats has 2 rows"):
        x.replace(x.feats[:2])
    with pytest.raises(InvalidArgumentError, match="feats is on meta"):
        x.replace(x.feats.to("meta"))


def test_the_caller_may_reuse_the_coordinates_that_it_passed():
    coords = torch.tensor([[0, 1, 2, 3]], dtype=torch.int32)
    x = voxels(coords)
    coords.zero_()
    assert x.coords.tolist() == [[0, 1, 2, 3]]


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize(
    "use",
    [
        sparse.neighbor_map,
        sparse.subdivide,
        sparse.spatial2channel,
        partial(sparse.downsample, mode="max"),
        lambda x: x.spatial_shape,
        lambda x: x.to("meta"),
        copy.deepcopy,
    ],
)
def test_coordinates_changed_in_place_never_meet_a_stale_map(use, inference):
    with torch.inference_mode(inference):
        x = voxels([[0, 0, 0, 0], [0, 0, 0, 1]])
        use(x)
        x.coords[1, 3] = 7
        with pytest.raises(InvalidArgumentError, match="changed in place"):
            use(x)
        assert SparseTensor(x.feats, x.coords, x.layout).spatial_shape == (1, 1, 8)


def test_maps_built_in_inference_mode_serve_training(x):
    conv = sparse.SubMConv3d(3, 3, 3).to(x.device, x.dtype)
    with torch.inference_mode():
        served = SparseTensor(x.feats, x.coords, x.layout)
        sparse.downsample(conv(served), mode="mean")
    grads = [
        torch.autograd.grad(sparse.downsample(conv(each), mode="mean").feats.sum(), x.feats)
        for each in (served.replace(x.feats), x)
    ]
    torch.testing.assert_close(*grads)


def test_to_moves_the_cached_maps_without_building_them_again():
    # Nothing can be searched or sorted on the meta device, so each map must have been carried.
    x = voxels([[0, 0, 0, 0], [0, 0, 0, 1], [1, 2, 2, 2]])
    sparse.neighbor_map(x)
    x.register_spatial_cache("mine", {"rows": [torch.arange(3)], "self": x, "name": "a"})
    packed = sparse.spatial2channel(x).to("meta", torch.float16)
    moved = sparse.channel2spatial(packed)
    assert (moved.coords.device.type, moved.coords.dtype) == ("meta", torch.int32)
    assert sparse.neighbor_map(moved).is_meta
    assert sparse.SubMConv3d(3, 5, 3).to("meta", torch.float16)(moved).feats.shape == (3, 5)
    assert sparse.spatial2channel(moved).coords is packed.coords
    mine = moved.get_spatial_cache("mine")
    assert (mine["rows"][0].is_meta, mine["rows"][0].dtype, mine["name"]) == (True, torch.long, "a")
    assert mine["self"].coords is moved.coords
    assert not sparse.neighbor_map(x).is_meta


@pytest.mark.cuda
def test_maps_built_on_the_host_serve_a_gpu():
    x = voxels((torch.rand(2, 6, 6, 6) < 0.4).nonzero()).to(torch.float64)
    conv = sparse.SubMConv3d(3, 4, 3).double()
    expected = conv(x).feats
    pinned = x.pin_memory()
    assert sparse.neighbor_map(pinned).is_pinned()
    moved = pinned.to("cuda", non_blocking=True)
    torch.testing.assert_close(conv.cuda()(moved).feats.cpu(), expected)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_keeps_its_maps(clone, x):
    x = x.replace(x.feats.detach())
    x.register_spatial_cache("mine", 1)
    restored = sparse.channel2spatial(clone(sparse.spatial2channel(x)))
    assert restored.get_spatial_cache("mine") == 1
    assert torch.equal(restored.feats, x.feats)
    assert torch.equal(sparse.neighbor_map(restored), sparse.neighbor_map(x))


@pytest.mark.parametrize("target", ["cpu", "meta"])
def test_a_dropped_batch_is_freed_without_the_garbage_collector(target):
    gc.disable()
    try:
        x = sparse.spatial2channel(voxels([[0, 0, 0, 0], [0, 3, 3, 3]])).to(target)
        alive = weakref.ref(x.coords)
        del x
        assert alive() is None
    finally:
        gc.enable()
