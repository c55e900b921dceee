"""Shared memory and the private daemon, against a real second user."""

import contextlib
import os
import shutil
import socket
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from actfeed._remote import private, rendezvous
from actfeed._remote.private import PrivateDaemon
from actfeed_proto import local
from actfeed_proto.errors import InvalidArgumentError
from tests.server.calls import Caller, start, wait_for
from tests.support import ids_of

pytestmark = pytest.mark.skipif(not local.SUPPORTED, reason="needs Linux's memfd")
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root to become a second user")

# Each imports first, since the second user may not be able to read Python's own files.
DAEMON_AS_NOBODY = """
import encodings.idna, os, sys
from actfeed_server.app.daemon import Daemon
from actfeed_server.app.settings import Settings
os.setuid(65534)
with Daemon(Settings({"acts": sys.argv[1]}, "127.0.0.1:0", None, 1 << 28)) as daemon:
    print(daemon.address, flush=True)
    sys.stdin.read()
"""
CONNECT_AS_NOBODY = """
import errno, os, socket, sys
os.setuid(65534)
print(errno.errorcode.get(socket.socket(socket.AF_UNIX).connect_ex(sys.argv[1])))
"""
JOIN_AS_NOBODY = """
import os, socket, sys
os.setuid(65534)
connection = socket.socket(socket.AF_UNIX)
connection.connect("\\0" + sys.argv[1])
print(connection.recv(1))
"""
LISTEN_AS_NOBODY = """
import os, socket, sys
os.setuid(65534)
listener = socket.socket(socket.AF_UNIX)
listener.bind("\\0" + sys.argv[1])
listener.listen()
print(flush=True)
print(listener.accept()[0].recv(100), flush=True)
"""


def collect(ring, ticket):
    """How many descriptors the daemon hands over for `ticket`."""
    descriptors = []
    with socket.socket(socket.AF_UNIX) as connection, contextlib.suppress(ConnectionError):
        connection.connect(local.socket_address(ring.socket))
        connection.sendall(ticket)
        descriptors = socket.recv_fds(connection, 1, 1)[1]
    for descriptor in descriptors:
        os.close(descriptor)
    return len(descriptors)


def test_a_ring_goes_once_to_the_holder_of_its_ticket(daemon):
    with Caller(daemon.address) as caller:
        ring = wait_for(call := caller.open("Stream", start(ring_slots=4)), "ring")
        assert collect(ring, bytes(local.TICKET_BYTES)) == 0
        assert collect(ring, ring.ticket) == 1
        assert collect(ring, ring.ticket) == 0
        call.cancel()


@needs_root
def test_another_user_gets_tcp_and_never_the_ring(store, open_feed, monkeypatch):
    monkeypatch.setattr("actfeed._remote.transports._BRIEF_DIAL_SECONDS", 60)
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        copy = shutil.copytree(store, Path(folder, "acts.zarr"))
        subprocess.run(["chown", "-R", "65534", folder], check=True)
        command = [sys.executable, "-c", DAEMON_AS_NOBODY, copy]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
            address = process.stdout.readline().decode().strip()
            with Caller(address) as caller:
                ring = wait_for(call := caller.open("Stream", start(ring_slots=4)), "ring")
                assert collect(ring, ring.ticket) == 0
                call.cancel()
            with open_feed(server=address) as feed:
                assert ids_of(feed) == ids_of(open_feed())
                assert feed.stats()["transport"] == "tcp"
            with pytest.raises(InvalidArgumentError, match="another user"):
                next(iter(open_feed(server=address, transport="shm")))


@needs_root
def test_another_user_cannot_connect_to_the_private_daemon():
    claim = PrivateDaemon(None, None)
    try:
        path = Path(claim.addresses()[0].removeprefix("unix:"))
        assert stat.S_IMODE(path.parent.stat().st_mode) == 0o700
        command = [sys.executable, "-S", "-c", CONNECT_AS_NOBODY, path]
        assert subprocess.check_output(command, text=True).strip() == "EACCES"
    finally:
        claim.release()


@needs_root
def test_another_user_can_neither_join_a_runs_daemon_nor_stand_in_for_it(monkeypatch):
    monkeypatch.setattr(private, "_process", private._Process())
    ours, taken = (rendezvous.Run(f"{name} {os.getpid()}", 2) for name in ("ours", "taken"))

    def command(script, run):
        name = rendezvous.address(run, rendezvous.settings())
        return [sys.executable, "-S", "-c", script, name[1:]]

    try:
        PrivateDaemon(None, ours).release()
        assert subprocess.check_output(command(JOIN_AS_NOBODY, ours), timeout=20) == b"b''\n"
        with subprocess.Popen(command(LISTEN_AS_NOBODY, taken), stdout=subprocess.PIPE) as other:
            other.stdout.readline()
            PrivateDaemon(None, taken).release()
            assert other.stdout.readline() == b"b''\n"
        assert private._process.tether.daemon.ppid() == os.getpid()
    finally:
        private._process.leave()
