"""A mixture is joined ahead of time, and its daemons still hear only of the trainer."""

import gc
import queue
import threading
import time

import pytest

import actfeed
from actfeed._core.epochs import Epoch
from actfeed._core.prefetch import Prefetcher
from actfeed._remote.receiver import Batch, Caller, Tally
from actfeed._torch.joining import Joiner
from actfeed.errors import UnavailableError
from actfeed_server.limits import Limits
from actfeed_storage.order.rows import Position
from tests.daemons import eventually, metric, serve
from tests.support import ids_of

OPTIONS = {"weights": [1, 2], "arrays": ["x", "row_id"], "batch_size": 30}


@pytest.fixture
def joins(monkeypatch):
    """The thread of each join."""
    threads, join = [], Joiner.__call__

    def noted(self, values):
        threads.append(threading.current_thread())
        return join(self, values)

    monkeypatch.setattr(Joiner, "__call__", noted)
    return threads


def test_batches_are_joined_ahead_of_time_and_counted_only_when_taken(daemon, joins):
    with actfeed.Mixture(["acts"] * 2, server=daemon.address, prefetch=3, **OPTIONS) as mixture:
        assert ids_of(mixture.iter_steps(2)) == [mixture.row_ids(n)[1].tolist() for n in (0, 1)]
        eventually(lambda: len(joins) == 2 + 3)
        assert [(each["batches"], each["rows"]) for each in mixture.stats()] == [(2, 20), (2, 40)]
        assert mixture.state_dict()["step"] == 2
    assert len(joins) == 2 + 3
    assert threading.current_thread() not in joins


def test_without_prefetch_a_batch_is_joined_on_demand(daemon, joins):
    with actfeed.Mixture(["acts"] * 2, server=daemon.address, prefetch=0, **OPTIONS) as mixture:
        list(mixture.iter_steps(2))
    assert joins == [threading.current_thread()] * 2


@pytest.mark.parametrize("ending", ["close", "garbage"])
def test_a_mixture_leaves_no_thread_or_stream(store, ending):
    gc.collect()
    before = set(threading.enumerate())
    with serve({"acts": store}) as daemon:
        mixture = actfeed.Mixture(["acts"] * 2, server=daemon.address, **OPTIONS)
        for step in (0, 70, 3):
            mixture.seek(step)
            assert ids_of(mixture.iter_steps(1)) == [mixture.row_ids(step)[1].tolist()]
        own = [t for t in set(threading.enumerate()) - before if t.name == "actfeed-prefetch"]
        assert len(own) == 3
        if ending == "close":
            mixture.close()
        del mixture
        eventually(lambda: not any(thread.is_alive() for thread in own))
        eventually(lambda: not metric(daemon, "actfeed_open_streams"))


def test_a_mixture_carries_on_after_its_idle_streams_were_ended(store):
    with (
        serve({"acts": store}, limits=Limits(idle_seconds=0.4)) as daemon,
        actfeed.Mixture(["acts"] * 2, server=daemon.address, **OPTIONS) as mixture,
    ):
        batches = ids_of(mixture.iter_steps(2))
        eventually(lambda: metric(daemon, "actfeed_refusals_total", reason="idle") >= 2)
        batches += ids_of(mixture.iter_steps(20))
        assert batches == [mixture.row_ids(step)[1].tolist() for step in range(22)]


class Scripted:
    """A stream in which `get` does whatever the test sends it, and then gives the next batch."""

    def __init__(self, start, caller):
        self.position, self.caller, self.actions = start, caller, queue.SimpleQueue()

    def get(self):
        value = self.actions.get()()
        position, self.position = self.position, self.position.advanced(1, 10)
        return Batch(position, value, [])

    def close(self):
        self.actions.put(fail)


def fail():
    raise UnavailableError("no daemon")


@pytest.fixture
def scripted():
    streams, warnings = [], []

    def opened(start, caller):
        streams.append(Scripted(start, caller))
        if len(streams) > 1:
            streams[-1].actions.put(lambda: "again")
        return streams[-1]

    caller = Caller(lambda _, message: warnings.append((message, threading.current_thread())))
    prefetcher = Prefetcher(opened, Position(0, 0), Epoch(10, 1), 2, caller)
    yield prefetcher, streams[0], caller, warnings
    prefetcher.close()


def test_the_streams_hear_of_the_trainers_waiting_and_step_and_warn_on_its_thread(scripted):
    prefetcher, stream, caller, warnings = scripted
    time.sleep(0.01)
    assert stream.caller.clock() == 0  # Only the prefetcher's thread has waited.

    def once_the_trainer_waits():
        eventually(stream.caller.clock)
        stream.caller.warn(Tally(), "slow")
        return stream.caller.step

    stream.actions.put(once_the_trainer_waits)
    caller.step = 7
    assert prefetcher.get().value == 7
    assert warnings == [("slow", threading.current_thread())]
    waited = stream.caller.clock()
    time.sleep(0.01)
    assert stream.caller.clock() == waited > 0


def test_daemons_given_up_on_while_nobody_waited_are_tried_again(scripted):
    prefetcher, stream, _, _ = scripted
    threads = []
    stream.actions.put(lambda: threads.append(threading.current_thread()))
    stream.actions.put(fail)
    prefetcher.get()
    threads[0].join()
    assert prefetcher.get()[:2] == (Position(0, 1), "again")


def test_daemons_given_up_on_while_the_trainer_waits_are_an_error(scripted):
    prefetcher, stream, _, _ = scripted
    stream.actions.put(lambda: eventually(stream.caller.clock) and fail())
    with pytest.raises(UnavailableError):
        prefetcher.get()
