"""A trainer's checkpoint may hold actfeed's values whole. The first release wrote this one."""

from pathlib import Path

import torch

import actfeed


def test_values_pickled_by_the_first_release_load():
    saved = torch.load(Path(__file__).parent / "pickles-1/values.pt", weights_only=False)
    assert isinstance(saved["moments"], actfeed.Moments)
    assert saved["moments"].mean.tolist() == [1, 2]
    assert saved["factors"] == actfeed.Factors.from_moments(saved["moments"], "standardize")
    assert isinstance(saved["pieces"], actfeed.Pieces)
    assert saved["pieces"].as_tensor().global_shape == (4, 2)
    assert saved["window"] == actfeed.Window(rows=1024, block_rows=16, lanes=8)
    assert saved["tls"] == actfeed.TLS(server_name="feeds")
