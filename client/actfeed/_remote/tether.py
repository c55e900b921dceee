"""This process's connection to a private daemon, which lives as long as it has one.

`actfeed_server.app.private` describes the messages.
"""

import contextlib
import itertools
import json
import os
import select
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import weakref
from typing import Any, NamedTuple, Self

import psutil

from actfeed_proto import local

TICK_SECONDS = 0.2

_MAX_SOCKET_FOLDER = 70  # A socket's whole path must fit in about 100 bytes.
_DYING_SECONDS = 2.0


class Answer(NamedTuple):
    budget: int
    """The largest that any of the daemon's processes asks for."""
    processes: int
    at: float


class Tether:
    def __init__(self, connection: socket.socket, pid: int, folder: str = "") -> None:
        self.connection = connection
        self.daemon = psutil.Process(pid)
        self.folder = folder
        self.answer: Answer | None = None
        self.asked = -1
        """The budget that the daemon is known to have heard from this process."""
        self._unread = b""
        self._serials = itertools.count()
        connection.setblocking(False)
        _sockets.add(connection)
        if sys.__stderr__:
            self._send({"file": "stderr"}, 2)

    @classmethod
    def start(cls, bound: socket.socket | None) -> Self:
        """Start a daemon. Other processes can join it at the address of `bound`."""
        short = len(os.fsencode(tempfile.gettempdir())) <= _MAX_SOCKET_FOLDER
        folder = tempfile.mkdtemp(prefix="actfeed-", dir=None if short else "/tmp")
        path = os.pathsep.join(filter(None, sys.path))
        ours, theirs = socket.socketpair()
        _sockets.update(filter(None, (ours, theirs, bound)))
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "actfeed_server.app.private", folder],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=None if sys.__stderr__ else subprocess.DEVNULL,
                env={**os.environ, "PYTHONPATH": path, "OPENBLAS_NUM_THREADS": "1"},
                start_new_session=True,  # Out of reach of Ctrl-C and of a notebook's interrupt.
            )
        tether = cls(ours, process.pid, folder)
        _children.append(process)
        if bound:
            tether.open_to_others(bound)
        return tether

    @classmethod
    def join(cls, address: str) -> Self | None:
        """None while no daemon listens there. `PermissionError` if another user's process does."""
        connection = socket.socket(socket.AF_UNIX)
        with contextlib.ExitStack() as stack:
            stack.callback(connection.close)
            connection.setblocking(False)
            if connection.connect_ex(address):
                return None
            if not local.peer_is_same_user(connection):
                raise PermissionError(address)
            try:
                tether = cls(connection, local.peer_pid(connection))
            except psutil.NoSuchProcess:
                return None
            stack.pop_all()
        return tether

    def open_to_others(self, bound: socket.socket) -> None:
        with bound:
            self._send({"file": "listener"}, bound.fileno())

    def is_cut(self) -> bool:
        """Whether the daemon has ended."""
        poll = select.poll()
        poll.register(self.connection, select.POLLHUP)
        return bool(poll.poll(0))

    def ask(self, budget: int, seconds: float) -> bool:
        """False if the daemon has died, or does not confirm `budget` in time."""
        self.asked = -1
        # Numbered, since an earlier call may have left its own answer unread, ahead of this one.
        serial = next(self._serials)
        cores = sorted(os.sched_getaffinity(0)) if local.SUPPORTED else []
        self._send({"serial": serial, "budget": budget, "cores": cores})
        poll = select.poll()
        poll.register(self.connection, select.POLLIN)
        # Ticks, not the clock, so that a pause of the whole job is not blamed on the daemon.
        for _ in range(round(seconds / TICK_SECONDS)):
            while poll.poll(TICK_SECONDS * 1000):
                try:
                    data = self.connection.recv(1 << 16)
                except ConnectionError:
                    data = b""
                if not data:
                    return False
                *lines, self._unread = (self._unread + data).split(b"\n")
                for answer in map(json.loads, lines):
                    if answer["serial"] == serial:
                        self.asked, self.folder = budget, answer["folder"]
                        self.answer = Answer(answer["budget"], answer["members"], time.monotonic())
                        return True
        return False

    def close(self) -> None:
        """Leave the daemon to its other processes. With none, it ends."""
        self.connection.close()

    def kill(self) -> None:
        """End the daemon for all of its processes, and remove what it leaves."""
        with contextlib.suppress(psutil.NoSuchProcess):
            self.daemon.kill()
        own = [child for child in _children if child.pid == self.daemon.pid]
        # A read from a hung disk can keep even a killed process alive.
        with contextlib.suppress(subprocess.TimeoutExpired):
            for child in own:
                child.wait(_DYING_SECONDS)
        _children[:] = [child for child in _children if child.poll() is None]
        self.close()
        if self.folder:
            shutil.rmtree(self.folder, ignore_errors=True)

    def _send(self, message: dict[str, Any], descriptor: int | None = None) -> None:
        line = json.dumps(message).encode() + b"\n"
        # A daemon that has died, or has stopped reading, shows by not answering.
        with contextlib.suppress(ConnectionError, BlockingIOError):
            if descriptor is None:
                self.connection.sendall(line)
            else:
                socket.send_fds(self.connection, [line], [descriptor])


def _close_in_child() -> None:
    """A forked worker must not keep the daemon alive, or its address taken."""
    for inherited in _sockets:
        inherited.close()


_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()
_children: list[subprocess.Popen[bytes]] = []  # Kept until they are reaped.
os.register_at_fork(after_in_child=_close_in_child)
