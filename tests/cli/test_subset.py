import numpy as np
import pytest

from actfeed_storage.derived.subsets import list_subsets, load_subset
from actfeed_storage.read.opening import open_store
from tests.support import run_cli, write_store


@pytest.fixture
def path(tmp_path):
    return write_store(tmp_path / "s.zarr")


def test_a_subset_is_made_replaced_and_deleted(path):
    made = run_cli("subset", path, "[red]few", "--where", "token < 2")
    assert made[:2] == (0, "Saved subset '[red]few': 4 of 1,000 rows (0.4%).\n")
    refused = run_cli("subset", path, "[red]few", "--where", "token < 9")
    assert (refused.code, "--overwrite" in refused.err) == (1, True)
    assert load_subset(open_store(path), "[red]few").select(np.arange(4)).tolist() == [
        0,
        1,
        997,
        998,
    ]
    assert run_cli("subset", path, "[red]few", "--where", "token < 9", "--overwrite").code == 0
    assert load_subset(open_store(path), "[red]few").count == 12
    assert run_cli("subset", path, "[red]few", "--delete").code == 0
    assert list_subsets(open_store(path)) == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "either --where"),
        (["--where", "True", "--delete"], "either --where"),
        (["--delete"], "no subset 'a'"),
        (["--where", "token = 1"], "write '=='"),
        (["--where", "token < 0"], "selects no rows"),
    ],
)
def test_a_bad_request_is_explained_and_saves_nothing(path, options, message):
    outcome = run_cli("subset", path, "a", *options)
    assert (outcome.code, message in outcome.err) == (1, True)
    assert list_subsets(open_store(path)) == []
