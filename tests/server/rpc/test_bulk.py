"""The bulk port, as a client in another language would use it."""

import contextlib
import socket

import numpy as np
import psutil
import pytest

from actfeed_proto import bulk
from actfeed_proto.errors import AccessDeniedError, InvalidArgumentError, UnavailableError
from actfeed_proto.v1 import actfeed_pb2 as pb
from actfeed_server.limits import Limits
from tests.daemons import eventually, metric, serve
from tests.server.calls import Caller, credit, finish, spec, start, token_of, wait_for, write_tokens
from tests.server.certificates import Authority
from tests.support import rows_for, write_store

ROWS, WIDTH = 8192, 1000
WHOLE = spec(
    "wide", batch_size=ROWS, shuffle=pb.Shuffle(mode="NONE")
)  # Far more than sockets hold.


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return write_store(tmp_path_factory.mktemp("wide") / "wide.zarr", ROWS, WIDTH)


def connect(offer):
    connection = socket.create_connection(("127.0.0.1", offer.port), timeout=60)
    assert read(connection, bulk.GREETING_BYTES) == offer.greeting
    return connection


def admitted(offer):
    (connection := connect(offer)).sendall(offer.tickets[0])
    assert connection.recv(1) == bulk.ADMITTED
    return connection


def answer_to(offer, ticket):
    with connect(offer) as connection:
        connection.sendall(ticket)
        return connection.recv(1)


def read(connection, size):
    """Fewer bytes only if the daemon has closed the connection."""
    with connection.makefile("rb", 0) as file:
        data = bytearray()
        while len(data) < size and (more := file.read(min(size - len(data), 1 << 20))):
            data += more
    return bytes(data)


def is_at_rest(daemon):
    return not (daemon.engine.budget.usage().reserved or daemon.service.calls.current())


def test_a_ticket_admits_one_connection_and_only_while_its_stream_lasts(wide):
    with serve({"wide": wide}) as daemon, Caller(daemon.address) as caller:
        call = caller.open("Stream", start(feed=WHOLE, bulk_connections=2))
        offer = wait_for(call, "bulk")
        assert answer_to(offer, bytes(bulk.TICKET_BYTES)) == b""
        with admitted(offer) as connection:
            assert answer_to(offer, offer.tickets[0]) == b""
            call.cancel()
            assert connection.recv(1) == b""
        assert answer_to(offer, offer.tickets[1]) == b""
        assert metric(daemon, "actfeed_refusals_total", reason="ticket") == 3


def test_a_ticket_may_come_a_byte_at_a_time(daemon):
    with Caller(daemon.address) as caller:
        offer = wait_for(call := caller.open("Stream", start(bulk_connections=1)), "bulk")
        with connect(offer) as connection:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            for byte in offer.tickets[0]:
                connection.sendall(bytes([byte]))
                connect(offer).close()  # A round trip, in which the daemon sees that byte.
            assert connection.recv(1) == bulk.ADMITTED
            call.cancel()


def test_a_stream_cannot_have_both_a_ring_and_bulk_connections(daemon):
    with Caller(daemon.address) as caller, pytest.raises(InvalidArgumentError, match="one of them"):
        caller.ask("Stream", start(ring_slots=4, bulk_connections=1))


def test_connections_without_a_ticket_make_way_for_one_that_has(store):
    limits = Limits(streams=2, stall_seconds=600)
    with (
        serve({"acts": store}, limits=limits) as daemon,
        Caller(daemon.address) as caller,
        contextlib.ExitStack() as stack,
    ):
        offer = wait_for(call := caller.open("Stream", start(bulk_connections=1)), "bulk")
        strangers = [stack.enter_context(connect(offer)) for _ in range(80)]
        stack.enter_context(admitted(offer))
        assert [stranger.recv(1) for stranger in strangers[:17]] == [b""] * 17
        assert metric(daemon, "actfeed_refusals_total", reason="ticket") == 17
        call.cancel()


def test_a_connection_or_a_stream_that_waits_for_the_other_is_ended(store):
    with serve({"acts": store}, limits=Limits(stall_seconds=1)) as daemon:
        with Caller(daemon.address) as caller:
            offer = wait_for(call := caller.open("Stream", start(bulk_connections=1)), "bulk")
            with connect(offer) as connection:
                assert connection.recv(1) == b""
            with pytest.raises(UnavailableError, match="no bulk connection came in 1 s"):
                finish(call)
        eventually(lambda: is_at_rest(daemon))


def test_a_client_that_never_reads_its_rows_gives_its_memory_back(wide):
    limits = Limits(stall_seconds=2)
    with serve({"wide": wide}, limits=limits) as daemon, Caller(daemon.address) as caller:
        call = caller.open("Stream", start(feed=WHOLE, bulk_connections=1), credit(parcels=1))
        with admitted(wait_for(call, "bulk")):
            with pytest.raises(UnavailableError, match="read no rows in 2 s"):
                finish(call)
            eventually(lambda: is_at_rest(daemon))
        assert metric(daemon, "actfeed_refusals_total", reason="stalled") == 1


def test_a_client_that_stops_mid_parcel_holds_no_memory_and_then_gets_the_rest(wide):
    with serve({"wide": wide}, "96MiB") as daemon, Caller(daemon.address) as caller:
        call = caller.open("Stream", start(feed=WHOLE, bulk_connections=1), credit(parcels=1))
        with admitted(wait_for(call, "bulk")) as connection:
            size = ROWS * WIDTH * 4
            assert bulk.STRIPE.unpack(read(connection, bulk.STRIPE.size)) == (0, size, 0, size)
            data = read(connection, 12_345)
            budget = daemon.engine.budget
            newcomer = daemon.engine.reserve(80 << 20, "another feed")
            eventually(lambda: sum(budget.usage()[1:4]) <= budget.limit)
            data += read(connection, size - len(data))
            newcomer.release()
            assert wait_for(call, "parcel").in_bulk
            call.cancel()
    assert data == rows_for(np.arange(ROWS), WIDTH).tobytes()


@pytest.mark.parametrize("ending", ["revocation", "drain"])
def test_a_connection_ends_mid_parcel_with_its_token_or_its_daemon(wide, tmp_path, ending):
    tokens = write_tokens(tmp_path / "tokens.toml", job=None)
    with (
        serve({"wide": wide}, tokens=tokens) as daemon,
        Caller(daemon.address, token_of("job")) as caller,
    ):
        call = caller.open("Stream", start(feed=WHOLE, bulk_connections=1), credit(parcels=1))
        with admitted(wait_for(call, "bulk")) as connection:
            _, size, *_ = bulk.STRIPE.unpack(read(connection, bulk.STRIPE.size))
            if ending == "drain":
                assert daemon.drain(60) == 0
            else:
                write_tokens(tokens, other=None)
                daemon.tokens.reload()
                daemon.service.end_revoked()
            with pytest.raises(UnavailableError if ending == "drain" else AccessDeniedError):
                finish(call)
            eventually(lambda: is_at_rest(daemon))
            assert len(read(connection, size)) < size


def test_there_is_no_bulk_port_with_tls_or_a_unix_socket_or_when_it_is_off(store, tmp_path):
    cert, key = Authority(tmp_path, "lab").issue("daemon")
    unix = {"listen": f"unix:{tmp_path}/s"}
    for settings in ({"tls_cert": cert, "tls_key": key}, unix, {"bulk_port": None}):
        before = listening()
        with serve({"acts": store}, metrics=None, **settings) as daemon:
            opened = {f"{host}:{port}" for host, port in listening() - before}
            assert opened == (set() if settings is unix else {daemon.address})


def test_the_bulk_port_is_the_one_asked_for_at_the_daemons_own_host(store):
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))  # Keeps the port from other tests, but not from a listener.
        port = holder.getsockname()[1]
        with serve({"acts": store}, bulk_port=port):
            assert [host for host, own in listening() if own == port] == ["127.0.0.1"]
            with pytest.raises(InvalidArgumentError, match=f"127.0.0.1:{port}.*--bulk-port"):
                serve({"acts": store}, bulk_port=port)


def listening():
    """This process's TCP listeners. gRPC's take IPv4 connections on IPv6 sockets."""
    own = [c.laddr for c in psutil.Process().net_connections("tcp") if c.status == "LISTEN"]
    return {(host.removeprefix("::ffff:"), port) for host, port in own}


@pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="needs IPv6")
def test_the_ipv4_wildcard_takes_both_families_as_it_does_for_grpc(store):
    with serve({"acts": store}, listen="0.0.0.0:0", insecure=True) as daemon:
        for host in ("127.0.0.1", "::1"):
            try:
                socket.create_connection((host, int(daemon.address.rpartition(":")[2]))).close()
            except OSError:
                pytest.skip(f"gRPC is not at {host} here")
            with socket.create_connection((host, daemon.bulk.port), timeout=60) as connection:
                assert len(read(connection, bulk.GREETING_BYTES)) == bulk.GREETING_BYTES


def test_every_stream_may_make_all_its_connections_before_it_shows_a_ticket(store):
    with (
        serve({"acts": store}, limits=Limits(streams=10)) as daemon,
        contextlib.ExitStack() as stack,
    ):
        offer, _ = stack.enter_context(daemon.bulk.offer(1))
        first, *_ = [stack.enter_context(connect(offer)) for _ in range(10 * bulk.MOST_CONNECTIONS)]
        first.sendall(offer.tickets[0])
        assert first.recv(1) == bulk.ADMITTED
