import json
import os
import resource
import shlex
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ml_dtypes
import numcodecs
import numpy as np
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from zarr.codecs import BloscCodec, BytesCodec, GzipCodec, ShardingCodec, TransposeCodec, ZstdCodec

import actfeed
from actfeed_proto.errors import CorruptDataError, InvalidArgumentError, NotFoundError
from actfeed_storage.read.opening import open_store
from tests.storage.zarrs import edit_json, numbered, open_reader, read_all, read_chunks, write_array
from tests.support import rows_for, write_store

pytestmark = pytest.mark.filterwarnings("ignore::zarr.errors.ZarrUserWarning")


def v2(compressor=None, *filters, **options):
    return {"zarr_format": 2, "compressors": compressor, "filters": filters or None, **options}


def v3(name, **settings):
    return {"name": f"numcodecs.{name}", "configuration": settings}


LAYOUTS = {
    **{
        f"v2 {name}": v2(numcodecs.get_codec({"id": name}))
        for name in ("zstd", "blosc", "lz4", "gzip", "zlib", "bz2", "lzma")
    },
    **{
        f"v2 {name}": v2(numcodecs.Zstd(), numcodecs.get_codec({"id": name}))
        for name in ("crc32", "crc32c", "adler32", "fletcher32", "jenkins_lookup3", "shuffle")
    },
    "v2 raw": v2(),
    "v2 base64": v2(numcodecs.Base64()),
    "v2 F order": v2(numcodecs.Blosc(), order="F"),
    "v2 nested keys": v2(chunk_key_encoding={"name": "v2", "separator": "/"}),
    "v2 delta": v2(numcodecs.Zlib(), numcodecs.Delta("f4")),
    "v2 widened": v2(numcodecs.LZ4(), numcodecs.AsType("f8", "f4")),
    "v2 scaled": v2(numcodecs.Blosc(), numcodecs.FixedScaleOffset(3, 10, "f4", "i2")),
    "v2 rounded": v2(numcodecs.Zstd(), numcodecs.BitRound(5), numcodecs.Quantize(1, "f4")),
    "raw": {"compressors": None},
    "zstd": {"compressors": ZstdCodec(checksum=True)},
    "two compressors": {"compressors": [BloscCodec(), GzipCodec(), {"name": "crc32c"}]},
    "big-endian": {"compressors": None, "serializer": BytesCodec(endian="big")},
    "transposed": {"filters": [TransposeCodec(order=(2, 0, 1)), TransposeCodec(order=(0, 2, 1))]},
    "numcodecs": {"compressors": [v3("shuffle"), v3("lz4"), v3("crc32")]},
    "numcodecs filter": {"filters": [v3("fixedscaleoffset", offset=3, scale=10, astype="i2")]},
    "sharded raw": {"shards": (12, 6, 10), "compressors": None},
    "sharded filter": {"shards": (8, 6, 10), "filters": [v3("delta", dtype="f4")]},
    "index first": {"shards": {"shape": (8, 6, 10), "index_location": "start"}},
    "shards in shards": {"shards": (8, 6, 10), "serializer": ShardingCodec(chunk_shape=(2, 1, 1))},
    "compressed shards": {"serializer": ShardingCodec(chunk_shape=(2, 1, 1))},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_values_equal_what_zarr_python_reads(tmp_path, layout):
    for shape, chunks in (((9, 3, 5), (4, 3, 5)), ((5, 3, 3), (4, 2, 2))):
        array = write_array(tmp_path, numbered(shape), chunks, **LAYOUTS[layout])
        assert_array_equal(read_all(tmp_path), array[...], strict=True)


@pytest.mark.parametrize("dtype", ["?", "i1", ">u2", ">i8", "f2", ">f4", "f8"])
def test_every_type_arrives_in_native_byte_order(tmp_path, dtype):
    values = (numbered((7, 3), "i8") % 3).astype(dtype)
    write_array(tmp_path, values, (2, 3), **v2(config={"write_empty_chunks": True}))
    found = read_all(tmp_path)
    assert_array_equal(found, values)
    assert found.dtype == values.dtype.newbyteorder("=")


@pytest.mark.parametrize("options", [v2(None, numcodecs.PackBits()), {"filters": [v3("packbits")]}])
def test_packed_booleans_are_unpacked(tmp_path, options):
    values = numbered((21,), "i4") % 3 == 0
    write_array(tmp_path, values, (10,), **options)
    assert_array_equal(read_all(tmp_path), values, strict=True)


@settings(max_examples=60)
@given(st.data())
def test_any_view_of_any_chunk_grid_has_numpys_rows(tmp_path_factory, data):
    shape = tuple(data.draw(st.lists(st.integers(1, 4), min_size=1, max_size=4)))
    chunks = tuple(data.draw(st.sampled_from([size, size, 1, 2, 3])) for size in shape)
    picks = [
        data.draw(st.sampled_from(["*", "*", 0, -1, size // 2]))
        for size in shape[1 : data.draw(st.integers(1, len(shape)))]
    ]
    options = data.draw(st.sampled_from([{"compressors": None}, {}]))
    if data.draw(st.booleans()):
        options = {**options, "shards": tuple(2 * size for size in chunks)}
    path, values = tmp_path_factory.mktemp("grid"), numbered(shape)
    write_array(path, values, chunks, **options)
    expected = values[(slice(None), *(slice(None) if pick == "*" else pick for pick in picks))]
    found = read_all(path, "activations" + "".join(f"[{pick}]" for pick in picks))
    assert_array_equal(found, expected.reshape(-1, *shape[1 + len(picks) :]), strict=True)


@pytest.mark.parametrize("driver", ["zarr", "zarr3"])
@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, ml_dtypes.float8_e5m2])
def test_tensorstores_own_floats_are_read_with_their_fill_value(tmp_path, driver, dtype):
    tensorstore = pytest.importorskip("tensorstore")
    metadata = {"compressor": {"id": "zstd"}} if driver == "zarr" else {"codecs": ["zstd"]}
    array = tensorstore.open(
        {"driver": driver, "kvstore": f"file://{tmp_path}", "metadata": metadata},
        create=True,
        dtype=getattr(tensorstore, dtype.__name__),
        shape=(12, 6),
        fill_value=np.array(1.5, dtype),
        chunk_layout=tensorstore.ChunkLayout(chunk_shape=(4, 3)),
    ).result()
    array[:8] = numbered((8, 6), dtype)
    found = read_all(tmp_path, missing_chunks="fill")
    assert found.dtype == dtype
    assert_array_equal(found.astype("f4"), array.read().result().astype("f4"))
    assert found[-1, -1] == 1.5


def test_arrays_from_other_programs_are_read():
    if not (folder := os.environ.get("ACTFEED_TEST_ZARR_SAMPLES")):
        pytest.skip("needs the zarrs test data in ACTFEED_TEST_ZARR_SAMPLES")
    paths = sorted(Path(folder).glob("v*/*.zarr"))
    assert paths
    for path in paths:
        assert_array_equal(read_all(path), np.arange(100, dtype="f4").reshape(10, 10), str(path))
    sharded = read_all(f"{folder}/sharded_array_write_read.zarr/group", "array")
    assert_array_equal(sharded, np.arange(64).reshape(8, 8))
    holed = f"{folder}/array_write_read.zarr"
    expected = zarr.open_array(f"{holed}/group/array", mode="r")[...]
    assert_array_equal(read_all(holed, "group/array", missing_chunks="fill"), expected)


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("consolidated", [False, True])
def test_a_group_serves_nested_arrays_beside_odd_ones(tmp_path, zarr_format, consolidated):
    root = zarr.create_group(str(tmp_path), zarr_format=zarr_format, attributes={"model": "m"})
    root.create_array("layers/3/resid", data=numbered((10, 4)), chunks=(4, 4))
    root.create_array("token", data=numbered((10,), "i4"))
    root.create_array("mean", data=numbered((4,)))
    root.create_array("text", shape=(10,), dtype=str)
    root.create_array("scale", shape=(), dtype="f4")
    if consolidated:
        zarr.consolidate_metadata(str(tmp_path))
        (tmp_path / "token" / (".zarray" if zarr_format == 2 else "zarr.json")).unlink()
    store = open_store(tmp_path)
    assert (store.rows, set(store.arrays)) == (10, {"layers/3/resid", "token"})
    assert set(store.left_out) == {"mean", "text", "scale"}
    assert (store.default_array(), store.provenance) == ("layers/3/resid", {"model": "m"})
    assert_array_equal(read_all(tmp_path, "layers/3/resid"), numbered((10, 4)))
    assert_array_equal(read_all(tmp_path, "mean"), numbered((4,)))
    with pytest.raises(InvalidArgumentError, match=r"'text' has the type"):
        store.for_arrays(["text"])
    with pytest.raises(InvalidArgumentError, match=r"'mean' has 4 rows and 'token' has 10"):
        store.for_arrays(["token", "mean"])


def test_a_folder_without_metadata_is_no_store(tmp_path):
    write_array(tmp_path / "inner", numbered((2, 2)), (2, 2))
    with pytest.raises(NotFoundError, match=r"no store at .*'inner'"):
        open_store(tmp_path)


def test_token_rows_bring_their_columns_and_sequences(tmp_path):
    acts, tokens = numbered((6, 8, 4)), numbered((6, 8), "i4")
    write_array(tmp_path, acts, (2, 8, 4), "acts")
    write_array(tmp_path, tokens, (6, 4), "tokens")
    root = open_store(tmp_path)
    stores = [
        root.for_arrays(names) for names in (["acts[*]"], ["tokens", "acts[*]"], ["tokens[*]"])
    ]
    for store in stores:
        assert store.arrays["tokens"].row_shape == ()
        assert_array_equal(store.reader("tokens").read_rows(0, 48), tokens.reshape(-1))
        assert_array_equal(store.item_ends(store.items), np.arange(8, 49, 8))
    assert len({(s.rows, s.identity(48), s.block_rows, s.window_rows) for s in stores}) == 1
    assert stores[0].block_rows % 16 == 0
    with pytest.raises(InvalidArgumentError, match=r"'acts\[8\]' does not fit .*\[6, 8, 4\]"):
        root.for_arrays(["acts[8]"])


def test_views_work_on_actfeeds_own_stores(tmp_path):
    acts, tokens = numbered((50, 3, 4)), numbered((50, 3), "i4")
    with actfeed.Writer(tmp_path / "s", chunk_rows=8) as writer:
        writer.append({"acts": acts, "tokens": tokens})
    assert_array_equal(read_all(tmp_path / "s", "acts[-1]"), acts[:, 2])
    assert_array_equal(read_all(tmp_path / "s", "acts[*]"), acts.reshape(150, 4))
    root = open_store(tmp_path / "s")
    layers = root.for_arrays(["acts[0]", "acts[1]"])
    assert layers.identity(50) == root.identity(50)
    assert layers.cache_key("acts[0]") != layers.cache_key("acts[1]")
    flat = root.for_arrays(["acts[*]"])
    assert_array_equal(flat.reader("tokens").read_rows(0, 150), tokens.reshape(-1))


@pytest.mark.parametrize("options", [{"compressors": None}, {}, {"shards": (8, 4)}])
def test_an_absent_chunk_is_an_error_only_in_activations(tmp_path, options):
    acts, column = numbered((10, 4)), numbered((10,))
    acts[4:8] = column[4:8] = -7  # zarr-python writes no chunk that is all fill value.
    write_array(tmp_path, acts, (4, 4), "acts", fill_value=-7, **options)
    write_array(tmp_path, column, (4,), "norm", fill_value=-7, compressors=None)
    message = r"acts/c/\d/0: .*rows 4 to 7 .*--missing-chunks fill.*ACTFEED_MISSING_CHUNKS=fill"
    with pytest.raises(CorruptDataError, match=message):
        read_all(tmp_path, "acts")
    assert_array_equal(read_all(tmp_path, "acts", missing_chunks="fill"), acts)
    assert_array_equal(read_all(tmp_path, "norm"), column)


@pytest.mark.parametrize("shards", [None, (2000, 256)])
def test_large_uncompressed_chunks_are_read_by_range(tmp_path, shards):
    values = numbered((2500, 256))
    write_array(tmp_path, values, (1000, 256), compressors=None, shards=shards)
    reader = open_reader(tmp_path, direct_io=True)
    rows, count = read_chunks(reader, [7])
    assert_array_equal(rows, values[896:1024])
    assert rows.nbytes <= count < rows.nbytes + 100
    assert_array_equal(reader.read_rows(0, 2500), values)


def test_ten_billion_rows_open_from_metadata_alone(tmp_path):
    shape = (10**10, 768)
    zarr.create_array(str(tmp_path), shape=shape, dtype="f2", chunks=(96, 768), shards=(9600, 768))
    store = open_store(tmp_path).for_arrays(["activations"])
    assert (store.rows, store.block_rows) == (10**10, 96)
    assert store.identity(store.rows) != store.identity(5)
    assert store.layout_advice("activations") is None


def test_identity_follows_the_values_and_the_cache_key_the_files(tmp_path):
    values = numbered((20, 4))
    for name in ("a", "b"):
        write_array(tmp_path / name, values, (8, 4), "x")
    first, copy = open_store(tmp_path / "a"), open_store(tmp_path / "b")
    identity, key = first.identity(20), first.cache_key("x")
    assert identity == copy.identity(20)
    assert open_store(tmp_path / "a").cache_key("x") == key != copy.cache_key("x")
    zarr.open_array(str(tmp_path / "b/x")).append(values)
    write_array(tmp_path / "b", numbered((40,)), (8,), "later")
    assert open_store(tmp_path / "b").identity(20) == identity
    write_array(tmp_path / "a", values + 1, (8, 4), "x")
    rewritten = open_store(tmp_path / "a")
    assert rewritten.identity(20) != identity
    assert rewritten.cache_key("x") != key
    assert_array_equal(rewritten.reader("x").read_rows(0, 20), values + 1)


@pytest.mark.parametrize(
    ("shape", "chunks", "name", "problem"),
    [
        ((10**6, 768), (10**5, 48), "x", "100,000 rows"),
        ((10**6, 768), (1, 768), "x", "only 1.5 KiB"),
        ((10**6, 12, 768), (16, 12, 768), "x[3]", "12 bytes are read"),
        ((10**9,), (10**6,), "x", "again for every block"),
        ((10**6, 768), (8192, 768), "x", "mixes poorly"),
    ],
)
def test_a_slow_layout_is_pointed_out_with_its_remedy(tmp_path, shape, chunks, name, problem):
    path = tmp_path / "it's $(slow).zarr"
    zarr.create_array(str(path), name="x", shape=shape, chunks=chunks, dtype="f2")
    zarr.create_array(str(path), name="y", shape=(shape[0], 8), chunks=(8192, 8), dtype="f2")
    advice = open_store(path).for_arrays([name]).layout_advice(name)
    assert problem in advice
    command = shlex.split(advice.partition("rewrite it with: ")[2])
    assert command[4:] == ["--array=x[3]"] * (name == "x[3]")
    assert command[:4] == [
        "actfeed",
        "convert",
        str(path),
        f"{tmp_path}/it's $(slow)-rechunked.zarr",
    ]


def test_many_chunk_files_are_read_under_a_low_descriptor_limit(tmp_path):
    values = numbered((1500, 4))
    write_array(tmp_path, values[:1], (1, 4), **v2())
    edit_json(tmp_path / ".zarray", shape=values.shape)
    for index, row in enumerate(values):
        (tmp_path / f"{index}.0").write_bytes(row.tobytes())
    reader = open_reader(tmp_path)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 300, limits[1]))
    try:
        with ThreadPoolExecutor(8) as pool:
            parts = list(pool.map(lambda at: reader.read_rows(at, at + 100), range(0, 1500, 100)))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert_array_equal(np.concatenate(parts), values)


def test_a_shard_index_is_read_once_for_each_version_of_its_file(tmp_path):
    write_array(tmp_path, numbered((1, 2)), (1, 2), shards=(9000, 2), compressors=None)
    edit_json(tmp_path / "zarr.json", shape=[9000, 2])
    array = zarr.open_array(str(tmp_path))
    array[8999] = 5
    reader = open_reader(tmp_path)
    assert read_chunks(reader, [0])[1] == 9000 * 16 + 4 + 8
    rows, count = read_chunks(reader, [8999])
    assert (rows.tolist(), count) == ([[5, 5]], 8)
    array[4] = 6  # Moves the last chunk within the file.
    assert read_chunks(open_reader(tmp_path), [4, 8999])[0].tolist() == [[6, 6], [5, 5]]


@pytest.mark.parametrize("compression", [None, "zstd", "blosc"])
def test_actfeeds_shards_are_still_read_after_zarr_python_rewrites_them(tmp_path, compression):
    path = write_store(tmp_path / "s", 100, 256, compression=compression, shard_rows=64)
    before = open_reader(path, "x")
    assert_array_equal(before.read_rows(0, 100), rows_for(range(100), 256))
    write_store(path, 50, 256, mode="a", compression=compression, shard_rows=64)
    zarr.open_array(str(path / "x"))[:64] = rows_for(range(64), 256)
    assert_array_equal(before.read_rows(0, 100), rows_for(range(100), 256))
    assert_array_equal(read_all(path, "x"), rows_for(range(150), 256))
    zarr.open_array(str(path / "x"))[16:32] = 0
    with pytest.raises(CorruptDataError, match=r"x/c/0/0: the chunk of rows 16 to 31 is missing"):
        read_all(path, "x", missing_chunks="fill")


def test_a_compressed_shard_in_the_wrong_place_is_refused_until_it_is_restored(tmp_path):
    path = write_store(tmp_path / "s", 128, 256, compression="zstd", shard_rows=64)
    shard = path / "x/c/1/0"
    (path / "kept").write_bytes(shard.read_bytes())
    shard.write_bytes((path / "x/c/0/0").read_bytes())
    reader = open_reader(path, "x")
    with pytest.raises(CorruptDataError, match=r"rows 64 to 79 belongs to another"):
        reader.read_rows(64, 80)
    (path / "kept").replace(shard)
    assert_array_equal(reader.read_rows(64, 80), rows_for(range(64, 80), 256))


def test_one_array_of_actfeeds_store_opens_alone_with_its_real_type(tmp_path):
    values = numbered((10, 4), ml_dtypes.bfloat16)
    with actfeed.Writer(tmp_path / "s") as writer:
        writer.append({"x": values})
    found = read_all(tmp_path / "s/x")
    assert (found.dtype, found.tobytes()) == (values.dtype, values.tobytes())


def test_no_name_reaches_outside_the_store(tmp_path):
    write_array(tmp_path / "secret", numbered((4, 2)), (4, 2))
    write_array(tmp_path / "s", numbered((4, 2)), (4, 2), "x")
    document = json.loads((tmp_path / "secret/zarr.json").read_text())
    names = ["../secret", "x/../../secret", str(tmp_path / "secret")]
    listed = {"kind": "inline", "metadata": dict.fromkeys(["x", *names], document)}
    edit_json(tmp_path / "s/zarr.json", consolidated_metadata=listed)
    assert list(open_store(tmp_path / "s").arrays) == ["x"]
    for name in names:
        with pytest.raises(NotFoundError):
            read_all(tmp_path / "s", name)
