"""Which transport a feed gets, and that the bulk path gives the batches of the others."""

import contextlib
import itertools
import socket
import threading

import numpy as np
import pytest
import torch

import actfeed
from actfeed._remote import dialing, receiver, stripes, transports
from actfeed.errors import InvalidArgumentError, MismatchError, UnavailableError
from actfeed_server.app.settings import Settings
from actfeed_server.engine.cursor import StreamParcel
from actfeed_server.limits import Limits
from actfeed_server.rpc import service
from actfeed_server.rpc.inbox import Inbox
from tests.daemons import metric, serve
from tests.server.certificates import Authority
from tests.support import ids_of, rows_for, write_store

LENGTHS = [0, 3, 1, 0, 700, 12, 7, 0, 40, 2, 130] * 4
WIDTH = 501  # Rows are no multiple of the outputs' alignment.


@pytest.fixture(scope="module")
def layers(tmp_path_factory):
    ids = np.arange(sum(LENGTHS))
    arrays = {"x": rows_for(ids, WIDTH), "y": -rows_for(ids, WIDTH), "flag": ids % 3 == 0}
    with actfeed.Writer(path := tmp_path_factory.mktemp("layers") / "s", chunk_rows=16) as writer:
        writer.append(arrays, lengths=LENGTHS)
    return path


@pytest.fixture
def far_daemon(store):
    """A daemon that seems to be on another host."""
    with serve({"acts": store}) as daemon:
        daemon.rings._listener.shutdown(socket.SHUT_RDWR)
        yield daemon


@pytest.fixture
def dials(monkeypatch):
    """The targets of each try at a bulk port."""
    tried, dial = [], dialing.dial

    def noted(targets, *rest):
        tried.extend([targets] if targets else [])
        return dial(targets, *rest)

    monkeypatch.setattr(dialing, "dial", noted)
    return tried


@pytest.fixture
def closed_port():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        yield unheard.getsockname()[1]


@contextlib.contextmanager
def firewall(daemon, fault):
    """Lets the handshake and a few bytes through to the bulk port, then resets or drops."""
    port, held = daemon.bulk.port, []

    def relay(client):
        with contextlib.suppress(OSError):
            held.extend([client, server := socket.create_connection(("127.0.0.1", port))])
            client.sendall(server.recv(16, socket.MSG_WAITALL))
            server.sendall(client.recv(16, socket.MSG_WAITALL))
            client.sendall(server.recv(1))
            client.sendall(server.recv(200, socket.MSG_WAITALL))
            if fault == "reset":
                client.close()
                server.close()

    def accept():
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=relay, args=(listener.accept()[0],), daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        daemon.bulk.port = listener.getsockname()[1]
        threading.Thread(target=accept, daemon=True).start()
        try:
            yield
        finally:
            for each in [listener, *held]:
                with contextlib.suppress(OSError), each:
                    each.shutdown(socket.SHUT_RDWR)


def tensors(batch):
    return {name: getattr(value, "feats", value) for name, value in batch.items()}


@pytest.mark.filterwarnings("ignore::actfeed.errors.ActfeedWarning")
@pytest.mark.parametrize(
    ("memory", "options", "connections"),
    [
        ("256MiB", {"batch_size": 1001}, 3),
        ("256MiB", {"batch_size": 13, "unit": "items"}, 3),
        ("256MiB", {"batch_size": 3, "unit": "items", "rank": 1, "world_size": 5}, 1),
        ("8MiB", {"batch_size": 2501}, 1),  # A batch is read straight from storage.
    ],
    ids=["rows", "items", "empty batches", "from storage"],
)
def test_stripes_hold_the_same_bytes_as_messages(
    layers, open_feed, monkeypatch, memory, options, connections
):
    monkeypatch.setattr(transports, "connections_for", lambda *_: connections)
    used, receive = set(), stripes.Stripes._receive_stripe
    monkeypatch.setattr(
        stripes.Stripes, "_receive_stripe", lambda self, c: (receive(self, c), used.add(c))
    )
    sent, send = [], StreamParcel.send
    monkeypatch.setattr(StreamParcel, "send", lambda *a: (sent.append(n := send(*a)), n)[1])
    arrays = {"flag": "flag", "both": ["x", "y"], "row_id": "row_id", "x": "x"}
    epochs = []
    with serve({"s": layers}, memory) as daemon:
        for transport in ("grpc", "tcp"):
            settings = {"arrays": arrays, "transport": transport, **options}
            with open_feed("s", server=daemon.address, **settings) as feed:
                epochs.append(list(feed))
    assert (len(used), None in sent) == (connections, memory == "8MiB")
    for expected, batch in zip(*epochs, strict=True):
        assert getattr(batch["x"], "layout", None) == getattr(expected["x"], "layout", None)
        torch.testing.assert_close(tensors(batch), tensors(expected), rtol=0, atol=0)
        ids_of([tensors(batch)])


@pytest.mark.parametrize("obstacle", ["refusal", "silence", "a program", "another daemon"])
def test_auto_falls_back_to_messages_once_for_an_address(
    daemon, far_daemon, open_feed, dials, monkeypatch, obstacle
):
    heard = []

    def answer(listener):
        with contextlib.suppress(OSError):
            while True:
                with listener.accept()[0] as connection:
                    connection.sendall(b"220 ready\r\n")
                    heard.append(connection.recv(100))

    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = daemon.bulk.port if obstacle == "another daemon" else listener.getsockname()[1]
        far_daemon.bulk.port = port
        if obstacle != "refusal":
            listener.listen()
        if obstacle == "a program":
            threading.Thread(target=answer, args=(listener,), daemon=True).start()
        feed = open_feed(server=far_daemon.address, timeout=30)
        assert ids_of(feed) == ids_of(open_feed())
        feed.seek(3)
        next(iter(feed))
        assert (feed.stats()["transport"], len(dials)) == ("grpc", 2)
        monkeypatch.setattr(transports, "_LONG_DIAL_SECONDS", 0.1)
        with pytest.raises(MismatchError, match=f"reach port {port} .*--bulk-port.*auto"):
            next(iter(open_feed(server=far_daemon.address, transport="tcp")))
        with contextlib.suppress(OSError):
            listener.shutdown(socket.SHUT_RDWR)
    assert not any(heard)


@pytest.mark.parametrize("ranks", [1, 4])
def test_falling_back_takes_one_stream_at_a_time(store, open_feed, closed_port, ranks):
    with serve({"acts": store}, limits=Limits(streams=ranks)) as daemon:
        daemon.rings._listener.shutdown(socket.SHUT_RDWR)
        daemon.bulk.port = closed_port
        for rank in range(ranks):
            share = {"rank": rank, "world_size": ranks}
            feed = open_feed(server=daemon.address, **share)
            assert ids_of(feed.iter_steps(2)) == ids_of(open_feed(**share).iter_steps(2))
        assert metric(daemon, "actfeed_refusals_total") == 0


def test_auto_falls_back_from_a_daemon_that_misses_the_end_of_the_requests(
    far_daemon, open_feed, closed_port, monkeypatch
):
    monkeypatch.setattr(Inbox, "set_at_end", lambda *_: None)
    monkeypatch.setattr(receiver, "_ENDING_SECONDS", 0)
    far_daemon.bulk.port = closed_port
    assert ids_of(open_feed(server=far_daemon.address)) == ids_of(open_feed())


@pytest.mark.parametrize("fault", ["reset", "drop"])
@pytest.mark.parametrize("batch_size", [8, 4096], ids=["fits in a socket", "does not"])
@pytest.mark.slow
def test_auto_gives_up_a_bulk_port_that_passes_no_rows(
    tmp_path, open_feed, monkeypatch, caplog, fault, batch_size
):
    caplog.set_level("INFO", "actfeed")
    monkeypatch.setattr(transports, "_BRIEF_DIAL_SECONDS", 60)
    monkeypatch.setattr(receiver, "_ENDING_SECONDS", 0)
    with (
        serve({"acts": write_store(tmp_path / "s", 4096, 1000)}) as daemon,
        firewall(daemon, fault),
    ):
        daemon.rings._listener.shutdown(socket.SHUT_RDWR)
        feed = open_feed(server=daemon.address, batch_size=batch_size, timeout=6)
        for step in (0, 3):
            feed.seek(step)
            assert ids_of(feed.iter_steps(1)) == [feed.row_ids(step).tolist()]
        assert feed.stats()["transport"] == "grpc"
        assert caplog.text.count("no rows come through") == 1


def test_a_few_bytes_in_each_stream_do_not_put_off_the_timeout(far_daemon, open_feed):
    with firewall(far_daemon, "drop"), pytest.raises(UnavailableError, match="no daemon served"):
        next(iter(open_feed(server=far_daemon.address, transport="tcp", timeout=2)))


def test_tcp_moves_to_a_replica_whose_bulk_port_works(daemon, far_daemon, open_feed, closed_port):
    far_daemon.bulk.port = closed_port
    feed = open_feed(server=[far_daemon.address, daemon.address], transport="tcp")
    assert ids_of(feed) == ids_of(open_feed())


def test_a_bulk_port_that_has_worked_is_tried_until_the_timeout(far_daemon, open_feed, closed_port):
    feed = open_feed(server=far_daemon.address, transport="tcp", timeout=2)
    next(iter(feed))
    port, far_daemon.bulk.port = far_daemon.bulk.port, closed_port
    feed.seek(5)
    with pytest.raises(UnavailableError, match=r"no daemon served.*cannot reach port"):
        next(iter(feed))
    far_daemon.bulk.port = port
    assert ids_of(feed.iter_steps(1)) == [feed.row_ids(5).tolist()]


def test_closing_a_feed_ends_its_dial(far_daemon, open_feed, monkeypatch):
    monkeypatch.setattr(transports, "_LONG_DIAL_SECONDS", 3600)
    feed = open_feed(server=far_daemon.address, transport="tcp")
    next(iter(feed))
    with socket.create_server(("127.0.0.1", 0)) as silent:
        far_daemon.bulk.port = silent.getsockname()[1]
        for opened in far_daemon.service.calls.current():
            opened.call.context.cancel()
        with silent.accept()[0]:
            (closing := threading.Thread(target=feed.close)).start()
            closing.join(60)
            assert not closing.is_alive()


def test_one_failed_try_does_not_give_up_the_bulk_port(far_daemon, open_feed, monkeypatch):
    monkeypatch.setattr(transports, "_BRIEF_DIAL_SECONDS", 60)
    faults, dial = [ConnectionRefusedError()], dialing.dial

    def failing_once(*arguments):
        if faults:
            raise faults.pop()
        return dial(*arguments)

    monkeypatch.setattr(dialing, "dial", failing_once)
    feed = open_feed(server=far_daemon.address)
    assert ids_of(feed) == ids_of(open_feed())
    assert (feed.stats()["transport"], faults) == ("tcp", [])


def test_the_bulk_port_is_tried_again_after_the_daemon_has_failed(
    daemon, far_daemon, open_feed, monkeypatch
):
    monkeypatch.setattr(transports, "_BRIEF_DIAL_SECONDS", 60)
    port, far_daemon.bulk.port = far_daemon.bulk.port, daemon.bulk.port
    feed = open_feed(server=far_daemon.address)
    batches = ids_of(feed.iter_steps(2))
    assert feed.stats()["transport"] == "grpc"
    far_daemon.bulk.port = port
    for opened in far_daemon.service.calls.current():
        opened.call.context.cancel()
    assert batches + ids_of(feed.iter_steps(200)) == ids_of(open_feed().iter_steps(202))
    assert feed.stats()["transport"] == "tcp"


def test_the_right_daemon_is_found_among_the_addresses_of_a_name(daemon, far_daemon):
    targets = [dialing.targets_of("127.0.0.1", d.bulk.port)[0] for d in (daemon, far_daemon)]
    with far_daemon.bulk.offer(1) as (offer, _):
        (connection,) = dialing.dial(targets, offer.greeting, 60, lambda: None)
        with connection:
            assert connection.getpeername() == targets[1].address


def test_a_broken_bulk_connection_loses_no_batch(far_daemon, open_feed, monkeypatch, caplog):
    opened, start = [], stripes.Stripes.start
    monkeypatch.setattr(stripes.Stripes, "start", lambda self: (opened.append(self), start(self)))
    feed = open_feed(server=far_daemon.address, transport="tcp", prefetch=0)
    batches = ids_of(feed.iter_steps(3))
    opened[0]._sockets[0].shutdown(socket.SHUT_RDWR)
    assert batches + ids_of(feed.iter_steps(9)) == ids_of(open_feed().iter_steps(12))
    assert "the bulk connection broke" in caplog.text


def test_a_receiving_thread_that_fails_raises_its_error_in_the_trainer(open_feed, monkeypatch):
    def full(*_):
        raise MemoryError

    monkeypatch.setattr(stripes.Stripes, "_receive_stripe", full)
    with pytest.raises(MemoryError):
        next(iter(open_feed(transport="tcp")))


@pytest.mark.parametrize(("too_old", "remedy"), [(True, "upgrade it"), (False, "set --bulk-port")])
def test_a_daemon_without_bulk_serves_auto_and_refuses_tcp(
    store, open_feed, monkeypatch, too_old, remedy
):
    serve_stream = service.serve_stream

    def unaware(metrics, offers, engine, call, requests):
        (first := next(requests)).start.bulk_connections = 0
        serve_stream(metrics, offers, engine, call, itertools.chain([first], requests))

    if too_old:
        monkeypatch.setattr(service, "serve_stream", unaware)
    with serve({"acts": store}, bulk_port=None) as daemon:
        daemon.rings._listener.shutdown(socket.SHUT_RDWR)
        feed = open_feed(server=daemon.address)
        assert ids_of(feed) == ids_of(open_feed())
        assert feed.stats()["transport"] == "grpc"
        assert metric(daemon, "actfeed_served_rows_total", transport="grpc") >= 1000
        with pytest.raises(MismatchError, match=remedy):
            next(iter(open_feed(server=daemon.address, transport="tcp")))


def test_no_row_travels_in_clear_beside_tls(store, open_feed, tmp_path, dials):
    lab = Authority(tmp_path, "lab")
    cert, key = lab.issue("daemon")
    # As if the TLS ended at a proxy, in front of a daemon that has a bulk port.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Settings, "has_bulk_port", True)
        daemon = serve({"acts": store}, tls_cert=cert, tls_key=key)
    with daemon:
        daemon.rings._listener.shutdown(socket.SHUT_RDWR)
        options = {"server": daemon.address, "tls": actfeed.TLS(ca=lab.cert)}
        feed = open_feed(**options)
        assert ids_of(feed) == ids_of(open_feed())
        assert (feed.stats()["transport"], dials) == ("grpc", [])
        with pytest.raises(InvalidArgumentError, match=r"in clear.*auto"):
            open_feed(transport="tcp", **options)


def test_tcp_needs_a_daemon_with_a_host(store, open_feed, tmp_path):
    with pytest.raises(InvalidArgumentError, match="needs server="):
        open_feed(store, server=None, transport="tcp")
    with (
        serve({"acts": store}, listen=f"unix:{tmp_path}/s") as daemon,
        pytest.raises(InvalidArgumentError, match="needs HOST:PORT"),
    ):
        next(iter(open_feed(server=daemon.address, transport="tcp")))


@pytest.mark.parametrize(
    ("address", "host"),
    [
        ("store-a:7440", "store-a"),
        ("dns:7440", "dns"),
        ("[::1]:7440", "::1"),
        ("dns:///store-a:7440", "store-a"),
        ("dns:store-a:7440", "store-a"),
        ("ipv4:127.0.0.1:7440,127.0.0.2:7440", "127.0.0.1"),
        ("unix:/run/actfeed", None),
    ],
)
def test_the_host_is_found_in_any_form_of_address(address, host):
    assert dialing.host_of(address) == host


@pytest.mark.parametrize(
    ("round_trip", "cores", "count"),
    [(0, 0.1, 1), (2e-4, 1, 1), (2e-4, 2, 2), (2e-4, 64, 4), (0.02, 2, 5), (1, 2, 8)],
)
def test_long_links_and_many_cores_get_more_connections(round_trip, cores, count):
    assert transports.connections_for(round_trip, cores) == count
