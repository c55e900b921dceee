"""Filters: expressions over a store's columns that select rows."""

from actfeed_storage.derived.where.cache import kept_where
from actfeed_storage.derived.where.evaluate import (
    FilterPasses,
    evaluate_where,
    median_columns,
    where_bytes,
    where_columns,
    where_key,
)

__all__ = [
    "FilterPasses",
    "evaluate_where",
    "kept_where",
    "median_columns",
    "where_bytes",
    "where_columns",
    "where_key",
]
