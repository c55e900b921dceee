import itertools

import pytest

import actfeed
from tests.tiny_models import LAYER, read_store, tiny_gpt, tiny_tokenizer


@pytest.fixture
def model():
    return tiny_gpt()


@pytest.fixture
def harvested(model, tmp_path):
    """Harvests into a new store, and returns its arrays."""
    numbers = itertools.count()

    def run(model=model, **options):
        path = tmp_path / f"{next(numbers)}.zarr"
        defaults = {
            "hooks": f"x={LAYER}",
            "tokenizer": None if "samples" in options else tiny_tokenizer(),
        }
        actfeed.harvest(model, path, **{**defaults, **options})
        return read_store(path)

    return run
