"""Shares `--memory` among jobs.

A *reservation* is fixed: a ring, a subset, a read's scratch space. A *lease* holds the chunks or
the staged rows of a stretch of steps, and can be revoked at any step, which costs its job only
time. Whatever is left caches chunks that nobody holds.

A tenant may take any memory that is free. When it needs some that is not, it revokes the leases of
idle tenants, then others' read-ahead, and last, to get up to its fair share and no more, the lease
of whoever is furthest above theirs.

The budget never calls its users. They learn that a lease was revoked when they next try to use it.
"""

import threading
import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from actfeed_server.limits import OverLimitError
from actfeed_server.memory.chunks import ChunkCache, Pinned, Want
from actfeed_storage.base.sizes import format_size

IDLE_SECONDS = 10.0
_HOLD_SECONDS = 0.25  # How long a hold keeps an ended lease from someone who needs its memory.
_STUCK_SECONDS = 2.0  # After this, an ended lease that is still in use is presumed stuck in a read.


@dataclass(eq=False)
class Tenant:
    """Takes leases, and has one fair share. Those with equal `order` read the same chunks."""

    order: Hashable
    active_at: float

    @property
    def idle(self) -> bool:
        return time.monotonic() > self.active_at + IDLE_SECONDS


@dataclass(eq=False)
class Lease:
    """Its memory returns once it has ended, and has neither users nor holds."""

    tenant: Tenant
    pinned: list[Pinned]
    private_bytes: int
    ahead: bool
    contents: Any = None
    """Whatever the tenant keeps in `private_bytes`. It is dropped when the memory returns."""
    users: int = 1
    """Reads and gathers under way, which are always waited for."""
    holds: int = 0
    """Parcels still to be gathered. A client may never read those, so a hold can be broken."""
    ended_at: float | None = None
    closed: bool = False
    """No one may enter it any more."""
    counting: threading.Lock = field(default_factory=threading.Lock)
    """Guards `users` and `holds`. Hundreds of streams would queue for the budget's own lock."""

    def charge(self) -> float:
        """Its bytes, with each chunk divided equally among the leases that pin it."""
        shares = (p.pool.cost * float((1 / p.pool.pins[p.slots]).sum()) for p in self.pinned)
        return self.private_bytes + sum(shares)


class Reservation:
    """Bytes of the budget that are taken until `release`."""

    def __init__(self, nbytes: int, give_back: Callable[[int], None]) -> None:
        self.nbytes = nbytes
        self._give_back = give_back

    def split(self, nbytes: int) -> "Reservation":
        """Move some of the bytes to a reservation that ends by itself."""
        self.nbytes -= nbytes
        return Reservation(nbytes, self._give_back)

    def release(self) -> None:
        nbytes, self.nbytes = self.nbytes, 0
        self._give_back(nbytes)


Reserve = Callable[[int, str], Reservation]
"""Takes the bytes, and what they are for in the words of a refusal."""


class Usage(NamedTuple):
    limit: int
    reserved: int
    staged: int
    cached: int
    evictions: int


class Budget:
    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.peak_reserved = 0
        self._lock = threading.Lock()
        self._freed = threading.Condition(self._lock)
        self._cache = ChunkCache(self._lock)
        self._tenants: set[Tenant] = set()
        self._leases: list[Lease] = []
        self._reserved = 0
        self._promised = 0  # Reserved, but not handed out until leases have made way.
        self._private = 0
        self._waiting = 0  # Requests that are making room for what they need now.

    def usage(self) -> Usage:
        with self._lock:
            cache, reserved = self._cache, self._reserved - self._promised
            return Usage(self.limit, reserved, self._private, cache.resident_bytes, cache.evictions)

    def resize(self, limit: int) -> None:
        with self._lock:
            self.limit = limit
            self._make_way()

    def shortfall(self, nbytes: int, wait_seconds: float = 0) -> int:
        """How much of others' reservations must end before `nbytes` fit. 0 if none would help."""

        def missing() -> int:
            return max(0, self._reserved + nbytes - self.limit) if nbytes <= self.limit else 0

        with self._lock:
            self._freed.wait_for(lambda: not missing(), wait_seconds)
            return missing()

    def reserve(self, nbytes: int, what: str) -> Reservation:
        """Take `nbytes`, from leases if need be, or raise `LimitError`."""
        with self._lock:
            if self._reserved + nbytes > self.limit:
                held = f", of which {format_size(self._reserved)} is taken" * bool(self._reserved)
                raise OverLimitError.of(
                    "memory",
                    f"{what} needs {format_size(nbytes)} ({nbytes:,} bytes), but the daemon's "
                    f"memory budget is {format_size(self.limit)}{held}; raise --memory "
                    "(memory= for a feed without a server) or ask for less",
                )
            self._reserved += nbytes
            self.peak_reserved = max(self.peak_reserved, self._reserved)
            self._promised += nbytes
            self._make_way()
            self._promised -= nbytes
        return Reservation(nbytes, self._give_back)

    def add_tenant(self, order: Hashable) -> Tenant:
        with self._lock:
            self._tenants.add(tenant := Tenant(order, time.monotonic()))
            return tenant

    def remove_tenant(self, tenant: Tenant) -> None:
        """It must end its own leases."""
        with self._lock:
            self._tenants.discard(tenant)

    def fair_share(self) -> int:
        """What each active tenant may lease, whatever the others want."""
        with self._lock:
            return self._fair_share()

    def has_twin(self, tenant: Tenant) -> bool:
        with self._lock:
            return sum(other.order == tenant.order for other in self._tenants) > 1

    def allowance(self, tenant: Tenant, wants: Sequence[Want] = ()) -> int:
        """The largest lease that `tenant` can have in place of those that it has now.

        Chunks that others have pinned cost nothing, so a lease of `wants` may be larger.
        """
        with self._lock:
            yielding = [le for le in self._leases if le.tenant is tenant or _is_soft(le)]
            room = self._room_after(wants, 0, yielding) + sum(want.nbytes for want in wants)
            return max(self._fair_share(), room)

    def spare(self) -> int:
        """Roughly what read-ahead could lease now. Cheap enough to ask at every step."""
        with self._lock:
            idle = sum(lease.charge() for lease in self._live(lambda lease: lease.tenant.idle))
            return self._room() - self._cache.pinned_bytes + int(idle)

    def lease(
        self, tenant: Tenant, wants: Sequence[Want], private_bytes: int, *, ahead: bool
    ) -> Lease | None:
        """Pin `wants` and take `private_bytes`, or return None if that would not be fair.

        The caller starts inside the lease, and must `exit`.
        """
        size = private_bytes + sum(want.nbytes for want in wants)
        with self._lock:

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

            # Read-ahead is not urgent. It waits only for its own tenant's ended leases, and it
            # stands back while another request is making room, or it would take that room.
            ending = self._ending(lambda lease: lease.tenant is tenant or not ahead)
            if (ahead and self._waiting) or not self._revoke_until(fits, ending, victims, ahead):
                return None
            self._private += private_bytes
            pinned = self._cache.pin(wants, self._room(), self.limit)
            self._leases.append(lease := Lease(tenant, pinned, private_bytes, ahead))
            return lease

    def enter(self, lease: Lease) -> bool:
        """Keep the lease's memory until `exit`. False if it is too late."""
        with lease.counting:
            lease.users += (is_open := not lease.closed)
            return is_open

    def exit(self, lease: Lease) -> None:
        with lease.counting:
            lease.users -= 1
        self._free_if_ended(lease)

    def hold(self, lease: Lease) -> None:
        """From inside the lease, keep it open past its end until `let_go`, unless it is needed."""
        with lease.counting:
            lease.holds += 1

    def let_go(self, lease: Lease) -> None:
        with lease.counting:
            lease.holds -= 1
        self._free_if_ended(lease)

    def end(self, lease: Lease) -> None:
        with self._lock:
            self._end(lease)

    def _give_back(self, nbytes: int) -> None:
        with self._lock:
            self._reserved -= nbytes
            self._freed.notify_all()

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

        Among many tenants some lease is always ending, so leases that end later are not waited
        for: that could go on for ever.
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
                self._wait_for_memory(ending.pop(0), break_holds=not ahead)
            return fits()
        finally:
            self._waiting -= not ahead

    def _wait_for_memory(self, lease: Lease, *, break_holds: bool) -> None:
        """Wait for an ended lease to return its memory, unless it is stuck."""

        def wait_until(age: float) -> bool:
            left = (lease.ended_at or 0) + age - time.monotonic()
            return self._freed.wait_for(lambda: lease not in self._leases, max(0, left))

        if not wait_until(_HOLD_SECONDS) and break_holds:
            lease.closed = True
            self._free_if_unused(lease)
            wait_until(_STUCK_SECONDS)

    def _end(self, lease: Lease) -> None:
        if lease.ended_at is None:
            lease.ended_at = time.monotonic()
            self._free_if_unused(lease)

    def _free_if_ended(self, lease: Lease) -> None:
        if lease.ended_at is not None:  # Otherwise whoever ends it will see the new counts.
            with self._lock:
                self._free_if_unused(lease)

    def _free_if_unused(self, lease: Lease) -> None:
        with lease.counting:
            held = lease.holds and not lease.closed
            if lease.ended_at is None or lease.users or held or lease not in self._leases:
                return
            lease.closed = True
        self._leases.remove(lease)
        self._private -= lease.private_bytes
        for pinned in lease.pinned:
            self._cache.unpin(pinned)
        lease.pinned, lease.contents = [], None
        self._cache.shrink(self._room())  # The limit may have been lowered meanwhile.
        self._freed.notify_all()


def _is_soft(lease: Lease) -> bool:
    """Whether any tenant that needs its memory now may have it."""
    return lease.ahead or lease.tenant.idle or lease.ended_at is not None


def _first_to_go(leases: Sequence[Lease]) -> Lease:
    return max(leases, key=lambda lease: (lease.tenant.idle, lease.ahead, lease.charge()))
