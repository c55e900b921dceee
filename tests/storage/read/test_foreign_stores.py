"""Other programs' stores and views, as moments, conversions and subsets see them."""

import numpy as np
import pytest
import zarr

import actfeed
from actfeed_proto.errors import CorruptDataError
from actfeed_storage.read.opening import open_store
from tests.daemons import serve
from tests.support import run_cli, write_store


@pytest.fixture
def twins(tmp_path):
    """Two stores with the same widest array, which differ in the others."""
    for value in (1, 2):
        group = zarr.create_group(tmp_path / str(value))
        group.create_array("wide", data=np.ones((8, 16), "f4"))
        group.create_array("narrow", data=np.full((8, 4), value, "f4"))
        group.create_array("label", data=np.arange(8) == value)
    return {name: tmp_path / name for name in ("1", "2")}


def test_stores_that_share_their_widest_array_do_not_share_moments(twins):
    options = {"arrays": "narrow", "batch_size": 8, "normalize": "unit_mean_squared_norm"}
    for name in twins:
        with serve(twins) as daemon, actfeed.Feed(name, server=daemon.address, **options) as feed:
            np.testing.assert_allclose(next(iter(feed)), 0.5)


def test_stores_that_share_their_widest_array_do_not_share_a_filters_rows(twins):
    options = {"arrays": ["wide", "row_id"], "batch_size": 1, "where": "label"}
    with serve(twins) as daemon:
        for name in twins:
            with actfeed.Feed(name, server=daemon.address, **options) as feed:
                assert [batch["row_id"].item() for batch in feed] == [int(name)]


def test_the_copy_of_one_such_store_is_not_taken_for_that_of_the_other(twins, tmp_path):
    assert run_cli("convert", twins["1"], tmp_path / "copy").code == 0
    assert "other settings (source" in run_cli("convert", twins["2"], tmp_path / "copy").err


def test_a_lost_chunk_of_our_column_is_an_error_when_it_is_opened_alone(tmp_path):
    column = write_store(tmp_path / "s") / "token"
    (column / "c/0").unlink()
    with pytest.raises(CorruptDataError, match="is missing"):
        open_store(column).reader("activations").read_rows(0, 1)


def test_a_view_says_why_it_lacks_the_stores_subsets(tmp_path):
    with actfeed.Writer(tmp_path / "s") as writer:
        writer.append(np.ones((4, 3, 2), "f4"))
    assert run_cli("subset", tmp_path / "s", "some", "--where", "row_id > 0").code == 0
    outcome = run_cli("plan", tmp_path / "s", "--array", "activations[*]", "--subset", "some")
    assert "[*] view" in outcome.err
