"""A damaged store is an error that names the file. It never reaches a trainer."""

import shutil

import numpy as np
import pytest

import actfeed
from actfeed.errors import CorruptDataError
from tests.daemons import serve
from tests.support import ids_of, write_store


def flip_a_byte(shard):
    data = bytearray(shard.read_bytes())
    data[100] ^= 1
    shard.write_bytes(data)


def truncate(shard):
    shard.write_bytes(shard.read_bytes()[:700])


def put_another_shard(shard):
    shutil.copy(shard.parent.parent / "0" / "0", shard)


@pytest.mark.filterwarnings("ignore::actfeed.errors.ActfeedWarning")
@pytest.mark.parametrize(
    ("compression", "memory"), [(None, "64MiB"), (None, "40KiB"), ("zstd", "64MiB")]
)
@pytest.mark.parametrize("damage", [flip_a_byte, truncate, put_another_shard, lambda s: s.unlink()])
def test_damage_is_named_and_other_rows_are_still_served(
    tmp_path, open_feed, damage, compression, memory
):
    path = write_store(tmp_path / "s", shard_rows=256, compression=compression)
    damage(path / "x/c/1/0")
    with serve({"s": path}, memory) as daemon:
        feed = open_feed("s", server=daemon.address, batch_size=16)
        for attempt in (
            lambda: ids_of(feed),
            lambda: ids_of(feed),
            lambda: feed.gather(range(999)),
        ):
            with pytest.raises(CorruptDataError, match="x/c/1/0"):
                attempt()
        feed.close()
        assert (
            len(ids_of(open_feed("s", server=daemon.address, store_rows=256, batch_size=16))) == 16
        )


def test_a_feed_carries_on_where_it_stopped_once_the_file_is_restored(tmp_path, open_feed):
    path = write_store(tmp_path / "s", shard_rows=256)
    shard = path / "x/c/2/0"
    shard.rename(tmp_path / "aside")
    with serve({"s": path}) as daemon:
        feed, rows = open_feed("s", server=daemon.address, shuffle=False), []
        with pytest.raises(CorruptDataError):
            rows.extend(ids_of([batch])[0] for batch in feed)
        (tmp_path / "aside").rename(shard)
        assert [row for ids in rows + ids_of(feed) for row in ids] == list(range(1000))


def test_an_overwritten_store_is_never_served_from_the_cache(tmp_path, open_feed):
    path = write_store(tmp_path / "s")
    with serve({"s": path}) as daemon:
        old = open_feed("s", server=daemon.address)
        ids_of(old)
        with actfeed.Writer(path, "w", chunk_rows=16) as writer:
            writer.append({"x": np.full((1000, 16), 7, "f4")})
        assert all((batch["x"] == 7).all() for batch in open_feed("s", server=daemon.address))
        old.seek(3)
        with pytest.raises(actfeed.errors.MismatchError, match="other data"):
            next(iter(old))


@pytest.mark.parametrize("steps_before", [0, 3])
def test_a_diverged_copy_moved_into_place_is_never_served(tmp_path, open_feed, steps_before):
    path = write_store(tmp_path / "s", 16)
    copy = shutil.copytree(path, tmp_path / "copy")
    write_store(path, 40_000, mode="a")
    with actfeed.Writer(copy, "a") as writer:
        writer.append({"x": np.zeros((40_000, 16), "f4"), "token": np.zeros(40_000, "i4")})
    with serve({"s": path}, "1MiB") as daemon:
        feed = open_feed("s", server=daemon.address, shuffle=False)
        ids_of(feed.iter_steps(steps_before))
        path.rename(tmp_path / "old")
        copy.rename(path)
        for attempt in (lambda: ids_of(feed), lambda: feed.gather([30_000])):
            with pytest.raises(actfeed.errors.MismatchError, match="other data"):
                attempt()
