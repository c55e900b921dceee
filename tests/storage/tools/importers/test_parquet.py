import json

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from actfeed_proto.errors import InvalidArgumentError
from actfeed_storage.read.opening import open_store
from actfeed_storage.tools.importers import parquet
from actfeed_storage.tools.importers.inputs import Settings
from actfeed_storage.tools.importers.rows import InputRows
from tests.storage.tools.importers.helpers import values
from tests.support import rows_for


@pytest.fixture(autouse=True)
def batches_smaller_than_a_row_group(monkeypatch):
    monkeypatch.setattr(parquet, "_BATCH_RECORDS", 2)


def write(path, **columns):
    pq.write_table(pa.table(columns), path, row_group_size=5)
    return path


COLUMNS = {
    "list": lambda x: pa.array(x.tolist(), pa.list_(pa.float32())),
    "large": lambda x: pa.array(x.tolist(), pa.large_list(pa.float32())),
    "fixed": lambda x: pa.FixedSizeListArray.from_arrays(x.reshape(-1), x.shape[1]),
    "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray,
}


@pytest.mark.parametrize("kind", COLUMNS)
def test_a_vector_a_record_gives_a_row_with_its_labels(source, imported, notes, tmp_path, kind):
    topics = ["law", None, "art"] * 4
    write(
        source / "a.parquet",
        x=COLUMNS[kind](values(12, 4)),
        y=np.arange(12),
        topic=pa.array(topics).dictionary_encode(),
        input_ids=[[7] * (1 + n // 2) for n in range(12)],
        meta=[{"a": 1}] * 12,
    )
    got = imported(source)
    np.testing.assert_array_equal(got["x"], values(12, 4), strict=True)
    assert (got["y"].tolist(), got[None]) == (list(range(12)), [])
    names = open_store(tmp_path / "out.zarr").names["topic"]
    assert [names[code] or None for code in got["topic"]] == topics
    assert [note.partition(": ")[2] for note in notes] == ["'input_ids', 'meta'"]


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("layers", [False, True])
@pytest.mark.parametrize(
    "lengths", [[3, 1, 2, 2, 5, 0, 4], [0, 0, 8, 9, 0, 0, 0], [9, 1, 0, 0, 0, 2, 5]]
)
def test_sequences_may_differ_in_length(source, imported, masked, layers, lengths):
    ids, x = np.arange(17), values(17, 2, 6) if layers else values(17, 6)
    kept = ids % 3 > 0 if masked else ids >= 0

    def lists(rows):
        return [part.tolist() for part in np.split(rows, np.cumsum(lengths)[:-1])]

    mask = {"attention_mask": lists(kept)} if masked else {}
    write(source / "a.parquet", x=lists(x), token_ids=lists(ids), y=np.arange(7), **mask)
    got, docs = imported(source, layers=layers), np.repeat(range(7), lengths)[kept]
    np.testing.assert_array_equal(got["x_1" if layers else "x"], (x[:, 1] if layers else x)[kept])
    assert got["token"].tolist() == ids[kept].tolist()
    assert got["doc"].tolist() == got["y"].tolist() == docs.tolist()
    assert got["position"].tolist() == [(docs[:n] == doc).sum() for n, doc in enumerate(docs)]
    assert got[None] == np.cumsum(np.unique(docs, return_counts=True)[1]).tolist()


def test_rows_can_be_read_in_any_order_as_ranks_and_reruns_do(source):
    path = write(source / "a.parquet", x=values(12, 4).tolist())
    rows = InputRows([parquet.find(path, [path], None)], Settings(), lambda done, total: None)
    for start, stop in ((9, 12), (8, 9), (5, 7), (4, 5), (0, 12)):
        got = np.concatenate([piece["x"] for piece in rows.read(start, stop)])
        np.testing.assert_array_equal(got, rows_for(range(start, stop), 4))


def test_a_saelens_cache_from_the_hub_names_its_model(source, imported, notes, tmp_path):
    features = {"h": datasets.Array2D((4, 5), "float32")}
    features["token_ids"] = datasets.Sequence(datasets.Value("int32"), length=4)
    columns = {"h": values(9, 4, 5), "token_ids": np.arange(36).reshape(9, 4)}
    cache = datasets.Dataset.from_dict(columns, datasets.Features(features))
    for number in range(3):
        cache.shard(3, number).to_parquet(source / f"data/train-{number:05}-of-00003.parquet")
    (source / "cache_activations_runner_cfg.json").write_text(json.dumps({"model_name": "org/m"}))
    got = imported(source)
    np.testing.assert_array_equal(got["h"], values(36, 5), strict=True)
    assert (got["token"].tolist(), got[None], notes) == (list(range(36)), [*range(4, 37, 4)], [])
    assert open_store(tmp_path / "out.zarr").provenance["tokenizer"] == "org/m"
    (source / "data/train-00001-of-00003.parquet").unlink()
    imported(source, overwrite=True)
    assert "2 of the 3 files of 'train'" in notes[0]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"x": [[1.0, 2], [3.0]]}, "'x' has lists of 1 to 2 values"),
        ({"x": [[1.0], [2.0], [3.0, 4]]}, r"float64\[2\].*float64\[1\]"),
        ({"x": [[1.0, 2], None]}, "'x' has missing values"),
        ({"x": [[1.0, 2], [3, None]]}, "'x' has missing values"),
        ({"x": [[1.0], [2.0]], "y": [1, None]}, "'y' has missing values.*arrays="),
        ({"x": [[[1.0, 2], [3.0]]]}, "vectors that differ in length"),
        ({"x": [[[1.0]], [[2.0], [3.0]]], "tokens": [[1, 2], [3]]}, "one entry for each token"),
        ({"text": ["a", "b"]}, "no activations"),
        ({"x": pa.array([[], []], pa.list_(pa.list_(pa.float32())))}, "holds no rows"),
    ],
)
def test_columns_that_are_not_tensors_are_refused(source, imported, columns, message):
    with pytest.raises(InvalidArgumentError, match=message):
        imported(write(source / "a.parquet", **columns))


def test_a_file_cut_short_is_named(source, imported):
    path = write(source / "a.parquet", x=values(12, 4).tolist())
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(InvalidArgumentError, match=r"a\.parquet is damaged"):
        imported(source)
