"""The engine without gRPC: streams are cursors, driven from the test's own threads."""

import contextlib
import math

import numpy as np

from actfeed_server.engine.catalog import Catalog, Served
from actfeed_server.engine.engine import Engine
from actfeed_server.engine.spec import FeedSpec, OutputSpec, StreamSpec
from actfeed_server.limits import Limits
from actfeed_server.memory.budget import Budget
from actfeed_storage.order.rows import Position, Share
from actfeed_storage.read.opening import ReadOptions
from tests.support import rows_for


class Caller:
    resting_since = math.inf

    def __init__(self):
        self.stack = contextlib.ExitStack()

    def progress(self, *_):
        pass

    check_open = progress


class Stream:
    """Checks every row that it is served against the row's id."""

    def __init__(self, engine, spec, rank, ranks, step, parcel_batches):
        self.caller = Caller()
        self.close = self.caller.stack.close
        feed = engine.open_feed(spec, self.caller)
        start = Position(0, 0).advanced(step, feed.order.batch_count)
        wanted = StreamSpec(start, Share(rank, rank + 1, ranks), parcel_batches, 8)
        self.cursor = engine.open_cursor(feed, wanted, self.caller)
        self._ready = []

    def take(self, count):
        """The row ids of the next batches."""
        while len(self._ready) < count:
            parcel = self.cursor.next_parcel(1 << 20)
            parcel.fill(data := np.empty(parcel.size, np.uint8))
            parcel.release()
            width = self.cursor.job.feed.pinned.read_bytes // 4
            rows = data[: len(parcel.ids) * 4 * width].view("f4").reshape(-1, width)
            np.testing.assert_array_equal(rows, rows_for(parcel.ids, width))
            self._ready += [
                ids.tolist() for ids in np.split(parcel.ids, np.cumsum(parcel.sizes))[:-1]
            ]
        taken, self._ready = self._ready[:count], self._ready[count:]
        return taken


class Bench(contextlib.ExitStack):
    """An engine that serves one store of `write_store`. Leaving the `with` closes its streams."""

    def __init__(self, path, memory, **options):
        super().__init__()
        self.reads = []
        self.budget = Budget(int(memory))
        catalog = Catalog(Served({"s": str(path)}), ReadOptions())
        self.engine = Engine(catalog, self.budget, self, Limits(), threads=2)
        self._options = {"outputs": (OutputSpec(("x",)),), "batch_size": 64, **options}

    def read(self, store, chunks, nbytes, seconds):
        self.reads.append(nbytes)

    def hit(self, store, chunks):
        pass

    def spec(self, **options):
        return FeedSpec(**{"store": "s", **self._options, **options})

    def caller(self):
        self.enter_context((caller := Caller()).stack)
        return caller

    def stream(self, rank=0, ranks=1, step=0, parcel_batches=1, **options):
        stream = Stream(self.engine, self.spec(**options), rank, ranks, step, parcel_batches)
        self.callback(stream.close)
        return stream

    def expected(self, steps, rank=0, ranks=1, **options):
        """Straight from the order."""
        with (caller := Caller()).stack:
            order = self.engine.open_feed(self.spec(**options), caller).order
        places = (Position(0, 0).advanced(step, order.batch_count) for step in steps)
        share = Share(rank, rank + 1, ranks)
        return [order.batches(e, b, b + 1, share).ids.tolist() for e, b in places]
