import itertools
import logging

import numpy as np
import pytest
import torch

import actfeed
from actfeed_storage.base.dtypes import DTYPES
from tests.daemons import serve
from tests.support import ids_of, rows_for, write_store

WINDOW = actfeed.Window(rows=300, block_rows=8, lanes=4)


def flat(batches):
    return list(itertools.chain.from_iterable(ids_of(batches)))


@pytest.mark.parametrize("transport", ["shm", "tcp", "grpc"])
@pytest.mark.parametrize("shuffle", [True, False, "global", WINDOW])
def test_each_epoch_holds_every_row_once(open_feed, shuffle, transport):
    feed = open_feed(shuffle=shuffle, transport=transport)
    first, second = flat(feed), flat(feed)
    assert sorted(first) == sorted(second) == list(range(1000))
    assert (first == second) == (first == sorted(first)) == (shuffle is False)
    assert (len(feed), feed.epoch, feed.step) == (11, 2, 20)
    assert feed.stats()["transport"] == transport


@pytest.mark.parametrize("prefetch", [0, 1, 4])
def test_steps_are_full_batches_that_skip_each_epochs_remainder(open_feed, prefetch):
    feed = open_feed(prefetch=prefetch)
    steps = ids_of(feed.iter_steps(7)) + ids_of(feed.iter_steps(until=25))
    assert steps == [feed.row_ids(step).tolist() for step in range(25)]
    assert (feed.step, feed.epoch) == (25, 2)
    assert not list(feed.iter_steps(until=20))
    assert ids_of(open_feed())[:10] == ids_of(open_feed(drop_last=True)) == steps[:10]
    assert ids_of(itertools.islice(open_feed().iter_steps(), 25)) == steps


def test_iterating_gives_the_rest_of_the_epoch(open_feed):
    feed = open_feed()
    taken = flat(feed.iter_steps(4))
    assert sorted(taken + flat(feed)) == list(range(1000))


def test_a_batch_larger_than_the_selection_is_one_partial_batch_and_no_step(open_feed):
    feed = open_feed(batch_size=4096)
    with pytest.raises(ValueError, match=r"4096.*1,000 rows"):
        feed.iter_steps(1)
    assert [len(ids) for ids in ids_of(feed)] == [1000]
    feed.seek(0)
    assert (feed.step, feed.epoch) == (0, 0)


def test_seeking_goes_to_just_before_a_step_or_an_epoch(open_feed):
    feed = open_feed(shuffle=WINDOW)
    steps = ids_of(feed.iter_steps(25))
    for step in (17, 0, 1, 3, 9, 10):
        feed.seek(step)
        assert ids_of(feed.iter_steps(1)) == [steps[step]]
    feed.seek(epoch=2)
    assert ids_of(feed.iter_steps(2)) == steps[20:22]
    feed.seek(10**12)
    assert ids_of(feed.iter_steps(1)) == [feed.row_ids(10**12).tolist()]


@pytest.mark.parametrize("world_size", range(1, 10))
def test_ranks_join_to_the_one_rank_batch(open_feed, world_size):
    options = {"shuffle": WINDOW, "batch_size": 199}  # The partial batch has 5 rows.
    ranks = [
        ids_of(open_feed(rank=rank, world_size=world_size, **options)) for rank in range(world_size)
    ]
    joined = [list(itertools.chain(*slices)) for slices in zip(*ranks, strict=True)]
    assert joined == ids_of(open_feed(**options))


def test_a_ranks_slice_of_the_partial_batch_may_be_its_largest(tmp_path, open_feed):
    path = write_store(tmp_path / "s", 15, 2048)
    batches = ids_of(open_feed(path, server=None, batch_size=8, rank=2, world_size=5, prefetch=0))
    assert [len(ids) for ids in batches] == [1, 2]


def test_a_mask_and_its_ids_give_one_order_and_repeats_are_served_again(open_feed):
    mask = np.arange(1000) % 3 == 0
    ids = np.flatnonzero(mask)
    by_mask = open_feed(subset=torch.from_numpy(mask), shuffle=WINDOW)
    by_ids = open_feed(subset=ids[::-1].tolist(), shuffle=WINDOW)
    assert flat(by_mask) == flat(by_ids)
    assert by_mask.fingerprint == by_ids.fingerprint != open_feed(shuffle=WINDOW).fingerprint
    assert sorted(flat(open_feed(subset=[5, 9, 5, 5]))) == [5, 5, 5, 9]


def test_a_filter_and_a_prefix_intersect_with_the_subset(open_feed):
    feed = open_feed(subset=np.arange(1000) % 2 == 0, where="token >= 100", store_rows=501)
    assert sorted(flat(feed)) == list(range(100, 501, 2))
    assert feed.num_rows == 201


def test_arrays_choose_the_form_of_a_batch(open_feed):
    ids = open_feed().row_ids(0)
    rows = torch.from_numpy(rows_for(ids))

    def first(arrays):
        return next(iter(open_feed(arrays=arrays)))

    assert torch.equal(first(None), rows)
    assert torch.equal(first("row_id"), ids)
    assert torch.equal(first(["token"])["token"], (ids % 997).int())
    batch = first({"layers": ["x", "x", "x"], "id": "row_id"})
    assert torch.equal(batch["layers"], torch.stack([rows] * 3, dim=1))
    assert batch["layers"].is_contiguous()
    assert torch.equal(batch["id"], ids)


def test_gather_gives_any_rows_in_the_order_asked(open_feed):
    feed = open_feed(subset=[1, 2, 3], dtype=torch.float64)
    ids = np.random.default_rng(0).integers(0, 1000, 300_000)
    batch = feed.gather(ids)
    assert ids_of([batch]) == [ids.tolist()]
    assert (batch["x"].dtype, batch["row_id"].dtype) == (torch.float64, torch.int64)
    assert feed.gather([])["x"].shape == (0, 16)
    with pytest.raises(ValueError, match="1,000, which is out of range"):
        feed.gather([1000])


@pytest.mark.parametrize("transport", ["shm", "grpc"])
def test_every_type_arrives_bit_for_bit(tmp_path, transport):
    rng = np.random.default_rng(0)
    arrays = {
        name: rng.integers(0, 2 if name == "bool" else 256, (70, 3, 5 * dtype.itemsize), np.uint8)
        for name, dtype in DTYPES.items()
    }
    with actfeed.Writer(tmp_path / "s", allow_nonfinite=True) as writer:
        writer.append({name: bits.view(DTYPES[name]) for name, bits in arrays.items()})
    with actfeed.Feed(tmp_path / "s", arrays=[*arrays, "row_id"], transport=transport) as feed:
        (batch,) = feed
    for name, bits in arrays.items():
        assert batch[name].dtype == getattr(torch, name)
        np.testing.assert_array_equal(batch[name].view(torch.uint8), bits[batch["row_id"]])


@pytest.mark.parametrize("transport", ["shm", "tcp", "grpc"])
def test_a_batch_larger_than_a_message_arrives_whole(tmp_path, open_feed, transport):
    with serve({"wide": write_store(tmp_path / "s", 3000, 1024)}) as daemon:
        feed = open_feed("wide", server=daemon.address, batch_size=1400, transport=transport)
        assert sorted(flat(feed)) == list(range(3000))


@pytest.mark.parametrize("transport", ["shm", "tcp", "grpc"])
def test_a_thousand_kept_batches_stay_intact_and_belong_to_the_caller(open_feed, transport):
    feed = open_feed(transport=transport)
    kept = []
    for batch in feed.iter_steps(2000):
        if feed.step % 2:
            kept.append({name: tensor[1:] for name, tensor in batch.items()})
        else:
            batch["x"].zero_()
    feed.close()
    assert ids_of(kept) == [
        ids[1:] for ids in ids_of(open_feed(transport="grpc").iter_steps(2000))[::2]
    ]


def test_feeds_before_and_after_an_append_each_see_their_own_rows(tmp_path, open_feed):
    path = write_store(tmp_path / "s", 1001)  # The last chunk is mostly padding.
    with serve({"s": path}) as daemon:
        before = open_feed("s", server=daemon.address)
        assert sorted(flat(before)) == list(range(1001))
        for rows in (1004, 9000):
            write_store(path, rows - open_feed("s", server=daemon.address).num_rows, mode="a")
            assert sorted(flat(open_feed("s", server=daemon.address))) == list(range(rows))
        assert sorted(flat(before)) == list(range(1001))


def test_stats_count_what_the_caller_received(open_feed, caplog):
    with caplog.at_level(logging.INFO, "actfeed"):
        feed = open_feed(arrays="x", rank=1, world_size=3)
    assert "rank 1 of 3, 1000 rows selected, local batch size 32" in caplog.text
    list(feed.iter_steps(12))
    stats = feed.stats()
    assert (stats["batches"], stats["rows"], stats["bytes"]) == (12, 384, 384 * 64)
    assert stats["mean_load_seconds"] * 12 == pytest.approx(stats["load_seconds"])
    assert min(stats["load_seconds"], stats["wait_seconds"], stats["cache_hits"]) > 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"source": "other"}, "no store named 'other'; it serves 'acts'"),
        ({"source": "../acts"}, "no store named"),
        ({"arrays": "y"}, "no array 'y'; it has 'row_id', 'token', 'x'"),
        ({"arrays": []}, "must be a name"),
        ({"arrays": {"x": []}}, "at least one in each stack"),
        ({"arrays": {"x": ["x", "token"]}}, "cannot stack"),
        ({"subset": np.ones(999, bool)}, "999 entries, but the store has 1,000"),
        ({"subset": [-1]}, "negative"),
        ({"subset": [0.5]}, "fractional"),
        ({"subset": [1000]}, "out of range"),
        ({"subset": []}, "selection is empty"),
        ({"subset": np.zeros(1000, bool)}, "selection is empty"),
        ({"subset": np.ones(1000, int)}, "ambiguous"),
        ({"subset": np.ones(1000, np.uint8), "store_rows": 900}, "ambiguous"),
        ({"source": torch.zeros(3, 3)}, "use actfeed.TensorBuffer"),
        ({"subset": "train"}, "no subset"),
        ({"where": "token < 0"}, "selection is empty"),
        ({"where": "colour > 0"}, "colour"),
        ({"batch_size": 0}, r"batch_size \(0\)"),
        ({"batch_size": 2.5}, r"batch_size \(2.5\)"),
        ({"rank": 2, "world_size": 2}, r"rank \(2\) is outside a world_size of 2"),
        ({"rank": -1, "world_size": 2}, "outside"),
        ({"world_size": 2}, "rank is not known"),
        ({"store_rows": 1001}, "more than the 1,000 rows"),
        ({"shuffle": "yes"}, "must be True, False"),
        ({"prefetch": -1}, "prefetch"),
        ({"transport": "udp"}, "transport"),
        ({"dtype": torch.int32}, "not a floating-point type"),
        ({"device": "abacus"}, "cannot be used"),
        ({"memory": "1GiB"}, "private daemon's budget"),
        ({"server": "http://127.0.0.1:1"}, "not a URL"),
        ({"timeout": 0}, "positive number"),
        ({"normalize": "l2"}, "must be one of"),
        ({"unit": "items"}, "has no items"),
    ],
)
def test_bad_input_is_refused_at_once_and_the_daemon_carries_on(open_feed, options, message):
    with pytest.raises(actfeed.Error, match=message) as raised:
        open_feed(**options)
    assert isinstance(raised.value, ValueError)
    assert len(ids_of(open_feed().iter_steps(1))) == 1


def test_several_activation_arrays_need_a_choice(tmp_path):
    with actfeed.Writer(tmp_path / "s") as writer:
        writer.append({"a": torch.zeros(4, 2), "b": torch.zeros(4, 2)})
    with pytest.raises(ValueError, match="'a', 'b'; name one"):
        actfeed.Feed(tmp_path / "s")


def test_launched_ranks_without_a_group_must_say_who_they_are(open_feed, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ValueError, match="WORLD_SIZE is 2"):
        open_feed()
    assert open_feed(world_size=1).rank == 0


def test_ranks_must_agree_on_the_rows_of_a_store_being_written(tmp_path):
    with actfeed.Writer(tmp_path / "s") as writer:
        writer.append(torch.zeros(10, 2))
        writer.commit()
        with pytest.raises(ValueError, match=r"still being written.*store_rows"):
            actfeed.Feed(tmp_path / "s", rank=0, world_size=2)
        with actfeed.Feed(tmp_path / "s", rank=0, world_size=2, store_rows=8) as feed:
            assert feed.num_rows == 8
