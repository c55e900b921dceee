"""Filters: expressions over a store's columns that select rows."""

from actfeed_storage.derived.where.cache import kept_where
from actfeed_storage.derived.where.evaluate import (
    FilterPasses,
    RowFilter,
    check_names,
    evaluate_where,
    quantile_labels,
    unmet_name,
    where_bytes,
    where_columns,
    where_key,
)

__all__ = [
    "FilterPasses",
    "RowFilter",
    "check_names",
    "evaluate_where",
    "kept_where",
    "quantile_labels",
    "unmet_name",
    "where_bytes",
    "where_columns",
    "where_key",
]
