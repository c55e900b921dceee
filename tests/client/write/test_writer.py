import gc
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorstore
import torch
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

from actfeed import Writer
from actfeed_proto.errors import (
    CorruptDataError,
    InvalidArgumentError,
    LimitError,
    StorageError,
    StoreExistsError,
)
from actfeed_storage.base.dtypes import DTYPES, bits_name
from actfeed_storage.derived.moments import cached_moments
from actfeed_storage.order.selection import Prefix
from actfeed_storage.read.opening import open_store
from tests.storage.write.helpers import SMALL, batch, litter, read, snapshot
from tests.support import rows_for, write_store

pytestmark = pytest.mark.filterwarnings("error")


def random_bits(name, shape):
    size = DTYPES[name].itemsize
    data = np.random.default_rng(0).integers(2 if name == "bool" else 256, size=(*shape, size))
    return data.astype(np.uint8).view(DTYPES[name])[..., 0]


@pytest.mark.parametrize("compression", [None, "zstd", "blosc"])
def test_three_readers_get_every_type_bit_for_bit(tmp_path, compression):
    arrays = {name: random_bits(name, (45, 2, 3)) for name in DTYPES}
    arrays |= {"column": np.arange(45), "zeros": np.zeros((45, 3)), "wide": np.ones((45, 1024))}
    for mode, rows in (("x", slice(11)), ("a", slice(11, None))):
        with Writer(tmp_path, mode, allow_nonfinite=True, compression=compression, **SMALL) as w:
            part = {name: values[rows] for name, values in arrays.items()}
            w.append(part, lengths=[len(part["column"])])
    group = zarr.open_group(tmp_path, mode="r")
    assert {name for name, _ in group.members(max_depth=None)} == {
        *arrays,
        "_actfeed",
        "_actfeed/item_ends",
    }
    assert group["_actfeed/item_ends"][:].tolist() == [11, 45]
    for name, values in arrays.items():
        spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": f"{tmp_path}/{name}"}}
        assert group[name].attrs["actfeed"]["dtype"] == values.dtype.name
        assert read(tmp_path, name).dtype == values.dtype
        assert read(tmp_path, name).tobytes() == values.tobytes()
        for theirs in (group[name][:], tensorstore.open(spec).result().read().result()):
            assert (theirs.dtype, theirs.shape) == (bits_name(values.dtype.name), values.shape)
            assert theirs.tobytes() == values.tobytes()


def test_torch_tensors_of_every_type_keep_their_bits(tmp_path):
    arrays = {name: random_bits(name, (6, 9)) for name in DTYPES}
    tensors = {
        name: torch.from_numpy(values.view(bits_name(name))).view(getattr(torch, name)).T[::2]
        for name, values in arrays.items()
    }
    with Writer(tmp_path, allow_nonfinite=True) as writer:
        writer.append(tensors)
    for name, values in arrays.items():
        assert read(tmp_path, name).dtype.name == name
        assert read(tmp_path, name).tobytes() == values.T[::2].tobytes()


def test_awkward_inputs_are_stored_by_value(tmp_path):
    x = torch.arange(12.0).reshape(4, 3).requires_grad_()
    expected = np.arange(12, dtype="f4").reshape(4, 3)
    inputs = {
        "grad": (x * 1).T.contiguous().T,
        "parameter": torch.nn.Parameter(x),
        "negated": torch.complex(x, -x).conj().imag,
        "big_endian": expected.astype(">f4"),
        "reversed": expected[::-1].copy()[::-1],
        "list": expected.tolist(),
    }
    with Writer(tmp_path) as writer:
        writer.append({**inputs, "expanded": torch.ones(1, 1).expand(4, 3)})
    for name in inputs:
        np.testing.assert_array_equal(read(tmp_path, name), expected)
    assert (read(tmp_path, "expanded") == 1).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float8_e5m2])
def test_dtype_casts_activations_as_torch_does_and_leaves_columns(tmp_path, dtype):
    x = torch.randn(50, 8, generator=torch.Generator().manual_seed(0))
    with Writer(tmp_path, dtype=dtype) as writer:
        writer.append({"x": x, "norm": x.norm(dim=1)})
    assert read(tmp_path, "x").tobytes() == x.to(dtype).view(torch.uint8).numpy().tobytes()
    assert read(tmp_path, "norm").dtype == np.float32


@settings(max_examples=15)
@given(st.lists(st.integers(0, 70) | st.sampled_from(["commit", "reopen"]), max_size=8))
def test_any_run_of_appends_commits_and_reopenings_keeps_every_row(actions):
    with tempfile.TemporaryDirectory() as path:
        writer, committed = Writer(path, **SMALL), 0
        for action in [1, *actions]:
            if action == "reopen":
                writer.close()
                writer = Writer(path, "a")
            elif action == "commit":
                writer.commit()
            else:
                rows = batch(np.arange(writer.num_rows, writer.num_rows + action))
                writer.append(rows)
                rows["x"][:] = -1
            committed = writer.num_rows if isinstance(action, str) else committed
            assert open_store(path).rows == committed
        writer.close()
        np.testing.assert_array_equal(read(path, "x"), rows_for(range(writer.num_rows)))


def test_large_appends_gather_exact_moments_across_reopenings(tmp_path):
    x = np.random.default_rng(0).normal(3, 2, (9000, 768)).astype("f2")
    for part in (x[:2000], x[2000:]):
        with Writer(tmp_path, "a") as writer:
            writer.append(part)
    np.testing.assert_array_equal(read(tmp_path, "activations"), x)
    moments = cached_moments(open_store(tmp_path), "activations", 9000, Prefix(9000))
    np.testing.assert_allclose(moments.variance, x.astype("f8").var(0), rtol=1e-12)


def spoilt(value, dtype="f4"):
    x = rows_for(range(10, 50)).astype(dtype)
    x[37, 3] = value
    return x


GOOD = batch(np.arange(10, 50))


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ({**GOOD, "x": GOOD["x"][:, :15]}, r"'x' holds .* \[16\], but row 10 is .* \[15\]"),
        ({**GOOD, "id": GOOD["id"].astype("i4")}, "'id' holds int64 .* row 10 is int32"),
        ({**GOOD, "id": GOOD["id"][1:]}, "at row 10 differ in length: 'x' has 40, 'id' has 39"),
        ({**GOOD, "x": spoilt(np.nan)}, "'x', row 47 holds NaN"),
        ({**GOOD, "x": spoilt(-np.inf)}, "'x', row 47 holds NaN or infinity"),
        ({**GOOD, "x": spoilt(1e60, "f8")}, "'x', row 47 overflows float32"),
        ({"x": GOOD["x"]}, "the store has 'id', 'x'"),
        ({**GOOD, "y": GOOD["x"]}, "the store has 'id', 'x'"),
        ({}, "no arrays"),
        ({**GOOD, "id": 3}, r"'id' has shape \[\]"),
        ({**GOOD, "id": ["a"] * 40}, "'id' is text"),
        ({**GOOD, "x": [[1.0], [1.0, 2.0]]}, "'x' is not one array"),
        ({**GOOD, "x": torch.zeros(40, 16, dtype=torch.complex64)}, "complex64"),
    ],
)
def test_a_refused_append_names_its_fault_and_adds_nothing(tmp_path, rows, message):
    with Writer(tmp_path, dtype="float32", **SMALL) as writer:
        writer.append(batch(np.arange(10)))
        with pytest.raises(InvalidArgumentError, match=message):
            writer.append(rows)
        writer.append(GOOD)
    np.testing.assert_array_equal(read(tmp_path, "x"), rows_for(range(50)))
    assert read(tmp_path, "id").tolist() == list(range(50))


@pytest.mark.parametrize(("dtype", "value"), [("float16", 7e4), ("float8_e4m3fn", 500.0)])
def test_a_refused_first_append_fixes_no_layout(tmp_path, dtype, value):
    with Writer(tmp_path, dtype=dtype) as writer:
        with pytest.raises(InvalidArgumentError, match=f"row 1 overflows {dtype}"):
            writer.append({"a": torch.tensor([[1.0], [value]], dtype=torch.bfloat16)})
        for name in ("../b", "row_id", "_b", "", 0):
            with pytest.raises(InvalidArgumentError, match="cannot name an array"):
                writer.append({name: [1]})
        writer.append({"blocks.0.hook résumé": [[1.0]]})
    assert sorted(os.listdir(tmp_path)) == ["blocks.0.hook résumé", "zarr.json"]


VOXELS = np.array([[0, 0, 0], [0, 0, 1], [0, 0, 0], [5, 2, 1]], np.int32)


@pytest.mark.parametrize(
    ("coords", "lengths", "message"),
    [
        (VOXELS, None, "holds items; append with lengths"),
        (VOXELS, [2, 1], "add up to 3, but 4 rows"),
        (VOXELS, [3, 2, -1], r"lengths\[2\] is -1"),
        (VOXELS, [2.0, 2.0], "list of integers"),
        (VOXELS, [3, 1], r"row 6 \(item 3\) is \[0, 0, 0\], a duplicate of row 4"),
        (-VOXELS, [1, 3], r"row 5 \(item 4\) is \[0, 0, -1\], which is negative"),
    ],
)
def test_items_and_their_coordinates_are_checked(tmp_path, coords, lengths, message):
    with Writer(tmp_path) as writer:
        writer.append({"coords": VOXELS}, lengths=torch.tensor([2, 0, 2]))
        with pytest.raises(InvalidArgumentError, match=message):
            writer.append({"coords": coords}, lengths=lengths)
    with Writer(tmp_path, "a") as writer:
        writer.append({"coords": VOXELS[:0]}, lengths=[0])
    store = open_store(tmp_path)
    assert store.item_ends(store.items).tolist() == [2, 2, 4, 4]
    np.testing.assert_array_equal(read(tmp_path, "coords"), VOXELS)


def test_a_store_without_items_cannot_gain_them(tmp_path):
    with Writer(tmp_path) as writer:
        writer.append({"coords": -VOXELS})
        with pytest.raises(InvalidArgumentError, match="has no items"):
            writer.append({"coords": VOXELS}, lengths=[2, 2])


def test_nothing_is_overwritten_unasked(tmp_path):
    store = write_store(tmp_path / "a.zarr", 50)
    zarr.create_group(tmp_path / "theirs.zarr")
    (tmp_path / "file").write_text("notes")
    before = snapshot(tmp_path)
    with pytest.raises(StoreExistsError, match="already holds 50 rows"):
        Writer(store)
    for path in (tmp_path, tmp_path / "theirs.zarr", tmp_path / "file"):
        with pytest.raises(StoreExistsError, match="not a store that actfeed wrote"):
            Writer(path, "w")
    assert snapshot(tmp_path) == before
    old = open_store(store).identity(1)
    with Writer(store, "w") as writer:
        writer.append({"y": [1]})
    assert sorted(os.listdir(store)) == ["y", "zarr.json"]
    assert open_store(store).identity(1) != old


def test_appending_keeps_what_a_user_put_in_the_store(tmp_path):
    write_store(tmp_path, 50, provenance={"model": "m"})
    group = zarr.open_group(tmp_path)
    group.attrs["note"] = group["x"].attrs["unit"] = "mine"
    shutil.copytree(tmp_path / "x", tmp_path / "backup")
    write_store(tmp_path, 50, mode="a", provenance={"part": 2})
    group = zarr.open_group(tmp_path, mode="r")
    assert (group.attrs["note"], group["x"].attrs["unit"]) == ("mine", "mine")
    assert group["backup"].shape == (50, 16)
    assert open_store(tmp_path).provenance == {"model": "m", "part": 2}


def test_a_copy_keeps_its_identity_until_it_diverges(tmp_path):
    first = write_store(tmp_path / "a", 50)
    second = shutil.copytree(first, tmp_path / "b")
    before = open_store(first)
    write_store(first, 5, mode="a")
    with Writer(second, "a") as writer:
        writer.append({"x": rows_for(range(5)), "token": np.zeros(5, np.int32)})
    one, other = open_store(first), open_store(second)
    assert before.identity(50) == one.identity(50) == other.identity(50)
    assert one.identity(55) != other.identity(55)
    np.testing.assert_array_equal(before.reader("x").read_rows(0, 50), rows_for(range(50)))


def test_an_append_never_gives_a_damaged_chunk_a_good_checksum(tmp_path):
    shard = write_store(tmp_path, 50) / "x/c/0/0"
    shard.write_bytes(b"?" + shard.read_bytes()[1:])
    with pytest.raises(CorruptDataError, match="x/c/0/0"):
        write_store(tmp_path, 5, mode="a")
    assert open_store(tmp_path).rows == 50


def test_ctrl_c_inside_an_append_keeps_every_whole_append(tmp_path, monkeypatch):
    def interrupted(*arguments, real=os.writev):
        monkeypatch.undo()
        signal.raise_signal(signal.SIGINT)
        return real(*arguments)

    writer = Writer(tmp_path, **SMALL)
    writer.append(batch(np.arange(10)))
    monkeypatch.setattr(os, "writev", interrupted)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt), writer:
        writer.append(GOOD)
    assert signal.signal(signal.SIGINT, previous) is signal.default_int_handler
    assert read(tmp_path, "id").tolist() == list(range(50))
    assert not open_store(tmp_path).finished
    with pytest.raises(StorageError, match="closed, with 50 rows committed"):
        writer.append(GOOD)


def test_a_dropped_writer_commits_and_lets_go(tmp_path):
    writer = Writer(tmp_path)
    writer.append([1, 2])
    gc.collect()
    with pytest.warns(ResourceWarning, match="never closed"):
        del writer
    assert (open_store(tmp_path).rows, litter(tmp_path)) == (2, [])


def test_a_writer_still_open_at_exit_commits_without_loading_torch(tmp_path):
    script = (
        "import sys, actfeed; w = actfeed.Writer(sys.argv[1]); w.append([[1.0], [2.0]]); "
        "assert 'torch' not in sys.modules"
    )
    done = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
    store = open_store(tmp_path)
    assert (store.rows, store.finished, litter(tmp_path)) == (2, False, [])


def test_threads_append_whole_batches(tmp_path):
    with Writer(tmp_path, **SMALL) as writer, ThreadPoolExecutor(4) as pool:
        list(pool.map(writer.append, map(batch, np.arange(260).reshape(20, 13))))
    ids = read(tmp_path, "id")
    assert sorted(ids) == list(range(260))
    np.testing.assert_array_equal(read(tmp_path, "x"), rows_for(ids))


def test_chunk_rows_holds_for_the_widest_arrays_and_columns_get_more(tmp_path):
    rows = {"a": np.ones((9, 4), "f4"), "b": np.ones((9, 4), "f4"), "token": np.arange(9)}
    with Writer(tmp_path / "s", chunk_rows=2) as writer:
        writer.append(rows)
    group = zarr.open_group(tmp_path / "s", mode="r")
    assert [group[name].chunks[0] for name in rows] == [2, 2, 512]


def test_a_chunk_too_large_to_read_is_refused_and_the_writer_stays_usable(tmp_path):
    with Writer(tmp_path / "s", chunk_rows=1 << 16) as writer:
        with pytest.raises(LimitError, match=r"'activations'.*fewer rows"):
            writer.append(np.ones((1, 4097), "f4"))
        writer.append(np.ones((1, 2), "f4"))
        assert writer.num_rows == 1
