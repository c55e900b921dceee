import itertools
import json
import shutil

import numpy as np
import pytest

import actfeed
from actfeed.errors import MismatchError
from tests.support import ids_of, write_store

WINDOW = actfeed.Window(rows=300, block_rows=8, lanes=4)


def through_json(feed):
    return json.loads(json.dumps(feed.state_dict()))


def until_epoch(feed, epoch):
    while feed.epoch < epoch:
        yield from feed


@pytest.mark.parametrize("run", [lambda f: f.iter_steps(until=20), lambda f: until_epoch(f, 2)])
def test_restoring_at_every_step_of_two_epochs_gives_the_same_remainder(open_feed, run):
    feed = open_feed(shuffle=WINDOW)
    states, batches = [through_json(feed)], []
    for batch in run(feed):
        states.append(through_json(feed))
        batches += ids_of([batch])
    for taken, state in enumerate(states):
        with open_feed(shuffle=WINDOW) as restored:
            restored.load_state_dict(state)
            assert ids_of(run(restored)) == batches[taken:]


def test_steps_skip_a_partial_batch_that_the_state_had_not_taken(open_feed):
    feed = open_feed()
    list(itertools.islice(feed, 10))
    restored = open_feed(drop_last=True)
    restored.load_state_dict(feed.state_dict())
    assert (restored.step, restored.epoch) == (10, 0)
    assert ids_of(restored.iter_steps(1)) == [feed.row_ids(10).tolist()]


def test_state_is_the_same_on_every_rank_and_carries_the_resolved_shuffle(open_feed):
    ranks = [open_feed(shuffle=WINDOW, rank=rank, world_size=3) for rank in range(3)]
    for feed in ranks:
        list(feed.iter_steps(13))
    assert ranks[0].state_dict() == ranks[1].state_dict() == ranks[2].state_dict()
    alone = open_feed()
    alone.load_state_dict(ranks[1].state_dict())
    assert (alone.shuffle, alone.fingerprint) == (WINDOW, ranks[0].fingerprint)
    assert ids_of(alone.iter_steps(1)) == [ranks[0].row_ids(13).tolist()]


@pytest.mark.parametrize(
    ("options", "difference"),
    [
        ({"seed": 1}, "seed=0, but this feed has seed=1"),
        ({"batch_size": 50}, "batch_size=96"),
        ({"shuffle": "global"}, "shuffle=Window"),
        ({"shuffle": actfeed.Window(lanes=2)}, "lanes=2"),
        ({"subset": [1, 2]}, r"another selection \(1,000 rows; this feed has 2\)"),
        ({"where": "token != 3"}, "another selection"),
        ({"store_rows": 900}, "store_rows=1000"),
        ({"normalize": "standardize"}, "normalize='none'"),
    ],
)
def test_state_from_another_order_is_refused_by_name(open_feed, options, difference):
    feed = open_feed(**options)
    before = feed.state_dict()
    with pytest.raises(MismatchError, match=difference):
        feed.load_state_dict(open_feed(shuffle=WINDOW).state_dict())
    assert feed.state_dict() == before


def test_what_is_not_a_state_is_refused(open_feed):
    feed = open_feed()
    for state in ({}, None, {**feed.state_dict(), "epoch": -1}, {**feed.state_dict(), "batch": 11}):
        with pytest.raises(actfeed.Error, match="state"):
            feed.load_state_dict(state)
    with pytest.raises(MismatchError, match="upgrade"):
        feed.load_state_dict({**feed.state_dict(), "version": 3})


@pytest.mark.parametrize("mask_rows", [None, 1000, 1500])
def test_an_append_does_not_disturb_a_resume(tmp_path, open_feed, mask_rows):
    def opened(rows):
        return open_feed(path, server=None, subset=rows and np.arange(rows) % 3 > 0)

    path = write_store(tmp_path / "s")
    feed = opened(mask_rows and 1000)
    list(feed.iter_steps(3))
    state = feed.state_dict()
    write_store(path, 500, mode="a")
    resumed = opened(mask_rows)
    resumed.load_state_dict(state)
    assert ids_of(resumed.iter_steps(20)) == ids_of(feed.iter_steps(20))


def test_a_copy_matches_and_a_diverged_copy_does_not(tmp_path, open_feed):
    original = write_store(tmp_path / "a")
    copy = shutil.copytree(original, tmp_path / "b")
    early = open_feed(original, server=None).state_dict()
    write_store(original, 10, mode="a")
    with actfeed.Writer(copy, "a") as writer:
        writer.append({"x": np.zeros((10, 16), "f4"), "token": np.zeros(10, "i4")})
    feed = open_feed(copy, server=None)
    with pytest.raises(MismatchError, match="other data"):
        feed.load_state_dict(open_feed(original, server=None).state_dict())
    feed.load_state_dict(early)
    assert feed.num_rows == 1000
    with pytest.raises(MismatchError, match="other data"):
        open_feed(write_store(tmp_path / "c"), server=None).load_state_dict(early)
