"""C and NumPy sum rows alike."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from actfeed_storage.base.dtypes import DTYPES, as_bytes
from actfeed_storage.kernels.reference import sums
from actfeed_storage.kernels.reference.quantized import VALUE_TYPES
from tests.storage.kernels.twins import native, noise

BOTH = pytest.mark.parametrize("sum_rows", [native.sum_rows, sums.sum_rows], ids=["C", "NumPy"])


@BOTH
@settings(deadline=None)
@given(
    dtype=st.sampled_from(VALUE_TYPES),
    shape=st.tuples(st.integers(1, 5), st.integers(1, 3), st.integers(1, 40)),
    offset=st.integers(0, 9),
    seed=st.integers(0, 1 << 32),
)
def test_whole_numbers_are_added_exactly(sum_rows, dtype, shape, offset, seed):
    rng, (count, vectors, _) = np.random.default_rng(seed), shape
    values = rng.integers(-200, 200, shape)
    flat = values.reshape(count, -1)
    before = rng.integers(-200, 200, (3, flat.shape[1]))
    typed = as_bytes(flat.astype(DTYPES[dtype]))
    rows, totals, lengths = (
        noise(0, *size, offset=offset, gap=offset)
        for size in (typed.shape, (3, 8 * flat.shape[1]), (count, 8 * vectors))
    )
    rows[:], totals[:] = typed, as_bytes(before.astype(np.float64))
    sum_rows(dtype, rows, totals, lengths)
    gaps = flat - before[0]
    expected = before[0], before[1] + gaps.sum(axis=0), before[2] + (gaps**2).sum(axis=0)
    np.testing.assert_array_equal(totals.view(np.float64), expected)
    np.testing.assert_array_equal(lengths.view(np.float64), (values**2).sum(axis=2))


@BOTH
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("vector", [1, 8])
def test_every_16_bit_value_counts_as_itself(sum_rows, dtype, vector):
    row = np.arange(1 << 16, dtype=np.uint16)[None]
    totals, lengths = np.zeros((3, row.size)), np.empty((1, row.size // vector))
    with np.errstate(invalid="ignore"):
        sum_rows(dtype, as_bytes(row), as_bytes(totals), as_bytes(lengths))
        exact = row[0].view(DTYPES[dtype]).astype(np.float64)
        np.testing.assert_array_equal(totals[1:], [exact, exact**2])


@BOTH
@pytest.mark.parametrize(
    ("dtype", "rows", "totals", "lengths"),
    [
        ("int16", (2, 8), (3, 32), (2, 8)),
        ("float32", (2, 8), (3, 32), (2, 8)),
        ("float16", (2, 8), (2, 32), (2, 8)),
        ("float16", (2, 8), (3, 32), (1, 8)),
        ("float16", (2, 8), (3, 32), (2, 24)),
        ("float16", (2, 8), (3, 32), (2, 0)),
    ],
)
def test_tables_that_do_not_fit_are_refused(sum_rows, dtype, rows, totals, lengths):
    with pytest.raises(ValueError, match="differ in type or shape"):
        sum_rows(dtype, noise(0, *rows), noise(1, *totals), noise(2, *lengths))
