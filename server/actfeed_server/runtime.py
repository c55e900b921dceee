"""The parts of a daemon that all calls share."""

from actfeed_proto import local
from actfeed_proto.v1 import actfeed_pb2 as pb
from actfeed_server.cache.budget import Budget
from actfeed_server.cache.tables import Tables
from actfeed_server.call import Call
from actfeed_server.catalog import Catalog
from actfeed_server.feeds import Feed, open_feed
from actfeed_server.limits import check_limit
from actfeed_server.metrics import Metrics
from actfeed_server.outputs import View, check_pin, open_view
from actfeed_server.rings import RingDesk
from actfeed_server.settings import Settings
from actfeed_server.threads import ElasticPool
from actfeed_storage.native import NativeStore


class Runtime:
    def __init__(self, settings: Settings) -> None:
        self.limits = settings.limits
        self.catalog = Catalog(settings)
        self.budget = Budget(settings.memory)
        self.tables = Tables(self.budget)
        self.metrics = Metrics(self.budget, self.catalog.names)
        self.gatherers = ElasticPool(settings.threads, "actfeed-gather")
        self.rings = RingDesk() if local.SUPPORTED else None

    def open_feed(self, call: Call, spec: pb.FeedSpec) -> Feed:
        feed = open_feed(self.open_view(spec), spec, self.tables, call.stack, call.progress)
        nbytes = feed.order.batch_rows() * sum(output.row_bytes for output in feed.view.outputs)
        remedy = "lower the batch size, or ask for fewer arrays"
        check_limit("batch bytes", nbytes, self.limits.batch_bytes, "bytes in a step", remedy)
        return feed

    def open_view(self, spec: pb.FeedSpec) -> View:
        return open_view(self.catalog.latest(spec.store), spec)

    def check_not_replaced(self, view: View, spec: pb.FeedSpec) -> None:
        """A diverged copy's chunks pass every check of their own, so look at its commits."""
        if isinstance(view.store, NativeStore):
            check_pin(self.catalog.latest(spec.store).store, spec, view.rows)

    def reserve(self, call: Call, nbytes: int, what: str) -> None:
        """Take `nbytes` of the budget until the call ends."""
        call.stack.callback(self.budget.reserve(nbytes, what))
        call.reserved_bytes += nbytes

    def close(self) -> None:
        if self.rings:
            self.rings.close()
