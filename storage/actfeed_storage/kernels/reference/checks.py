"""What every kernel asks of its indices."""

from collections.abc import Sized

from actfeed_storage.base.dtypes import Array


def check_indices(indices: Array, limit: int) -> None:
    if len(indices) and not 0 <= int(indices.min()) <= int(indices.max()) < limit:
        raise IndexError(f"an index is outside range({limit})")


def check_lengths(one: Sized, other: Sized) -> None:
    if len(one) != len(other):
        raise ValueError("the arrays differ in length")
