"""What a writer under a disk limit decides, and which followers it counts."""

import dataclasses
import os

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from actfeed_storage.format.manifest import Commit, Manifest
from actfeed_storage.format.places import PLACES, Place, read_places, record_place
from actfeed_storage.format.spans import (
    KEPT_SPANS,
    held_rows,
    lead_rows,
    room_rows,
    shard_bytes,
    with_dropped,
    without_dropped,
)
from actfeed_storage.write.keeping import next_turn
from actfeed_storage.write.rows import WriteOptions, with_layout


def laid_out(keep, width=16, **options):
    return with_layout(
        Manifest(), {"x": np.ones((1, width), "f2")}, WriteOptions(keep=keep, **options)
    )


@pytest.mark.parametrize("compression", [None, "zstd"])
@pytest.mark.parametrize(("keep", "width"), [(1 << 16, 16), (50 << 20, 768), (200 << 30, 4096)])
def test_shards_and_spans_are_sized_for_the_limit(keep, width, compression):
    manifest = laid_out(keep, width, compression=compression)
    room = room_rows(manifest)
    assert manifest.span_rows % manifest.shard_rows == 0
    assert KEPT_SPANS * manifest.span_rows <= room
    assert (
        (room // manifest.shard_rows + 1) * shard_bytes(manifest) <= keep < 1.5 * room * 2 * width
    )


@given(st.lists(st.lists(st.integers(0, 3000), min_size=1, max_size=3), max_size=6))
def test_wherever_followers_jump_the_slowest_gets_its_rows_within_the_limit(jumps):
    manifest = laid_out(19_000 + 2000, chunk_rows=8, shard_rows=32)
    for places in jumps:
        places = [min(place, manifest.head.rows) for place in places]
        while True:
            head = manifest.head.rows
            rows, drop = next_turn(manifest, places, range(head, head + 32), 32)
            if not rows:
                break
            lead = range(min(places), min(places) + lead_rows(manifest))
            assert all(span.stop <= lead.start or span.start >= lead.stop for span in drop)
            assert rows.start < lead.stop
            dropped = without_dropped(with_dropped(manifest.dropped, drop), rows)
            commits = (Commit(max(head, rows.stop), 0, ""),)
            manifest = dataclasses.replace(manifest, dropped=dropped, commits=commits)
            assert held_rows(manifest, manifest.head.rows) <= room_rows(manifest)
        needed = range(min(places), min(places) + lead_rows(manifest))
        assert manifest.head.rows >= needed.stop
        assert not any(row in rows for rows in manifest.dropped for row in needed)


def test_a_lease_runs_until_the_newest_follower_was_heard(tmp_path):
    (tmp_path / PLACES).mkdir()

    def record(name, at, *, closed=False, store="s"):
        record_place(tmp_path, name, Place(store, name, 0, 10, closed))
        os.utime(tmp_path / PLACES / name, (at, at))

    def counted():
        places, expired = read_places(tmp_path, "s")
        return sorted(place.name for place in places), sorted(key[-1] for key in expired)

    record("a", 100)
    record("b", 105)
    assert counted() == (["a", "b"], [])
    record("b", 111)
    assert counted() == (["b"], ["a"])
    record("c", 112, closed=True)
    record("d", 999, store="overwritten")
    (tmp_path / PLACES / "e").touch()
    assert counted() == (["b"], ["a", "d", "e"])
    record("b", 113, closed=True)
    assert counted()[0] == ["b"]
