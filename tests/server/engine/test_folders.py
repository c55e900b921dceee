import logging
import shutil

import numpy as np
import pytest

import actfeed
from actfeed_proto.errors import AccessDeniedError, CorruptDataError, NotFoundError
from actfeed_proto.v1 import actfeed_pb2 as pb
from tests.daemons import metric, serve
from tests.server.calls import Caller, spec
from tests.storage.zarrs import write_array
from tests.support import ids_of, write_store


@pytest.fixture
def served(tmp_path, store):
    """A served folder that holds `acts`, beside a store that is not served."""
    folder = tmp_path / "served"
    shutil.copytree(store, folder / "acts.zarr")
    shutil.copytree(store, tmp_path / "secret.zarr")
    with serve({}, folders=(("", folder),)) as daemon, Caller(daemon.address) as caller:
        yield folder, daemon, caller


def test_stores_come_and_go_without_a_restart(served, open_feed):
    folder, daemon, caller = served
    (folder / "notes").mkdir()
    (folder / "notes.txt").touch()
    write_store(folder / ".copying.zarr", rows=10)
    assert caller.stores() == ["acts"]
    write_store(folder / "new run.zarr", rows=50)
    assert caller.stores() == ["acts", "new run"]
    assert ids_of(open_feed("new run", server=daemon.address, shuffle=False)) == [list(range(50))]
    shutil.rmtree(folder / "acts.zarr")
    with pytest.raises(NotFoundError, match="no store named 'acts'; it serves 'new run'"):
        open_feed(server=daemon.address)


def test_a_broken_store_does_not_stop_the_rest(served, open_feed):
    folder, daemon, _ = served
    (folder / "broken.zarr").mkdir()
    (folder / "broken.zarr" / "zarr.json").write_text("{")
    with pytest.raises(CorruptDataError, match=r"broken\.zarr"):
        open_feed("broken", server=daemon.address)
    assert len(ids_of(open_feed(server=daemon.address))) == 11
    assert metric(daemon, "actfeed_checksum_failures_total", store="broken") == 1


def test_no_name_reaches_outside_the_folder(served, tmp_path):
    folder, _, caller = served
    (folder / "link.zarr").symlink_to(tmp_path / "secret.zarr")
    (folder / "latest").symlink_to("acts.zarr")
    assert caller.stores() == ["acts", "latest"]
    outside = str(tmp_path / "secret.zarr")
    for name in ("link", "../secret", outside, f"file://{outside}", "acts.zarr/x", "..", "", "a\0"):
        with pytest.raises(NotFoundError, match="serves no store named"):
            caller.ask("OpenFeed", spec(name))
    for name in ("../secret.zarr/x", "../../secret.zarr/x", f"{outside}/x"):
        with pytest.raises(NotFoundError, match="no array"):
            caller.ask("OpenFeed", spec(outputs=[pb.Output(arrays=[name])]))
        with pytest.raises(NotFoundError, match="no subset"):
            caller.ask("OpenFeed", spec(subset_name=name))


def test_a_link_inside_a_store_is_not_followed_out_of_it(served, tmp_path, open_feed):
    folder, daemon, _ = served
    shutil.rmtree(folder / "acts.zarr" / "x")
    (folder / "acts.zarr" / "x").symlink_to(tmp_path / "secret.zarr" / "x")
    with pytest.raises(AccessDeniedError, match="leaves its store"):
        next(iter(open_feed(server=daemon.address)))

    write_array(folder / "other.zarr", np.ones((8, 2), "f4"), (4, 2), "own")
    (folder / "other.zarr" / "x").symlink_to(tmp_path / "secret.zarr" / "x")
    with pytest.raises(NotFoundError, match="no array 'x'"):
        open_feed("other", server=daemon.address)
    with actfeed.Feed("other", server=daemon.address, batch_size=8) as feed:
        assert next(iter(feed)).sum() == 16


def test_a_slow_layout_is_logged_once_when_its_store_is_opened(served, caplog):
    folder, _, caller = served
    write_array(folder / "whole.zarr", np.ones((5000, 512), "f4"), (5000, 512), "x")
    with caplog.at_level(logging.WARNING):
        for _ in range(2):
            caller.ask("DescribeStore", pb.DescribeStoreRequest(store="whole"))
    [record] = [record for record in caplog.records if record.message == "slow layout"]
    assert record.store == "whole"
    assert "actfeed convert" in record.advice
