import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from actfeed_proto.errors import InvalidArgumentError
from actfeed_storage.order import selection as sel


@st.composite
def masks(draw):
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    mask = rng.random(draw(st.integers(1, 700))) < draw(st.sampled_from([0, 0.01, 0.3, 0.95, 1]))
    mask[draw(st.integers(0, 1400)) :] = False
    return mask


def entries(selection):
    return selection.select(np.arange(selection.count))


@given(masks())
def test_a_mask_and_its_ids_are_one_selection(mask):
    ids = np.flatnonzero(mask)
    from_mask, from_ids = sel.from_user(mask, len(mask)), sel.from_user(ids[::-1], len(mask))
    assert from_mask.digest == from_ids.digest
    assert sel.decode(from_mask.form, from_mask.payload()).digest == from_mask.digest
    np.testing.assert_array_equal(entries(from_mask), ids)
    probes = np.arange(len(mask) + 200)
    np.testing.assert_array_equal(from_mask.rank(probes), np.searchsorted(ids, probes))


@given(masks(), masks(), st.integers(1, 3))
def test_intersection_keeps_the_repeats_of_the_first(first, second, repeats):
    ids = np.repeat(np.flatnonzero(first), repeats)
    both = sel.intersect(sel.from_sorted_ids(ids), sel.from_user(second, len(second)))
    expected = ids[np.isin(ids, np.flatnonzero(second))]
    np.testing.assert_array_equal(entries(both), expected)
    assert both.digest == sel.from_sorted_ids(expected).digest


@pytest.mark.parametrize(
    ("subset", "message"),
    [
        (np.ones(9, bool), "9 entries, but the store has 10"),
        (np.array([3, -1]), "-1, which is negative"),
        (np.array([3, 10]), "10, which is out of range"),
        (np.array([2**63], np.uint64), "out of range"),
        (np.array([1.5]), "fractional"),
        (np.array([0, 1] * 5), "ambiguous"),
        (np.zeros((2, 5), int), "1-D"),
    ],
)
def test_bad_subsets_are_refused(subset, message):
    with pytest.raises(InvalidArgumentError, match=message):
        sel.from_user(subset, 10)


@given(st.sampled_from(["ids", "bits", "prefix", "other"]), st.binary(max_size=40))
def test_any_payload_decodes_to_sorted_rows_or_a_typed_error(form, payload):
    try:
        selection = sel.decode(form, np.frombuffer(payload, np.uint8))
    except InvalidArgumentError:
        assert form != "bits"
    else:
        rows = selection.select(np.arange(min(selection.count, 400)))
        assert (np.diff(rows, prepend=0) >= 0).all()
