import itertools
import tempfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from actfeed_proto.errors import InvalidArgumentError, MismatchError
from actfeed_storage.derived.moments import cached_moments
from actfeed_storage.order.selection import Prefix
from actfeed_storage.read.opening import open_store
from actfeed_storage.write.appender import Appender
from actfeed_storage.write.boxes import Box, first_gap, first_overlap
from actfeed_storage.write.pieces import LocalPieces, Outline
from actfeed_storage.write.rows import WriteOptions
from tests.storage.write.helpers import SMALL, litter, on_ranks, read
from tests.support import rows_for

OPTIONS = WriteOptions(**SMALL)


def held(whole, boxes):
    outline = Outline(whole.shape, whole.dtype.name, tuple(boxes))
    return LocalPieces(outline, tuple(whole[box.slices] for box in boxes))


def tiles(random, box, depth=4):
    """`box` cut at random places, along random axes."""
    axis = random.integers(len(box.sizes))
    if not depth or not box.sizes[axis]:
        return [box]
    shift = np.eye(len(box.sizes), dtype=int)[axis] * random.integers(box.sizes[axis] + 1)
    first = np.where(np.arange(len(shift)) == axis, shift, box.sizes)
    halves = [(box.offsets, first), (box.offsets + shift, box.sizes - shift)]
    halves = [Box(*(tuple(map(int, part)) for part in half)) for half in halves]
    return [tile for half in halves for tile in tiles(random, half, depth - 1)]


@given(st.lists(st.tuples(*[st.integers(0, 3)] * 4), max_size=5))
def test_overlaps_and_gaps_match_a_painted_grid(corners):
    boxes = [Box((a, b), (min(h, 3 - a), min(w, 3 - b))) for a, b, h, w in corners]
    grid = np.zeros((3, 3), int)
    for box in boxes:
        grid[box.slices] += 1
    assert (first_overlap(boxes) is not None) == (grid.max() > 1)
    if grid.max() <= 1:
        assert first_gap(boxes, (3, 3)) == next(map(tuple, np.argwhere(grid == 0).tolist()), None)


@settings(max_examples=15)
@given(st.integers(1, 4), st.lists(st.integers(0, 150), min_size=1, max_size=3), st.integers(0, 99))
def test_pieces_in_any_places_on_any_ranks_make_the_global_tensor(size, counts, seed):
    total = sum(counts)
    wholes = {"x": rows_for(range(total)).reshape(total, 2, 8), "id": np.arange(total)}

    def write(team):
        random = np.random.default_rng(seed)
        appender = Appender(path, "x", OPTIONS, team)
        for start, stop in itertools.pairwise([0, *itertools.accumulate(counts)]):
            mine = {}
            for name, whole in wholes.items():
                part = whole[start:stop]
                boxes = tiles(random, Box((0,) * part.ndim, part.shape))
                mine[name] = held(part, [b for b in boxes if random.integers(size) == team.rank])
            appender.append(lambda: (mine, np.array([stop - start])))  # noqa: B023
            if random.integers(2):
                appender.commit()
        appender.close()
        return appender.rows

    with tempfile.TemporaryDirectory() as path:
        assert on_ranks(size, write) == [total] * size
        store = open_store(path)
        for name, whole in wholes.items():
            np.testing.assert_array_equal(read(path, name), whole)
        assert store.item_ends(store.items).tolist() == list(itertools.accumulate(counts))
        assert (store.finished, litter(path)) == (True, [])
        if total:
            mean = cached_moments(store, "x", total, Prefix(total)).mean
            np.testing.assert_allclose(mean, wholes["x"].mean(0, np.float64))


X = rows_for(range(100))
BAD = np.where(np.arange(100)[:, None] == 70, np.inf, X).astype("f4")
VOXELS = np.arange(100)[:, None].repeat(3, 1) % 99
TOP, BOTTOM = Box((0, 0), (50, 16)), Box((50, 0), (50, 16))


def halves(whole):
    return [held(whole, [Box((start, 0), (50, whole.shape[1]))]) for start in (0, 50)]


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ({}, {"x": held(X, [Box((49, 0), (51, 16))])}, r"overlap between piece 0 of rank 0 at"),
        ({}, {"x": X}, "a plain tensor is a piece that covers everything"),
        ({}, {"x": held(X, [Box((50, 0), (50, 9))])}, r"gap: no piece covers index \[50, 9\]"),
        ({}, {}, r"gap: no piece covers index \[50, 0\]"),
        ({}, {"x": held(X[:99], [])}, r"global_shape \[100, 16\] on rank 0, but .* \[99, 16\]"),
        ({}, {"x": held(X.astype("f8"), [BOTTOM])}, "float32 .* but float64"),
        ({}, {"x": held(BAD, [BOTTOM])}, "'x', row 70 holds NaN or infinity"),
        ({"id": np.arange(7)}, {"x": held(X, [BOTTOM])}, "differ in length"),
        (
            {"coords": halves(VOXELS)[0]},
            {"x": held(X, [BOTTOM]), "coords": halves(VOXELS)[1]},
            "row 99 .* a duplicate of row 0",
        ),
    ],
)
def test_a_refusal_reaches_every_rank_and_adds_nothing(tmp_path, first, second, message):
    def write(team):
        appender = Appender(tmp_path, "x", OPTIONS, team)
        mine = [{"x": held(X, [TOP]), **first}, second][team.rank]
        with pytest.raises(InvalidArgumentError, match=message):
            appender.append(lambda: (mine, np.array([100])))
        appender.append(lambda: ({"x": halves(X)[team.rank]}, None))
        appender.close()

    assert on_ranks(2, write) == [None, None]
    np.testing.assert_array_equal(read(tmp_path, "x"), X)


def test_ranks_that_make_different_calls_all_get_an_error(tmp_path):
    def write(team):
        appender = Appender(tmp_path, "x", OPTIONS, team)
        appender.append(lambda: ({"x": halves(X)[team.rank]}, None))
        return appender.append(lambda: ({}, None)) if team.rank else appender.close()

    assert [type(error) for error in on_ranks(2, write)] == [MismatchError] * 2
    store = open_store(tmp_path)
    assert (store.rows, store.finished) == (len(X), False)
