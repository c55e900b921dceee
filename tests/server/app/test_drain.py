from concurrent.futures import ThreadPoolExecutor

import pytest
from grpc_health.v1 import health_pb2

from actfeed_proto.errors import UnavailableError
from actfeed_proto.v1 import actfeed_pb2 as pb
from actfeed_proto.wire import SERVICE
from tests.daemons import eventually, serve
from tests.server.calls import WATCH, Caller, finish, health_name
from tests.support import ids_of

UPLOAD = pb.SubsetPiece(store="acts", form="bits", size=1)


@pytest.mark.parametrize("transport", ["auto", "tcp", "grpc"])
def test_a_feed_moves_to_a_replica_with_nothing_lost(store, daemon, open_feed, transport):
    subset = list(range(0, 1000, 3))
    with serve({"acts": store}) as leaving, ThreadPoolExecutor() as pool:
        replicas = [leaving.address, daemon.address]
        with open_feed(server=replicas, transport=transport, subset=subset) as feed:
            batches = ids_of(feed.iter_steps(5))
            assert leaving.service.calls.current()
            drained = pool.submit(leaving.drain, 60)
            batches += ids_of(feed.iter_steps(50))
            assert drained.result() == 0
            batches += ids_of(feed.iter_steps(300))
    assert batches == ids_of(open_feed(subset=subset).iter_steps(355))


def test_a_drain_fails_health_checks_and_lets_open_calls_finish(store):
    with (
        serve({"acts": store}, health="127.0.0.1:0") as daemon,
        Caller(daemon.address) as caller,
        Caller(daemon.health_address) as probe,
        ThreadPoolExecutor() as pool,
    ):
        assert probe.open(f"/{SERVICE}/ListStores", b"").code().name == "UNIMPLEMENTED"
        watch = probe.open(WATCH, health_pb2.HealthCheckRequest(service=SERVICE))
        assert health_name(next(watch)) == "SERVING"
        upload = caller.open("PutSubset", UPLOAD)
        eventually(daemon.service.calls.current)
        drained = pool.submit(daemon.drain, 60)
        assert health_name(next(watch)) == "NOT_SERVING"
        assert probe.health() == caller.health(SERVICE) == "NOT_SERVING"
        with pytest.raises(UnavailableError, match="shutting down"):
            caller.stores()
        upload.send(pb.SubsetPiece(data=b"\1"))
        upload.send(None)
        assert pb.PutSubsetResponse.FromString(*finish(upload)).digest
        assert drained.result() == 0


def test_a_drain_does_not_wait_for_ever(store):
    with serve({"acts": store}) as daemon, Caller(daemon.address) as caller:
        upload = caller.open("PutSubset", UPLOAD)
        eventually(daemon.service.calls.current)
        assert daemon.drain(0.1) == 1
        with pytest.raises(UnavailableError):
            finish(upload)
