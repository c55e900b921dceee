import math
import statistics
import tracemalloc

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from actfeed_proto.errors import Error, InvalidArgumentError, LimitError, NotFoundError
from actfeed_storage.base.dtypes import DTYPES
from actfeed_storage.derived.where import evaluate_where, where_bytes, where_key
from actfeed_storage.derived.where.quantile import quantile
from actfeed_storage.kernels.hashing import unit_hash
from actfeed_storage.order.permutation import derive_key
from actfeed_storage.read.opening import open_store
from actfeed_storage.write.appender import Appender
from actfeed_storage.write.rows import WriteOptions

EDGES = {
    "u8": np.array([0, 1, 2, 100, 200, 255, 7, 128], "u1"),
    "i8": np.array([-128, 127, -1, 0, 5, -7, 100, 3], "i1"),
    "i64": np.array([-(2**63), 2**63 - 1, 2**53 + 1, 2**53, 0, -1, 2, -(2**53) - 1], "i8"),
    "u64": np.array([2**64 - 1, 2**63, 0, 2**53 + 1, 2**63 - 1, 1, 2, 9], "u8"),
    "f16": np.array([2048, 0.1, -0.0, np.nan, np.inf, 65504, -3, 6e-8], "f2"),
    "bf16": np.array([256, 0.1, 1e30, -1, 2**53, 3, np.nan, 0]).astype(DTYPES["bfloat16"]),
    "flag": np.arange(8) % 3 == 0,
}
GOLDEN = [
    [0.28176129772258496, 0.6524484863740322, 0.9701714704688417],
    [0.24780486856653405, 0.490536849486921, 0.33081253617085726],
]
NAMES = ["transformer.h.3_norm", "my `odd` name", "in", "größe"]


def store_of(path, columns, chunk_rows=3):
    options = WriteOptions(
        chunk_rows=chunk_rows, shard_rows=2047 * chunk_rows, allow_nonfinite=True
    )
    writer = Appender(path, "x", options)
    writer.append(lambda: (columns, None))
    writer.close()
    return open_store(path)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    others = {"x": np.ones((8, 4), "f4"), "boxed": np.arange(8)[:, None]}
    columns = {**EDGES, **dict.fromkeys(NAMES, np.arange(8)), **others}
    return store_of(tmp_path_factory.mktemp("where") / "s.zarr", columns)


@pytest.fixture(scope="module")
def long(tmp_path_factory):
    random, rows = np.random.default_rng(0), 300_007
    columns = {
        "doc": np.arange(rows) // 30,
        "token": random.integers(50_000, size=rows, dtype=np.uint16),
        "norm": random.lognormal(size=rows).astype("f4"),
    }
    return store_of(tmp_path_factory.mktemp("where") / "s.zarr", columns, 1001), columns


def chosen(store, where, rows=None):
    selection = evaluate_where(store, where, store.rows if rows is None else rows)
    return selection.select(np.arange(selection.count)).tolist()


def by_python(where):
    """The rows for which Python, with its exact integers, finds the filter true."""
    columns = {
        name: [float(v) if name in ("f16", "bf16") else v.item() for v in values]
        for name, values in EDGES.items()
    }
    return [
        row
        for row in range(8)
        if eval(where, {name: values[row] for name, values in columns.items()}, {"row_id": row})
    ]


@pytest.mark.parametrize(
    "where",
    [
        "u8 - 1 < 0",
        "u8 * u8 > 30000 or -u8 == -7",
        "-i8 == 128 or abs(i64) > 9223372036854775807",
        "i64 + 1 > i64 and u64 + 1 > u64",
        "i64 == 9007199254740993",
        "i64 > 9007199254740992.0",
        "i64 < u64",
        "u64 % 10 == 5 or u64 // 2 == 4611686018427387904",
        "i64 // -1 > 0",
        "f16 < 2049 and f16 != 0.1",
        "f16 < 70000",
        "bf16 == 257 or bf16 >= 9007199254740993",
        "not f16 < 5",
        "f16 == f16",
        "flag",
        "not flag and u8 > 1 or i8 == -128",
        "flag + flag == 2",
        "flag == False",
        "1 < u8 <= 128 != row_id * 100",
        "u8 in [1, 2.0, 2.5, 256, -56]",
        "u8 not in (0,) and flag not in []",
        "i64 in {9007199254740993, -1, 1e999}",
        f"i64 in {[*range(30), 2**63 - 1, -(2**63)]}",
        "u64 in [18446744073709551615, -1, 9] or u64 + 1 in [9223372036854775808]",
        "bf16 in [9007199254740993, 3] or flag in [2]",
        "2 + 3 * row_id - 8 / 2 / 2 == 1_2 or -i8 % 4 == 1",
        " row_id\t>= .5e1 ",
        "True",
        "1 > 2",
    ],
)
def test_a_filter_means_what_it_means_in_python(store, where):
    assert chosen(store, where) == by_python(where)


integers = st.recursive(
    st.sampled_from(["u8", "i8", "i64", "u64", "flag", "row_id", "3", "-1", str(2**63)]),
    lambda inner: (
        st.builds("({} {} {})".format, inner, st.sampled_from("+-*"), inner)
        | st.builds("{} {} {}".format, inner, st.sampled_from(["//", "%"]), st.sampled_from("27"))
        | st.builds("-abs({})".format, inner)
    ),
    max_leaves=4,
)
sides = integers | st.sampled_from(["f16", "bf16", "f16 * 2", "9007199254740992.0"])


@settings(max_examples=200)
@given(sides, st.sampled_from(["==", "!=", "<", "<=", ">", ">="]), sides)
def test_integers_never_wrap_or_round(store, left, op, right):
    where, found = f"{left} {op} {right}", None
    try:
        found = chosen(store, where)
    except LimitError:
        assert "*" in where
    else:
        assert found == by_python(where)


def test_division_by_zero_is_defined(store):
    assert chosen(store, "1 / u8 > 1e308") == [0]
    assert chosen(store, "u8 / u8 != 1") == [0]
    assert chosen(store, "1000 // u8 == 0 and 1000 % u8 == 0") == [0]
    assert chosen(store, "u64 // u8 == 0 and u64 % u8 == 0") == [0, 2]


@pytest.mark.parametrize(
    "name", ["transformer.h.3_norm", "`my ``odd`` name`", "`in`", "größe", "boxed", "`row_id`"]
)
def test_unusual_columns_can_be_named(store, name):
    assert chosen(store, f"{name} > 5\nAND NOT false") == [6, 7]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("count", [1, 2, 501, 502])
def test_the_median_is_exact_for_any_bits(dtype, count):
    random = np.random.default_rng(count)
    size = count * DTYPES[dtype].itemsize
    values = random.integers(2 if dtype == "bool" else 256, size=size, dtype="u1").view(
        DTYPES[dtype]
    )
    with np.errstate(invalid="ignore"):
        for shifted in (values, np.sort(values)[: count // 3 + 1]):
            numbers = [float(v) if "float" in dtype else int(v) for v in shifted]
            expected = statistics.median([n for n in numbers if n == n] or [math.nan])
            found = quantile(dtype, 0.5, lambda rows=shifted: np.array_split(rows, 3))
            np.testing.assert_equal(float(found), float(expected))


def test_the_median_of_close_or_large_or_no_values():
    close = -1 - np.arange(5) * 2.0**-52
    assert quantile("float64", 0.5, lambda: [close]) == close[2]
    assert quantile("int64", 0.5, lambda: [np.array([2**60 + 1, 0, 2**62])]) == 2**60 + 1
    assert math.isnan(quantile("float16", 0.5, lambda: [np.array([np.nan], "f2")]))


@pytest.mark.parametrize("dtype", ["uint8", "int64", "bfloat16", "float32", "float64"])
@pytest.mark.parametrize("level", [0, 0.01, 0.1, 1 / 3, 0.999, 1])
def test_a_quantile_is_numpys(dtype, level):
    values = np.random.default_rng(0).normal(30, 40, 1001).astype("i8" if "int" in dtype else "f8")
    values = values.astype(DTYPES[dtype])
    found = quantile(dtype, level, lambda: np.array_split(values, 3))
    assert found == pytest.approx(np.quantile(values.astype("f8"), level), 1e-12)


def test_quantiles_cut_off_exactly_their_share(long):
    store, columns = long
    kept = chosen(store, "quantile(norm, 0.1) <= norm <= quantile(norm, .95)", 1001)
    assert kept == sorted(np.argsort(columns["norm"][:1001])[100:951])
    assert where_key(store, "norm < median(norm)") == where_key(store, "norm < quantile(norm, .5)")


def test_a_quantile_beside_infinity_is_not_nan(store):
    assert chosen(store, "f16 == quantile(f16, 1)") == [4]
    assert chosen(store, "f16 >= quantile(f16, 0.9)") == [4]


@pytest.mark.parametrize("rows", [0, 1, 65_537, 300_007])
def test_a_prefix_is_filtered_by_its_own_median(long, rows):
    store, columns = long
    norm, token = columns["norm"][:rows].astype("f8"), columns["token"][:rows]
    mask = (
        (norm <= (np.median(norm) if rows else 0)) & (token % 3 > 0) & (np.arange(rows) != 65_536)
    )
    where = "norm <= median(norm) and token % 3 > 0 and row_id != 65536"
    assert chosen(store, where, rows) == np.flatnonzero(mask).tolist()


def test_the_hash_is_pinned(store):
    words = np.array([0, 1, 2**64 - 1], np.uint64)
    assert [unit_hash(words, derive_key(seed)).tolist() for seed in (0, 7)] == GOLDEN
    assert chosen(store, f"hash(u8) == {GOLDEN[0][0]}") == [0]
    assert chosen(store, f"hash(i8, 7) == {GOLDEN[1][2]}") == [2]


def test_a_value_hashes_alike_in_any_type(store):
    assert chosen(store, "hash(i64) == hash(u64)") == [6]
    assert chosen(store, "hash(i8) == hash(i8 + u64 - u64)") == list(range(8))


def test_a_split_by_hash_shares_no_document(long):
    store, columns = long
    train, held, other = (
        set(columns["doc"][chosen(store, where)])
        for where in ("hash(doc) >= 0.1", "hash(doc) < 0.1", "hash(doc, 1) < 0.1")
    )
    assert (train & held, len(train | held)) == (set(), 10_001)
    assert 900 < len(held) < 1100
    assert 60 < len(held & other) < 140


def test_the_key_ignores_spelling_but_not_meaning(store):
    assert where_key(store, "(u8>1)AND `i8` in (2,1,)") == where_key(
        store, "u8 > 1 and i8 in [1,2]"
    )
    filters = ["u8 > 1", "u8 >= 1", "i8 > 1", "u8 > 2", "hash(u8) > 1", "hash(u8, 1) > 1"]
    assert len({where_key(store, where) for where in filters}) == len(filters)


def test_progress_counts_every_pass_and_can_cancel(long):
    calls = []
    evaluate_where(long[0], "norm > median(norm)", 200_000, lambda *call: calls.append(call))
    assert calls == sorted(calls)
    assert calls[-1] == (600_000, 600_000)
    with pytest.raises(ZeroDivisionError):
        evaluate_where(long[0], "norm > 1", 200_000, lambda done, total: done / 0)


@pytest.mark.parametrize(
    ("where", "rows"),
    [
        ("norm < 10 * median(norm) and doc > median(doc) and hash(doc) > 0.1", 300_007),
        ("token in [" + ",".join(map(str, range(12_000))) + "]", 1000),
        ("0 < " + "(doc + 99999999999999999999) + (" * 15 + "1" + ")" * 15, 5000),
    ],
    ids=["medians", "long list", "deep and wide"],
)
def test_memory_stays_within_the_stated_bound(long, where, rows):
    tracemalloc.start()
    assert evaluate_where(long[0], where, rows).count
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < where_bytes(rows) <= where_bytes(rows, long[0], where)


@pytest.mark.parametrize(
    ("where", "error", "message"),
    [
        ("(u8 > 0) & flag", InvalidArgumentError, "character 10: '&' is not .* write 'and'"),
        ("flag || flag", InvalidArgumentError, "write 'or'"),
        ("~flag", InvalidArgumentError, "write 'not'"),
        ("u8 = 3", InvalidArgumentError, "write '=='"),
        ("u8 == 'the'", InvalidArgumentError, r"named values \(there are none"),
        ("quantile(u8, 99) < 1", InvalidArgumentError, "write 0.99"),
        ("quantile(u8) < 1", InvalidArgumentError, "expected ','"),
        (" or ".join(f"quantile(u8, {n / 99}) > 1" for n in range(33)), LimitError, "32 medians"),
        ("nrom < 5", NotFoundError, "'nrom'.* columns are 'bf16', .*'row_id'.*backquotes"),
        ("x > 0", InvalidArgumentError, r"shape \[4\]"),
        ("u8", InvalidArgumentError, "compare it"),
        ("flag and u8", InvalidArgumentError, "character 10: .*compare it"),
        ("u8 >", InvalidArgumentError, "found the end"),
        ("(flag", InvalidArgumentError, r"expected '\)'"),
        ("u8 in i8", InvalidArgumentError, "a list such as"),
        ("u8 % 0 == 1", InvalidArgumentError, "divides by zero"),
        ("hash(f16) < 1", InvalidArgumentError, "whole numbers"),
        ("median(u8 + 1) < 1", InvalidArgumentError, "stored column"),
        ("__import__(u8)", InvalidArgumentError, "no function"),
        ("u8 < " + "9" * 5000, InvalidArgumentError, "128 bits"),
        (" ", InvalidArgumentError, "empty"),
        (None, InvalidArgumentError, "not text"),
        ("flag" + " " * 70_000, LimitError, "65,536 characters"),
        ("(" * 9000 + "flag", LimitError, "nesting"),
        ("not " * 9000 + "flag", LimitError, "nesting"),
        ("1+" * 9000 + "1 > 0", LimitError, "nesting"),
        ("flag or " * 5000 + "flag", LimitError, "terms"),
        ("0<(" * 20 + "u8" + ")<1" * 20, LimitError, "terms"),
        ("u64 * u64 * u64 > 0", LimitError, "128 bits"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_filter_is_refused_with_a_remedy(store, where, error, message):
    with pytest.raises(error, match=message):
        chosen(store, where)


FRAGMENTS = [*EDGES, "x", "row_id", "hash(", "median(", "abs(", "1e999", "0", "0.5", str(2**127)]
FRAGMENTS += ["quantile(", "'a'", "'", "\\"]
FRAGMENTS += ["and", "or", "not", "in", "True", "//", "==", "<=", *"()[],+-*/%<>`.\0\ud800\x1b²"]
WELL_FORMED = "not flag or u8 in [ 1 , -2 ] and hash( i64 , 3 ) < abs( f16 / median( u64 ) - 1 )"


@st.composite
def nearly_filters(draw):
    words = WELL_FORMED.split()
    for _ in range(draw(st.integers(1, 3))):
        at = draw(st.integers(0, len(words) - 1))
        words[at] = draw(st.sampled_from(["", *FRAGMENTS])) * draw(st.sampled_from([1, 1, 1, 3000]))
    return " ".join(words)


@settings(max_examples=500)
@given(st.text() | st.lists(st.sampled_from(FRAGMENTS)).map(" ".join) | nearly_filters())
@example(WELL_FORMED)
@example("`" * 65_535)
@example("1_" * 32_000)
def test_any_text_gives_rows_or_a_short_typed_error_in_bounded_memory(store, where):
    tracemalloc.start()
    try:
        assert set(chosen(store, where)) <= set(range(8))
    except Error as error:
        message = str(error)
        assert message.isprintable()
        assert len(message) < 3000
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < where_bytes(8)
