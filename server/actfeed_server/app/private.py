"""The daemon of feeds that name no server: `python -m actfeed_server.app.private FOLDER`.

It serves on a socket in FOLDER, which only its user can enter. Each process that uses it is a
member, and keeps a connection open: the first is standard input. A connection ends when its process
does, however that happens, and the daemon ends with the last.

A member sends lines of JSON:

- `{"serial", "budget", "cores"}` is answered, once the budget holds, with the same serial, FOLDER,
  the largest budget among the members, and their number.
- `{"file": "stderr"}` comes with the descriptor of the member's standard error.
- `{"file": "listener"}` comes with a bound socket, on which to accept more members.
"""

import contextlib
import json
import logging
import os
import selectors
import shutil
import socket
import sys
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

from actfeed_proto import local
from actfeed_proto.errors import Error
from actfeed_server.app.config import read_options_from
from actfeed_server.app.daemon import Daemon
from actfeed_server.app.process import tune_process
from actfeed_server.app.settings import Settings
from actfeed_server.limits import Limits
from actfeed_server.memory.budget import Budget
from actfeed_storage.io.files import close_idle_files

_MOST_RANKS = 256  # On one host. Each may open as many streams as a whole daemon allows by default.
_RECOUNT_SECONDS = 1.0


@dataclass(eq=False)
class _Member:
    connection: socket.socket
    budget: int = 0
    cores: list[int] = field(default_factory=list)
    stderr: int | None = None
    unread: bytes = b""
    descriptors: deque[int] = field(default_factory=deque)


class _Members:
    """Gives the daemon the memory, the cores and the standard error of its present members."""

    def __init__(self, first: socket.socket, folder: str, budget: Budget) -> None:
        self._folder = folder
        self._budget = budget
        self._members: list[_Member] = []
        self._listener: socket.socket | None = None
        self._cores: set[int] = set()
        self._selector = selectors.DefaultSelector()
        self._add(first)

    def serve(self) -> None:
        """Returns when no member is left."""
        while self._members:
            for key, _ in self._selector.select(_RECOUNT_SECONDS if self._listener else None):
                if key.data:
                    self._hear(key.data)
                else:
                    self._accept()
            self._resize()

    def _add(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self._members.append(member := _Member(connection))
        self._selector.register(connection, selectors.EVENT_READ, member)

    def _accept(self) -> None:
        assert self._listener is not None
        with contextlib.suppress(BlockingIOError, ConnectionError):
            connection, _ = self._listener.accept()
            if local.peer_is_same_user(connection):
                self._add(connection)
            else:
                connection.close()

    def _hear(self, member: _Member) -> None:
        try:
            data, descriptors, _, _ = socket.recv_fds(member.connection, 1 << 16, 2)
        except ConnectionError:
            data, descriptors = b"", []
        if not data:
            self._remove(member)
            return
        member.descriptors += descriptors
        *lines, member.unread = (member.unread + data).split(b"\n")
        for message in map(json.loads, lines):
            if "serial" in message:
                self._answer(member, message)
            elif message["file"] == "stderr":
                member.stderr = member.descriptors.popleft()
            else:
                self._listen(socket.socket(fileno=member.descriptors.popleft()))

    def _listen(self, bound: socket.socket) -> None:
        # Whoever connects learns the id of the process that called this, and can kill it if frozen.
        bound.listen(_MOST_RANKS)
        bound.setblocking(False)
        self._selector.register(bound, selectors.EVENT_READ)
        self._listener = bound

    def _answer(self, member: _Member, message: dict[str, Any]) -> None:
        member.budget, member.cores = message["budget"], message["cores"]
        self._resize()
        if self._listener:
            self._use_members_cores()
        answer = {"serial": message["serial"], "folder": self._folder}
        answer |= {"budget": self._largest_budget(), "members": len(self._members)}
        with contextlib.suppress(ConnectionError, BlockingIOError):
            member.connection.sendall(json.dumps(answer).encode() + b"\n")

    def _remove(self, member: _Member) -> None:
        self._members.remove(member)
        self._selector.unregister(member.connection)
        member.connection.close()
        # A launcher may wait for the end of a rank's pipe, so only a living rank's is held.
        if self._members:
            living = [other.stderr for other in self._members if other.stderr is not None]
            with open(os.devnull, "wb") as nowhere:
                os.dup2(living[0] if living else nowhere.fileno(), 2)
        if member.stderr is not None:
            os.close(member.stderr)

    def _largest_budget(self) -> int:
        return max((member.budget for member in self._members), default=0)

    def _resize(self) -> None:
        if limit := self._largest_budget():
            limit //= self._daemons_of_run()
        if limit != self._budget.limit:
            self._budget.resize(limit)
            if not limit:  # No feed is open, and the user may now delete a store.
                close_idle_files()

    def _daemons_of_run(self) -> int:
        """Ranks whose settings differ have daemons of their own, whose addresses start alike."""
        if not self._listener:
            return 1
        run = b"@" + self._listener.getsockname()[1:].rpartition(b"-")[0]
        words = Path("/proc/net/unix").read_bytes().split()
        return len({word for word in words if word.startswith(run)}) or 1

    def _use_members_cores(self) -> None:
        """A launcher may bind each rank to a core, and the daemon inherits its starter's."""
        cores = {core for member in self._members for core in member.cores}
        if cores != self._cores:
            self._cores = cores
            for thread in psutil.Process().threads():
                # The thread may have ended, or the cores may be outside this process's cpuset.
                with contextlib.suppress(OSError):
                    os.sched_setaffinity(thread.id, cores)


def main(folder: str) -> None:
    try:
        tune_process()
        # A program that fetches cloud credentials inherits standard input, and may read it.
        first = socket.socket(fileno=os.dup(0))
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        # Standard error is a trainer's, whose feeds already get every warning and refusal.
        logging.getLogger("actfeed_server").setLevel(logging.ERROR)
        settings = Settings(
            None,
            f"unix:{folder}/socket",
            None,
            threads=os.cpu_count() or 1,  # They start on demand, and later members bring cores.
            read=read_options_from(os.environ),
            limits=Limits(streams=_MOST_RANKS * Limits.streams),
        )
        _Members(first, folder, Daemon(settings).engine.budget).serve()
    except Error as error:
        sys.exit(f"error: {error}")
    finally:
        shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)  # Nobody is left to wait for a read that hangs.


if __name__ == "__main__":
    main(sys.argv[1])
