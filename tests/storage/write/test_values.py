"""No write path changes a value, or passes over an option, without a word."""

import warnings

import ml_dtypes
import numpy as np
import pytest

from actfeed import Writer, add_column
from actfeed_proto.errors import InvalidArgumentError, StoreExistsError
from actfeed_proto.spelling import spelled_as
from actfeed_storage.base.dtypes import DTYPES, is_float
from actfeed_storage.read.opening import open_store
from actfeed_storage.write.bulk import Job, write_job
from actfeed_storage.write.rows import WriteOptions, checked_array
from tests.storage.write.helpers import SMALL, by_appends, committed_rows, on_ranks, read

pytestmark = pytest.mark.filterwarnings("error")

FLOATS = [name for name in DTYPES if is_float(name)]
X = np.ones((100, 4), np.float32)


def by_job(path, arrays, options, team, lengths=None):
    def pieces(start, stop):
        yield {name: values[start:stop] for name, values in arrays.items()}

    ends = None if lengths is None else np.cumsum(lengths)
    write_job(path, Job(100, {}, pieces, ends), options, team=team)


@pytest.fixture(params=[(by_appends, 1), (by_appends, 2), (by_job, 1), (by_job, 3)])
def write(request, tmp_path):
    """Writes 100 rows by one path, and returns the errors of its ranks."""
    path, size = request.param

    def run(arrays, lengths=None, **options):
        options = WriteOptions(**SMALL, **options)
        return on_ranks(size, lambda team: path(tmp_path, arrays, options, team, lengths))

    return run


def said(work):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        work()
    return [str(warning.message) for warning in caught]


@pytest.mark.parametrize("source", FLOATS)
@pytest.mark.parametrize("target", FLOATS)
def test_a_cast_makes_no_nan_or_infinity_of_its_own(source, target):
    options = WriteOptions(dtype=target, allow_nonfinite=True)
    most, limit = (float(ml_dtypes.finfo(DTYPES[name]).max) for name in (source, target))
    for value in (most, -most, np.inf, -np.inf, np.nan):
        values = np.array([[np.nan, 1], [1, value]]).astype(DTYPES[source])
        given = float(values[1, 1])
        fits = target != "float8_e4m3fn" if np.isinf(given) else not abs(given) > limit
        if fits:
            stored = checked_array("x", values, options, 0).astype("f8")
            np.testing.assert_allclose(stored, values.astype("f8"), rtol=1 / 8)
        else:
            with pytest.raises(InvalidArgumentError, match=f"row 8 overflows {target}"):
                checked_array("x", values, options, 7)


@pytest.mark.parametrize("allowed", [False, True])
def test_every_path_refuses_an_overflow_and_never_advises_allowing_it(tmp_path, write, allowed):
    x = X.copy()
    x[70, 2] = 1000
    for error in write({"x": x}, dtype="float8_e4m3fn", allow_nonfinite=allowed):
        assert "row 70 overflows float8_e4m3fn: 1000 would become nan" in str(error)
        assert "nonfinite" not in str(error)
    assert committed_rows(tmp_path) <= 70


def test_every_path_admits_the_sources_own_nan_and_infinity(tmp_path, write):
    x = X.copy()
    x[70, :3] = np.nan, np.inf, -np.inf
    assert not any(write({"x": x}, dtype="float16", allow_nonfinite=True))
    np.testing.assert_array_equal(read(tmp_path, "x"), x)


@pytest.mark.parametrize("values", [[2**63 + 1, -1], [2**53 + 1, 0.5], [np.uint64(2**60 + 1), -1]])
def test_a_list_loses_no_digit_of_an_integer(tmp_path, values):
    with Writer(tmp_path) as writer:
        with pytest.raises(InvalidArgumentError, match=f"would round {values[0]}"):
            writer.append({"id": values})
        writer.append({"id": [2**60 + 1, -1], "large": [1e300, 2**60]})
    with pytest.raises(InvalidArgumentError, match="would round"):
        add_column(tmp_path, "hash", values)
    assert read(tmp_path, "id").tolist() == [2**60 + 1, -1]


@pytest.mark.parametrize(
    ("voxel", "message"),
    [
        ([12, 0, 0], "row 90 (item 2) is [12, 0, 0], a duplicate of row 12"),
        ([0, -1, 0], "row 90 (item 2) is [0, -1, 0], which is negative"),
        ([3, 0, 0], None),
    ],
)
def test_every_path_checks_the_voxels_of_an_item_across_shards(tmp_path, write, voxel, message):
    coords = np.arange(100)[:, None] * np.array([1, 0, 0])
    coords[90] = voxel
    for error in write({"coords": coords}, np.array([10, 0, 85, 5])):
        assert message in str(error) if message else error is None
    assert (committed_rows(tmp_path) > 90) == (message is None)


@pytest.mark.parametrize(
    ("arrays", "uncast"),
    [
        ({"bits": X.astype("i2")}, "'bits' stays int16"),
        ({"norm": X[:, 0]}, "'norm' stays float32"),
        ({"x": X, "bits": X.astype("u2")}, "so 'bits' stays uint16."),
        ({"x": X, "tokens": X.astype("i8"), "coords": X[:, :3].astype("u1")}, None),
    ],
)
def test_every_path_says_once_what_dtype_leaves_uncast(write, arrays, uncast):
    messages = said(lambda: write(arrays, dtype="bfloat16"))
    assert [uncast in message for message in messages] == ([True] if uncast else [])


@pytest.mark.parametrize("given", [{"compression": "zstd"}, {"chunk_rows": 4}, {"shard_rows": 64}])
def test_a_layout_that_the_store_does_not_take_is_named_once(tmp_path, given):
    def append(path, count, **options):
        with Writer(tmp_path / path, "a", **options) as writer:
            for _ in range(count):
                writer.append(X)

    for _ in range(2):
        append("full", 1, **SMALL)
    for path, count in (("full", 2), ("empty", 0)):
        (message,) = said(lambda: append(path, count, **given))  # noqa: B023
        assert message.startswith(f"{next(iter(given))} has no effect")
    assert open_store(tmp_path / "full").rows == 400


def test_a_rank_is_told_that_its_own_options_do_not_count(tmp_path):
    def work(team):
        by_appends(tmp_path, {"x": X}, WriteOptions(dtype=[None, "float16", None][team.rank]), team)

    (message,) = said(lambda: on_ranks(3, work))
    assert "rank 1 gave 'float16', but only rank 0's options count" in message


def test_a_finished_job_says_that_it_keeps_its_provenance(tmp_path):
    def run(**provenance):
        on_ranks(1, lambda t: by_job(tmp_path, {"x": X}, WriteOptions(provenance=provenance), t))

    assert said(lambda: [run(layers=(1, 2)), run(layers=(1, 2))]) == []
    (message,) = said(lambda: run(layers=(1, 2), note="new"))
    assert message.endswith("keeps its own 'note'")


def test_nan_in_lengths_is_not_called_a_difference_between_ranks(tmp_path):
    lengths = np.array([np.nan])
    errors = on_ranks(2, lambda t: by_appends(tmp_path, {"x": X}, WriteOptions(), t, lengths))
    assert all("give a list of integers" in str(error) for error in errors)


def test_a_command_sees_its_own_flags(tmp_path):
    def run(x, **options):
        return on_ranks(1, lambda t: by_job(tmp_path, {"x": x}, WriteOptions(**options), t))[0]

    names = ["dtype", "allow_nonfinite", "chunk_rows", "shard_rows", "overwrite"]
    with spelled_as({name: "--" + name.replace("_", "-") for name in names}):
        assert str(run(X * np.nan)).endswith("pass --allow-nonfinite")
        assert "a wider --dtype" in str(run(X * 1e6, dtype="float16"))
        assert "times --chunk-rows (3)" in str(run(X, chunk_rows=3, shard_rows=4))
        assert run(X) is None
        error = run(X, chunk_rows=2)
    assert isinstance(error, StoreExistsError)
    assert "--chunk-rows is None there" in str(error)
    assert str(error).endswith("with --overwrite")
