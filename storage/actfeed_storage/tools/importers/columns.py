"""Turns a batch of Arrow records into tensors, without copying where it can."""

from typing import Any, NamedTuple

import numpy as np

from actfeed_storage.base.dtypes import Array, Ids, is_float
from actfeed_storage.base.extras import import_extra
from actfeed_storage.tools.importers.companions import SHARED
from actfeed_storage.tools.importers.files import Entries, Unusable
from actfeed_storage.tools.importers.inputs import SEQUENCES, Sequences


class _Lists(NamedTuple):
    """A column with a list in each record."""

    lengths: Ids
    values: Array
    """The lists end to end."""


def entries_of(batch: Any) -> Entries:
    """A tensor for each column. Lists of vectors that differ in length become `Sequences`."""
    names = batch.schema.names
    columns = {
        name: Unusable("is the name of two columns") if names.count(name) > 1 else _parse(column)
        for name, column in zip(names, batch.columns, strict=True)
    }
    lists = {name: each for name, each in columns.items() if isinstance(each, _Lists)}
    nested = [each for each in lists.values() if each.values.ndim > 1]
    if not nested:  # With one vector a record, a list of token ids is the text that it came from.
        columns |= {name: None for name in lists if name in SHARED}
    main = max(nested, key=lambda c: (is_float(c.values.dtype.name), c.values.size), default=None)
    if main is None or (main.lengths.any() and not np.ptp(main.lengths)):
        return {name: _stacked(each) for name, each in columns.items()}
    entries = {name: _end_to_end(name, each, main.lengths) for name, each in columns.items()}
    return entries | {SEQUENCES: Sequences(np.concatenate([[0], np.cumsum(main.lengths)]))}


def _stacked(column: object) -> object:
    if not isinstance(column, _Lists):
        return column
    lengths, values = column
    if np.ptp(lengths):
        return Unusable(f"has lists of {lengths.min():,} to {lengths.max():,} values")
    return values.reshape(len(lengths), lengths[0], *values.shape[1:])


def _end_to_end(name: str, column: object, lengths: Ids) -> object:
    if isinstance(column, np.ndarray):
        return np.repeat(column, lengths) if column.ndim == 1 else None
    if not isinstance(column, _Lists):
        return column
    if np.array_equal(column.lengths, lengths):
        return column.values
    if name in SHARED or column.values.ndim > 1:
        return Unusable("does not have one entry for each token of the activations")
    return None


def _parse(column: Any) -> _Lists | Array | Unusable | None:
    """None for what is neither numbers nor text."""
    types, compute = (import_extra(f"pyarrow.{name}", "import") for name in ("types", "compute"))
    if hasattr(column, "to_numpy_ndarray") and not column.null_count:  # Arrow's own tensors.
        tensor = column.to_numpy_ndarray()
        return _Lists(np.full(len(tensor), tensor.shape[1]), tensor.reshape(-1, *tensor.shape[2:]))
    column = getattr(column, "storage", column)  # An extension type, once `datasets` is imported.
    if types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if types.is_string(column.type) or types.is_large_string(column.type):
        return np.asarray(column.fill_null("").to_numpy(zero_copy_only=False))
    levels, missing = [], column.null_count
    while hasattr(column.type, "value_field") and not types.is_map(column.type):
        levels.append(compute.list_value_length(column).fill_null(0).to_numpy().astype(np.int64))
        column = column.flatten()
        missing += column.null_count
    if not any(
        test(column.type) for test in (types.is_integer, types.is_floating, types.is_boolean)
    ):
        return None
    if missing:
        return Unusable("has missing values")
    values = np.asarray(column.to_numpy(zero_copy_only=False))
    if not levels:
        return values
    if any(level.size and np.ptp(level) for level in levels[1:]):
        return Unusable("has vectors that differ in length")
    shape = (int(level.max(initial=0)) for level in levels[1:])
    return _Lists(levels[0], values.reshape(levels[0].sum(), *shape))
