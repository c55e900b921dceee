"""Means, variances and norms of an array's rows: gathered, computed and cached."""

from actfeed_storage.derived.moments.accumulator import Accumulator, Moments
from actfeed_storage.derived.moments.cache import load_accumulator, moments_file
from actfeed_storage.derived.moments.compute import cached_moments, compute_moments, moments_bytes

__all__ = [
    "Accumulator",
    "Moments",
    "cached_moments",
    "compute_moments",
    "load_accumulator",
    "moments_bytes",
    "moments_file",
]
