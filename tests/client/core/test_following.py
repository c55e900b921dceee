"""A follower's batches depend on the store's rows alone, never on when they were committed."""

import contextlib
import json
import pickle
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import torch

import actfeed
from actfeed.errors import (
    InvalidArgumentError,
    MismatchError,
    NotFoundError,
    NotYetKnownError,
    UnavailableError,
)
from tests.daemons import eventually, metric, serve
from tests.following import LAYOUT, append, in_background
from tests.support import ids_of, rows_for, run_cli

WINDOW = actfeed.Window(rows=64, block_rows=4, lanes=4)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "live"


@pytest.fixture
def daemon(path):
    with serve({"live": path, "other": path.with_name("other")}) as running:
        yield running


@pytest.fixture
def follow(open_feed):
    def opener(source="live", **options):
        return open_feed(source, **{"batch_size": 24, "span_rows": 200, "follow": True, **options})

    return opener


def written(path, rows, mode="x", **options):
    with actfeed.Writer(path, mode, **LAYOUT) as writer:
        append(writer, rows, **options)


def flat(batches):
    return [row for batch in batches for row in batch]


@pytest.mark.parametrize("rows", [150, 200, 600, 730])
@pytest.mark.parametrize("shuffle", [False, "global", WINDOW])
def test_spans_come_in_order_and_no_row_is_lost_between_them(path, follow, rows, shuffle):
    written(path, rows)
    feed = follow(shuffle=shuffle, where="token % 5 != 0")
    batches = ids_of(feed)
    served = np.array(flat(batches))
    assert sorted(served) == [row for row in range(rows) if row % 5]
    assert {len(batch) for batch in batches[:-1]} == {24}
    # A batch that crosses two spans lists the earlier one's rows first.
    assert (np.diff(served // 200) >= 0).all()
    assert (np.diff(served) < 0).any() == bool(shuffle)
    assert (len(feed), feed.num_rows, feed.epoch) == (len(batches), len(served), 1)
    assert [feed.row_ids(step).tolist() for step in range(len(served) // 24)] == [
        batch for batch in batches if len(batch) == 24
    ]


@pytest.mark.parametrize("shuffle", [True, WINDOW])
def test_a_store_of_one_span_gives_the_batches_of_a_plain_feed(path, follow, shuffle):
    written(path, 150)
    plain = follow(shuffle=shuffle, follow=False, span_rows=None)
    assert ids_of(follow(shuffle=shuffle).iter_steps(20)) == ids_of(plain.iter_steps(20))


@pytest.mark.parametrize("where", [None, "token % 3 > 0"])
def test_blocks_stay_aligned_with_chunks_in_a_span_that_is_not(path, follow, where):
    written(path, 730)
    shuffle = actfeed.Window(rows=8, block_rows=8, lanes=1)
    batches = ids_of(follow(span_rows=203, batch_size=1, shuffle=shuffle, where=where))
    assert sorted(flat(batches)) == [row for row in range(730) if not where or row % 3]
    windows = np.array(flat(batches)[:480]).reshape(-1, 8) // 8
    # Eight served rows lie in 2.6 chunks on average, and would in 3.8 if blocks crossed chunks.
    assert where or np.mean([len(set(window)) for window in windows]) < 3


def test_later_epochs_also_shuffle_the_spans(path, follow):
    written(path, 2000)
    feed = follow(span_rows=100, batch_size=50)
    epochs = [[batch[0] // 100 for batch in ids_of(feed)][::2] for _ in range(3)]
    assert epochs[0] == sorted(epochs[1]) == sorted(epochs[2]) == list(range(20))
    assert len({tuple(epoch) for epoch in epochs}) == 3


@pytest.mark.parametrize(
    ("options", "rows"),
    [
        ({"shuffle": WINDOW}, 730),
        ({"batch_size": 25}, 600),  # The epoch ends where a span and a batch do.
        ({"where": "token > median(token)", "span_rows": 10, "transport": "tcp"}, 130),
        ({"where": "row_id >= 450", "transport": "grpc"}, 730),
    ],
)
def test_a_live_run_equals_a_later_one_in_its_batches_and_its_states(path, follow, options, rows):
    def run():
        feed = follow(**options)
        return [(ids_of([x]), feed.epoch, feed.state_dict()) for x in feed.iter_steps(40)]

    live = in_background(run)  # Before the store exists.
    with actfeed.Writer(path, **LAYOUT) as writer:
        while writer.num_rows < rows:
            append(writer, min(rows - writer.num_rows, 70))
            writer.commit()
            time.sleep(0.03)
    assert live.result(60) == run()


def test_a_span_is_served_as_soon_as_it_is_committed(path, follow):
    with actfeed.Writer(path, **LAYOUT) as writer:
        append(writer, 250)
        writer.commit()
        feed = follow(batch_size=25)
        assert sorted(flat(ids_of(feed.iter_steps(8)))) == list(range(200))
        for unknown in (lambda: len(feed), lambda: feed.num_rows, lambda: feed.row_ids(8)):
            with pytest.raises(NotYetKnownError, match="still being written"):
                unknown()
        assert feed.gather([249])["x"].tolist() == rows_for([249]).tolist()
        rest = in_background(list, feed)  # `list` asks for a length first.
    assert sorted(flat(ids_of(rest.result(60)))) == list(range(200, 250))


@pytest.mark.parametrize("unit", ["rows", "items"])
@pytest.mark.parametrize("step", [0, 3, 17, 45])
def test_a_state_resumes_on_other_ranks(path, follow, unit, step):
    written(path, 730, items=True)
    options = {"unit": unit, "batch_size": 24 if unit == "rows" else 6, "shuffle": WINDOW}
    options.update(where="token % 9 != median(token) % 9", arrays="row_id")

    def ids(batch):
        return getattr(batch, "feats", batch).tolist()

    feed, sought = follow(**options), follow(**options)
    list(feed.iter_steps(step))
    sought.seek(step)
    state = json.loads(json.dumps(feed.state_dict()))
    assert sought.state_dict() == state
    ranks = [follow(rank=rank, world_size=5, **options) for rank in range(5)]
    for rank in ranks:
        rank.load_state_dict(state)
    for whole, *parts in zip(*(each.iter_steps(20) for each in (feed, *ranks)), strict=True):
        assert flat(map(ids, parts)) == ids(whole)
    assert {(rank.num_rows, len(rank)) for rank in ranks} == {(feed.num_rows, len(feed))}


def test_a_resume_reads_no_span_between_the_first_and_its_own(path, follow):
    written(path, 2000)
    options = {"where": "token > 3", "span_rows": 64}
    feed = follow(**options)
    feed.seek(70)
    state, expected = feed.state_dict(), ids_of(feed.iter_steps(5))
    for shard in range(2, 50):
        shutil.rmtree(path / f"x/c/{shard}")
        (path / f"token/c/{shard}").unlink()
    with serve({"live": path}) as fresh:
        resumed = follow(server=fresh.address, **options)
        resumed.load_state_dict(state)
        assert ids_of(resumed.iter_steps(5)) == expected
        resumed.close()


def test_items_stay_whole_across_spans(path, follow):
    with actfeed.Writer(path, **LAYOUT) as writer:
        append(writer, 95, items=True)
        empty = {"x": rows_for([]), "token": np.empty(0, np.int32)}
        writer.append(empty, lengths=[0, 0])
        append(writer, 300, items=True)
        writer.commit()
        writer.append(empty, lengths=[0])
    options = {"unit": "items", "batch_size": 5}

    def items(feed):
        found = []
        for batch in feed:
            ids, x = batch["row_id"], batch["x"]
            assert x.feats.tolist() == rows_for(ids.feats).tolist()
            found += [ids.feats[part].tolist() for part in ids.layout]
        return sorted(found)

    for span_rows in (4, 95, 101):
        plain = follow(follow=False, span_rows=None, **options)
        assert items(follow(span_rows=span_rows, **options)) == items(plain)


def test_normalize_and_stacks_use_the_first_span(path, follow):
    written(path, 730)
    options = {"arrays": {"x": ["x", "x"], "row_id": "row_id"}, "normalize": "standardize"}
    feed = follow(**options)
    assert feed.factors == follow(follow=False, span_rows=None, store_rows=200, **options).factors
    feed.seek(20)
    batch, factors = next(feed.iter_steps()), feed.factors["x"]
    expected = (torch.from_numpy(rows_for(batch["row_id"])) - factors.shift) * factors.scale
    torch.testing.assert_close(batch["x"][:, 1], expected.float())


def test_a_follower_keeps_its_epoch_when_the_store_grows(path, follow):
    written(path, 330)
    feed = follow()
    state, expected = feed.state_dict(), ids_of(follow().iter_steps(30))
    written(path, 400, "a")
    assert ids_of(feed.iter_steps(30)) == expected
    later = follow()
    assert later.num_rows == 730
    assert ids_of(later.iter_steps(8)) == expected[:8]
    later.load_state_dict(state)
    assert ids_of(later.iter_steps(30)) == expected


def test_a_state_is_refused_by_a_copy_that_has_diverged_since_the_first_span(path, follow):
    writer = actfeed.Writer(path, **LAYOUT)
    append(writer, 200)
    writer.close()
    other = shutil.copytree(path, path.with_name("other"))
    written(path, 400, "a")
    written(other, 400, "a", token=lambda ids: ids % 5)
    feed = follow()
    feed.seek(12)
    with pytest.raises(MismatchError, match="other data"):
        follow("other").load_state_dict(feed.state_dict())
    with pytest.raises(MismatchError, match="follow=True"):
        follow(follow=False, span_rows=None).load_state_dict(feed.state_dict())
    with pytest.raises(MismatchError, match="span_rows=200"):
        follow(span_rows=100).load_state_dict(feed.state_dict())


def test_a_replica_takes_over_in_the_middle_of_a_span(path, follow, daemon):
    written(path, 2000)
    expected = ids_of(follow())
    with serve({"live": path}) as first:
        feed = follow(server=[first.address, daemon.address], prefetch=1)
        served = ids_of(feed.iter_steps(31))
    assert served + ids_of(feed) == expected


def test_a_late_rank_is_served_while_another_waits_for_the_writer(path, follow):
    with actfeed.Writer(path, **LAYOUT) as writer:
        append(writer, 200)
        writer.commit()
        ranks = [follow(rank=rank, world_size=2, shuffle=WINDOW) for rank in range(2)]
        halves = [ids_of(rank.iter_steps(steps)) for rank, steps in zip(ranks, (6, 8), strict=True)]
        assert halves[0][5] + halves[1][5] == ranks[0].row_ids(5).tolist()


def test_a_private_daemon_follows_too(path):
    def run():
        with actfeed.Feed(
            path, follow=True, span_rows=100, arrays=["x", "row_id"], batch_size=30
        ) as feed:
            return ids_of(feed)

    live = in_background(run)
    written(path, 330)
    assert sorted(flat(live.result(60))) == list(range(330))


def test_only_the_timeout_bounds_the_wait_for_a_store(follow):
    with pytest.raises(NotFoundError, match=r"did not appear within 0\.3 s"):
        follow(timeout=0.3)


@pytest.mark.slow
def test_a_live_writer_is_no_timeout_and_a_dead_one_is_named(path, follow, daemon):
    code = (
        "import sys, actfeed\nfrom tests.following import *\n"
        "writer = actfeed.Writer(sys.argv[1], **LAYOUT)\nappend(writer, 200)\nwriter.commit()\n"
        "print(flush=True)\ninput()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code, path], **pipes) as writer:
        try:
            writer.stdout.readline()
            feed = follow(timeout=2, name="starved")
            epoch = in_background(ids_of, feed)
            eventually(lambda: metric(daemon, "actfeed_follower_waiting", run="starved"))
            top = run_cli("top", daemon.metrics_address, "--interval", 2.5, "--json")
            assert json.loads(top.out)["runs"][0]["limit"] == "writer"
            assert not epoch.done()
        finally:
            writer.send_signal(signal.SIGKILL)
    with pytest.raises(UnavailableError, match=rf"process {writer.pid} on .* no sign of life"):
        epoch.result(60)
    written(path, 100, "a")
    assert feed.step == 8
    assert len(flat(ids_of(feed))) == 300 - 8 * 24


def test_a_mixture_follows_its_sources_each_at_its_own_pace(path, daemon):
    written(path.with_name("other"), 90)
    sources = [{"source": "live", "follow": True, "span_rows": 100}, "other"]
    options = {"server": daemon.address, "arrays": ["x", "row_id"], "batch_size": 20}

    def run(state=None):
        with actfeed.Mixture(sources, weights=[9, 1], **options) as mixture:
            if state:
                mixture.load_state_dict(state)
            steps = mixture.iter_steps(until=60)
            return [(ids_of([x]), mixture.epoch, mixture.state_dict()) for x in steps]

    live = in_background(run)
    with actfeed.Writer(path, **LAYOUT) as writer:
        for _ in range(5):
            append(writer, 90)
            writer.commit()
            time.sleep(0.05)
    later = run()
    assert live.result(60) == later
    assert [epoch for _, epoch, _ in later].index(1) == 450 // 18
    assert run(later[13][2]) == later[14:]
    assert run(later[40][2]) == later[41:]


@pytest.mark.parametrize("changed", [None, 470])
def test_aligned_stores_are_compared_span_by_span(path, daemon, changed):
    written(path, 730)
    written(path.with_name("other"), 730, token=lambda ids: ids % 997 + (ids == changed))
    options = {"server": daemon.address, "arrays": ["x", "row_id"], "batch_size": 24}
    stores, served = {"a": "live", "b": "other"}, []
    failure = pytest.raises(MismatchError, match="from row 400 to 600")
    with (
        actfeed.Aligned(stores, follow=True, span_rows=200, **options) as aligned,
        failure if changed else contextlib.nullcontext(),
    ):
        for batch in aligned.iter_steps(40):
            assert ids_of([batch["a"]]) == ids_of([batch["b"]])
            served += batch["a"]["row_id"].tolist()
    assert len(served) == 24 * (400 // 24 if changed else 40)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"subset": [1, 2]}, "subset is for rows that are already stored"),
        ({"store_rows": 5}, "store_rows is for rows"),
        ({"span_rows": 0}, "span_rows"),
        ({"unit": "items"}, "no items"),
        ({"arrays": "x[*]"}, "cannot be followed"),
        ({"where": "token < 0"}, "selection is empty"),
        ({"batch_size": 999}, "larger than the 330 rows"),
    ],
)
def test_what_cannot_be_followed_is_refused(path, follow, options, named):
    with actfeed.Writer(path) as writer:
        writer.append({"x": np.ones((330, 2, 4), "f4"), "token": np.arange(330)})
    with pytest.raises(InvalidArgumentError, match=named):
        next(follow(**options).iter_steps())


def test_a_follower_is_not_dealt_to_workers(path, follow):
    written(path, 100)
    with pytest.raises(InvalidArgumentError, match="num_workers=0"):
        pickle.dumps(follow())
    loader = torch.utils.data.DataLoader(follow(), batch_size=None)
    assert sorted(flat(ids_of(loader))) == list(range(100))
