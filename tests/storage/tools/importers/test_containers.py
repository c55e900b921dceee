"""NumPy's archives and HDF5, which are read in blocks, and floats that were saved as bits."""

import json
import zipfile

import h5py
import numpy as np
import pytest

from actfeed_proto.errors import InvalidArgumentError, StoreExistsError
from actfeed_storage.base.dtypes import DTYPES
from actfeed_storage.read.opening import open_store
from actfeed_storage.tools.importers import deferred
from tests.storage.tools.importers.helpers import Trap, values
from tests.support import rows_for


@pytest.fixture(autouse=True)
def blocks_of_a_few_rows(monkeypatch):
    monkeypatch.setattr(deferred, "_BLOCK_BYTES", 100)


def write_hdf5(path, options=None, /, **tensors):
    with h5py.File(path, "w") as file:
        for name, x in tensors.items():
            data = x.astype(h5py.string_dtype()) if x.dtype.kind == "U" else x
            file.create_dataset(name, data=data, **(options or {}))


WRITERS = {
    "plain.npz": np.savez,
    "deflated.npz": np.savez_compressed,
    "plain.h5": write_hdf5,
    "deflated.HDF5": lambda path, **tensors: write_hdf5(path, {"compression": "gzip"}, **tensors),
}


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("stored", [np.asarray, np.asfortranarray, lambda x: x.astype(">f4")])
def test_rows_arrive_with_their_tokens_and_labels(source, imported, tmp_path, name, stored):
    mask = np.arange(35).reshape(7, 5) % 6 > 1
    mask[2] = False
    topics = np.array(["law", "é", "none", "law", "art", "é", "law"])
    tensors = {"x": stored(values(7, 5, 6)), "input_ids": np.arange(35).reshape(7, 5)}
    WRITERS[name](source / name, **tensors, attention_mask=mask, y=np.arange(7), topic=topics)
    got, kept = imported(source), np.flatnonzero(mask)
    np.testing.assert_array_equal(got["x"], rows_for(kept, 6), strict=True)
    assert got["token"].tolist() == kept.tolist()
    assert got["y"].tolist() == got["doc"].tolist() == (kept // 5).tolist()
    names = open_store(tmp_path / "out.zarr").names["topic"]
    assert [names[code] for code in got["topic"]] == topics[kept // 5].tolist()


def test_layers_are_split_in_one_pass_over_an_archive(source, imported, monkeypatch):
    np.savez_compressed(source / "a.npz", values(40, 3, 4))
    seeks, seek = [], zipfile.ZipExtFile.seek
    monkeypatch.setattr(
        zipfile.ZipExtFile, "seek", lambda file, to: seeks.append(to) or seek(file, to)
    )
    got = imported(source, layers=True)
    for layer in range(3):
        np.testing.assert_array_equal(got[f"activations_{layer}"], values(40, 3, 4)[:, layer])
    assert seeks == sorted(set(seeks)) != []


def test_text_with_too_many_values_is_left_out(source, imported, notes):
    prompts = np.array([letter * 400_000 for letter in "abc"])
    np.savez_compressed(source / "a.npz", x=values(3, 4), prompt=prompts)
    assert imported(source).keys() == {"x", "norm", None}
    assert "too many values for labels: 'prompt'" in notes[0]


def test_a_pickle_in_an_archive_is_never_run_and_can_be_passed_over(source, imported):
    np.savez(source / "a.npz", x=values(3, 4), extra=np.array([Trap(source / "ran")], object))
    with pytest.raises(InvalidArgumentError, match=r"'extra' holds pickled.*arrays="):
        imported(source)
    np.testing.assert_array_equal(imported(source, arrays=["x"])["x"], values(3, 4))
    assert not (source / "ran").exists()


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("size", [0, 40, -9])
def test_a_file_cut_short_is_named_before_anything_is_written(source, imported, name, size):
    WRITERS[name](source / name, x=values(50, 4))
    (source / name).write_bytes((source / name).read_bytes()[:size])
    with pytest.raises(InvalidArgumentError, match=name):
        imported(source)
    assert not (source.parent / "out.zarr").exists()


def test_a_changed_byte_in_an_archive_stops_the_import(source, imported):
    np.savez(source / "a.npz", x=values(400, 4))
    data = bytearray((source / "a.npz").read_bytes())
    data[5000] ^= 1
    (source / "a.npz").write_bytes(data)
    with pytest.raises(InvalidArgumentError, match=r"a\.npz is damaged.*CRC"):
        imported(source)


@pytest.mark.parametrize("fault", ["not all written", "never written", "other files"])
def test_the_zeros_that_hdf5_makes_up_are_not_imported(source, imported, fault):
    with h5py.File(source / "a.h5", "w") as file:
        if fault == "not all written":
            file.create_dataset("x", (8, 4), "f4", chunks=(2, 4))[:6] = 1
        elif fault == "never written":
            file.create_dataset("x", (8, 4), "f4")
        else:
            layout = h5py.VirtualLayout((8, 4), "f4")
            layout[:] = h5py.VirtualSource(source / "lost.h5", "x", (8, 4))
            file.create_virtual_dataset("x", layout)
    with pytest.raises(InvalidArgumentError, match=f"'x' .*{fault}"):
        imported(source)


def test_hdf5_attributes_and_links_are_recorded_or_noted(source, imported, notes, tmp_path):
    with h5py.File(source / "a.h5", "w") as file:
        file["mlp/out"], file["tokens"] = values(3, 4), np.arange(3)
        file["alias"] = h5py.SoftLink("/mlp/out")
        file.attrs.update(model_name="org/m", mean=np.zeros(3))
    assert imported(source).keys() == {"mlp.out", "token", "norm", None}
    assert open_store(tmp_path / "out.zarr").provenance["tokenizer"] == "org/m"
    assert notes == ["left out, since they are not tensors: 'alias', 'attrs.mean'"]


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn"])
def test_raw_bytes_are_read_as_the_type_that_the_refusal_suggests(source, imported, dtype):
    x = (values(5, 4) / 7).astype(DTYPES[dtype])
    np.save(source / "a.npy", x)
    with pytest.raises(InvalidArgumentError, match=f'raw bytes.*view_as="{dtype}"'):
        imported(source)
    got = imported(source, view_as=dtype)["activations"]
    assert (got.dtype.name, got.tobytes()) == (dtype, x.tobytes())


@pytest.mark.parametrize("name", ["plain.npz", "plain.h5"])
@pytest.mark.parametrize("bits", ["int16", "uint16"])
def test_only_activations_are_viewed_as_floats(source, imported, notes, name, bits):
    x = (values(2, 3, 4) / -7).astype(DTYPES["bfloat16"])
    ids = np.arange(6, dtype=bits).reshape(2, 3)
    WRITERS[name](source / name, x=x.view(bits), tokens=ids, label=ids + 1)
    assert imported(source)["x"].dtype == bits
    assert 'pass view_as="bfloat16"' in notes[0]
    with pytest.raises(StoreExistsError, match="view_as"):
        imported(source, view_as="bfloat16")
    got = imported(source, view_as="bfloat16", overwrite=True)
    assert (got["x"].dtype, got["x"].tobytes()) == (x.dtype, x.tobytes())
    assert (got["token"].tolist(), got["label"].tolist()) == (list(range(6)), list(range(1, 7)))
    np.testing.assert_allclose(got["norm"], np.linalg.norm(got["x"].astype("f4"), axis=1), 1e-6)
    imported(source, view_as="float32", overwrite=True)
    assert "view_as= has no effect" in " ".join(notes)


def test_crosslayer_chunks_are_read_in_their_type_and_must_all_be_there(source, imported, notes):
    x = (values(12, 4) / 7).astype(DTYPES["bfloat16"])
    for number in range(3):
        part = x[4 * number :][:4]
        hooks = {"layer_0/inputs": part.view("u2"), "layer_0/targets": (-part).view("u2")}
        write_hdf5(source / f"chunk_{number}.h5", **hooks)
    metadata = {"num_layers": 1, "d_model": 4, "dtype": "bfloat16", "total_tokens": 12}
    (source / "metadata.json").write_text(json.dumps(metadata))
    got = imported(source)
    assert got["layer_0.inputs"].tobytes() == (-got["layer_0.targets"]).tobytes() == x.tobytes()
    assert notes == []
    (source / "chunk_2.h5").unlink()
    with pytest.raises(InvalidArgumentError, match="holds 8 rows, but its metadata counts 12"):
        imported(source)
    (source / "chunk_0.h5").unlink()
    with pytest.raises(InvalidArgumentError, match="where chunk_0 should come"):
        imported(source)
