"""The kernels of the order give in C what they give in NumPy, and refuse the same arguments."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from actfeed_storage.kernels.hashing import mix, mix_one
from actfeed_storage.kernels.reference import bits, chunks, permutations, runs
from actfeed_storage.kernels.reference.bits import Bits
from tests.storage.kernels.twins import native

KEYS = st.sampled_from([0, (1 << 64) - 1]) | st.integers(0, (1 << 64) - 1)
SEEDS = st.integers(0, 1 << 32)
MANY = settings(deadline=None, max_examples=150)


def twins(name):
    (module,) = (module for module in (bits, chunks, permutations, runs) if hasattr(module, name))
    return getattr(native, name), getattr(module, name)


def unaligned(values, dtype=np.int64):
    """A copy that starts off alignment and ends where its memory does, for a sanitizer's sake."""
    values = np.asarray(values, dtype)
    copy = np.empty(values.nbytes + 1, np.uint8)[1:].view(dtype)
    copy[:] = values
    return copy


def blank(count, dtype=np.int64):
    return unaligned(np.full(count, 7), dtype)


def written(name, *arguments, count, dtype=np.int64):
    """What both twins write to their last argument."""
    outs = blank(count, dtype), blank(count, dtype)
    for kernel, out in zip(twins(name), outs, strict=True):
        kernel(*arguments, out)
    np.testing.assert_array_equal(*outs)
    return outs[0]


@given(word=KEYS)
def test_one_word_is_mixed_as_many_are(word):
    assert mix_one(word) == int(mix(np.array([word], np.uint64))[0])


@MANY
@given(key=KEYS, n=st.integers(0, 9) | st.integers(0, 5000))
def test_a_table_is_the_same_permutation(key, n):
    table = written("permute_all", key, count=n, dtype=np.uint32)
    np.testing.assert_array_equal(np.sort(table), np.arange(n))


def test_the_largest_table_breaks_ties_between_draws_alike():
    key = 20
    draws = np.sort(permutations._draws(1 << 20, key) >> np.uint64(20))
    assert (draws[1:] == draws[:-1]).any()
    written("permute_all", key, count=1 << 20, dtype=np.uint32)


@MANY
@given(
    key=KEYS,
    n=st.builds(lambda power, off: (1 << power) + off, st.integers(2, 62), st.integers(-1, 3)),
    count=st.sampled_from([0, 1, 511, 512, 513, 2000]),
    seed=SEEDS,
)
def test_the_network_is_the_same_in_both_directions(key, n, count, seed):
    places = np.random.default_rng(seed).integers(0, n, 2 * count)[::2]
    values = written("permute_some", n, key, False, places, count=count)
    back = written("permute_some", n, key, True, values, count=count)
    np.testing.assert_array_equal(back, places)


@MANY
@given(pairs=st.lists(st.tuples(st.integers(0, 1 << 60), st.integers(0, 40)), max_size=20))
def test_runs_are_listed(pairs):
    starts, counts = np.array(pairs, np.int64).reshape(-1, 2).T
    listed = written("list_runs", starts, counts, count=counts.sum())
    assert listed.tolist() == [start + i for start, count in pairs for i in range(count)]


@MANY
@given(n=st.integers(1, 300), run_count=st.integers(0, 9), seed=SEEDS)
def test_runs_are_dealt_and_nothing_between_them_is_written(n, run_count, seed):
    random = np.random.default_rng(seed)
    values = unaligned(random.integers(0, 1 << 60, n))
    table = unaligned(random.permutation(n), np.uint32)
    starts = random.integers(0, n + 1, run_count)
    counts = random.integers(0, n - starts + 1)
    targets = np.cumsum(counts + random.integers(0, 3, run_count)) - counts
    size = (targets + counts).max(initial=0)
    expected = np.full(size, 7)
    for start, count, target in zip(starts, counts, targets, strict=True):
        expected[target:][:count] = values[table[start:][:count]]
    dealt = written("deal_runs", values, table, starts, counts, targets, count=size)
    np.testing.assert_array_equal(dealt, expected)


@MANY
@given(
    densities=st.lists(st.sampled_from([0, 0.001, 0.1, 0.5, 0.99, 1]), min_size=1, max_size=4),
    words=st.integers(1, 70),
    seed=SEEDS,
)
def test_set_bits_are_counted_and_found(densities, words, seed):
    random = np.random.default_rng(seed)
    mask = np.concatenate([random.random(64 * words) < density for density in densities])
    bitmap = Bits.of(unaligned(np.packbits(mask, bitorder="little").view(np.uint64), np.uint64))
    rows = np.flatnonzero(mask)
    probes = np.append(random.permutation(len(mask) + 70), (1 << 63) - 1)
    ranks = written("rank_bits", bitmap, probes, count=len(probes))
    np.testing.assert_array_equal(ranks, rows.searchsorted(probes))
    each = np.arange(len(rows))
    ranks = np.concatenate([each, random.permutation(each), each.repeat(2), each[::-1]])
    found = written("select_bits", bitmap, ranks, count=len(ranks))
    np.testing.assert_array_equal(found, rows[ranks])


@MANY
@given(seed=SEEDS)
def test_wrong_counts_and_marks_lead_nowhere_outside_the_bitmap(seed):
    words, before, marks = np.random.default_rng(seed).integers(-9, 5000, (3, 6))
    before[-1] = 4 << 10
    out = blank(4 << 10)
    native.select_bits(Bits(words[:5].view(np.uint64), before, marks), np.arange(len(out)), out)
    assert 0 <= out.min() <= out.max() < 5 * 64


@MANY
@given(
    count=st.integers(0, 300),
    chunk_rows=st.sampled_from([1, 3, 64, 1000]),
    first=st.sampled_from([0, 5, 1 << 40]),
    span=st.sampled_from([1, 63, 64, 65]) | st.integers(1, 20_000),
    seed=SEEDS,
)
def test_rows_are_placed_in_their_chunks(count, chunk_rows, first, span, seed):
    ids = np.random.default_rng(seed).integers(0, span * chunk_rows, count) + first * chunk_rows
    expected = np.unique(ids // chunk_rows, return_inverse=True)
    for kernel in twins("place_rows"):
        listed, places = blank(min(count, span)), blank(count, np.int32)
        found = kernel(unaligned(ids), chunk_rows, first, span, listed, places)
        np.testing.assert_equal((listed[:found], places), expected)


def ints(*values):
    return np.array(values, np.int64)


THREE_BITS = Bits.of(np.array([0b10101], np.uint64))
FOUR = ints(1, 2, 3, 4), np.arange(4, dtype=np.uint32)


@pytest.mark.parametrize(
    ("error", "name", "arguments"),
    [
        (ValueError, "permute_all", (0, np.empty((1 << 20) + 1, np.uint32))),
        (ValueError, "permute_some", (2, 0, False, ints(0), blank(1))),
        (IndexError, "permute_some", (5, 0, False, ints(5), blank(1))),
        (IndexError, "permute_some", (5, 0, False, ints(-1), blank(1))),
        (ValueError, "permute_some", (5, 0, False, ints(0, 1), blank(1))),
        (IndexError, "list_runs", (ints(0, 0), ints(2, -1), blank(1))),
        (ValueError, "list_runs", (ints(0, 0), ints(1), blank(1))),
        (ValueError, "list_runs", (ints(0), ints(2), blank(1))),
        (ValueError, "list_runs", (ints(0), ints(1), blank(2))),
        (ValueError, "deal_runs", (ints(1), FOUR[1], ints(0), ints(1), ints(0), blank(1))),
        (IndexError, "deal_runs", (FOUR[0], FOUR[1] + 4, ints(0), ints(1), ints(0), blank(1))),
        (IndexError, "deal_runs", (*FOUR, ints(3), ints(2), ints(0), blank(2))),
        (IndexError, "deal_runs", (*FOUR, ints(0), ints(2), ints(1), blank(2))),
        (IndexError, "deal_runs", (*FOUR, ints(0), ints(2), ints(-1), blank(2))),
        (ValueError, "deal_runs", (*FOUR, ints(0), ints(2), ints(0, 0), blank(2))),
        (IndexError, "rank_bits", (THREE_BITS, ints(-1), blank(1))),
        (ValueError, "rank_bits", (THREE_BITS, ints(0, 1), blank(1))),
        (IndexError, "select_bits", (THREE_BITS, ints(3), blank(1))),
        (ValueError, "select_bits", (THREE_BITS, ints(0, 1), blank(1))),
        (ValueError, "place_rows", (ints(0), 0, 0, 1, blank(1), blank(1, np.int32))),
        (ValueError, "place_rows", (ints(0), 1, 0, 1 << 31, blank(1), blank(1, np.int32))),
        (ValueError, "place_rows", (ints(0, 1), 1, 0, 2, blank(1), blank(2, np.int32))),
        (ValueError, "place_rows", (ints(0, 1), 1, 0, 2, blank(2), blank(1, np.int32))),
        (IndexError, "place_rows", (ints(3), 4, 1, 2, blank(1), blank(1, np.int32))),
        (IndexError, "place_rows", (ints(12), 4, 1, 2, blank(1), blank(1, np.int32))),
        (IndexError, "place_rows", (ints(-1), 4, 0, 2, blank(1), blank(1, np.int32))),
    ],
)
def test_wrong_lengths_and_indices_are_refused(error, name, arguments):
    for kernel in twins(name):
        with pytest.raises(error):
            kernel(*arguments)


@pytest.mark.parametrize(
    "out",
    [
        np.zeros(2, np.int32),
        np.zeros(2),
        np.zeros(2, ">i8"),
        np.zeros(4, np.int64)[::2],
        np.zeros((2, 1), np.int64),
        np.frombuffer(bytes(16), np.int64),
    ],
)
def test_memory_that_c_would_misread_is_refused(out):
    with pytest.raises(ValueError, match=r"must be|contiguous|read-only"):
        native.list_runs(ints(5), ints(2), out)
    assert not out.any()


@pytest.mark.parametrize("short", ["words", "before", "marks"])
def test_a_bitmap_whose_parts_differ_in_length_is_refused(short):
    bitmap = THREE_BITS._replace(**{short: getattr(THREE_BITS, short)[1:]})
    with pytest.raises(ValueError, match="differ in length"):
        native.select_bits(bitmap, ints(0), blank(1))
