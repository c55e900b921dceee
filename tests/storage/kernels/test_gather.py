"""The gather in C writes what NumPy's does, and nothing at all if an argument is wrong."""

import mmap

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from actfeed_storage.kernels.reference import gather as reference
from actfeed_storage.kernels.reference.gather import Rows
from tests.storage.kernels.twins import native, noise

WIDTHS = st.sampled_from([1, 2, 4, 8, 64, 256, 1536]) | st.integers(1, 700)
OFFSETS = st.sampled_from([0, 16]) | st.integers(0, 63)
BOTH = pytest.mark.parametrize("gather", [native.gather, reference.gather], ids=["C", "NumPy"])


@settings(deadline=None, max_examples=300)
@given(
    widths=st.lists(WIDTHS, min_size=1, max_size=3),
    count=st.integers(0, 70),
    offsets=st.tuples(OFFSETS, OFFSETS),
    gaps=st.tuples(*[st.sampled_from([0, 0, 3, 64])] * 2),
    placed=st.booleans(),
    streaming=st.booleans(),
    seed=st.integers(0, 1 << 32),
)
def test_both_write_the_rows_asked_for_and_nothing_else(
    widths, count, offsets, gaps, placed, streaming, seed
):
    random = np.random.default_rng(seed)
    tables = [noise(seed + n, 9, w, offset=offsets[0], gap=gaps[0]) for n, w in enumerate(widths)]
    layers = [Rows(table, random.integers(0, 9, 2 * count)[::-2]) for table in tables]
    rows = count + 5 * placed
    places = random.permutation(rows)[:count] if placed else None
    expected = noise(seed, rows, sum(widths) + gaps[1], offset=offsets[1])
    expected[places if placed else ..., : sum(widths)] = np.hstack([t[s] for t, s, _ in layers])
    for gather in native.gather, reference.gather:
        out = noise(seed, rows, sum(widths) + gaps[1], offset=offsets[1])
        gather(layers, out[:, : sum(widths)], places, streaming)
        assert np.array_equal(out, expected)


@pytest.mark.parametrize("widths", [[64], [1536], [4096], [128, 4, 60, 192]])
@pytest.mark.parametrize("count", [1, 4, 11])
@pytest.mark.parametrize("placed", [False, True])
def test_rows_that_fill_whole_cache_lines_stream_to_the_same_places(widths, count, placed):
    layers = [Rows(noise(w, 9, w, offset=1), np.arange(count) * 5 % 9) for w in widths]
    memory = np.frombuffer(mmap.mmap(-1, 12 * sum(widths)), np.uint8).reshape(12, -1)
    places = np.arange(count)[::-1] if placed else None
    native.gather(layers, memory[:count], places, True)
    assert np.array_equal(
        memory[:count][:: 1 - 2 * placed], np.hstack([t[s] for t, s, _ in layers])
    )
    assert not memory[count:].any()


@BOTH
@pytest.mark.parametrize("index", [-1, 4, 1 << 62, -(1 << 63)])
@pytest.mark.parametrize("among_places", [False, True])
def test_an_index_out_of_range_is_refused(gather, index, among_places):
    table, out = noise(0, 4, 8), np.zeros((4, 16), np.uint8)
    good, bad = np.array([0, 1]), np.array([0, index])
    with pytest.raises(IndexError, match=r"outside range\(4\)"):
        gather(
            [Rows(table, good), Rows(table, good if among_places else bad)],
            out,
            bad if among_places else good,
        )
    assert not out.any()


@BOTH
@pytest.mark.parametrize(
    ("counts", "shape"), [([2], (3, 8)), ([2], (2, 7)), ([2, 3], (2, 16)), ([], (0, 0))]
)
def test_shapes_that_differ_are_refused(gather, counts, shape):
    out = np.zeros(shape, np.uint8)
    with pytest.raises(ValueError, match=r"differ in|needs a layer"):
        gather([Rows(noise(0, 4, 8), np.arange(count)) for count in counts], out)
    assert not out.any()


@pytest.mark.parametrize(
    ("table", "sources", "out"),
    [
        (noise(0, 4, 8)[::-1], np.arange(2), noise(0, 2, 8)),
        (noise(0, 4, 16)[:, ::2], np.arange(2), noise(0, 2, 8)),
        (np.zeros((4, 8), np.uint16), np.arange(2), noise(0, 2, 8)),
        (np.zeros(32, np.uint8), np.arange(2), noise(0, 2, 8)),
        (noise(0, 4, 8), np.arange(2, dtype=np.int32), noise(0, 2, 8)),
        (noise(0, 4, 8), np.zeros(2), noise(0, 2, 8)),
        (noise(0, 4, 8), np.arange(2, dtype=">i8"), noise(0, 2, 8)),
        (noise(0, 4, 8), np.arange(2), np.frombuffer(bytes(16), np.uint8).reshape(2, 8)),
    ],
)
def test_memory_that_c_would_misread_is_refused(table, sources, out):
    with pytest.raises(ValueError, match=r"must be|read-only"):
        native.gather([Rows(table, sources)], out)
