"""A feed's saved state, and the checks that it belongs to the feed that loads it."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from actfeed._core.arguments import warn
from actfeed._core.factors import NumpyFactors
from actfeed._core.request import Opened, Request, open_pinned
from actfeed._remote.feed import RemoteFeed
from actfeed_proto.errors import InvalidArgumentError, MismatchError
from actfeed_proto.v1 import actfeed_pb2 as pb
from actfeed_proto.wire import shuffle_fields, shuffle_message
from actfeed_storage.base.arguments import listing, whole_number
from actfeed_storage.order.rows import Position
from actfeed_storage.order.shuffle import Shuffle, Window, shuffle_from_fields, shuffle_to_fields

STATE_VERSION = 1
_FOLLOWING_VERSION = 2  # An older release would take a follower's state for that of its first span.
_UNKNOWN = {"shift": None, "scale": None}  # A follower's factors, while they are deferred.
_SHUFFLE_KEYS = ("mode", "rows", "block_rows", "lanes")


@dataclass(frozen=True)
class FollowState:
    """A follower's settings, the span that it is in, and the pin of the rows up to there."""

    span_rows: int
    after_rows: int
    medians: Mapping[str, str]
    slot: int
    entry: int
    store_rows: int
    identity: str
    rows_before: int
    """In the first epoch, the selected rows before that span."""
    epoch_count: int
    """In a later one, the size of an epoch."""
    epoch_rows: int

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> "FollowState":
        medians = {str(name): str(text) for name, text in saved.get("medians", {}).items()}
        counts = cls.__annotations__.keys() - {"medians", "identity"}
        numbers = {key: whole_number(key, saved[key], 0) for key in counts}
        return cls(medians=medians, identity=str(saved["identity"]), **numbers)


@dataclass(frozen=True)
class State:
    """`normalize` is the mode, "given" for another feed's factors, or "none"."""

    order_version: int
    identity: str
    store_rows: int
    store_items: int
    unit: str
    selection: str
    selected: int
    seed: int
    batch_size: int
    shuffle: Shuffle
    position: Position
    normalize: str
    factors: Mapping[str, NumpyFactors | None]
    follow: FollowState | None = None
    """With it, the pin and the selection above are those of the first span."""

    @classmethod
    def of(
        cls,
        info: pb.FeedInfo,
        position: Position,
        normalize: str,
        factors: Mapping[str, NumpyFactors | None],
        follow: FollowState | None,
    ) -> "State":
        spec = info.spec
        return cls(
            info.order_version,
            spec.identity,
            spec.store_rows,
            spec.store_items,
            "items" if spec.by_item else "rows",
            info.selection,
            info.count,
            spec.seed,
            spec.batch_size,
            shuffle_from_fields(*shuffle_fields(spec.shuffle)),
            position,
            normalize,
            factors,
            follow,
        )

    def to_dict(self) -> dict[str, Any]:
        """The keys never depend on the position: a checkpoint restores only those it is asked for.

        `batch` counts an epoch's partial batch, so it tells whether that was taken.
        """
        fields = {"version": STATE_VERSION, **vars(self), **self.position._asdict()}
        del fields["position"], fields["follow"]
        if self.follow:
            fields.update(version=_FOLLOWING_VERSION, follow=dataclasses.asdict(self.follow))
        fields["shuffle"] = dict(zip(_SHUFFLE_KEYS, shuffle_to_fields(self.shuffle), strict=True))
        fields["factors"] = {
            n: f.to_state() if f else dict(_UNKNOWN) for n, f in self.factors.items()
        }
        return fields

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> "State":
        try:
            require_version(saved["version"])
            counts = ("order_version", "store_rows", "store_items", "selected", "batch_size")
            return cls(
                **{key: whole_number(key, saved[key], 0) for key in counts},  # type: ignore[arg-type]
                **{key: str(saved[key]) for key in ("identity", "unit", "selection", "normalize")},  # type: ignore[arg-type]
                seed=whole_number("seed", saved["seed"], 0, (1 << 64) - 1),
                shuffle=shuffle_from_fields(*(saved["shuffle"][key] for key in _SHUFFLE_KEYS)),
                position=Position(*(whole_number(key, saved[key], 0) for key in Position._fields)),
                factors={
                    n: None if "follow" in saved and f == _UNKNOWN else NumpyFactors.from_state(f)
                    for n, f in saved.get("factors", {}).items()
                },
                follow=FollowState.from_dict(saved["follow"]) if "follow" in saved else None,
            )
        except MismatchError:
            raise
        except (KeyError, TypeError, ValueError, AttributeError, IndexError) as error:
            raise InvalidArgumentError(
                f"this is not a feed's state ({type(error).__name__}: {error}); "
                "pass what state_dict() returned, unchanged"
            ) from error


def require_version(version: object) -> None:
    if version not in (STATE_VERSION, _FOLLOWING_VERSION):
        raise MismatchError(
            f"the state has version {version!r}, and this actfeed reads up to version "
            f"{_FOLLOWING_VERSION}; upgrade actfeed"
        )


def repinned(saved: State, current: State, request: Request, opened: Opened) -> RemoteFeed:
    """The remote feed that gives the saved feed's batches, or an error that names what differs."""
    for name in ("unit", "batch_size", "seed", "normalize", "order_version"):
        _require_equal(name, getattr(saved, name), getattr(current, name))
    _require_equal("follow", bool(saved.follow), bool(current.follow))
    if saved.follow and request.span_rows:
        _require_equal("span_rows", saved.follow.span_rows, request.span_rows)
    if request.store_rows is not None:
        _require_equal("store_rows", saved.store_rows, request.store_rows)
    if not _allows(request.shuffle, saved.shuffle):
        _require_equal("shuffle", saved.shuffle, request.shuffle)
    if missing := current.factors.keys() - saved.factors.keys():
        raise MismatchError(f"the state has no factors for {listing(missing)}; read its own arrays")

    spec = pb.FeedSpec()
    spec.CopyFrom(opened.remote.spec)
    spec.store_rows, spec.identity, spec.fingerprint = saved.store_rows, saved.identity, ""
    if follow := saved.follow:
        spec.follow.CopyFrom(pb.Follow(medians=follow.medians))
        spec.follow.span_rows, spec.follow.after_rows = follow.span_rows, follow.after_rows
    elif spec.by_item:
        spec.store_items = saved.store_items
    spec.shuffle.CopyFrom(shuffle_message(*shuffle_to_fields(saved.shuffle)))
    try:
        remote = open_pinned(opened.remote.replicas, spec, opened.subset, request.given_weights)
    except MismatchError as error:
        raise MismatchError(f"the state was saved from other data: {error}") from None
    (rows, _, weights), (our_rows, _, our_weights) = (
        selection.partition("*") for selection in (saved.selection, remote.info.selection)
    )
    if rows != our_rows:
        raise MismatchError(
            f"the state was saved with another selection ({saved.selected:,} {saved.unit}; this "
            f"feed has {remote.info.count:,}); give the same subset and where"
        )
    if weights != our_weights:
        fault = "with other weights" if our_weights else "with weights, and this feed has none"
        raise MismatchError(
            f"the state was saved {fault if weights else 'without weights'}; give the same "
            "weights=, or seek(step) to go on from that step in this feed's own order"
        )
    whole_number("the state's batch", saved.position.batch, 0, remote.batch_count - 1)
    if saved.normalize == "given" and any(
        saved.factors[n] != f for n, f in current.factors.items()
    ):
        warn(
            "the state was saved with other normalize factors, and the feed now uses those; "
            "pass the same ones, such as a feed's `factors` once it has loaded its own state"
        )
    return remote


def _allows(asked: Shuffle, saved: Shuffle) -> bool:
    """Whether `saved` agrees with all that `asked` states explicitly."""
    if isinstance(asked, Window) and isinstance(saved, Window):
        pairs = zip(shuffle_to_fields(asked), shuffle_to_fields(saved), strict=True)
        return all(mine in (0, theirs) for mine, theirs in pairs)
    return saved is not False if asked is True else asked == saved


def _require_equal(name: str, saved: object, mine: object) -> None:
    if saved != mine:
        raise MismatchError(
            f"the state was saved with {name}={saved!r}, "
            f"but this feed has {name}={mine!r}; open the feed as it was, or start afresh"
        )
