"""C and NumPy quantise and expand to the same bits, which are those of the formula."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from actfeed_storage.base.dtypes import DTYPES, as_bytes
from actfeed_storage.kernels.reference import gather, quantized
from actfeed_storage.kernels.reference.gather import Rows
from actfeed_storage.kernels.reference.quantized import BITS, VALUE_TYPES, Coding, stored_bytes
from tests.storage.kernels.twins import native, noise

TWINS = [(native.quantize, native.gather), (quantized.quantize, gather.gather)]
BOTH = pytest.mark.parametrize(("quantize", "expand"), TWINS, ids=["C", "NumPy"])


def round_trip(coding, values, quantize, expand, offset=0, streaming=False):
    rows = noise(0, len(values), values[0].nbytes, offset=offset, gap=offset)
    rows[:] = as_bytes(values)
    stored = noise(1, len(values), stored_bytes(values[0].size, coding.bits), offset=offset)
    quantize(coding, rows, stored)
    out = noise(2, *rows.shape, offset=offset)
    if streaming:  # Only rows that begin on a cache line are streamed.
        memory = np.zeros(out.size + 64, np.uint8)
        out = memory[-memory.ctypes.data % 64 :][: out.size].reshape(out.shape)
    expand([Rows(stored, np.arange(len(values)), coding)], out, None, streaming)
    return stored, out.copy().view(values.dtype)


@settings(deadline=None, max_examples=400)
@given(
    bits=st.sampled_from(BITS),
    dtype=st.sampled_from(VALUE_TYPES),
    width=st.sampled_from([32, 64, 768]) | st.integers(1, 130),
    size=st.sampled_from([1e-40, 1e-30, 1e-7, 1e-4, 1, 1000, 60_000, 1e37]),
    offset=st.integers(0, 9),
    streaming=st.booleans(),
    seed=st.integers(0, 1 << 32),
)
def test_both_give_the_same_bits_within_a_step_of_the_values(
    bits, dtype, width, size, offset, streaming, seed
):
    random, most = np.random.default_rng(seed), 65_504 if dtype == "float16" else 8e37
    drawn = (random.standard_t(3, (7, width)) * size).clip(-most, most)
    drawn[1], drawn[2], drawn[3] = 0, drawn[2, 0], drawn[0]
    values = drawn.astype(DTYPES[dtype])
    centre = values[0].astype(np.float32)
    coding = Coding(bits, dtype, np.where(abs(centre) < quantized.LEAST, 0, centre))
    (stored, back), theirs = (round_trip(coding, values, *t, offset, streaming) for t in TWINS)
    assert np.array_equal(stored, theirs[0])
    assert back.tobytes() == theirs[1].tobytes()

    exact, back = values.astype(np.float64), back.astype(np.float64)
    for first in range(0, width, 32):
        group = np.s_[:, first : first + 32]
        reach = abs(exact - coding.centre)[group].max(axis=1, keepdims=True)
        step = np.maximum(1.01 * reach / (2 ** (bits - 1) - 1), 2.0**-100)
        # A float16 that would round up to infinity takes the code before.
        steps = np.where((dtype == "float16") & (abs(exact[group]) + step > most), 1, 0.5)
        rounding = 2.0**-8 * abs(back[group]) + 2.0**-25 * (dtype == "float16")
        assert (abs(back - exact)[group] <= steps * step + rounding).all()


@BOTH
@pytest.mark.parametrize(
    ("bits", "codes"), [(8, "7f 81 00 24 ee"), (6, "5f 08 24 3c"), (4, "97 20 0f")]
)
def test_a_group_is_its_scale_and_then_its_codes_low_bits_first(quantize, expand, bits, codes):
    top = 2 ** (bits - 1) - 1
    steps = np.array([[top, -top, 0, round(2 * top / 7), -round(top / 7)]], np.float32)
    centre = np.arange(5, dtype=np.float32)
    values = centre + steps / 4
    stored, back = round_trip(Coding(bits, "float32", centre), values, quantize, expand)
    assert stored.tobytes().hex(" ") == f"80 3e {codes}"
    assert np.array_equal(back, values)


@BOTH
@pytest.mark.parametrize("bits", BITS)
def test_every_float16_stays_finite_and_the_centre_stays_exact(quantize, expand, bits):
    every = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    values = np.random.default_rng(0).permutation(every[np.isfinite(every)]).reshape(-1, 1984)
    for row in values:
        coding = Coding(bits, "float16", row.astype(np.float32))
        _, back = round_trip(coding, np.stack([row, -row, row[::-1]]), quantize, expand)
        assert np.isfinite(back).all()
        assert np.array_equal(back[0], row)


def test_a_stack_may_mix_quantised_layers_with_others():
    values = np.random.default_rng(0).normal(size=(9, 40)).astype(np.float16)
    coding = Coding(6, "float16", np.zeros(40, np.float32))
    stored, back = round_trip(coding, values, *TWINS[0])
    sources, places = np.array([8, 0, 8, 3]), np.array([2, 3, 0, 1])
    for _, expand in TWINS:
        out = np.zeros((4, 160), np.uint8)
        expand([Rows(stored, sources, coding), Rows(as_bytes(values), sources)], out, places)
        assert np.array_equal(out.view(np.float16)[places], np.hstack([back, values])[sources])


@BOTH
@pytest.mark.parametrize(
    "wrong",
    [
        {"bits": 5},
        {"bits": 4},
        {"dtype": "int16"},
        {"dtype": "float32"},
        {"centre": np.zeros(31, np.float32)},
        {"centre": np.zeros(0, np.float32)},
        {"centre": np.zeros(16, np.float64)},
    ],
)
def test_a_coding_that_does_not_fit_the_rows_writes_nothing(quantize, expand, wrong):
    coding = Coding(8, "float16", np.zeros(32, np.float32))._replace(**wrong)
    rows, stored = np.ones((3, 64), np.uint8), np.ones((3, 34), np.uint8)
    with pytest.raises(ValueError, match=r"coding|differ in shape"):
        quantize(coding, rows, stored)
    with pytest.raises(ValueError, match=r"coding|differ in shape"):
        expand([Rows(stored, np.arange(3), coding)], rows)
    assert rows.all() == stored.all() == 1 == rows.max() == stored.max()
