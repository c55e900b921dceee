"""Runs a filter over a store's columns, a stretch of rows at a time, into a bit for each row."""

import functools
import hashlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack

import numpy as np

from actfeed_proto.errors import InvalidArgumentError, NotFoundError
from actfeed_storage.base.dtypes import Array
from actfeed_storage.derived.where import arithmetic
from actfeed_storage.derived.where.parse import COMPARISONS, Node, Number, Parsed, Schema, parse
from actfeed_storage.derived.where.quantile import quantile, quantile_passes
from actfeed_storage.format.arrays import ROW_ID, ArrayInfo
from actfeed_storage.kernels.hashing import unit_hash
from actfeed_storage.order.permutation import derive_key
from actfeed_storage.order.selection import Selection, from_bits
from actfeed_storage.read.scan import SERIAL, Scan, ScanOptions
from actfeed_storage.read.store import Store

_FIXED_BYTES = 5 << 20  # The longest filter's tree and lists, and a quantile's histograms.
_COLUMN_BYTES = 32  # For a row of a column: in its chunks, copied out of them, and widened.
_VALUE_BYTES = 64  # For a row of an intermediate value, which at worst is a Python integer.
_STRETCH_ROWS = 1 << 16  # More would fall out of the processor's cache.

Columns = Mapping[str, Array]


def where_key(store: Store, expression: str) -> str:
    """Checks a filter, and names it whatever its spacing. A replaced column changes the name."""
    tree, columns, _ = _parsed(store, expression)
    # Other programs' stores can have one identity and yet differ in a column.
    contents = [store.cache_key(column.name) for column in columns]
    return hashlib.sha256(repr((tree, contents)).encode()).hexdigest()[:32]


def where_columns(store: Store, expression: str) -> list[str]:
    """The stored columns that a filter reads."""
    return [column.name for column in _parsed(store, expression).columns]


def quantile_labels(store: Store, expression: str) -> list[str]:
    return sorted(_quantiles(_parsed(store, expression).tree))


def unmet_name(store: Store, expression: str) -> str:
    """Describes a name in the filter that only rows yet to be written could have. Or empty."""
    return _parsed(store, expression).unmet


def check_names(store: Store, expression: str) -> None:
    """For a filter of the rows that are there already, to which such a name is a mistake."""
    if unmet := unmet_name(store, expression):
        raise NotFoundError(unmet)


def where_bytes(rows: int, store: Store | None = None, expression: str | None = None) -> int:
    """The most memory that `evaluate_where` takes, its result included, besides its options'.

    Without `store` and `expression` it assumes chunks as small as actfeed gives its own columns.
    """
    readers = map(store.reader, where_columns(store, expression)) if store and expression else ()
    chunks = sum(3 * reader.info.chunk_bytes + reader.scratch_bytes for reader in readers)
    # A result is a bit a row and as much again in running counts. A sparse one is then turned
    # into ids, which with their ranks take as much once more, and some temporaries.
    result, converting = rows * 17 // 32, 96 * min(rows // 64, 1 << 18)
    return _FIXED_BYTES + chunks + result + max(converting, _work_bytes(rows))


def evaluate_where(
    store: Store,
    expression: str,
    rows: int,
    progress: Callable[[int, int], None] | None = None,
    options: ScanOptions = SERIAL,
) -> Selection:
    """Those of the first `rows` rows that pass the filter.

    `progress` gets rows read and rows to read, over all passes, and may raise to cancel.
    """
    check_names(store, expression)
    return FilterPasses(store, expression, range(rows), progress, options).passing()


class RowFilter:
    """A filter for rows that are not stored yet, and so come a batch at a time."""

    def __init__(
        self,
        expression: str,
        arrays: Mapping[str, ArrayInfo],
        names: Mapping[str, Sequence[str]],
        open_names: Collection[str] = (),
    ) -> None:
        self._expression = expression
        self._schema = Schema(arrays, dict.fromkeys(open_names, ()) | dict(names), open_names)
        self._parsed = parse(self._schema, expression)
        self.columns = [column.name for column in self._parsed.columns]
        if any(node.op == "quantile" or node.name == ROW_ID for node in self._parsed.tree.walk()):
            raise InvalidArgumentError(
                f"{ROW_ID}, median and quantile are known only once the rows are stored; compare "
                "with a number here, or give that filter to the feed"
            )
        self._condition = _compile(self._parsed.tree, {})

    def passes(
        self, columns: Columns, count: int, names: Mapping[str, Sequence[str]] | None = None
    ) -> Array:
        """Whether each of `count` rows passes. `names` has the open columns' names so far."""
        self._learn(names or {})
        if not count:
            return np.zeros(0, np.bool_)
        with np.errstate(all="ignore"):
            wide = {name: arithmetic.widen(columns[name].reshape(-1)) for name in self.columns}
            return np.broadcast_to(self._condition(wide), count)

    def check_names(self, names: Mapping[str, Sequence[str]]) -> None:
        """Refuse a name that the open columns never had, once `names` has all of theirs."""
        self._learn(names)
        if self._parsed.unmet:
            raise NotFoundError(self._parsed.unmet)

    def _learn(self, names: Mapping[str, Sequence[str]]) -> None:
        known = self._schema.names
        if self._parsed.unmet and any(len(names[c]) > len(known[c]) for c in names.keys() & known):
            self._schema = self._schema._replace(
                names={**known, **{column: tuple(each) for column, each in names.items()}}
            )
            self._parsed = parse(self._schema, self._expression)
            self._condition = _compile(self._parsed.tree, {})


class FilterPasses:
    """A filter's passes over some rows: those for its quantiles, and the one that tests them."""

    def __init__(
        self,
        store: Store,
        expression: str,
        rows: range,
        progress: Callable[[int, int], None] | None,
        options: ScanOptions,
    ) -> None:
        self._tree, columns, _ = _parsed(store, expression)
        self._readers = {column.name: store.reader(column.name) for column in columns}
        for name, reader in self._readers.items():
            if reader.rows < rows.stop:
                raise InvalidArgumentError(
                    f"the filter's column {name!r} has {reader.rows:,} rows, but {rows.stop:,} are "
                    "in use; filter on a column that has a value for every row"
                )
        self._rows, self._progress, self._options = rows, progress, options
        self._quantiles = _quantiles(self._tree)
        types = (self._readers[node.name].info.dtype for node in self._quantiles.values())
        self._total = len(rows) * (1 + sum(map(quantile_passes, types)))
        self._done = 0

    def quantiles(self) -> dict[str, Number]:
        """By their labels."""

        def value(name: str, level: Number) -> Number:
            def scan() -> Iterator[Array]:
                return (each[name] for _, each in self._stretches({name}, 2 * _COLUMN_BYTES))

            return quantile(self._readers[name].info.dtype, level, scan)

        with np.errstate(all="ignore"):
            return {label: value(n.name, *n.numbers) for label, n in self._quantiles.items()}

    def passing(self, quantiles: Mapping[str, Number] | None = None) -> Selection:
        """The rows that pass, numbered from the first. By default the quantiles are their own."""
        quantiles = self.quantiles() if quantiles is None else quantiles
        used = {node.name for node in self._tree.walk() if node.op == "column"}
        packed, filled = np.zeros(-(-len(self._rows) // 64) * 8, np.uint8), 0
        with np.errstate(all="ignore"):
            condition = _compile(self._tree, quantiles)
            row_bytes = _COLUMN_BYTES * len(used) + _VALUE_BYTES * (self._tree.depth + 1)
            for count, stretch in self._stretches(used, row_bytes):
                passed = condition({name: arithmetic.widen(v) for name, v in stretch.items()})
                bits = np.packbits(np.broadcast_to(passed, count), bitorder="little")
                packed[filled : filled + len(bits)] = bits
                filled += len(bits)
        self._options.confirm()
        return from_bits(packed)

    def _stretches(self, names: set[str], row_bytes: int) -> Iterator[tuple[int, Columns]]:
        rows, readers = self._rows, self._readers
        step = min(_STRETCH_ROWS, 1 << ((_work_bytes(len(rows)) // row_bytes).bit_length() - 1))
        with ExitStack() as stack:
            scans = {}
            for name in (stored := names - {ROW_ID}):
                share = self._options.shared_by(len(stored))
                own = step * readers[name].info.row_bytes
                scans[name] = stack.enter_context(Scan.of_range(readers[name], rows, share, own))
            for ids in (rows[start : start + step] for start in range(0, len(rows), step)):
                stretch = {name: scan.take(ids).reshape(-1) for name, scan in scans.items()}
                if ROW_ID in names:
                    stretch[ROW_ID] = np.arange(ids.start, ids.stop)
                yield len(ids), stretch
                self._done += len(ids)
                if self._progress:
                    self._progress(self._done, self._total)


def _parsed(store: Store, expression: str) -> Parsed:
    return parse(Schema(store.arrays, store.names, store.open_names), expression)


def _quantiles(tree: Node) -> dict[str, Node]:
    return {_label(node): node for node in tree.walk() if node.op == "quantile"}


def _label(node: Node) -> str:
    """A quantile's key in a follower's state. No array's name has two slashes in a row."""
    return node.name if node.numbers == (0.5,) else f"{node.name}//{node.numbers[0]!r}"


def _work_bytes(rows: int) -> int:
    return min(max(64 * rows, 1 << 20), 16 << 20)


def _compile(node: Node, quantiles: Mapping[str, Number]) -> Callable[[Columns], Array]:
    op = node.op
    if op == "column":
        return lambda columns: columns[node.name]
    if op in ("number", "quantile"):
        value = arithmetic.constant(node.numbers[0] if op == "number" else quantiles[_label(node)])
        value = value.astype(np.bool_) if node.kind == "bool" else value
        return lambda _: value
    operands = [_compile(operand, quantiles) for operand in node.operands]
    if op in ("and", "or"):
        join = np.logical_and if op == "and" else np.logical_or
        return lambda columns: functools.reduce(join, (operand(columns) for operand in operands))
    function = _function(node)
    return lambda columns: function(*[operand(columns) for operand in operands])


def _function(node: Node) -> Callable[..., Array]:
    match node.op:
        case "not":
            return np.logical_not
        case "negate":
            return arithmetic.negate
        case "abs":
            return arithmetic.absolute
        case "in":
            return arithmetic.Members(node.numbers).contain
        case "hash":
            key = derive_key(int(node.numbers[0]))
            return lambda values: unit_hash(arithmetic.low_words(values), key)
    binary = arithmetic.compare if node.op in COMPARISONS else arithmetic.calculate
    return functools.partial(binary, node.op)
