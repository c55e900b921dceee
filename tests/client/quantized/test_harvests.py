"""A quantised harvest holds the plain one's rows, quantised."""

import numpy as np
import pytest

import actfeed
from tests.quantized import assert_same_bits, served
from tests.ranks import run_ranks
from tests.tiny_models import LAYER, assert_same_store, random_ids, read_store, tiny_gpt

OPTIONS = {"documents": random_ids(40), "hooks": f"x={LAYER}", "batch_size": 4, "shard_rows": 32}


def harvest(path, **options):
    actfeed.harvest(tiny_gpt(), path, **{**OPTIONS, **options})
    return read_store(path)


def _harvest_on_ranks(path):
    harvest(path, quantize=8)


def test_norms_are_exact_and_added_hooks_take_the_same_bits(tmp_path):
    second = f"y={LAYER}:input"
    exact = harvest(tmp_path / "exact", hooks=[OPTIONS["hooks"], second])
    harvest(tmp_path / "small", quantize=8)
    small = harvest(tmp_path / "small", hooks=second, documents=None, shard_rows=None, add=True)
    for name, norm in {"x": "norm", "y": "y_norm"}.items():
        assert_same_bits(small[name], served(exact[name], 8))
        assert_same_bits(small[norm], exact[f"{name}_norm"])
    np.testing.assert_array_equal(small["token"], exact["token"])


@pytest.mark.slow
def test_a_resume_and_two_ranks_give_the_same_store(tmp_path):
    def interrupt(done, total):
        if done:
            raise KeyboardInterrupt

    harvest(tmp_path / "whole", quantize=8)
    with pytest.raises(KeyboardInterrupt):
        harvest(tmp_path / "resumed", quantize=8, progress=interrupt)
    harvest(tmp_path / "resumed", quantize=8)
    run_ranks(2, _harvest_on_ranks, tmp_path / "ranks")
    for name in ("resumed", "ranks"):
        assert_same_store(tmp_path / name, tmp_path / "whole")
