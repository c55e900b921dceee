"""The three ways in which a parcel's bytes come from a daemon. Its header is always a reply."""

import contextlib
import math
import os
import time
from dataclasses import dataclass

from actfeed._remote import dialing
from actfeed._remote.buffers import Buffers
from actfeed._remote.credits import Credits
from actfeed._remote.link import Link, Replies, WriterGoneError
from actfeed._remote.parcels import receive_data
from actfeed._remote.pins import Pinner, Pins
from actfeed._remote.replicas import FruitlessError
from actfeed._remote.ring import Ring
from actfeed._remote.stripes import Stripes
from actfeed_proto import local
from actfeed_proto.bulk import MOST_CONNECTIONS
from actfeed_proto.errors import InvalidArgumentError, MismatchError, StorageError, UnavailableError
from actfeed_proto.spelling import option
from actfeed_proto.status import IdleError
from actfeed_proto.v1 import actfeed_pb2 as pb
from actfeed_proto.wire import SPARE_SLOTS
from actfeed_storage.base.dtypes import Bytes
from actfeed_storage.order.rows import Share

# Two tries of the first fit in two seconds. The second is for a feed that has no other transport.
_BRIEF_DIAL_SECONDS, _LONG_DIAL_SECONDS = 0.7, 5.0
_ROUND_TRIP_SECONDS = 0.004  # Linux keeps 4 MiB in flight on a connection: 1 GB/s at this delay.
_MOST_FOR_CORES = 4


@dataclass(frozen=True)
class StreamOptions:
    share: Share
    prefetch: int
    transport: str
    name: str
    pinner: Pinner | None = None
    keep_quantized: bool = False
    """Whoever converts the batches takes quantised rows as they are, to expand on a device."""


class OutOfReachError(Exception):
    """What the daemon offered could not be reached. The stream must start again."""


class InMessages:
    """One call's transport. The other two fall back on this one for any parcel sent as data."""

    name = "grpc"
    carries_quantized = True
    """Whether that pays if the host has to expand the rows in any case."""

    def __init__(self, link: Link, options: StreamOptions, *, second_try: bool) -> None:
        self._link = link
        self._options = options
        self._second_try = second_try
        self._pins = Pins(options.pinner) if options.pinner else None
        self._buffers = Buffers(options.prefetch + SPARE_SLOTS, self._pins)

    @staticmethod
    def may_suit(link: Link) -> bool:
        """Whether "auto" should try it."""
        return True

    def ask(self, start: pb.Start) -> None:
        """Fill in what asks the daemon for this transport."""

    def accept(self, offer: pb.Reply, credits: Credits) -> None:
        """Take up the daemon's answer to that, or raise `OutOfReachError`."""

    def on_stall(self) -> None:
        """The daemon says that it is getting nowhere. Raises `OutOfReachError` if this is why."""

    def blame(self, error: UnavailableError) -> Exception:
        """What to raise for a stream that has ended with `error`."""
        return error

    @staticmethod
    def giving_up(reason: str, *, has_worked: bool) -> Exception:
        """What to raise if it is out of reach, and the feed will take no other."""
        return InvalidArgumentError(reason)

    def data(self, parcel: pb.Parcel, first: memoryview, rest: Replies) -> Bytes:
        return receive_data(parcel.size, first, rest, self._buffers)

    def close(self) -> None:
        """The call has ended. A ring is retired only after this has unpinned it."""
        if self._pins:
            self._pins.close()


class InRing(InMessages):
    name = "shm"
    carries_quantized = False  # The daemon expands them as it gathers them, with no further copy.
    _ring: Ring

    @staticmethod
    def may_suit(link: Link) -> bool:
        return local.SUPPORTED

    def ask(self, start: pb.Start) -> None:
        start.ring_slots = self._options.prefetch + SPARE_SLOTS

    def accept(self, offer: pb.Reply, credits: Credits) -> None:
        try:
            credits.ring = self._ring = Ring(offer.ring, credits.wake, self._pins)
        except UnavailableError:
            raise
        except TimeoutError:
            raise UnavailableError("timed out while handing over shared memory") from None
        except OSError as error:
            raise OutOfReachError(
                f"cannot share memory with the daemon at {self._link.address} ({error}); that "
                f"needs Linux, and one host and user for both. {_use_auto()}"
            ) from None
        credits.wake(offer)

    def data(self, parcel: pb.Parcel, first: memoryview, rest: Replies) -> Bytes:
        if parcel.in_ring:
            return self._ring.take(parcel.slot, parcel.size)
        self._ring.give_back(parcel.slot)
        return super().data(parcel, first, rest)

    def close(self) -> None:
        vars(self).pop("_ring", None)  # A failure's traceback may keep this object for long.
        super().close()


class InBulk(InMessages):
    name = "tcp"
    _stripes: Stripes | None = None
    _on_trial = False
    """From the greeting to the first whole parcel. A firewall may pass the one, not the other."""

    @staticmethod
    def may_suit(link: Link) -> bool:
        # The TLS may end at a proxy, in front of a daemon that would offer its bulk port.
        return not link.encrypted and bool(dialing.host_of(link.address))

    def ask(self, start: pb.Start) -> None:
        if not self.may_suit(self._link):
            reason = "would send rows in clear" if self._link.encrypted else "needs HOST:PORT"
            raise InvalidArgumentError(
                f"the tcp transport {reason}, so it cannot serve the daemon at "
                f"{self._link.address}. {_use_auto()}"
            )
        start.bulk_connections = MOST_CONNECTIONS
        self._asked_at = time.monotonic()

    def accept(self, offer: pb.Reply, credits: Credits) -> None:
        link, bulk = self._link, offer.bulk
        if not bulk.port:
            return self._do_without("has no bulk port; ask its operator to set --bulk-port")
        host, seconds = dialing.host_of(link.address) or "", self._dial_seconds()
        try:
            targets = dialing.targets_of(host, bulk.port)
            [first] = dialing.dial(targets, bulk.greeting, seconds, link.excuse)
        except UnavailableError:
            raise
        except OSError as error:
            raise OutOfReachError(
                f"cannot reach port {bulk.port} of {host}, the bulk port of the daemon at "
                f"{link.address} ({error}); fix it with --bulk-port, and open it in the firewall "
                f"or tunnel. {_use_auto()}"
            ) from None
        self._on_trial = True
        wanted = connections_for(dialing.round_trip_seconds(first), _cores(self._options.share))
        with contextlib.ExitStack() as unadmitted:
            connections = [unadmitted.enter_context(first)]
            with contextlib.suppress(OSError):  # Fewer connections only cost speed.
                target = dialing.Target(first.family, first.getpeername())
                more = [target] * (min(wanted, len(bulk.tickets)) - 1)
                connections += map(
                    unadmitted.enter_context,
                    dialing.dial(more, bulk.greeting, seconds, link.excuse, len(more)),
                )
            try:
                dialing.show_tickets(connections, bulk.tickets, _LONG_DIAL_SECONDS)
            except OSError as error:  # This process was slow or stopped, and its stream ended.
                raise UnavailableError(f"the bulk connection was not admitted: {error}") from None
            unadmitted.pop_all()
        self._stripes = Stripes(connections, self._buffers, link.cut)
        return self._stripes.start()

    def data(self, parcel: pb.Parcel, first: memoryview, rest: Replies) -> Bytes:
        if not (self._stripes and parcel.in_bulk):
            self._do_without("is too old for the tcp transport; upgrade it")
            return super().data(parcel, first, rest)
        with self._link.awaiting_bytes() as on_tick:

            def watch(moved: bool) -> None:
                on_tick(moved)
                self.on_stall()

            data = self._stripes.take(parcel.size, watch)
        self._on_trial = self._on_trial and not parcel.size
        return data

    def on_stall(self) -> None:
        seconds = self._link.patience.silent_seconds / 2  # Before the watchdog cuts the link.
        if self._may_fall_back() and self._stripes and self._stripes.quiet_seconds() > seconds:
            raise self._blocked(f"nothing came for {seconds:g} s")

    def blame(self, error: UnavailableError) -> Exception:
        if not self._on_trial or isinstance(error, StorageError | IdleError | WriterGoneError):
            return error
        return self._blocked(str(error)) if self._may_fall_back() else FruitlessError(str(error))

    @staticmethod
    def giving_up(reason: str, *, has_worked: bool) -> Exception:
        """Either way the other replicas are tried."""
        return FruitlessError(reason) if has_worked else MismatchError(reason)

    def close(self) -> None:
        try:
            if self._stripes:
                self._stripes.close()
        finally:
            super().close()

    def _may_fall_back(self) -> bool:
        return self._on_trial and self._options.transport != self.name and not self._link.is_cut

    def _blocked(self, reason: str) -> OutOfReachError:
        if self._stripes:
            self._stripes.hang_up()  # So that a daemon that is waiting to write may notice.
        return OutOfReachError(
            f"the bulk port of the daemon at {self._link.address} takes connections, but no rows "
            f"come through ({reason}); check the firewall or tunnel"
        )

    def _dial_seconds(self) -> float:
        if self._options.transport == self.name:
            return _LONG_DIAL_SECONDS
        # A daemon that was slow to answer the stream is as slow to greet a connection.
        slowness = 2 * (time.monotonic() - self._asked_at) * self._second_try
        return min(max(_BRIEF_DIAL_SECONDS, slowness), _LONG_DIAL_SECONDS)

    def _do_without(self, fault: str) -> None:
        if self._options.transport == self.name:
            raise MismatchError(f"the daemon at {self._link.address} {fault}. {_use_auto()}")
        self.name = InMessages.name


TRANSPORTS: dict[str, type[InMessages]] = {kind.name: kind for kind in (InRing, InBulk, InMessages)}
"""The fastest first."""


def connections_for(round_trip_seconds: float, cores: float) -> int:
    """Enough to fill a long link, and to spread the copying over some of this rank's cores."""
    for_cores = min(math.ceil(math.sqrt(cores)), _MOST_FOR_CORES)
    for_link = math.ceil(round_trip_seconds / _ROUND_TRIP_SECONDS)
    return min(max(1, for_cores, for_link), MOST_CONNECTIONS)


def _cores(share: Share) -> float:
    """This rank's part of the host's cores, if all the ranks were on it."""
    return (os.cpu_count() or 1) * (share.stop - share.start) / share.parts


def _use_auto() -> str:
    return f'Otherwise set {option("transport")} to "auto"'
