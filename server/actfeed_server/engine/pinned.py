"""The store and the arrays that a request names, at the rows to which it is pinned."""

import hashlib
import json
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from actfeed_proto.errors import InvalidArgumentError, MismatchError
from actfeed_server.engine.catalog import Lineage, Snapshot
from actfeed_server.engine.spec import FeedSpec, OutputSpec
from actfeed_storage.derived.where import where_columns
from actfeed_storage.format.arrays import ROW_ID, ArrayInfo
from actfeed_storage.format.revisions import require_revisions, revision_mark, without_marks
from actfeed_storage.kernels.loops import Coding
from actfeed_storage.read.chunks import ChunkReader
from actfeed_storage.read.store import Store

_MAX_ARRAYS = 4096
_MOST_CENTRE_BYTES = 32 << 20  # They travel in one message.
_ROW_ID_INFO = ArrayInfo(ROW_ID, "int64", (), 1)


@dataclass(frozen=True)
class Output:
    arrays: tuple[ArrayInfo, ...]
    stacked: bool
    codings: tuple[Coding | None, ...]
    """For each array, what expands its rows on their way into a parcel."""

    @property
    def bits(self) -> int:
        """Those in which all of its arrays are quantised, or else 0."""
        first, *others = {coding.bits if coding else 0 for coding in self.codings}
        return 0 if others else first

    @property
    def row_bytes(self) -> int:
        return len(self.arrays) * self.arrays[0].row_bytes


@dataclass(frozen=True)
class PinnedStore:
    store: Store
    lineage: Lineage
    rows: int
    outputs: tuple[Output, ...]
    readers: Mapping[str, ChunkReader]
    """Quantised rows come from these, and stay in memory, as they are stored."""
    cache_keys: Mapping[str, Hashable]

    @cached_property
    def read_bytes(self) -> int:
        """One row of each array that is read."""
        return sum(reader.info.row_bytes for reader in self.readers.values())

    @cached_property
    def served_bytes(self) -> int:
        """One row of each output."""
        return sum(output.row_bytes for output in self.outputs)

    @property
    def layout(self) -> list[list[object]]:
        """The outputs, with what the store's identity leaves out: the arrays added later."""
        return [[o.stacked, *((a.name, a.digest) for a in o.arrays)] for o in self.outputs]

    @property
    def arrays_digest(self) -> str:
        return hashlib.sha256(json.dumps(self.layout).encode()).hexdigest()[:32]

    @cached_property
    def sendable_bits(self) -> list[int]:
        """For each output, the bits in which it can be sent for the client to expand, or 0."""
        codings = (coding for output in self.outputs for coding in output.codings if coding)
        fits = sum(coding.centre.nbytes for coding in codings) <= _MOST_CENTRE_BYTES
        return [output.bits if fits else 0 for output in self.outputs]

    def sent(self, *, quantized: bool) -> tuple[Output, ...]:
        """The outputs as they lie in a parcel, for a client that takes quantised rows or not."""
        return tuple(
            Output(tuple(a.stored for a in each.arrays), each.stacked, (None,) * len(each.arrays))
            if quantized and bits
            else each
            for each, bits in zip(self.outputs, self.sendable_bits, strict=True)
        )


def store_for(store: Store, names: Sequence[str]) -> Store:
    """The store as a feed of these arrays, or of its default array, sees it."""
    stored = [name for name in names if name != ROW_ID]
    if not stored:
        try:
            stored = [store.default_array()]
        except InvalidArgumentError:
            stored = list(store.arrays)[:1]
    return store.for_arrays(stored)


def pin_store(snapshot: Snapshot, spec: FeedSpec) -> PinnedStore:
    wanted = spec.outputs or (OutputSpec((snapshot.store.default_array(),)),)
    names = [name for output in wanted for name in output.arrays]
    if len(names) > _MAX_ARRAYS or not all(output.arrays for output in wanted):
        raise InvalidArgumentError(
            f"name 1 to {_MAX_ARRAYS:,} arrays in all, and at least one in each stack"
        )
    store = store_for(snapshot.store, names)
    rows = store.rows if spec.store_rows is None else spec.store_rows
    stored = [name for name in dict.fromkeys(names) if name != ROW_ID]
    check_pin(store, spec, rows, stored)
    if spec.identity and (spec.identity != without_marks(spec.identity) or _has_revisions(store)):
        require_revisions(f"store {spec.store!r}", spec.identity, _used(store, spec, stored))
    if spec.follow:  # Its pin is of the first span, and it reads all that has come since.
        rows = store.rows
    return PinnedStore(
        store,
        snapshot.lineage,
        rows,
        tuple(_output(store, output) for output in wanted),
        {name: store.stored_reader(name) for name in stored},
        {name: (snapshot.lineage, name, store.cache_key(name)) for name in stored},
    )


def pin_identity(pinned: PinnedStore, spec: FeedSpec, rows: int) -> str:
    """The identity of those rows, and of the overwritten columns that the feed uses."""
    store = pinned.store
    used = _used(store, spec, pinned.readers) if _has_revisions(store) else []
    return store.identity(rows) + "".join(map(revision_mark, used))


def check_pin(store: Store, spec: FeedSpec, rows: int, names: Sequence[str]) -> None:
    if rows > store.rows or (spec.store_items or 0) > store.items:
        raise MismatchError(
            f"the feed is pinned to {rows:,} rows of store {spec.store!r}, which has committed "
            f"only {store.rows:,}; use the whole store, or lower store_rows"
        )
    # Revisions need no check once the columns are open, since a chunk's tag names its own.
    if spec.identity and not store.is_pinned_by(without_marks(spec.identity), rows, names):
        raise MismatchError(
            f"store {spec.store!r} holds other data than the feed was opened on (identity "
            f"{store.identity(rows)}, not {spec.identity[:80]!r}); serve that store or a copy of it"
        )


def _has_revisions(store: Store) -> bool:
    return any(info.revision for info in store.arrays.values())


def _used(store: Store, spec: FeedSpec, served: Iterable[str]) -> list[ArrayInfo]:
    """The arrays on whose values a feed's batches depend."""
    names = {
        *served,
        spec.weights_column,
        *(where_columns(store, spec.where) if spec.where else ()),
    }
    return [store.arrays[name] for name in sorted(names & store.arrays.keys())]


def _output(store: Store, output: OutputSpec) -> Output:
    arrays = tuple(_ROW_ID_INFO if name == ROW_ID else store.array(name) for name in output.arrays)
    first = arrays[0]
    if len(arrays) > 1 and not output.stacked:
        raise InvalidArgumentError("an output of several arrays must be stacked")
    for other in arrays:
        if (other.dtype, other.row_shape) != (first.dtype, first.row_shape):
            raise InvalidArgumentError(
                f"cannot stack {first.name!r} ({first.dtype} {list(first.row_shape)}) with "
                f"{other.name!r} ({other.dtype} {list(other.row_shape)}); list them separately"
            )
    codings = tuple(store.coding(info.name) if info.quantization else None for info in arrays)
    return Output(arrays, output.stacked, codings)
