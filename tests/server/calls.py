"""Bare gRPC calls, as a client in another language would make them."""

import contextlib
import queue

import grpc
import numpy as np
from grpc_health.v1 import health_pb2

from actfeed_proto import status
from actfeed_proto.v1 import actfeed_pb2 as pb
from actfeed_proto.wire import SERVICE

CHECK, WATCH = "/grpc.health.v1.Health/Check", "/grpc.health.v1.Health/Watch"


def spec(store="acts", **fields):
    return pb.FeedSpec(store=store, **{"batch_size": 100, **fields})


def start(store="acts", **fields):
    return pb.StreamRequest(start=pb.Start(**{"feed": spec(store), **fields}))


def credit(**fields):
    return pb.StreamRequest(credit=pb.Credit(**fields))


def requests_for(store):
    """A good call of every method that touches a store."""
    ids = np.arange(4).tobytes()
    return {
        "PutSubset": [pb.SubsetPiece(store=store, form="ids", size=len(ids), data=ids)],
        "DescribeStore": [pb.DescribeStoreRequest(store=store)],
        "OpenFeed": [spec(store)],
        "Stream": [start(store), credit(parcels=1)],
        "GetRowIds": [pb.RowIdsRequest(feed=spec(store))],
        "Gather": [pb.GatherRequest(feed=spec(store), row_ids=ids)],
        "GetSpan": [pb.SpanRequest(feed=spec(store, follow=pb.Follow()))],
        "SetPlace": [pb.Place(store=store, follower="0" * 32, lease_seconds=1)],
        "GetMoments": [pb.MomentsRequest(feed=spec(store), array="x")],
    }


class Caller(contextlib.ExitStack):
    """One connection. Leaving the `with` ends its calls."""

    def __init__(self, address, token=None, options=()):
        super().__init__()
        options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1), *options]
        self._channel = self.enter_context(grpc.insecure_channel(address, options))
        self._metadata = [("authorization", f"Bearer {token}")] if token else []

    def open(self, method, *requests):
        """A call that stays open. `call.send(request)` adds one, and None closes its side."""
        outbox = queue.SimpleQueue()
        for request in requests:
            outbox.put(request)
        path = method if "/" in method else f"/{SERVICE}/{method}"
        stub = self._channel.stream_stream(path, _serialized)
        call = stub(iter(outbox.get, None), metadata=self._metadata, timeout=60)
        call.send = outbox.put
        self.callback(outbox.put, None)
        return call

    def ask(self, method, *requests):
        return finish(self.open(method, *requests, None))

    def stores(self):
        [reply] = self.ask("ListStores", pb.ListStoresRequest())
        return list(pb.ListStoresResponse.FromString(reply).stores)

    def health(self, service=""):
        [reply] = self.ask(CHECK, health_pb2.HealthCheckRequest(service=service))
        return health_name(reply)


def health_name(reply):
    response = health_pb2.HealthCheckResponse
    return response.ServingStatus.Name(response.FromString(reply).status)


def finish(call):
    """The rest of a call's replies, or its error with actfeed's type."""
    try:
        return list(call)
    except grpc.RpcError as failure:
        raise status.from_rpc_error(failure) from failure


def wait_for(call, kind):
    """The next reply that is a `kind`, such as a parcel."""
    return next(getattr(r, kind) for r in map(pb.Reply.FromString, call) if r.HasField(kind))


def write_tokens(path, **stores_by_name):
    """Each name's token is `token_of(name)`. With None for its stores, it covers all."""
    entries = [
        f'[[tokens]]\nname = "{name}"\ntoken = "{token_of(name)}"\n'
        + ("" if stores is None else f"stores = {stores}\n")
        for name, stores in stores_by_name.items()
    ]
    path.write_text("\n".join(entries))
    return path


def token_of(name):
    return f"s3cret-0123456789-{name}"


def _serialized(request):
    return request if isinstance(request, bytes) else request.SerializeToString()
