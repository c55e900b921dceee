import json
import logging

import numpy as np
import pytest

import actfeed
from actfeed.errors import MismatchError
from tests.support import ids_of, rows_for, write_store

OPTIONS = {"arrays": ["x", "row_id"], "batch_size": 96}


def write_tokens(path, tokens, mode="x"):
    with actfeed.Writer(path, mode, allow_nonfinite=True) as writer:
        writer.append({"x": rows_for(range(len(tokens)), 2), "token": tokens})
    return path


@pytest.fixture(scope="module")
def stores(store, tmp_path_factory):
    """The second has another width, chunking, default window and token type."""
    path = write_tokens(tmp_path_factory.mktemp("aligned") / "b", np.arange(1000) % 997)
    return {"base": store, "chat": path}


@pytest.mark.parametrize("shuffle", [True, actfeed.Window(rows=300)])
def test_all_stores_follow_the_first_ones_order(stores, store, shuffle):
    options = {**OPTIONS, "shuffle": shuffle, "where": "token != 5", "rank": 1, "world_size": 3}
    with actfeed.Aligned(stores, **options) as aligned, actfeed.Feed(store, **options) as alone:
        for _ in range(2):
            batches, expected = list(aligned), ids_of(alone)
            assert [ids_of(batch[key] for batch in batches) for key in stores] == [expected] * 2
        assert ids_of(aligned.gather([7, 3]).values()) == [[7, 3]] * 2


def test_a_state_resumes_under_another_world_size_and_only_its_own_stores(stores):
    with (
        actfeed.Aligned(stores, **OPTIONS, rank=1, world_size=2) as saved,
        actfeed.Aligned(stores, **OPTIONS) as resumed,
        actfeed.Aligned(dict(reversed(stores.items())), **OPTIONS) as swapped,
    ):
        list(saved.iter_steps(13))
        resumed.load_state_dict(json.loads(json.dumps(saved.state_dict())))
        assert ids_of(next(iter(resumed)).values()) == [saved.row_ids(13).tolist()] * 2
        with pytest.raises(MismatchError, match="same keys in the same order"):
            swapped.load_state_dict(saved.state_dict())


@pytest.mark.parametrize("row", [0, 40_000, 69_999])
def test_one_differing_token_is_found_even_outside_the_subset(tmp_path, row):
    tokens = np.zeros(70_000, np.int32)
    stores = {"a": write_tokens(tmp_path / "a", tokens)}
    tokens[row] = 9
    stores["b"] = write_tokens(tmp_path / "b", tokens)
    for _ in range(2):
        with pytest.raises(MismatchError, match=f"row {row:,}, 'token' is 0 in 'a' and 9 in 'b'"):
            actfeed.Aligned(stores, subset=[1, 2], batch_size=1, rank=0, world_size=2)
    actfeed.Aligned(stores, match=None).close()


def test_a_match_is_remembered_only_for_the_same_contents(tmp_path, caplog):
    stores = {key: write_tokens(tmp_path / key, np.arange(50)) for key in "ab"}
    with caplog.at_level(logging.INFO, "actfeed"):
        for _ in range(2):
            actfeed.Aligned(stores).close()
    assert caplog.text.count("comparing") == 1
    write_tokens(stores["a"], np.array([1]), "a")
    with pytest.raises(MismatchError, match="51 and 50 rows; give store_rows"):
        actfeed.Aligned(stores)
    write_tokens(stores["b"], np.array([2]), "a")
    with pytest.raises(MismatchError, match="row 50"):
        actfeed.Aligned(stores)
    with actfeed.Aligned(stores, store_rows=50) as prefix:
        assert prefix.num_rows == 50


def test_bad_input_is_refused(stores, tmp_path):
    base = stores["base"]
    for given, options, message in [
        ([base], {}, "must be a dict"),
        (stores, {"match": []}, "one column or more"),
        (stores, {"match": ["token", "doc"]}, "store 'base', read for match.*no array 'doc'"),
        ({"a": base, "b": {"source": base, "seed": 1}}, {}, "'seed' cannot differ"),
        ({"a": base, "b": {"source": base, "where": "token > 0"}}, {}, "select different rows"),
        ({"a": base, "b": {"source": stores}}, {}, "store 'b': .*names no store"),
        ({"a": base, "b": write_store(tmp_path / "s", 999)}, {}, "1,000 and 999 rows"),
    ]:
        with pytest.raises(actfeed.Error, match=message):
            actfeed.Aligned(given, **options)


def test_nan_matches_nan_and_nothing_else(tmp_path):
    a, b = (write_tokens(tmp_path / name, np.array([1, np.nan, 3])) for name in "ab")
    actfeed.Aligned({"a": a, "b": b}).close()
    for name, tokens, row in [("c", [1, 2, 3.0], 1), ("d", [1, np.nan, 4], 2)]:
        with pytest.raises(MismatchError, match=f"in row {row},"):
            actfeed.Aligned({"a": a, "b": write_tokens(tmp_path / name, np.array(tokens))})
