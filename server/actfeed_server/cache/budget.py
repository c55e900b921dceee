"""Shares `--memory` among feeds.

A *reservation* is fixed: a ring, a subset, a read's scratch space. A *lease* holds the chunks or
the staged rows of a stretch of steps, and can be revoked at any step, which costs its feed only
time. Whatever is left caches chunks that nobody holds.

A feed may take any memory that is free. When it needs some that is not, it revokes the leases of
idle feeds, then others' read-ahead, and last, to get up to its fair share and no more, the lease
of whoever is furthest above theirs.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from actfeed_server.cache.chunks import ChunkCache, Pinned, Want
from actfeed_server.limits import OverLimitError
from actfeed_storage.sizes import format_size

IDLE_SECONDS = 10.0
_RECLAIM_ROUNDS, _RECLAIM_SECONDS = 3, 0.3
_LINGER_SECONDS = 0.25
_SETTLE_SECONDS = 2.0  # After this, a revoked lease is presumed stuck in a read.


@dataclass(eq=False)
class Tenant:
    """One stream. Streams with equal `order` read the same chunks at the same steps."""

    order: Hashable
    idle_from: float

    @property
    def idle(self) -> bool:
        return time.monotonic() > self.idle_from


@dataclass(eq=False)
class Lease:
    """Its memory returns when it has ended and its last user, a read or a gather, has left."""

    tenant: Tenant
    pinned: list[Pinned]
    private_bytes: int
    ahead: bool
    on_free: list[Callable[[], None]] = field(default_factory=list)
    lingering: set[Callable[[], None]] = field(default_factory=set)
    """Each makes a user leave that might otherwise stay for long."""
    users: int = 1
    ended_at: float | None = None

    def charge(self) -> float:
        """Its bytes, with each chunk split among those who hold it."""
        shares = (p.pool.cost * float((1 / p.pool.pins[p.slots]).sum()) for p in self.pinned)
        return self.private_bytes + sum(shares)


class Usage(NamedTuple):
    limit: int
    reserved: int
    staged: int
    cached: int
    evictions: int


class Budget:
    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.lock = threading.Lock()
        self._freed = threading.Condition(self.lock)
        self._cache = ChunkCache(self.lock)
        self._tenants: set[Tenant] = set()
        self._leases: list[Lease] = []
        self._reserved = 0
        self._promised = 0  # Reserved, but not handed out until others have made way.
        self._private = 0
        self._waiting = 0  # Requests that are making room for what they need now.
        self.reclaimers: list[Callable[[int], None]] = []
        """Each gives up unused reservations of so many bytes, the cheapest to lose first."""

    def usage(self) -> Usage:
        with self.lock:
            cache, reserved = self._cache, self._reserved - self._promised
            return Usage(self.limit, reserved, self._private, cache.resident_bytes, cache.evictions)

    def resize(self, limit: int) -> None:
        with self.lock:
            self.limit = limit
            self._make_way()

    def reserve(self, nbytes: int, what: str) -> Callable[[], None]:
        """Take `nbytes` until the result is called, or raise `LimitError`."""

        def is_crowded() -> bool:
            return nbytes <= self.limit < self._reserved + nbytes

        for _ in range(_RECLAIM_ROUNDS):
            for reclaim in self.reclaimers:
                if is_crowded():
                    reclaim(self._reserved + nbytes - self.limit)
            with self.lock:  # A stream that has just ended may still hold its ring.
                if self._freed.wait_for(lambda: not is_crowded(), _RECLAIM_SECONDS):
                    break
        with self.lock:
            if self._reserved + nbytes > self.limit:
                held = f", of which {format_size(self._reserved)} is taken" * bool(self._reserved)
                raise OverLimitError.of(
                    "memory",
                    f"{what} needs {format_size(nbytes)} ({nbytes:,} bytes), but the daemon's "
                    f"memory budget is {format_size(self.limit)}{held}; raise --memory "
                    "(memory= for a feed without a server) or ask for less",
                )
            self._reserved += nbytes
            self._promised += nbytes
            self._make_way()
            self._promised -= nbytes

        def release() -> None:
            with self.lock:
                self._reserved -= nbytes
                self._freed.notify_all()

        return release

    @contextlib.contextmanager
    def tenant(self, order: Hashable) -> Iterator[Tenant]:
        """Counts a stream among those that share the budget, and ends its leases after it."""
        tenant = Tenant(order, idle_from=time.monotonic() + IDLE_SECONDS)
        with self.lock:
            self._tenants.add(tenant)
        try:
            yield tenant
        finally:
            with self.lock:
                self._tenants.remove(tenant)
                own = [lease for lease in self._leases if lease.tenant is tenant]
                for lease in own:
                    self._end(lease)
            for lease in own:
                _hurry(lease)

    def fair_share(self) -> int:
        with self.lock:
            return self._fair_share()

    def has_twin(self, tenant: Tenant) -> bool:
        with self.lock:
            return sum(other.order == tenant.order for other in self._tenants) > 1

    def allowance(self, tenant: Tenant) -> int:
        """The most private bytes that `tenant` can lease once it gives up what it holds."""
        with self.lock:
            gone = [le for le in self._leases if le.tenant is tenant or _is_soft(le)]
            return max(self._fair_share(), self._room_after((), 0, gone))

    def spare(self) -> int:
        """Roughly what read-ahead could lease now. Cheap enough to ask at every step."""
        with self.lock:
            idle = sum(lease.charge() for lease in self._live(lambda lease: lease.tenant.idle))
            return self._room() - self._cache.pinned_bytes + int(idle)

    def lease(
        self, tenant: Tenant, wants: Sequence[Want], private_bytes: int, *, ahead: bool
    ) -> Lease | None:
        """Pin `wants` and take `private_bytes`, or return None if that would not be fair.

        The caller starts inside the lease, and must `exit`.
        """
        size = private_bytes + sum(want.nbytes for want in wants)
        with self.lock:

            def victims() -> list[Lease]:
                if not ahead and size <= self._fair_share():
                    return self._live(lambda lease: True)
                soft = self._live(
                    lambda le: (
                        le.tenant is not tenant and (le.tenant.idle if ahead else _is_soft(le))
                    )
                )
                return soft if soft and self._room_after(wants, private_bytes, soft) >= 0 else []

            def fits() -> bool:
                return self._room_after(wants, private_bytes) >= 0

            # Read-ahead waits only for its own last segment, and leaves to those who wait what
            # they have freed.
            ending = self._ending(lambda lease: lease.tenant is tenant or not ahead)
            if (ahead and self._waiting) or not self._revoke_until(fits, ending, victims, ahead):
                return None
            self._private += private_bytes
            pinned = self._cache.pin(wants, self._room(), self.limit)
            self._leases.append(lease := Lease(tenant, pinned, private_bytes, ahead))
            return lease

    def enter(self, lease: Lease) -> bool:
        """Keep the lease's memory until `exit`. False if the lease has ended."""
        with self.lock:
            lease.users += lease.ended_at is None
            return lease.ended_at is None

    def exit(self, lease: Lease) -> None:
        with self.lock:
            lease.users -= 1
            self._free_if_unused(lease)

    def end(self, lease: Lease) -> None:
        with self.lock:
            self._end(lease)

    def _room(self) -> int:
        """The bytes that chunks may take."""
        return self.limit - self._reserved - self._private

    def _room_after(self, wants: Sequence[Want], private: int, less: Sequence[Lease] = ()) -> int:
        pinned = self._cache.pinned_bytes_after(
            wants, self.limit, [pinned for lease in less for pinned in lease.pinned]
        )
        return self._room() - private + sum(lease.private_bytes for lease in less) - pinned

    def _fair_share(self) -> int:
        active = sum(not tenant.idle for tenant in self._tenants)
        return max(0, self.limit - self._reserved) // max(1, active)

    def _live(self, chosen: Callable[[Lease], bool]) -> list[Lease]:
        return [lease for lease in self._leases if lease.ended_at is None and chosen(lease)]

    def _ending(self, chosen: Callable[[Lease], bool]) -> list[Lease]:
        return [lease for lease in self._leases if lease.ended_at is not None and chosen(lease)]

    def _make_way(self) -> None:
        def fits() -> bool:
            return self._cache.pinned_bytes <= self._room()

        # No lease is granted until this holds, so revoking them all is enough.
        ending = self._ending(lambda lease: True)
        self._revoke_until(fits, ending, lambda: self._live(lambda lease: True), ahead=False)
        self._cache.shrink(self._room())

    def _revoke_until(
        self,
        fits: Callable[[], bool],
        ending: list[Lease],
        victims: Callable[[], list[Lease]],
        ahead: bool,
    ) -> bool:
        """Wait for the leases in `ending`, then revoke others one by one, until there is room.

        Leases end all the time in a crowd, so waiting for any later ones could go on for ever.
        """
        self._waiting += not ahead
        try:
            for _ in range(len(self._leases) + 1):
                if fits():
                    return True
                if not ending:
                    if not (candidates := victims()):
                        break
                    self._end(victim := _first_to_go(candidates))
                    ending.append(victim)
                self._settle(ending.pop(0))
            return fits()
        finally:
            self._waiting -= not ahead

    def _settle(self, lease: Lease) -> None:
        """Wait for an ended lease to return its memory, unless it is stuck."""

        def wait_until(age: float) -> bool:
            left = (lease.ended_at or 0) + age - time.monotonic()
            return self._freed.wait_for(lambda: not lease.users, max(0, left))

        if not wait_until(_LINGER_SECONDS):
            self.lock.release()
            try:
                _hurry(lease)
            finally:
                self.lock.acquire()
            wait_until(_SETTLE_SECONDS)

    def _end(self, lease: Lease) -> None:
        if lease.ended_at is None:
            lease.ended_at = time.monotonic()
            self._free_if_unused(lease)

    def _free_if_unused(self, lease: Lease) -> None:
        if lease.ended_at is not None and not lease.users:
            self._leases.remove(lease)
            self._private -= lease.private_bytes
            for pinned in lease.pinned:
                self._cache.unpin(pinned)
            while lease.on_free:
                lease.on_free.pop()()
            lease.pinned = []
            self._cache.shrink(self._room())  # The limit may have been lowered meanwhile.
            self._freed.notify_all()


def _hurry(lease: Lease) -> None:
    for leave in lease.lingering.copy():
        leave()


def _is_soft(lease: Lease) -> bool:
    return lease.ahead or lease.tenant.idle or lease.ended_at is not None


def _first_to_go(leases: Sequence[Lease]) -> Lease:
    return max(leases, key=lambda lease: (lease.tenant.idle, lease.ahead, lease.charge()))
