"""Unfinished harvests that release 1 left, by `harvest_of` with an interrupt. Never regenerate."""

import shutil
from pathlib import Path

import pytest
import torch

import actfeed
from actfeed_storage.read.opening import open_store
from tests.tiny_models import assert_same_store

FOLDER = Path(__file__).parent / "harvests-1"


def harvest_of(kind, path, shift=0, **options):
    """Its weights and values are exact, so they are the same on any machine."""
    table = torch.arange(200.0).reshape(50, 4)
    model = torch.nn.Sequential(torch.nn.Embedding.from_pretrained(table))
    ids = [[(n * k + shift) % 50 for k in range(1 + n % 9)] for n in range(40)]
    corpus = (
        {"documents": ids}
        if kind == "text"
        else {"samples": torch.arange(90).view(30, 3) % 50 ^ shift}
    )
    return actfeed.harvest(
        model, path, hooks="x=0", batch_size=4, shard_rows=16, **corpus, **options
    )


@pytest.mark.parametrize("kind", ["text", "samples"])
def test_an_unfinished_harvest_resumes(tmp_path, kind):
    path = shutil.copytree(FOLDER / f"{kind}.zarr", tmp_path / "s")
    stored = open_store(path).rows
    identity = open_store(path).identity(stored)
    with pytest.raises(actfeed.errors.StoreExistsError, match="differ"):
        harvest_of(kind, path, shift=1)
    assert 0 < stored < harvest_of(kind, path) == harvest_of(kind, tmp_path / "whole")
    assert_same_store(path, tmp_path / "whole")
    assert open_store(path).identity(stored) == identity
