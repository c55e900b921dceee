"""A store gives the same batches wherever it was published."""

import json

import numpy as np
import pytest
import torch

import actfeed
from actfeed.errors import InvalidArgumentError
from tests.daemons import DaemonProcess, serve
from tests.storage.zarrs import read_all, zip_of
from tests.support import rows_for, run_cli
from tests.web import WebServer

PLACES = ["http", "hf", "zip", "zip on the web"]
FEEDS = [
    {},
    {"where": "token < 300", "normalize": "standardize"},
    {"subset": "low"},
    {"unit": "items", "batch_size": 4},
]


@pytest.fixture(scope="module", params=[None, 8], ids=["exact", "quantised"])
def places(request, tmp_path_factory):
    root = tmp_path_factory.mktemp("published")
    key = "datasets/lab/acts/resolve/main/acts.zarr"
    with actfeed.Writer(
        root / key, chunk_rows=16, shard_rows=256, quantize=request.param
    ) as writer:
        ids = np.arange(1000)
        writer.append({"x": rows_for(ids), "token": ids % 997}, lengths=[50] * 20)
    assert not run_cli("subset", root / key, "low", "--where", "token < 500").code
    with WebServer(root) as web, pytest.MonkeyPatch.context() as patch:
        for name, value in {"HF_ENDPOINT": web.url, "HF_TOKEN": "hf_test", "no_proxy": "*"}.items():
            patch.setenv(name, value)
        yield {
            "folder": root / key,
            "http": f"{web.url}/{key}",
            "hf": "hf://datasets/lab/acts/acts.zarr",
            "zip": zip_of(root / key, root / "acts.zarr.zip"),
            "zip on the web": f"{web.url}/acts.zarr.zip",
        }


def batches(source, **options):
    with actfeed.Feed(source, **{"arrays": ["x", "row_id"], "batch_size": 96, **options}) as feed:
        return list(feed)


@pytest.mark.parametrize("place", PLACES)
def test_feeds_are_those_of_the_folder(places, place):
    with serve({"there": places[place], "here": places["folder"]}) as daemon:
        for options in FEEDS:
            there, here = (batches(n, server=daemon.address, **options) for n in ("there", "here"))
            assert there
            for one, other in zip(there, here, strict=True):
                values = (getattr(batch["x"], "feats", batch["x"]) for batch in (one, other))
                assert torch.equal(*values)


@pytest.mark.parametrize("place", PLACES)
def test_commands_read_it_and_none_changes_it(places, place, tmp_path):
    location, copy = places[place], tmp_path / "copy.zarr"
    assert json.loads(run_cli("info", location, "--json").out)["rows"] == 1000
    assert not run_cli("verify", location).code
    assert not run_cli("plan", location, "--batch-size", 96).code
    assert not run_cli("convert", location, copy).code
    np.testing.assert_array_equal(*(read_all(at, "x") for at in (copy, places["folder"])))
    assert "can only be read" in run_cli("subset", location, "a", "--where", "token < 9").err
    with pytest.raises(InvalidArgumentError, match=r"can only be read|does not write to"):
        actfeed.Writer(location, "a")
    with pytest.raises(InvalidArgumentError, match=r"can only be read|does not write to"):
        actfeed.add_column(location, "label", np.arange(1000))


@pytest.mark.slow
@pytest.mark.parametrize("place", ["hf", "zip"])
def test_a_private_daemon_and_a_started_one_find_it(places, place):
    def rows(source, **options):
        return torch.cat([batch["x"] for batch in batches(source, **options)])

    expected = rows(places["folder"])
    assert torch.equal(rows(places[place]), expected)
    with DaemonProcess(places[place]) as daemon:
        assert torch.equal(rows("acts", server=daemon.address), expected)
