"""Runs a filter over a store's columns, a stretch of rows at a time, into a bit for each row."""

import functools
import hashlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack

import numpy as np

from actfeed_proto.errors import InvalidArgumentError
from actfeed_storage.base.dtypes import Array
from actfeed_storage.derived.where import arithmetic
from actfeed_storage.derived.where.median import median, median_passes
from actfeed_storage.derived.where.parse import COMPARISONS, Node, Number, parse
from actfeed_storage.format.arrays import ROW_ID
from actfeed_storage.kernels.hashing import unit_hash
from actfeed_storage.order.permutation import derive_key
from actfeed_storage.order.selection import Selection, from_bits
from actfeed_storage.read.scan import SERIAL, Scan, ScanOptions
from actfeed_storage.read.store import Store

_FIXED_BYTES = 5 << 20  # The longest filter's tree and lists, and a median's histograms.
_COLUMN_BYTES = 32  # For a row of a column: in its chunks, copied out of them, and widened.
_VALUE_BYTES = 64  # For a row of an intermediate value, which at worst is a Python integer.
_STRETCH_ROWS = 1 << 16  # More would fall out of the processor's cache.

Columns = Mapping[str, Array]


def where_key(store: Store, expression: str) -> str:
    """Checks a filter, and names it whatever its spacing. A replaced column changes the name."""
    tree, columns = parse(store, expression)
    # Other programs' stores can have one identity and yet differ in a column.
    contents = [store.cache_key(column.name) for column in columns]
    return hashlib.sha256(repr((tree, contents)).encode()).hexdigest()[:32]


def where_columns(store: Store, expression: str) -> list[str]:
    """The stored columns that a filter reads."""
    return [column.name for column in parse(store, expression)[1]]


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
    passes = FilterPasses(store, expression, range(rows), progress, options)
    return passes.passing(passes.medians())


class FilterPasses:
    """A filter's passes over some rows: those for its medians, and the one that tests them."""

    def __init__(
        self,
        store: Store,
        expression: str,
        rows: range,
        progress: Callable[[int, int], None] | None,
        options: ScanOptions,
    ) -> None:
        self._tree, columns = parse(store, expression)
        self._readers = {column.name: store.reader(column.name) for column in columns}
        for name, reader in self._readers.items():
            if reader.rows < rows.stop:
                raise InvalidArgumentError(
                    f"the filter's column {name!r} has {reader.rows:,} rows, but {rows.stop:,} are "
                    "in use; filter on a column that has a value for every row"
                )
        self._rows, self._progress, self._options = rows, progress, options
        self._middles = {n: self._readers[n].info.dtype for n in median_columns(store, expression)}
        self._total = len(rows) * (1 + sum(map(median_passes, self._middles.values())))
        self._done = 0

    def medians(self) -> dict[str, Number]:
        def scan(name: str) -> Iterator[Array]:
            return (stretch[name] for _, stretch in self._stretches({name}, 2 * _COLUMN_BYTES))

        with np.errstate(all="ignore"):
            return {
                n: median(kind, functools.partial(scan, n)) for n, kind in self._middles.items()
            }

    def passing(self, medians: Mapping[str, Number]) -> Selection:
        """The rows that pass, numbered from the first that was tested."""
        used = {node.name for node in self._tree.walk() if node.op == "column"}
        packed, filled = np.zeros(-(-len(self._rows) // 64) * 8, np.uint8), 0
        with np.errstate(all="ignore"):
            condition = _compile(self._tree, medians)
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


def median_columns(store: Store, expression: str) -> list[str]:
    return sorted({node.name for node in parse(store, expression)[0].walk() if node.op == "median"})


def _work_bytes(rows: int) -> int:
    return min(max(64 * rows, 1 << 20), 16 << 20)


def _compile(node: Node, medians: Mapping[str, Number]) -> Callable[[Columns], Array]:
    op = node.op
    if op == "column":
        return lambda columns: columns[node.name]
    if op in ("number", "median"):
        value = arithmetic.constant(medians[node.name] if op == "median" else node.numbers[0])
        value = value.astype(np.bool_) if node.kind == "bool" else value
        return lambda _: value
    operands = [_compile(operand, medians) for operand in node.operands]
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
