"""Damaged and hostile stores get a typed error, and take no memory to speak of."""

import contextlib
import copy
import json
import os
import pickle
import tracemalloc

import google_crc32c
import numcodecs
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from zarr.codecs import BloscCodec, TransposeCodec

from actfeed_proto.errors import CorruptDataError, Error, InvalidArgumentError, LimitError
from actfeed_storage.read.opening import open_store
from tests.storage.zarrs import edit_json, numbered, read_all, write_array
from tests.support import rows_for, write_store

COMPRESSORS = ["zstd", "blosc", "lz4", "gzip", "zlib", "bz2", "lzma"]
VALUES = numbered((16, 8))


@contextlib.contextmanager
def allocating_under(limit):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < limit
    finally:
        tracemalloc.stop()


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def v3_codecs(*extra):
    return [{"name": "bytes", "configuration": {"endian": "little"}}, *extra]


def sharded(codecs):
    settings = {"chunk_shape": [16, 8], "codecs": codecs, "index_codecs": v3_codecs()}
    return [{"name": "sharding_indexed", "configuration": settings}]


@pytest.mark.parametrize(
    ("zarr_format", "changes"),
    [
        (2, {"compressor": {"id": "pickle"}}),
        (2, {"filters": [{"id": "pickle"}]}),
        (2, {"filters": [{"id": "pickle"}], "dtype": "|O"}),
        (2, {"filters": [{"id": "vlen-array", "dtype": "<f4"}]}),
        (2, {"filters": [{"id": "astype", "encode_dtype": "O", "decode_dtype": "<f4"}]}),
        (2, {"compressor": {"id": "some_plugin"}}),
        (3, {"codecs": v3_codecs({"name": "numcodecs.pickle"})}),
        (3, {"codecs": v3_codecs({"name": "numcodecs.crc32", "configuration": {"id": "pickle"}})}),
        (3, {"codecs": sharded(sharded(v3_codecs({"name": "numcodecs.pickle"})))}),
        (3, {"codecs": [{"name": "vlen-bytes"}]}),
    ],
)
def test_codecs_that_could_run_code_are_refused(tmp_path, zarr_format, changes):
    for name in ("x", "good"):
        write_array(tmp_path, VALUES, (16, 8), name, zarr_format=zarr_format, compressors=None)
    metadata, chunk = (".zarray", "0.0") if zarr_format == 2 else ("zarr.json", "c/0/0")
    edit_json(tmp_path / "x" / metadata, **changes)
    (tmp_path / "x" / chunk).write_bytes(pickle.dumps(MakesAFolder(tmp_path / "ran")))
    with pytest.raises(InvalidArgumentError, match=r"array 'x' (uses the codec|has)"):
        read_all(tmp_path, "x")
    assert_array_equal(read_all(tmp_path, "good"), VALUES)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", COMPRESSORS)
@pytest.mark.parametrize("size", [1000, 16 << 20])
def test_a_chunk_that_decodes_to_another_size_is_refused_undecoded(tmp_path, name, size):
    codec = numcodecs.get_codec({"id": name, **({"preset": 0} if name == "lzma" else {})})
    write_array(tmp_path, numbered((64, 512)), (64, 512), zarr_format=2, compressors=codec)
    (tmp_path / "0.0").write_bytes(codec.encode(bytes(size)))
    fault = "holds 1,000 bytes" if size == 1000 else "decodes to more bytes"
    with allocating_under(4 << 20), pytest.raises(CorruptDataError, match=f"0 to 63 {fault}"):
        read_all(tmp_path)


@pytest.mark.parametrize("filters", [None, [numcodecs.Delta("f4")]])
def test_zstd_frames_that_declare_no_size_are_bounded_too(tmp_path, filters):
    def frame(sizes):
        """Blocks that each repeat a zero byte."""
        heads = [size << 3 | 2 | (at == len(sizes)) for at, size in enumerate(sizes, 1)]
        return b"\x28\xb5\x2f\xfd\x00\x58" + b"".join(h.to_bytes(4, "little") for h in heads)

    options = {"zarr_format": 2, "compressors": numcodecs.Zstd(), "filters": filters}
    write_array(tmp_path, numbered((64, 512)), (64, 512), **options)
    (tmp_path / "0.0").write_bytes(frame([1 << 16] * 2))
    assert not read_all(tmp_path).any()
    for sizes in ([1 << 16], [1 << 17] * 8192):
        (tmp_path / "0.0").write_bytes(frame(sizes))
        with allocating_under(4 << 20), pytest.raises(CorruptDataError):
            read_all(tmp_path)


def test_sizes_past_a_limit_are_refused_by_name(tmp_path):
    write_array(tmp_path, VALUES, (16, 8), zarr_format=2)
    edit_json(tmp_path / ".zarray", chunks=[10**9, 8])
    with pytest.raises(LimitError, match=r"1.0 GiB on decoded chunk size"):
        read_all(tmp_path)
    edit_json(tmp_path / ".zarray", shape=[1, 10**7], chunks=[1, 1])
    with pytest.raises(LimitError, match=r"10,000,000 chunks, over the limit of 65,536"):
        read_all(tmp_path)
    os.truncate(tmp_path / ".zarray", 1 << 30)
    with pytest.raises(LimitError, match=r"limit of 64.0 MiB"):
        open_store(tmp_path)


@pytest.mark.parametrize("compressors", [None, "auto"])
@pytest.mark.parametrize("size", [0, 100, 1 << 30])
def test_a_chunk_file_of_the_wrong_length_is_never_fill(tmp_path, compressors, size):
    write_array(tmp_path, VALUES, (16, 8), compressors=compressors)
    os.truncate(tmp_path / "c/0/0", size)
    with allocating_under(4 << 20), pytest.raises(CorruptDataError, match=r"c/0/0: .*0 to 15"):
        read_all(tmp_path, missing_chunks="fill")


@st.composite
def damaged(draw, data):
    data = bytearray(data)
    for _ in range(draw(st.integers(1, 3))):
        # Headers, tags and indexes are near the ends.
        at = draw(st.integers(0, len(data) - 1) | st.integers(-120, 20))
        data[at % len(data)] ^= draw(st.integers(1, 255))
    return bytes(data[: draw(st.just(len(data)) | st.integers(0, len(data)))])


@pytest.mark.parametrize("name", [*COMPRESSORS, "fletcher32"])
def test_a_damaged_chunk_never_crashes_its_decoder(tmp_path, name):
    codec = numcodecs.get_codec({"id": name})
    write_array(tmp_path, VALUES, (16, 8), zarr_format=2, compressors=codec)

    @settings(max_examples=30)
    @given(damaged((tmp_path / "0.0").read_bytes()))
    def check(data):
        (tmp_path / "0.0").write_bytes(data)
        with contextlib.suppress(CorruptDataError):  # Without a checksum, damage can go unseen.
            assert read_all(tmp_path).shape == VALUES.shape

    check()


@pytest.mark.parametrize("compression", [None, "zstd", "blosc"])
def test_damage_to_actfeeds_shards_never_yields_a_wrong_row(tmp_path, compression):
    path = write_store(tmp_path / "s", 40, 256, compression=compression, shard_rows=64)

    @settings(max_examples=60)
    @given(damaged((path / "x/c/0/0").read_bytes()))
    def check(data):
        (path / "x/c/0/0").write_bytes(data)
        with contextlib.suppress(CorruptDataError):
            assert_array_equal(read_all(path, "x"), rows_for(range(40), 256))

    check()


@pytest.mark.parametrize("compressors", [None, "auto"])
def test_a_shard_index_with_any_entries_is_followed_or_refused(tmp_path, compressors):
    write_array(tmp_path, VALUES, (4, 8), shards=(16, 8), compressors=compressors)
    shard = (tmp_path / "c/0/0").read_bytes()
    numbers = st.integers(0, 600) | st.sampled_from([2**31, 2**40, 2**63, 2**64 - 2, 2**64 - 1])

    @settings(max_examples=60)
    @given(st.dictionaries(st.integers(0, 7), numbers, min_size=1))
    def check(changes):
        index = np.frombuffer(shard[-68:-4], "<u8").copy()
        for at, number in changes.items():
            index[at] = number
        checksum = google_crc32c.value(index.tobytes()).to_bytes(4, "little")
        (tmp_path / "new").write_bytes(shard[:-68] + index.tobytes() + checksum)
        (tmp_path / "new").replace(tmp_path / "c/0/0")
        with allocating_under(4 << 20), contextlib.suppress(CorruptDataError):
            found = read_all(tmp_path).reshape(4, -1)
            whole = [chunk for chunk in range(4) if not {2 * chunk, 2 * chunk + 1} & {*changes}]
            assert_array_equal(found[whole], VALUES.reshape(4, -1)[whole])

    check()


def places(document, path=()):
    """The path to every value in a JSON document."""
    yield path
    if isinstance(document, dict | list):
        for key in document if isinstance(document, dict) else range(len(document)):
            yield from places(document[key], (*path, key))


ODD_VALUES = [None, True, -1, 0, 1, 3, 2**31, 2**70, 1.5, "", "F", "../x", "|O", [], [0], [[]], {}]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "options",
    [
        {"zarr_format": 2, "filters": [numcodecs.Delta("f4")], "compressors": numcodecs.LZMA()},
        {"shards": (8, 8), "filters": [TransposeCodec(order=(1, 0))], "compressors": BloscCodec()},
        {"filters": [{"name": "numcodecs.delta", "configuration": {"dtype": "f4"}}]},
        "actfeed",
    ],
    ids=["v2", "sharded", "filtered", "actfeed"],
)
def test_malformed_metadata_gets_a_typed_error(tmp_path, options):
    if options == "actfeed":
        write_store(tmp_path / "s", 40, compression="zstd")
    else:
        write_array(tmp_path / "s", VALUES, (4, 4), **options)
    file = next(filter(os.path.exists, [tmp_path / "s/zarr.json", tmp_path / "s/.zarray"]))
    original = {"root": json.loads(file.read_text())}

    @settings(max_examples=150)
    @given(st.sampled_from(list(places(original))[1:]), st.sampled_from([*ODD_VALUES, ...]))
    def check(path, value):
        document = parent = copy.deepcopy(original)
        for key in path[:-1]:
            parent = parent[key]
        parent[path[-1]] = value
        if value is ...:
            del parent[path[-1]]
        file.write_text(json.dumps(document.get("root")))
        with allocating_under(32 << 20), contextlib.suppress(Error):
            store = open_store(tmp_path / "s")
            assert store.identity(store.rows)
            for name in store.arrays:
                store.cache_key(name), store.layout_advice(name)
                store.reader(name).read_rows(0, min(1, store.rows))

    check()
