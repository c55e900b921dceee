"""Metadata that changes what a Zarr array's bytes mean is applied, or reported as unsupported."""

import json
import warnings

import ml_dtypes
import numpy as np
import pytest
import xarray
import zarr
from numpy.testing import assert_allclose, assert_array_equal

import actfeed
from actfeed_proto.errors import CorruptDataError, InvalidArgumentError, MismatchError
from actfeed_storage.read.opening import open_store
from tests.storage.zarrs import edit_json, numbered, read_all, write_array
from tests.support import run_cli, write_store

VALUES = numbered((10, 4)) / 8
PACKED = {"dtype": "int16", "scale_factor": 0.125, "add_offset": 2.0, "_FillValue": -32768}


def write_xarray(path, values, encoding, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # About consolidated metadata in Zarr v3.
        dataset = xarray.Dataset({"x": (("row", "d"), values)})
        dataset.to_zarr(path, encoding={"x": {"chunks": (4, 4), **encoding}}, **options)
    return path


@pytest.mark.parametrize("consolidated", [True, False])
@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize(
    ("encoding", "dtype"),
    [
        (PACKED, "float32"),
        (PACKED | {"dtype": "int32"}, "float64"),
        ({"dtype": "uint8", "scale_factor": 0.125, "_FillValue": 0}, "float32"),
        (
            {"dtype": "int8", "_Unsigned": "true", "scale_factor": 1 / 32, "_FillValue": -1},
            "float32",
        ),
        ({"_FillValue": -9999.1}, "float32"),
        ({"missing_value": -9999.0, "_FillValue": None}, "float32"),
        ({}, "float32"),
    ],
)
def test_xarrays_packed_values_are_decoded(tmp_path, encoding, dtype, zarr_format, consolidated):
    values = VALUES.copy()
    values[3, 1] = np.nan
    write_xarray(
        tmp_path / "s", values, encoding, zarr_format=zarr_format, consolidated=consolidated
    )
    assert_array_equal(read_all(tmp_path / "s", "x"), values.astype(dtype), strict=True)
    assert_array_equal(read_all(tmp_path / "s", "x[1]"), values[:, 1])
    assert_array_equal(read_all(tmp_path / "s/x"), values)


def test_the_default_fill_value_of_other_writers_is_no_mask(tmp_path):
    values = np.eye(4, dtype="f4")
    write_array(
        tmp_path, values, (4, 4), zarr_format=2, attributes={"_ARRAY_DIMENSIONS": ["a", "b"]}
    )
    assert_array_equal(read_all(tmp_path), values)


def test_feeds_and_conversions_give_the_decoded_values(tmp_path):
    store = write_xarray(tmp_path / "s", VALUES, PACKED, consolidated=False)
    with actfeed.Feed(store, batch_size=10, shuffle=False) as feed:
        assert_allclose(next(iter(feed)), VALUES)
    assert run_cli("convert", store, tmp_path / "copy", "--dtype", "float16").code == 0
    assert_array_equal(read_all(tmp_path / "copy", "x"), VALUES.astype("f2"), strict=True)
    (store / "x/c/1/0").unlink()
    with pytest.raises(CorruptDataError, match="is missing"):
        read_all(store, "x")


def test_a_state_saved_over_undecoded_values_holds_only_for_other_arrays(tmp_path):
    group = zarr.create_group(tmp_path)
    group.create_array("wide", data=VALUES)
    packed = group.create_array("packed", data=numbered((10, 2), "i2"))
    with actfeed.Feed(tmp_path, arrays="packed", batch_size=2) as feed:
        state = feed.state_dict()
    before = open_store(tmp_path).identity(10)
    packed.attrs["scale_factor"] = 0.5
    with (
        actfeed.Feed(tmp_path, arrays="packed", batch_size=2) as feed,
        pytest.raises(MismatchError),
    ):
        feed.load_state_dict(state)
    assert open_store(tmp_path).is_pinned_by(before, 10, ["wide"])
    assert not open_store(tmp_path).is_pinned_by(before, 10, ["wide", "packed"])


def test_what_a_conversion_does_not_apply_or_keep_is_noted(tmp_path):
    attributes = {"_FillValue": -1, "units": "ids"}
    write_array(tmp_path / "s", np.array([3, -1, 4]), (3,), attributes=attributes)
    said = run_cli("convert", tmp_path / "s", tmp_path / "copy").err
    assert "marks missing values with -1" in said
    assert "are left out: 'units'" in said
    assert read_all(tmp_path / "copy").tolist() == [3, -1, 4]
    assert "marks missing values with -1" in run_cli("info", tmp_path / "s").out


def test_filling_the_chunks_of_our_own_store_is_said_to_have_no_effect(tmp_path):
    store = write_store(tmp_path / "s")
    for command in (("verify", store), ("convert", store, tmp_path / "copy")):
        assert "--missing-chunks has no effect" in run_cli(*command, "--missing-chunks", "fill").err


BYTES = {"name": "bytes", "configuration": {"endian": "little"}}
SHARDS = {"chunk_shape": [5, 4], "codecs": [BYTES], "index_codecs": [BYTES, {"name": "novel"}]}


@pytest.mark.parametrize(
    "changes",
    [
        {"novel": {"must_understand": True}},
        {"novel": {"name": "x"}},
        {"storage_transformers": [{"name": "novel"}]},
        {"chunk_grid": {"name": "novel"}},
        {"chunk_grid": "novel"},
        {"chunk_key_encoding": {"name": "novel"}},
        {"data_type": {"name": "novel", "configuration": {}}},
        {"codecs": [BYTES, {"name": "novel"}]},
        {"codecs": [{"name": "sharding_indexed", "configuration": SHARDS}]},
        {"attributes": {"scale_factor": ["novel", 2]}},
    ],
)
def test_an_unknown_extension_is_unsupported_and_not_damage(tmp_path, changes):
    write_array(tmp_path, VALUES, (5, 4))
    edit_json(tmp_path / "zarr.json", **changes)
    with pytest.raises(InvalidArgumentError, match=r"novel.*write"):
        read_all(tmp_path)


@pytest.mark.parametrize("group", ["", "inner"])
def test_an_extension_is_passed_over_only_if_it_allows_that(tmp_path, group):
    zarr.create_group(tmp_path).create_group("inner").create_array("x", data=VALUES)
    for node in (group, "inner/x"):
        edit_json(tmp_path / node / "zarr.json", novel={"must_understand": False})
    assert_array_equal(read_all(tmp_path, "inner/x"), VALUES)
    edit_json(tmp_path / group / "zarr.json", novel={"must_understand": True})
    with pytest.raises(InvalidArgumentError, match="needs the Zarr extension 'novel'"):
        read_all(tmp_path, "inner/x")


@pytest.mark.parametrize(
    ("zarr_format", "raw"),
    [(2, "|V2"), (3, "r16"), (3, {"name": "raw_bytes", "configuration": {"length_bytes": 2}})],
)
def test_the_remedy_for_raw_bytes_works(tmp_path, zarr_format, raw):
    values = VALUES.astype(ml_dtypes.bfloat16)
    write_array(tmp_path, values.view("V2"), (5, 4), zarr_format=zarr_format)
    path, key = (
        (tmp_path / ".zarray", "dtype")
        if zarr_format == 2
        else (tmp_path / "zarr.json", "data_type")
    )
    edit_json(path, **{key: raw})
    with pytest.raises(InvalidArgumentError, match=f"raw bytes.*{json.dumps(key)}.*bfloat16"):
        read_all(tmp_path)
    edit_json(path, **{key: "bfloat16"}, fill_value=0)
    assert read_all(tmp_path).tobytes() == values.tobytes()


def test_a_column_is_not_folded_in_because_its_size_happens_to_fit(tmp_path):
    group = zarr.create_group(tmp_path)
    group.create_array("acts", data=numbered((2, 3, 4)))
    group.create_array("tokens", data=np.arange(6).reshape(3, 2))
    store = open_store(tmp_path)
    assert "tokens" not in store.for_arrays(["acts[*]"]).arrays
    with pytest.raises(InvalidArgumentError, match=r"'tokens' has shape \[3, 2\]"):
        store.for_arrays(["acts[*]", "tokens"])
    assert store.for_arrays(["acts[*]", "tokens[*]"]).rows == 6
