"""A thread that keeps telling a followed store's writer, through a daemon, where its feed is."""

import contextlib
import dataclasses
import os
import socket
import threading
import uuid

from actfeed._remote.replicas import Replicas, Stop
from actfeed_proto.errors import Error, UnavailableError
from actfeed_proto.v1 import actfeed_pb2 as pb
from actfeed_proto.wire import MOST_LEASE_SECONDS

_LEAST_LEASE_SECONDS = 5.0
_CALLS_A_LEASE = 12
_CLOSING_SECONDS = 1.0


class Place:
    """It says nothing until it is first moved."""

    def __init__(self, replicas: Replicas, store: str, run: str, rank: int) -> None:
        self._warning, self._warned = "", False
        self._replicas = replicas
        # A feed that has been cut off for longer than its timeout has failed in any case.
        lease = min(MOST_LEASE_SECONDS, replicas.timeout or MOST_LEASE_SECONDS)
        self._fixed = pb.Place(
            store=store,
            follower=uuid.uuid4().hex,
            run=run,
            who=f"rank {rank}, process {os.getpid()} on {socket.gethostname()}",
            lease_seconds=max(_LEAST_LEASE_SECONDS, lease),
        )
        self._now: tuple[int, bool] | None = None
        self._moved = threading.Event()
        self._stop = Stop()
        self._pid = os.getpid()
        self._thread = threading.Thread(target=self._run, name="actfeed-place", daemon=True)
        self._thread.start()

    def move(self, row: int, *, waiting: bool = False) -> None:
        if self._now != (row, waiting):
            self._now = row, waiting
            self._moved.set()

    def hold_start(self) -> None:
        """As `move(0)`, but the writer knows when it returns."""
        self._now = 0, False
        self._tell(self._replicas, Stop())

    def take_warning(self) -> str:
        """Why the place is not recorded, once."""
        warning = "" if self._warned else self._warning
        self._warned |= bool(warning)
        return warning

    def close(self) -> None:
        if self._pid == os.getpid() and not self._stop.event.is_set():
            self._stop.set()
            self._moved.set()
            self._thread.join()
            self._fixed.closed = True
            self._tell(dataclasses.replace(self._replicas, timeout=_CLOSING_SECONDS), Stop())

    def _run(self) -> None:
        while not self._stop.event.is_set():
            self._moved.wait(self._fixed.lease_seconds / _CALLS_A_LEASE)
            self._moved.clear()
            self._tell(self._replicas, self._stop)

    def _tell(self, replicas: Replicas, stop: Stop) -> None:
        def request() -> pb.Place:
            assert self._now
            message = pb.Place(row=self._now[0], waiting=self._now[1])
            message.MergeFrom(self._fixed)
            return message

        if self._now is None:
            return
        try:
            with contextlib.suppress(UnavailableError):  # The feed itself reports a lost daemon.
                reply = replicas.run(lambda link: link.reply("SetPlace", request()), stop=stop)
                self._warning = reply.warning or self._warning
        except Error as error:
            self._warning = f"this follower cannot record its place for the writer: {error}"
