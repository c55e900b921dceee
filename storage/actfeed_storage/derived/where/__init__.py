"""Filters: expressions over a store's columns that select rows."""

from actfeed_storage.derived.where.cache import kept_where
from actfeed_storage.derived.where.evaluate import (
    evaluate_where,
    where_bytes,
    where_columns,
    where_key,
)

__all__ = ["evaluate_where", "kept_where", "where_bytes", "where_columns", "where_key"]
