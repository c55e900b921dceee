"""Several sources in one import or conversion."""

import numpy as np
import pytest
import zarr

import actfeed
from actfeed_storage.base.dtypes import DTYPES
from actfeed_storage.derived.subsets import load_subset, save_subset
from actfeed_storage.order.selection import from_sorted_ids
from actfeed_storage.read.opening import open_store
from tests.support import rows_for, run_cli


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def made(command, *more):
    """The arrays of the store `out`, the store, and what the command said."""
    outcome = run_cli(*command.split(), *more, "--chunk-rows", 4)
    assert outcome.code == 0, outcome.err
    store = open_store("out")
    got = {name: store.reader(name).read_rows(0, store.rows) for name in store.arrays}
    return got, store, outcome.err


def refusal(command):
    outcome = run_cli(*command.split())
    assert outcome.code == 1
    return outcome.err


def test_imported_sequences_are_numbered_on_from_one_source_to_the_next(tmp_path):
    x = rows_for(range(10), 4).reshape(5, 2, 4)
    (tmp_path / "first").mkdir()
    np.save("first/acts.npy", x[:3])
    np.savez("second.npz", x[3:])
    got, store, _ = made("import first second.npz out")
    np.testing.assert_array_equal(got["activations"], rows_for(range(10), 4))
    assert (got["doc"].tolist(), store.items) == ([n // 2 for n in range(10)], 5)
    sources = store.provenance["imported"]["sources"]
    assert [(each["rows"], each["doc_offset"]) for each in sources] == [(6, 0), (4, 3)]
    assert "with other settings" in refusal("import second.npz first out --chunk-rows 4")


def test_imported_sources_own_docs_stay_distinct_and_their_labels_merge():
    for name, docs, topics in (("a", [0, 127], "xy"), ("b", [5, 127], "zx"), ("c", [0, 0], "yy")):
        np.savez(name, x=rows_for(range(2)), doc=np.array(docs, "i1"), topic=list(topics))
    got, store, said = made("import a.npz b.npz c.npz out")
    assert got["doc"].tolist() == [0, 127, 128, 250, 251, 251]
    assert "".join(store.names["topic"][code] for code in got["topic"]) == "xyzxyy"
    assert "by 123 in" in said


def test_a_link_to_a_blob_is_read_by_its_own_suffix(tmp_path):
    np.save("a.npy", rows_for(range(3)))
    (tmp_path / "a.npy").rename("0f3a")
    (tmp_path / "a.npy").symlink_to("0f3a")
    assert made("import a.npy out")[1].rows == 3


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("mlp_in.npy mlp_out.npy", "different hooks"),
        ("mlp_in.npy mlp_out.npy --join none", "put the files in one folder"),
        ("mlp_in.npy ./mlp_in.npy", "given twice"),
        ("mlp_in.npy wide.npy --join all", "float32[5]"),
        ("mlp_in.npy --raw-shape 4x4 --view-as float16", "such as 128,768"),
        ("mlp_in.npy --view-as int16", "--view-as 'int16' is not a floating-point type"),
    ],
)
def test_sources_that_are_not_more_of_the_same_rows_are_not_imported(command, message):
    for name, width in (("mlp_in", 4), ("mlp_out", 4), ("wide", 5)):
        np.save(name, rows_for(range(3), width))
    assert message in refusal(f"import {command} out")


def write(path, ids, roles=("user", "tool"), dtype="f4", items=True, **more):
    """Documents of ten rows, numbered from 0. `token` is the id that a row encodes."""
    ids, places = np.array(ids), np.arange(len(ids))
    columns = {"token": ids, "doc": places // 10, "role": np.array(roles)[ids % 2]} | more
    with actfeed.Writer(
        path, chunk_rows=8, shard_rows=512, provenance={"model": "m", "corpus": path}
    ) as writer:
        lengths = [10] * (len(ids) // 10) if items else None
        writer.append({"x": rows_for(ids, 4).astype(dtype), **columns}, lengths=lengths)


@pytest.fixture
def stores():
    write("a", range(300))
    write("b", range(300, 500), ("assistant", "user"), token=np.arange(300, 500, dtype="u2"))
    save_subset("a", "some", from_sorted_ids(np.array([3, 3, 299])))
    save_subset("b", "some", from_sorted_ids(np.array([0, 7])))
    save_subset("b", "theirs", from_sorted_ids(np.arange(100)))


@pytest.mark.parametrize("where", [None, "token % 3 > 0", "token >= 300"])
@pytest.mark.parametrize("shuffle", ["", "--shuffle --memory 32KiB"])
def test_stores_are_joined_with_their_docs_names_items_and_subsets(stores, where, shuffle):
    got, store, _ = made(f"convert a b out {shuffle}", *["--where", where] * bool(where))
    ids = got["token"]
    wanted = [n for n in range(500) if eval(where or "True", {"token": n})]
    assert (sorted(ids), ids.tolist() == wanted) == (wanted, not shuffle)
    np.testing.assert_array_equal(got["x"], rows_for(ids, 4))
    assert got["doc"].tolist() == (ids // 10).tolist()
    roles = np.array([["user", "tool"], ["assistant", "user"]])[ids // 300, ids % 2]
    assert [store.names["role"][code] for code in got["role"]] == roles.tolist()
    if where or shuffle:
        assert (300 * got["source_store"] + got["source_row"]).tolist() == ids.tolist()
    if not shuffle:
        ends = np.unique(np.cumsum(np.bincount(got["doc"])))
        assert store.item_ends(store.items).tolist() == ends[ends > 0].tolist()
    for name, members in (("some", [3, 3, 299, 300, 307]), ("theirs", range(300, 400))):
        subset = load_subset(store, name)
        found = ids[subset.select(np.arange(subset.count))]
        assert sorted(found) == [n for n in members if n in wanted]


def test_a_join_keeps_all_provenance_and_resumes_only_from_the_same_stores(stores):
    _, store, said = made("convert a b out")
    [step] = store.provenance["converted"]
    assert (store.provenance["model"], "corpus" in store.provenance) == ("m", False)
    assert [theirs["corpus"] for theirs in step["provenance"]] == ["a", "b"]
    assert (step["rows"], step["doc_offsets"]) == ([300, 200], [0, 30])
    assert all(words in said for words in ("'corpus'", "by 30 in", "subset 'theirs' has no rows"))
    write("c", range(200))
    assert "with other settings" in refusal("convert a c out --chunk-rows 4")


def test_stores_that_differ_are_joined_once_the_refusals_are_followed():
    write("a", range(10))
    write("b", range(10, 20), dtype="f2", items=False, extra=np.arange(10))
    assert "given twice" in refusal("convert a ./a out")
    assert "'extra' is int64 in" in refusal("convert a b out")
    assert "choose one type with --dtype" in refusal("convert a b out --array x")
    got, store, said = made("convert a b out --array x --dtype float16")
    np.testing.assert_array_equal(got["x"], rows_for(range(20), 4).astype("f2"), strict=True)
    assert (store.items, "there are no items in" in said) == (0, True)


def test_a_store_of_bits_is_converted_to_their_type():
    x = (rows_for(range(10), 4) / -7).astype(DTYPES["bfloat16"])
    group = zarr.open_group("bits", mode="w")
    group["x"], group["label"] = x.view("i2"), np.arange(10, dtype="i2")
    assert "--view-as bfloat16" in made("convert bits out")[2]
    got, _, _ = made("convert bits out --view-as bfloat16 --shuffle --overwrite")
    assert (got["x"].dtype, got["x"].tobytes()) == (x.dtype, x[got["label"]].tobytes())
