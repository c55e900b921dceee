"""Arithmetic and comparisons on a stretch of rows, with the results that Python's numbers give.

Values are bool, int64 or float64. Integers that int64 cannot hold are uint64 as read, and Python's
own once computed with: slow, but exact. A constant is an array of one element.
"""

from collections.abc import Callable

import numpy as np

from actfeed_proto.errors import LimitError
from actfeed_storage.base.dtypes import Array, is_float
from actfeed_storage.derived.where.parse import INTEGER_BITS, Number

_INT64 = 1 << 63
_EXACT_IN_FLOAT = 1 << 53
_UFUNCS: dict[str, Callable[[Array, Array], Array]] = {
    "==": np.equal,
    "!=": np.not_equal,
    "<": np.less,
    "<=": np.less_equal,
    ">": np.greater,
    ">=": np.greater_equal,
    "+": np.add,
    "-": np.subtract,
    "*": np.multiply,
    "/": np.true_divide,
    "//": np.floor_divide,
    "%": np.remainder,
}


def widen(stored: Array) -> Array:
    if is_float(stored.dtype.name):
        return stored.astype(np.float64, copy=False)
    if stored.dtype == np.bool_ or (stored.dtype == np.uint64 and _magnitude(stored) >= _INT64):
        return stored
    return stored.astype(np.int64, copy=False)


def constant(number: Number) -> Array:
    if isinstance(number, float):
        return np.array([number])
    return np.array([number], np.int64 if abs(number) < _INT64 else object)


def compare(op: str, left: Array, right: Array) -> Array:
    kinds = {left.dtype.kind, right.dtype.kind}
    # NumPy would compare these as floats, in which large integers round.
    if len(kinds) > 1 and kinds != {"b", "i"}:
        integers = [side for side in (left, right) if side.dtype.kind != "f"]
        if any(side.dtype == object or _magnitude(side) > _EXACT_IN_FLOAT for side in integers):
            left, right = left.astype(object), right.astype(object)
    return _UFUNCS[op](left, right)


def calculate(op: str, left: Array, right: Array) -> Array:
    if op == "/" or "f" in (left.dtype.kind, right.dtype.kind):
        return _UFUNCS[op](left.astype(float, copy=False), right.astype(float, copy=False))
    a, b = _magnitude(left), _magnitude(right)
    if max(a + b, a * b if op == "*" else 0) < _INT64:
        return _UFUNCS[op](left.astype(np.int64, copy=False), right.astype(np.int64, copy=False))
    left, right = left.astype(object), right.astype(object)
    if op in ("//", "%"):  # Division by zero gives 0 here too, as it does in int64.
        zero = right == 0
        return np.where(zero, 0, _UFUNCS[op](left, np.where(zero, 1, right)))
    result = _UFUNCS[op](left, right)
    if _magnitude(result) >> INTEGER_BITS:
        raise LimitError(
            f"the filter's integer arithmetic passes the limit of {INTEGER_BITS} bits; "
            "use floats, as in 1.0 * x * y"
        )
    return result


def negate(values: Array) -> Array:
    return calculate("*", values, constant(-1))


def absolute(values: Array) -> Array:
    magnitudes: Array = np.abs(negate(values))  # Negating widens the one int64 that would wrap.
    return magnitudes


def low_words(values: Array) -> Array:
    """Integers modulo 2**64, so that a value hashes alike whatever type stores it."""
    return (values % (1 << 64) if values.dtype == object else values).astype(np.uint64)


class Members:
    """A list's numbers, in each form that values take."""

    def __init__(self, numbers: tuple[Number, ...]) -> None:
        self._numbers = frozenset(numbers)
        integers = [int(n) for n in numbers if abs(n) < 1 << 64 and n == int(n)]
        self._tables = {
            "b": np.array([n for n in integers if n in (0, 1)], np.bool_),
            "i": np.array([n for n in integers if -_INT64 <= n < _INT64], np.int64),
            "u": np.array([n for n in integers if n >= 0], np.uint64),
            "f": np.array([n for n in numbers if n == float(n)], np.float64),
        }

    def contain(self, values: Array) -> Array:
        if values.dtype == object:
            return np.fromiter(map(self._numbers.__contains__, values), np.bool_, len(values))
        table = self._tables[values.dtype.kind]
        # A lookup table is fast for many token ids, but plain comparisons are faster for a few.
        by_lookup = len(table) > 16 and values.dtype == np.int64
        return np.isin(values, table, kind=None if by_lookup else "sort")


def _magnitude(integers: Array) -> int:
    return max(int(integers.max()), -int(integers.min()))
