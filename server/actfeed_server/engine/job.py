"""A job: the streams that have one fingerprint, and the segments that they share.

Streams that are close together in the order, as the ranks of a run are, form a *convoy*. It has
one line of segments, each planned and read once for all of them, and one fair share of memory. A
stream that falls behind is left with the segments that it still needs, in a convoy of its own.
"""

import itertools
import math
import threading
import time
from concurrent.futures import Executor
from dataclasses import dataclass, field
from fractions import Fraction

from actfeed_server.engine.feeds import ResolvedFeed
from actfeed_server.engine.loader import Loader
from actfeed_server.engine.planner import Planner
from actfeed_server.engine.segment import Segment
from actfeed_server.engine.sizing import whole_lanes
from actfeed_server.engine.spec import TICK_SECONDS, Caller
from actfeed_server.memory.budget import Budget, Tenant
from actfeed_storage.order.rows import Position, Share
from actfeed_storage.order.shuffle import Window

_MAX_AHEAD = 4
_MAX_ENTERED = 4  # A convoy spread over more segments than this leaves its rear behind.
_GROWTH = 4
_NEAR_BATCHES = 512  # The most that ranks in step are apart, by their prefetching.


@dataclass(eq=False)
class Place:
    """Where one stream is in its job."""

    share: Share
    position: Position
    convoy: "_Convoy"
    active_at: float = field(default_factory=time.monotonic)
    failure: BaseException | None = None
    """The error that planning its next segment raised."""

    def touch(self) -> None:
        self.active_at = self.convoy.tenant.active_at = time.monotonic()


@dataclass(eq=False)
class _Convoy:
    """Its segments follow one another, and none of its places lies before the first."""

    tenant: Tenant
    places: set[Place] = field(default_factory=set)
    segments: list[Segment] = field(default_factory=list)
    planning: Position | None = None
    """The start of the next segment, while that is being planned."""
    spare_needed: float = 0
    """Read-ahead is not tried again until this much memory is spare."""
    reach: int | None = None
    """About how many batches to plan next, once a new rank has made it plan a segment again.

    More ranks may follow, so it starts from a single window, and grows with each segment.
    """

    def segment_at(self, position: Position) -> Segment | None:
        live = (segment for segment in self.segments if not segment.revoked)
        return next((s for s in live if s.start <= position < s.stop), None)


class Job:
    def __init__(
        self,
        feed: ResolvedFeed,
        budget: Budget,
        loader: Loader,
        planner: Planner,
        threads: Executor,
    ) -> None:
        self.feed = feed
        self.loader = loader
        self.shortage = planner.shortage
        self.streams = 0
        self._budget = budget
        self._planner = planner
        self._threads = threads
        self._changed = threading.Condition()
        self._convoys: list[_Convoy] = []
        self._plans = 0

    @property
    def idle(self) -> bool:
        return all(convoy.tenant.idle for convoy in self._convoys.copy())

    def join(self, share: Share, position: Position) -> Place:
        with self._changed:
            hosts = (convoy for convoy in self._convoys if self._can_take(convoy, position))
            place = Place(share, position, next(hosts, None) or self._new_convoy())
            place.convoy.places.add(place)
            self.streams += 1
            place.touch()
            return place

    def leave(self, place: Place) -> None:
        with self._changed:
            place.convoy.places.remove(place)
            self.streams -= 1
            self._trim(place.convoy)

    def close(self) -> None:
        """Once every place has left, wait for the work that is still under way."""
        self.loader.close()
        with self._changed:
            self._changed.wait_for(lambda: not self._plans)
        self._planner.release()

    def segment_for(self, place: Place, caller: Caller, patience: float) -> Segment:
        """The segment that holds the stream's next batch. It may still be loading.

        If there is no memory for it beside the last one, slower streams get `patience` seconds
        to finish that.
        """
        began, seen = time.monotonic(), self.loader.advances
        with self._changed:
            place.failure = None  # Its cause may have passed while this stream was not asking.
            while not (segment := self._found(place)):
                if place.failure:
                    raise place.failure
                place.touch()
                if time.monotonic() > began + TICK_SECONDS:
                    self._leave_behind(place)
                self._arrange(place, began if time.monotonic() > began + patience else None)
                self._changed.wait(TICK_SECONDS)
                if seen != (seen := self.loader.advances):
                    caller.progress()
                elif self._planner.missed_writer:
                    caller.miss_writer(self._planner.missed_writer)
                else:
                    caller.check_open()
            place.touch()
            self._enter(place.convoy, segment)
            return segment

    def advance(self, place: Place, segment: Segment, position: Position) -> None:
        with self._changed:
            place.position = position
            place.touch()
            if position == segment.stop:
                self._trim(place.convoy)

    def _found(self, place: Place) -> Segment | None:
        for convoy in (place.convoy, *self._convoys):
            if (segment := convoy.segment_at(place.position)) and segment.serves(place.share):
                self._move(place, convoy)
                return segment
        return None

    def _leave_behind(self, place: Place) -> None:
        """A follower's plan may wait for a writer, which may be waiting for this very stream."""
        convoy = place.convoy
        if self.feed.spec.follow and convoy.planning and place.position < convoy.planning:
            self._split(convoy, convoy.planning)
            self._trim(convoy)

    def _arrange(self, place: Place, impatient_since: float | None) -> None:
        """Start planning whatever brings the place nearer to having a segment."""
        position = place.position
        if not place.convoy.segment_at(position):
            hosts = (c for c in self._convoys if c.segment_at(position) or c.planning == position)
            self._move(place, next(hosts, place.convoy))
        if place.convoy.planning is not None:
            return None
        while revoked := next((s for s in place.convoy.segments if s.revoked), None):
            self._drop_revoked(place.convoy, revoked)
        convoy = place.convoy
        # A segment here was planned before this rank came, or has been revoked just now.
        if useless := next((s for s in convoy.segments if s.start <= position < s.stop), None):
            if not useless.revoked:
                convoy.reach = 1
            self._drop_from(convoy, useless)
        if convoy.segments:
            last = convoy.segments[-1]
            if last.lease and self._has_spare(convoy):
                return self._plan(convoy, last.stop, ahead=True)
            if last.lease and impatient_since is None:
                return None
            rear = self._split(convoy, last.stop)
            if rear and rear.tenant.active_at < (impatient_since or 0):
                rear.tenant.active_at = -math.inf  # It has stalled, so its memory may be taken.
        start = min(p.position for p in convoy.places if self._share_a_window(p.position, position))
        self._split(convoy, start)
        return self._plan(convoy, start, ahead=False)

    def _enter(self, convoy: _Convoy, segment: Segment) -> None:
        """Note that a stream has reached `segment`, and keep the read-ahead going."""
        if not segment.entered:
            segment.entered, convoy.spare_needed = True, 0
            if segment.lease:
                segment.lease.ahead = False
            if convoy.segments.index(segment) >= _MAX_ENTERED:
                self._split(convoy, convoy.segments[0].stop)
        if convoy.planning is not None or not segment.lease:
            return
        last = convoy.segments[-1]
        wanted = last.entered or self._is_first_bridge(convoy) or self._still_short(convoy)
        if wanted and self._has_spare(convoy):
            others = (
                c for c in self._convoys if c.segment_at(last.stop) or c.planning == last.stop
            )
            if not any(others):
                self._plan(convoy, last.stop, ahead=True)

    def _is_first_bridge(self, convoy: _Convoy) -> bool:
        """Whether all that is read ahead is one batch, which joins two spans."""
        *_, before, last = convoy.segments
        return before.entered and self.feed.is_bridge(last.start)

    def _still_short(self, convoy: _Convoy) -> bool:
        """Whether to read further ahead: a window of several segments is loaded to its end."""
        *_, current = (segment for segment in convoy.segments if segment.entered)
        ahead = len(convoy.segments) - 1 - convoy.segments.index(current)
        if ahead >= _MAX_AHEAD or not isinstance(self.feed.spec.shuffle, Window):
            return False
        order, (epoch, batch) = self.feed.order, current.start
        next_window = Position(epoch, 0).advanced(order.window_end(batch), order.batch_count)
        return convoy.segments[-1].stop <= next_window

    def _has_spare(self, convoy: _Convoy) -> bool:
        return not convoy.spare_needed or self._budget.spare() >= convoy.spare_needed

    def _plan(self, convoy: _Convoy, start: Position, *, ahead: bool) -> None:
        share, reach = self._share_for(convoy, start), convoy.reach

        def wanted() -> bool:
            return bool(convoy.places)

        def plan() -> None:
            outcome: Segment | float | BaseException
            try:
                outcome = self._planner.plan(
                    start, share, convoy.tenant, reach, wanted, ahead=ahead
                )
                if isinstance(outcome, int):
                    outcome = max(outcome, self._budget.spare() + 1)
            except BaseException as error:
                outcome = math.inf if ahead else error  # It is met again when it is needed.
            with self._changed:
                self._planned(convoy, outcome)

        self._threads.submit(plan)
        convoy.planning = start
        self._plans += 1

    def _planned(self, convoy: _Convoy, outcome: Segment | float | BaseException) -> None:
        convoy.planning = None
        self._plans -= 1
        if isinstance(outcome, Segment):
            convoy.segments.append(outcome)
            convoy.spare_needed = 0
            if convoy.reach:
                index = self.feed.index
                convoy.reach = _GROWTH * (index(outcome.stop) - index(outcome.start))
        elif isinstance(outcome, BaseException):
            for place in convoy.places:
                place.failure = outcome
        else:
            convoy.spare_needed = outcome
        self._trim(convoy)
        self._changed.notify_all()

    def _share_for(self, convoy: _Convoy, start: Position) -> Share:
        """What the convoy's streams, and others that may yet catch up, need of each batch."""
        at = self.feed.index(start)
        shares = {
            place.share
            for other in self._convoys
            for place in other.places
            if other is convoy or abs(self.feed.index(place.position) - at) <= _NEAR_BATCHES
        }
        if len(shares) == 1:
            return shares.pop()
        first = min(shares, key=lambda share: Fraction(share.start, share.parts))
        last = max(shares, key=lambda share: Fraction(share.stop, share.parts))
        # The rest of a lane lies in the same chunks, and its ranks may be about to join.
        return whole_lanes(first, last, self.feed)

    def _can_take(self, convoy: _Convoy, position: Position) -> bool:
        if convoy.segments:
            return convoy.segment_at(position) is not None
        if convoy.planning is not None:
            return convoy.planning <= position and self._are_close(convoy.planning, position)
        return any(self._are_close(place.position, position) for place in convoy.places)

    def _are_close(self, one: Position, other: Position) -> bool:
        """A window alone is too wide a test, since a global shuffle's is the whole epoch."""
        return self._share_a_window(one, other) and abs(one.batch - other.batch) <= _NEAR_BATCHES

    def _share_a_window(self, one: Position, other: Position) -> bool:
        window_end = self.feed.order.window_end
        return one.epoch == other.epoch and window_end(one.batch) == window_end(other.batch)

    def _new_convoy(self) -> _Convoy:
        self._convoys.append(convoy := _Convoy(self._budget.add_tenant(self.feed.order_key)))
        return convoy

    def _move(self, place: Place, convoy: _Convoy) -> None:
        if (before := place.convoy) is not convoy:
            before.places.remove(place)
            convoy.places.add(place)
            place.convoy = convoy
            self._trim(before)

    def _split(self, convoy: _Convoy, at: Position) -> _Convoy | None:
        """Give the places and segments before `at` to a new convoy, if there are such places."""
        if not (behind := {place for place in convoy.places if place.position < at}):
            return None
        rear = self._new_convoy()
        rear.tenant.active_at = max(place.active_at for place in behind)
        rear.places, convoy.places = behind, convoy.places - behind
        rear.segments = [segment for segment in convoy.segments if segment.start < at]
        del convoy.segments[: len(rear.segments)]
        for place in behind:
            place.convoy = rear
        for segment in rear.segments:
            if segment.lease:
                segment.lease.tenant = rear.tenant
        return rear

    def _trim(self, convoy: _Convoy) -> None:
        """End the segments that every place has passed, and the convoy if it has no places."""
        rear = min((place.position for place in convoy.places), default=None)
        passed = list(
            itertools.takewhile(lambda s: rear is None or s.stop <= rear, convoy.segments)
        )
        del convoy.segments[: len(passed)]
        for segment in passed:
            if segment.lease:
                self._budget.end(segment.lease)
        if rear is None and convoy in self._convoys:
            self._convoys.remove(convoy)
            self._budget.remove_tenant(convoy.tenant)
        if passed:
            self._changed.notify_all()

    def _drop_revoked(self, convoy: _Convoy, revoked: Segment) -> None:
        """Places beyond the revoked segment keep the later ones, and the others split off."""
        beyond = any(place.position >= revoked.stop for place in convoy.places)
        holder = (self._split(convoy, revoked.stop) if beyond else None) or convoy
        self._drop_from(holder, revoked)
        self._trim(convoy)

    def _drop_from(self, convoy: _Convoy, first: Segment) -> None:
        index = self.feed.index
        lead = max(first.start, *(place.position for place in convoy.places))
        unserved = max(0, index(convoy.segments[-1].stop) - index(lead))
        self.shortage.note_dropped(unserved, revoked=first.revoked and not first.load.failure)
        at = convoy.segments.index(first)
        for segment in convoy.segments[at:]:
            if segment.lease:
                self._budget.end(segment.lease)
        del convoy.segments[at:]
        convoy.spare_needed = 0
