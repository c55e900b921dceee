"""A `Writer` under `keep`, with its followers."""

import functools
import json
import logging
import re

import numpy as np
import pytest

import actfeed
from actfeed.errors import ActfeedWarning, DroppedRowsError, InvalidArgumentError
from actfeed_storage.format.spans import lead_rows
from actfeed_storage.read.opening import open_store
from tests.daemons import eventually, metric, serve
from tests.following import LAYOUT, append, bytes_on_disk, in_background
from tests.support import ids_of, rows_for, run_cli

KEEP, SPAN, LEAD, ROOM = 38_000, 64, 256, 512


@pytest.fixture
def path(tmp_path):
    return tmp_path / "live"


@pytest.fixture
def daemon(path):
    with serve({"live": path}) as running:
        yield running


@pytest.fixture
def follow(open_feed):
    return functools.partial(open_feed, source="live", batch_size=24, follow=True)


def write(path, rows, **options):
    def work():
        with actfeed.Writer(path, keep=KEEP, **LAYOUT) as writer:
            append(writer, rows, **options)

    return in_background(work)


def rows_in(path):
    return open_store(path).rows if (path / "zarr.json").exists() else 0


@pytest.fixture
def finished(path, follow):
    """The states of a follower that has read 2,000 rows, most of which are dropped by now."""
    writing = write(path, 2000)
    feed = follow(normalize="standardize")
    states = [feed.state_dict() for _ in feed]
    writing.result(60)
    feed.close()
    return states


@pytest.mark.parametrize("unit", ["rows", "items"])
def test_followers_get_every_row_while_the_disk_stays_within_the_limit(path, follow, unit):
    writing = write(path, 1500, items=True)
    options = {"unit": unit, "batch_size": 24 if unit == "rows" else 4}
    feeds, most = [follow(seed=seed, **options) for seed in range(2)], 0

    def epoch(feed):
        nonlocal most
        for batch in feed:
            most = max(most, bytes_on_disk(path))
            yield {name: getattr(value, "feats", value) for name, value in batch.items()}

    for served in [in_background(ids_of, epoch(feed)) for feed in feeds]:
        assert sorted(row for batch in served.result(60) for row in batch) == list(range(1500))
    writing.result(60)
    assert KEEP * 0.8 < most <= KEEP
    assert open_store(path).manifest.span_rows == SPAN


def test_the_writer_drops_nothing_before_a_follower_and_then_waits_for_the_slowest(
    path, follow, daemon, caplog
):
    caplog.set_level(logging.WARNING, "actfeed")
    writing = write(path, 1200)
    eventually(lambda: "waits for a follower" in caplog.text and rows_in(path) == ROOM)
    manifest = open_store(path).manifest
    assert (manifest.dropped, lead_rows(manifest)) == ((), LEAD)
    slow, fast = follow(name="slow", batch_size=32, timeout=5), follow(name="fast")
    rest = in_background(ids_of, fast)
    ids_of(slow.iter_steps(13))  # It is in the span from row 384.
    eventually(lambda: rows_in(path) == 384 + LEAD and "follower 'slow'" in caplog.text)
    eventually(lambda: metric(daemon, "actfeed_writer_waiting", run="slow"))
    assert open_store(path).manifest.dropped == (range(128),)
    assert "256 rows ahead; waiting for follower 'slow'" in run_cli("info", path).out
    top = run_cli("top", daemon.metrics_address, "--interval", 0.1).out
    assert re.search(r"slow +live +256 +3\d\.\d KiB +37\.1 KiB +the writer, for it", top)
    slow.close()
    assert sum(map(len, rest.result(60))) == 1200
    writing.result(60)


def test_aligned_followers_of_one_store_seek_together(path, daemon):
    writing = write(path, 1500)
    options = {"server": daemon.address, "arrays": ["x", "row_id"], "batch_size": 24}
    with actfeed.Aligned({"a": "live", "b": "live"}, follow=True, **options) as aligned:
        aligned.seek(50)
        assert aligned.state_dict()["stores"][1]["batch"] == 50
        assert sum(len(ids_of([batch["b"]])[0]) for batch in aligned) == 1500 - 50 * 24
    writing.result(60)


@pytest.mark.slow
def test_a_follower_that_died_stops_counting_unless_it_is_the_last(path, follow):
    writing = write(path, 1200)
    dead = follow(timeout=1)
    place = dead._reader.source.follower.place
    place._stop.set()  # As `kill -9` does, this leaves its file behind.
    place._moved.set()
    eventually(lambda: rows_in(path) >= LEAD)
    assert sum(map(len, ids_of(follow(timeout=5)))) == 1200
    writing.result(60)


def test_a_recent_state_resumes_and_an_old_one_is_told_the_earliest_step(path, follow, finished):
    held_from = open_store(path).manifest.dropped[-1].stop
    earliest = -(-held_from // 24)
    for kept in (path / "x").glob("moments-*"):  # So that only a state can bring the factors.
        kept.unlink()
    feed = follow(normalize="standardize")
    feed.load_state_dict(finished[3])
    with pytest.raises(DroppedRowsError, match=f"earliest step that is still there is {earliest};"):
        next(iter(feed))
    feed.load_state_dict(finished[earliest - 1])
    assert sum(len(batch["x"]) for batch in feed) == 2000 - 24 * earliest
    with pytest.raises(DroppedRowsError, match="a later one needs the rows"):
        next(iter(feed))


def test_moments_of_dropped_rows_are_asked_for_only_if_no_state_brings_them(follow, finished):
    feed = follow(normalize="standardize", where="token != 1")
    template = feed.state_dict()  # As a checkpoint asks for, to know which keys to load.
    assert template["factors"]["x"].keys() == finished[0]["factors"]["x"].keys()
    feed.load_state_dict(template)
    with pytest.raises(DroppedRowsError, match="the moments for normalize="):
        next(iter(feed))


def test_every_reader_knows_of_dropped_rows(path, follow, finished, tmp_path):
    held_from = open_store(path).manifest.dropped[-1].stop
    remedy = f"row_id >= {held_from}"
    assert (
        json.loads((path / "zarr.json").read_text())["attributes"]["actfeed"]["format_version"] == 2
    )
    with pytest.raises(DroppedRowsError, match=remedy):
        follow(follow=False)
    rest = follow(follow=False, where=remedy)
    assert sorted(row for batch in ids_of(rest) for row in batch) == list(range(held_from, 2000))
    with pytest.raises(DroppedRowsError):
        rest.gather([5])
    assert follow(follow=False, arrays="token").gather([5]).tolist() == [5]
    verified = run_cli("verify", path)
    assert (verified.code, f"dropped under the disk limit: {held_from:,}" in verified.out) == (
        0,
        True,
    )
    assert json.loads(run_cli("info", path, "--json").out)["dropped"] == [[0, held_from]]
    assert remedy in run_cli("convert", path, tmp_path / "all").err
    assert run_cli("convert", path, tmp_path / "rest", "--where", remedy).code == 0
    copy = open_store(tmp_path / "rest")
    assert (copy.reader("x").read_rows(0, copy.rows) == rows_for(range(held_from, 2000))).all()
    (path / f"x/c/{held_from // 32}/0").unlink()
    assert run_cli("verify", path).code == 1


def test_a_follower_that_cannot_record_its_place_says_so(path, follow, tmp_path):
    write(path, 100).result(60)
    (path / ".followers").rmdir()
    (path / ".followers").symlink_to(tmp_path)
    with pytest.warns(ActfeedWarning, match="cannot record its place"):
        follow()
    assert [each.name for each in tmp_path.iterdir()] == ["live"]


def test_what_cannot_fit_the_limit_is_refused(path, follow, daemon):
    with actfeed.Writer(path, keep=KEEP, **LAYOUT) as writer:
        with pytest.raises(InvalidArgumentError, match="an item has 65 rows"):
            writer.append(
                {"x": rows_for(range(65)), "token": np.arange(65, dtype="i4")}, lengths=[65]
            )
        append(writer, 300)
        writer.commit()
        with pytest.raises(InvalidArgumentError, match="give 128 or fewer"):
            follow(span_rows=129)
        with pytest.raises(InvalidArgumentError, match="lower batch_size or span_rows"):
            next(iter(follow(batch_size=400)))
        with pytest.raises(InvalidArgumentError, match="drift apart"):
            actfeed.Mixture(["live", "live"], weights=[1, 2], server=daemon.address, follow=True)
    with pytest.raises(InvalidArgumentError, match="give at least"):
        actfeed.Writer(path, "a", keep=KEEP // 2)
    with pytest.raises(InvalidArgumentError, match="keep"):
        actfeed.Writer(path, "a", keep="plenty")
