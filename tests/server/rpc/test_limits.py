import socket
from threading import enumerate as threads

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2

from actfeed_proto.errors import LimitError, UnavailableError
from actfeed_proto.v1 import actfeed_pb2 as pb
from actfeed_server.app import listening
from actfeed_server.limits import Limits
from tests.daemons import eventually, metric, serve
from tests.server.calls import (
    CHECK,
    WATCH,
    Caller,
    credit,
    finish,
    requests_for,
    spec,
    start,
    wait_for,
)
from tests.storage.zarrs import edit_json, write_array
from tests.support import ids_of, write_store

REFLECT = "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"
IDS = np.zeros(Limits.gather_rows + 1, np.int64).tobytes()


def reserved(daemon):
    return daemon.engine.budget.usage().reserved


def is_at_rest(daemon):
    return not (reserved(daemon) or daemon.service.calls.current())


@pytest.fixture(scope="module")
def impatient(store, tmp_path_factory):
    wide = write_store(tmp_path_factory.mktemp("wide") / "wide.zarr", width=2048)
    limits = Limits(stall_seconds=0.4, idle_seconds=0.4)
    with serve({"acts": store, "wide": wide}, limits=limits) as daemon:
        yield daemon


@pytest.mark.parametrize(
    ("limit", "method", "requests"),
    [
        ("subset size", "PutSubset", [pb.SubsetPiece(store="acts", form="ids", size=1 << 60)]),
        ("prefetch depth", "Stream", [start(ring_slots=1029)]),
        ("prefetch depth", "Stream", [start(), credit(parcels=1025)]),
        ("gather size", "Gather", [pb.GatherRequest(feed=spec(), row_ids=IDS)]),
        ("arrays", "DescribeStore", [pb.DescribeStoreRequest(store="acts", arrays=["x"] * 4097)]),
    ],
)
def test_a_request_past_a_limit_is_refused_by_name(daemon, limit, method, requests):
    with Caller(daemon.address) as caller, pytest.raises(LimitError, match=f"limit .* on {limit};"):
        finish(caller.open(method, *requests))
    assert metric(daemon, "actfeed_refusals_total", reason=limit.replace(" ", "_"))


@pytest.mark.parametrize("transport", ["auto", "tcp", "grpc"])
def test_prefetch_may_reach_its_limit_and_no_further(store, open_feed, transport):
    with serve({"acts": store}, limits=Limits(prefetch=8)) as daemon:
        options = {"server": daemon.address, "transport": transport}
        with open_feed(prefetch=8, **options) as feed:
            assert len(ids_of(feed.iter_steps(30))) == 30
        with pytest.raises(LimitError, match=r"9 batches ahead.*lower prefetch"):
            next(iter(open_feed(prefetch=9, **options)))


def test_too_large_a_batch_is_refused_when_the_feed_opens(store, open_feed):
    with serve({"acts": store}, limits=Limits(batch_bytes=6400)) as daemon:
        assert open_feed(server=daemon.address, arrays="x", batch_size=100).num_rows
        with pytest.raises(LimitError, match=r"6,464 bytes .* 6,400 on batch bytes"):
            open_feed(server=daemon.address, arrays="x", batch_size=101)


def test_too_large_a_chunk_is_refused_before_it_is_decoded(tmp_path):
    write_array(tmp_path, np.ones((4, 1024), "f4"), (4, 1024), "x", zarr_format=2)
    edit_json(tmp_path / "x" / ".zarray", shape=[1 << 20, 1024], chunks=[1 << 20, 1024])
    with serve({"acts": tmp_path}) as daemon, Caller(daemon.address) as caller:
        with pytest.raises(LimitError, match=r"1\.0 GiB on decoded chunk size"):
            caller.ask("OpenFeed", spec())
        assert not reserved(daemon)


def test_a_full_daemon_refuses_streams_and_answers_the_rest(store):
    with (
        serve({"acts": store}, limits=Limits(streams=2)) as daemon,
        Caller(daemon.address) as caller,
    ):
        streams = [caller.open("Stream", start(), credit(parcels=1)) for _ in range(2)]
        for stream in streams:
            wait_for(stream, "parcel")
        with pytest.raises(LimitError, match="limit of 2 open streams"):
            caller.ask("Stream", start())
        assert caller.stores() == ["acts"]
        streams.pop().cancel()
        eventually(lambda: len(daemon.service.calls.current()) == 1)
        assert caller.ask("Stream", *requests_for("acts")["Stream"])


def test_health_answers_when_every_kind_of_call_is_stalled(store):
    with (
        serve({"acts": store}, limits=Limits(streams=2)) as daemon,
        Caller(daemon.address) as caller,
    ):
        stalled = [caller.open(method) for method in ("Stream", "OpenFeed") for _ in range(80)]
        eventually(lambda: len(daemon.service.calls.current()) == 66)
        with pytest.raises(LimitError, match="limit of 64 open calls"):
            caller.stores()
        standard = [caller.open(method) for method in (CHECK, REFLECT) for _ in range(50)]
        standard += [caller.open(WATCH, health_pb2.HealthCheckRequest()) for _ in range(50)]
        eventually(lambda: sum(not call.done() for call in standard[:100]) <= 64)
        assert caller.health() == "SERVING"
        for call in stalled:
            call.cancel()
        eventually(lambda: is_at_rest(daemon))


def test_a_client_that_sends_no_request_loses_its_place(impatient):
    with Caller(impatient.address) as caller:
        for call in [caller.open(method) for method in ("ListStores", *requests_for("acts"))]:
            with pytest.raises(UnavailableError, match=r"no request came within 0\.4 s"):
                finish(call)
        eventually(lambda: is_at_rest(impatient))


@pytest.mark.parametrize("trickle", [False, True])
def test_a_stalled_upload_gives_its_memory_back(impatient, trickle):
    with Caller(impatient.address) as caller:
        call = caller.open("PutSubset", pb.SubsetPiece(store="acts", form="bits", size=1 << 20))
        if trickle:
            eventually(lambda: call.send(pb.SubsetPiece(data=b"1")) or call.done())
        with pytest.raises(UnavailableError, match="upload stalled"):
            finish(call)
        eventually(lambda: is_at_rest(impatient))


def test_a_client_that_never_reads_gives_its_memory_back(impatient):
    with Caller(impatient.address, options=[("grpc.http2.bdp_probe", 0)]) as caller:
        call = caller.open("Stream", start("wide"), credit(parcels=1000))
        eventually(lambda: metric(impatient, "actfeed_refusals_total", reason="stalled"))
        eventually(lambda: is_at_rest(impatient))
        with pytest.raises(grpc.RpcError):
            list(call)


def test_an_idle_stream_gives_its_memory_back_even_if_its_client_never_reads(impatient):
    with Caller(impatient.address) as caller:
        call = caller.open("Stream", start(), credit(parcels=1))
        wait_for(call, "parcel")
        eventually(lambda: is_at_rest(impatient))
        with pytest.raises(UnavailableError, match=r"asked for nothing in 0\.4 s"):
            finish(call)


@pytest.mark.parametrize("transport", ["auto", "tcp", "grpc"])
def test_a_feed_carries_on_after_its_idle_stream_was_ended(impatient, open_feed, transport):
    def idled():
        return metric(impatient, "actfeed_refusals_total", reason="idle")

    with open_feed(server=impatient.address, transport=transport) as feed:
        batches, before = ids_of(feed.iter_steps(2)), idled()
        eventually(lambda: idled() > before)
        eventually(lambda: "actfeed-prefetch" not in [thread.name for thread in threads()])
        eventually(lambda: is_at_rest(impatient))
        assert batches + ids_of(feed.iter_steps(20)) == ids_of(open_feed().iter_steps(22))


def test_a_silent_connection_to_the_metrics_port_is_closed(store, monkeypatch):
    monkeypatch.setattr(listening, "_HTTP_SECONDS", 0.1)
    with serve({"acts": store}) as daemon:
        address = listening.split_address(daemon.metrics_address, "--metrics")
        with socket.create_connection(address, timeout=20) as connection:
            assert connection.recv(1) == b""
