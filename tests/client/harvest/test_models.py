import numpy as np
import pytest
import torch
from torch import nn

import actfeed
from actfeed._harvest import models
from actfeed_proto.errors import ActfeedWarning
from tests.tiny_models import LAYER, read_store, save_tiny_gpt


@pytest.mark.parametrize("device", ["auto", "cuda", torch.device("cuda")])
@pytest.mark.parametrize("variable", ["LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID"])
def test_each_rank_takes_its_own_gpu(monkeypatch, device, variable):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setenv("SLURM_LOCALID", "0")
    monkeypatch.setenv(variable, "3")
    assert models.chosen_device(device) == "cuda:3"
    assert models.chosen_device("cuda:1") == "cuda:1"
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)  # The launcher shows each only one.
    assert models.chosen_device(device) == "cuda:0"


def test_torchs_defaults_do_not_change_the_rows(tmp_path):
    folder, linear = save_tiny_gpt(tmp_path / "model"), nn.Sequential(nn.Linear(3, 2))

    def harvest(name):
        text, vectors = tmp_path / f"{name}-text", tmp_path / f"{name}-vectors"
        actfeed.harvest(folder, text, hooks="transformer.wte", documents=["w5 w6", "w7"])
        actfeed.harvest(linear, vectors, hooks="0", samples=np.eye(3, dtype="f4"))
        return read_store(text), read_store(vectors)

    expected = harvest("plain")
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"):
            np.testing.assert_equal(harvest("defaults"), expected)
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_norm_is_infinite_only_if_it_must_be_and_never_in_silence(harvested):
    options = {"model": nn.Sequential(nn.Identity()), "hooks": "x=0"}
    store = harvested(samples=torch.tensor([[3e30, 4e30], [3, 4]]), **options)
    np.testing.assert_allclose(store["norm"], [5e30, 5], rtol=1e-6)
    huge = torch.full((1, 4), 3e38)
    with pytest.raises(actfeed.Error, match=r"norm overflows.*allow_nonfinite=True"):
        harvested(samples=huge, **options)
    with pytest.warns(ActfeedWarning, match="stored as infinity"):
        assert np.isinf(harvested(samples=huge, allow_nonfinite=True, **options)["norm"]).all()


@pytest.mark.parametrize("name", ["float8_e4m3fnuz", "float8_e8m0fnu", "float4_e2m1fn_x2"])
def test_weights_of_any_type_are_told_apart(model, tmp_path, name):
    def harvest(value):
        bits = torch.full((99, 99), value, dtype=torch.uint8)
        model.register_buffer("packed", bits.view(getattr(torch, name)).T)
        return actfeed.harvest(model, tmp_path / "s", hooks=LAYER, documents=[[5]])

    assert harvest(1) == harvest(1) == 1
    with pytest.raises(actfeed.Error, match="weights"):
        harvest(2)


def test_the_fingerprint_stays_what_saved_stores_hold():
    model = nn.Module()
    for name in ("float32", "bfloat16", "int8", "complex64"):
        model.register_buffer(f"w_{name}", (torch.arange(9999) % 100).to(getattr(torch, name)))
    assert models.fingerprint(model) == "a324161be74fa9d650c6a93094f1e8d8"
