"""Means, variances and norms of an array's rows: gathered, computed and cached."""

from actfeed_storage.moments.accumulator import Accumulator, Moments
from actfeed_storage.moments.cache import load_accumulator, moments_file
from actfeed_storage.moments.compute import cached_moments, compute_moments, moments_bytes

__all__ = [
    "Accumulator",
    "Moments",
    "cached_moments",
    "compute_moments",
    "load_accumulator",
    "moments_bytes",
    "moments_file",
]
