"""The weights of a selection's rows, from a column or from a client's numbers."""

from collections.abc import Iterator

import numpy as np

from actfeed_proto.errors import InvalidArgumentError, NotFoundError
from actfeed_storage.base.arguments import listing
from actfeed_storage.base.dtypes import Array, Ids
from actfeed_storage.derived.kept import Progress
from actfeed_storage.derived.where.parse import is_column
from actfeed_storage.order.selection import Selection
from actfeed_storage.order.weights import PIECE, GivenWeights, Weights, weights_bytes
from actfeed_storage.read.scan import SERIAL, Scan, ScanOptions
from actfeed_storage.read.store import Store

_READ_BYTES = 1 << 20


def column_weights_bytes(store: Store, name: str, selection: Selection) -> int:
    """Checks the column. The most memory that `column_weights` takes, besides its options'."""
    columns = [each.name for each in store.arrays.values() if is_column(each)]
    remedy = f"the columns are {listing(columns)}" if columns else "add one with actfeed.add_column"
    if name not in store.arrays:
        raise NotFoundError(f"weights names {name[:200]!r}, which the store lacks; {remedy}")
    if name not in columns or name in store.names:
        held = "names" if name in columns else f"shape {list(store.arrays[name].row_shape)}"
        raise InvalidArgumentError(
            f"weights names {name!r}, whose rows have {held}, but it needs one number a row; "
            f"{remedy}"
        )
    reader = store.reader(name)
    reading = min(reader.rows * reader.info.row_bytes, _READ_BYTES) + reader.info.chunk_bytes
    return weights_bytes(selection) + 2 * reading + reader.scratch_bytes


def column_weights(
    store: Store, name: str, selection: Selection, progress: Progress, options: ScanOptions = SERIAL
) -> Weights:
    reader = store.reader(name)

    def values(scan: Scan) -> Iterator[Array]:
        for ids in _row_ids(selection):
            yield scan.take(ids).reshape(-1)
            progress(int(ids[-1]), selection.end)

    with Scan.of_ids(reader, _row_ids(selection), selection.count, options, _READ_BYTES) as scan:
        weights = Weights(selection, values(scan), f"the weights column {name!r}")
    options.confirm()
    return weights


def given_weights(given: GivenWeights, selection: Selection, progress: Progress) -> Weights:
    if len(given.values) < selection.end:
        raise InvalidArgumentError(
            f"weights has {len(given.values):,} entries, but the feed uses row "
            f"{selection.end - 1:,}; give one for each row of the store"
        )

    def values() -> Iterator[Array]:
        for ids in _row_ids(selection):
            yield given.values[ids]
            progress(int(ids[-1]), selection.end)

    return Weights(selection, values(), "weights")


def _row_ids(selection: Selection) -> Iterator[Ids]:
    for start in range(0, selection.count, PIECE):
        yield selection.select(np.arange(start, min(selection.count, start + PIECE)))
