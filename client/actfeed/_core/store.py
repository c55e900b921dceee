"""The batch source of one store, and `map` over it."""

import contextlib
import dataclasses
import functools
import inspect
import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, Self, TypedDict, cast

from actfeed._core import arguments
from actfeed._core.arrays import to_numpy
from actfeed._core.epochs import Epoch
from actfeed._core.factors import (
    UNSCALED,
    Modes,
    Normalize,
    NumpyFactors,
    activation_arrays,
    as_known,
    computed_factors,
    default_moments,
    given_factors,
    modes_label,
    resolve_modes,
)
from actfeed._core.followed_stream import FollowedStream
from actfeed._core.following import Follower
from actfeed._core.reader import require_usable_grpc
from actfeed._core.request import (
    Arrays,
    Opened,
    Outputs,
    Request,
    checked_weights,
    open_request,
    store_location,
    with_globs_expanded,
)
from actfeed._core.scaling import ScalingPlan
from actfeed._core.source import Ranks, Source, Stream, closed_on_error
from actfeed._core.state import State, repinned
from actfeed._remote.credentials import TLS, Credentials
from actfeed._remote.feed import RemoteFeed
from actfeed._remote.place import Place
from actfeed._remote.private import PrivateDaemon
from actfeed._remote.receiver import Caller, Receiver, Tally
from actfeed._remote.replicas import Replicas
from actfeed._remote.transports import TRANSPORTS, StreamOptions
from actfeed_proto.errors import DroppedRowsError, InvalidArgumentError, NotFoundError
from actfeed_proto.spelling import option
from actfeed_proto.v1 import actfeed_pb2 as pb
from actfeed_storage.base.arguments import listing, whole_number
from actfeed_storage.base.dtypes import Array, Ids, float_name
from actfeed_storage.base.sizes import parse_size
from actfeed_storage.derived.moments import Moments
from actfeed_storage.format.arrays import ROW_ID
from actfeed_storage.kernels import loops
from actfeed_storage.order.rows import Position, Share
from actfeed_storage.order.selection import checked_ids
from actfeed_storage.order.shuffle import Shuffle, checked_shuffle
from actfeed_storage.order.spans import ENDLESS, Mark

logger = logging.getLogger("actfeed")

_PARCEL_BATCHES = 64
# Parcels are kept small when their batches are copied, since all are made at once, even on a GPU.
COPIED_PARCEL_BYTES = 8 << 20
_warn_once = functools.cache(arguments.warn)


class Stats(TypedDict):
    """Counts of the batches handed to the caller, and of the chunks behind them."""

    batches: int
    rows: int
    bytes: int
    load_seconds: float
    mean_load_seconds: float
    wait_seconds: float
    cache_hits: int
    cache_misses: int
    transport: str | None


class Convert(Protocol):
    """Makes a batch's value from its arrays and, in a feed of items, their lengths."""

    copies: bool
    """Whether the value takes memory of its own, outside its parcel."""
    expands: bool
    """Whether it takes a stream's quantised outputs as the bytes that are stored."""

    def __call__(self, arrays: list[Array], lengths: Ids | None) -> Any: ...


class _AsReceived:
    copies = expands = False

    def __call__(self, arrays: list[Array], lengths: Ids | None) -> Any:
        return arrays, lengths


@dataclass(frozen=True, eq=False)
class StoreSource(Source):
    """Until it is mapped, a batch's value is the pair `(arrays, item lengths or None)`."""

    request: Request
    opened: Opened
    options: StreamOptions
    normalize: str = "none"
    modes: Modes = field(default_factory=dict)
    factors: Mapping[str, NumpyFactors] = field(default_factory=dict)
    dtype: str | None = None
    """What activations are cast to."""
    daemon: PrivateDaemon | None = None
    tally: Tally = field(default_factory=Tally)
    make_convert: Callable[["StoreSource"], Convert] | None = None
    follower: Follower | None = None
    is_limited: bool = False
    """It follows a store whose writer waits for it."""

    def map(self, make_convert: Callable[["StoreSource"], Convert]) -> Self:
        """The same batches, converted by the thread that receives them.

        The function is made from the source, because a saved state can bring other factors.
        """
        return dataclasses.replace(self, make_convert=make_convert)

    def with_factors(self, factors: Iterator[Mapping[str, NumpyFactors]]) -> Self:
        """The same rows, scaled by the next of `factors`."""
        return dataclasses.replace(self, factors=next(factors))

    @functools.cached_property
    def convert(self) -> Convert:
        return self.make_convert(self) if self.make_convert else _AsReceived()

    @property
    def remote(self) -> RemoteFeed:
        return self.opened.remote

    @property
    def stores(self) -> list["StoreSource"]:
        return [self]

    @functools.cached_property
    def epoch(self) -> Epoch:
        unit = "items" if self.request.by_item else "rows"
        return self.follower or Epoch(self.remote.info.count, self.request.batch_size, unit)

    @property
    def rows(self) -> int:
        """In an epoch."""
        return self.follower.rows if self.follower else self.remote.info.rows

    @property
    def rows_each(self) -> float:
        """The mean rows of an item, or else 1."""
        info = self.remote.info
        return info.rows / info.count if info.count else 1

    @property
    def fingerprint(self) -> str:
        return self.remote.spec.fingerprint

    @property
    def shuffle(self) -> Shuffle:
        return self._state(Position(0, 0)).shuffle

    @property
    def form(self) -> str:
        """The keys, types and row shapes of a batch."""
        located = " at coords" if self.opened.has_coords else ""
        each = [
            f"{(out.activation and self.dtype) or out.dtype} {list(out.row_shape)}{located}"
            for out in self.remote.info.outputs
        ]
        if (keys := self.request.outputs.keys) is None:
            return each[0]
        return "{" + ", ".join(f"{k!r}: {v}" for k, v in zip(keys, each, strict=False)) + "}"

    @property
    def summary(self) -> str:
        request, spec = self.request, self.remote.spec
        bare = "" if request.outputs.keys else "+".join(spec.outputs[0].arrays) + " "
        size = "following" if self.follower else f"{self.epoch.count:,} {self.epoch.unit}"
        chosen = {
            "subset": spec.subset_name,
            "where": request.where,
            "weights": request.weights,
            "normalize": self.factors and self.normalize,
        }
        settings = (f"{name}={value!r}" for name, value in chosen.items() if value)
        return ", ".join([repr(request.store), bare + self.form, size, *settings])

    def scaling_plans(self) -> list[ScalingPlan | None]:
        """For each output that the caller asked for: its plan, if it holds activations."""
        info = self.remote.info
        return [
            ScalingPlan(spec, output, self.factors, self.dtype) if output.activation else None
            for spec, output in zip(info.spec.outputs, info.outputs, strict=True)
        ][: len(info.outputs) - self.opened.has_coords]

    def stream(self, start: Position, caller: Caller) -> Stream:
        most = _PARCEL_BATCHES if self.options.prefetch else 1
        if self.convert.copies:
            own = len(self.options.share.of(self.epoch.batch_size))
            rows = int(own * self.rows_each)
            most = max(1, min(most, COPIED_PARCEL_BYTES // max(1, rows * self.remote.row_bytes)))
        receiver = functools.partial(
            Receiver,
            self.remote,
            dataclasses.replace(self.options, keep_quantized=self.convert.expands),
            parcel_batches=most,
            convert=self.convert,
            tally=self.tally,
            caller=caller,
        )
        if not self.follower:
            return receiver(start)
        numbered = functools.partial(receiver, mark_for=self.follower.mark_for)
        return FollowedStream(self.follower, numbered, start)

    def state(self, position: Position) -> dict[str, Any]:
        return self._state(position).to_dict()

    def restored(self, state: Mapping[str, Any]) -> tuple[Self, Position]:
        saved = State.from_dict(state)
        remote = repinned(saved, self._state(Position(0, 0)), self.request, self.opened)
        opened = dataclasses.replace(self.opened, remote=remote)
        brought = {name: found for name in self.factors if (found := saved.factors[name])}
        factors = brought if len(brought) == len(self.factors) else self.factors
        follower = self.follower
        if follower and saved.follow:
            follower = follower.restored(remote, saved.follow, saved.position)
        source = dataclasses.replace(self, opened=opened, factors=factors, follower=follower)
        return source, saved.position

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            if self.daemon:
                stack.callback(self.daemon.release)
            if self.follower:
                self.follower.close()

    def address_of(self, step: int) -> tuple[Position, pb.Mark | None]:
        """A step as a daemon knows it. It never waits for a writer, which may be waiting for it."""
        return self.address_at(self.epoch.batch_of(step, wait=False))

    def address_at(self, position: Position) -> tuple[Position, pb.Mark | None]:
        if not self.follower:
            return position, None
        self.follower.spans_of(index := self.epoch.index(position))
        return Position(0, index), self.follower.mark_for(index)

    def row_ids(self, step: int) -> Ids:
        return self.remote.row_ids(*self.address_of(step))

    def default_moments(self, wait: bool) -> list[Moments]:
        """What `normalize` takes for each array. With `wait`, dropped rows are asked for again."""
        names = [name for name, mode in self.modes.items() if mode]
        try:
            return [default_moments(self.remote, name) for name in names]
        except DroppedRowsError:
            if not (wait and self.follower):
                raise
        self.follower.place.move(0, waiting=True)
        self.follower.await_held([Mark()], "the moments for normalize=")
        return self.default_moments(wait=False)

    def gather(self, row_ids: Any) -> Any:
        ids = to_numpy(row_ids, "row_ids")
        if ids.ndim != 1:
            raise InvalidArgumentError(f"row_ids has shape {list(ids.shape)}; give a flat list")
        ids = checked_ids(ids, ENDLESS if self.follower else self.remote.spec.store_rows, "row_ids")
        source = self
        if not len(ids):  # The factors make no difference then, and may not be known yet.
            source = self.with_factors(iter([dict.fromkeys(self.factors, UNSCALED)]))
        return source.convert(self.remote.gather(ids), None)

    def moments(self, array: str | None, sample: int | None) -> Moments:
        if array is None:
            names = activation_arrays(self.remote.info)
            if len(names) != 1:
                raise InvalidArgumentError(f"name the array; the feed reads {listing(names)}")
            (array,) = names
        rows = 0 if sample is None else whole_number("sample", sample, 1)
        if array == ROW_ID:
            raise InvalidArgumentError(
                f"{ROW_ID!r} numbers the rows and is not stored, so it has no moments; "
                "name an array or a column"
            )
        try:
            moments = self.remote.of_rows().moments(arguments.text("array", array), rows)
        except NotFoundError:
            outputs = self.request.outputs
            if output := dict(zip(outputs.keys or (), outputs.specs, strict=False)).get(array):
                raise NotFoundError(
                    f"{array!r} is a key of the batch, not a stored array; "
                    f"name what it holds: {listing(output.arrays)}"
                ) from None
            raise
        assert moments is not None
        return moments

    def stats(self) -> Stats:
        tally = self.tally
        mean = tally.load_seconds / max(1, tally.batches)
        return cast(Stats, {**vars(tally), "mean_load_seconds": mean})

    def _state(self, position: Position) -> State:
        follow = self.follower.state(position) if self.follower else None
        return State.of(self.remote.info, position, self.normalize, as_known(self.factors), follow)


def open_source(
    ranks: Ranks,
    share: Share,
    source: str | os.PathLike[str],
    *,
    server: str | Sequence[str] | None = None,
    memory: int | str | None = None,
    arrays: Arrays = None,
    batch_size: int = 4096,
    seed: int = 0,
    shuffle: Shuffle = True,
    subset: Any = None,
    where: str | None = None,
    weights: Any = None,
    store_rows: int | None = None,
    prefetch: int = 4,
    dtype: object = None,
    normalize: Normalize = None,
    transport: str = "auto",
    timeout: float | None = None,
    unit: str = "rows",
    name: str | None = None,
    token: str | None = None,
    tls: bool | TLS | None = None,
    follow: bool = False,
    span_rows: int | None = None,
) -> StoreSource:
    """Check `actfeed.Feed`'s arguments, and open `share` of each batch that they describe."""
    if not isinstance(source, str | os.PathLike):
        raise InvalidArgumentError(
            f"source is a {type(source).__name__}; give a store's name, path or URL, "
            "or use actfeed.TensorBuffer for a tensor"
        )
    addresses = arguments.addresses(server, memory)
    require_usable_grpc()
    request = Request(
        store=arguments.text("source", os.fspath(source) if addresses else store_location(source)),
        outputs=Outputs.of(arrays),
        batch_size=whole_number("batch_size", batch_size, 1),
        seed=whole_number("seed", seed, -(1 << 63), (1 << 64) - 1) % (1 << 64),
        shuffle=checked_shuffle(shuffle),
        where=arguments.text("where", where),
        by_item=arguments.choice("unit", unit, ("rows", "items")) == "items",
        store_rows=None if store_rows is None else whole_number("store_rows", store_rows, 1),
        span_rows=arguments.span_rows(follow, span_rows, subset=subset, store_rows=store_rows),
        weights=checked_weights(weights),
    )
    options = StreamOptions(
        share,
        whole_number("prefetch", prefetch, 0, 1 << 30),
        arguments.choice("transport", transport, ("auto", *TRANSPORTS)),
        arguments.text("name", name),
    )
    dtype = None if dtype is None else float_name(dtype)
    timeout, credentials = arguments.seconds("timeout", timeout), Credentials(token, tls)
    if transport == "tcp" and (tls or not addresses):
        fault = (
            "would send rows in clear, beside TLS" if addresses else f"needs {option('server=')}"
        )
        raise InvalidArgumentError(
            f'the tcp transport {fault}; set {option("transport")} to "auto"'
        )
    if seed and not (request.is_random or isinstance(seed, arguments.DerivedSeed)):
        arguments.no_effect("seed", "the rows are not shuffled")
    for unused, value in {"name": name, "token": token, "tls": tls}.items():
        if value and not addresses:
            arguments.no_effect(unused, "it is for the daemon at server=, and there is none")
            credentials = Credentials()

    budget = None if memory is None else parse_size(memory)
    if not (addresses or loops.COMPILED):
        _warn_once(loops.UNCOMPILED_NOTE)
    daemon = None if addresses else PrivateDaemon(budget, ranks.run)
    with closed_on_error() as stack:
        if daemon:
            stack.callback(daemon.release)
        replicas = Replicas(daemon.addresses if daemon else addresses.copy, credentials, timeout)
        request = with_globs_expanded(replicas, request)
        opened = open_request(replicas, request, subset, ranks.world_size)
        modes = resolve_modes(normalize, opened.remote.info, request.outputs.keys)
        label = modes_label(normalize, modes)
        opening = StoreSource(request, opened, options, label, modes, dtype=dtype, daemon=daemon)
        if dtype and not activation_arrays(opened.remote.info):
            arguments.no_effect("dtype", "no floating-point activation array is read")
        if follow:
            place = Place(replicas, request.store, options.name, ranks.rank)
            stack.callback(place.close)
            follower = Follower(opened.remote, place, opening.tally)
            first = follower.begin()
            limited = bool(first.lead_rows) and not first.ended
            opening = dataclasses.replace(opening, follower=follower, is_limited=limited)
            if warning := place.take_warning():
                arguments.warn(warning)
        if modes:
            factors = computed_factors(modes, opening.default_moments)
        else:
            factors = given_factors(normalize, opened.remote.info)
        for advice in opened.remote.info.advice:
            arguments.warn(advice)
    logger.info(
        "feed of %r: rank %d of %d, %d rows selected, local batch size %d",
        *(request.store, ranks.rank, ranks.world_size, opened.remote.info.rows),
        len(share.of(request.batch_size)),
    )
    return dataclasses.replace(opening, factors=factors)


def require_known(kind: str, given: Mapping[str, Any]) -> None:
    """Refuse what `open_source` does not take, in the name of the public class."""
    known = inspect.signature(open_source).parameters.keys() - {"ranks", "share"}
    if unknown := given.keys() - known:
        raise InvalidArgumentError(f"{kind} has no argument {listing(map(str, unknown))}")
