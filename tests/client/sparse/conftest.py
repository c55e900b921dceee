import pytest
import torch

from actfeed.sparse import SparseTensor, VarLenTensor


@pytest.fixture(autouse=True)
def _seeded_on_one_thread():
    # Tiny tensors gain nothing from threads, and lose much to them on a busy machine.
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.param


@pytest.fixture
def x(device):
    """Five items in a 6 x 12 x 18 grid, three of them empty, each item's rows in random order."""
    occupied = torch.rand(5, 6, 12, 18) < 0.25
    occupied[[0, 2, 4]] = False
    coords = occupied.nonzero()
    coords = coords[torch.randperm(len(coords))]
    coords = coords[coords[:, 0].argsort(stable=True)]
    feats = torch.randn(len(coords), 3, dtype=torch.float64).to(device).requires_grad_()
    layout = VarLenTensor.layout_from_seqlen(occupied.sum((1, 2, 3)))
    return SparseTensor(feats, coords.to(device), layout)
