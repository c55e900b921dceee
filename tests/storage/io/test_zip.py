import os
import shutil
import zipfile

import pytest
from numpy.testing import assert_array_equal

from actfeed_proto.errors import (
    CorruptDataError,
    InvalidArgumentError,
    LimitError,
    NotFoundError,
    StorageError,
)
from actfeed_storage.io import zip_files
from actfeed_storage.io.locations import writable
from actfeed_storage.read.opening import open_store
from actfeed_storage.tools.verify import verify
from tests.storage.zarrs import numbered, open_reader, read_all, write_array, zip_of
from tests.support import rows_for, run_cli, write_store
from tests.web import WebServer

ROWS = rows_for(range(1000))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_store(tmp_path_factory.mktemp("zipped") / "s.zarr", shard_rows=256)


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_LZMA])
@pytest.mark.parametrize("prefix", ["", "./", "runs/é/s.zarr/", "s.zarr\\"])
def test_a_zip_is_read_however_it_was_made(folder, tmp_path, method, prefix):
    path = zip_of(folder, tmp_path / "s.ZIP", prefix, method)
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("__MACOSX/._s.zarr", b"")
        archive.comment = b"A comment"
    assert open_store(path).identity(1000) == open_store(folder).identity(1000)
    for direct_io in (False, True):
        assert_array_equal(read_all(path, "x", direct_io=direct_io), ROWS)
    assert list(verify(open_store(path))) == []


def test_a_readme_may_lie_beside_the_store(folder, tmp_path):
    path = zip_of(folder, tmp_path / "s.zip", "s.zarr/")
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("README.md", "Layer 6")
    assert_array_equal(read_all(path, "x"), ROWS)


def test_a_zip_of_several_stores_is_refused(folder, tmp_path):
    path = zip_of(folder, zip_of(folder, tmp_path / "s.zip", "a.zarr/"), "b.zarr/")
    with pytest.raises(NotFoundError, match=r"a\.zarr.*b\.zarr"):
        open_store(path)


def test_zip64_records_are_read(folder, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(zipfile, "ZIP64_LIMIT", 100)
        path = zip_of(folder, tmp_path / "s.zip")
    assert b"PK\6\6" in path.read_bytes()
    assert_array_equal(read_all(path, "x"), ROWS)


@pytest.mark.parametrize("layout", [{"zarr_format": 2}, {"shards": (8, 4)}])
def test_another_programs_group_is_listed(tmp_path, layout):
    values = numbered((10, 4))
    write_array(tmp_path / "s", values, (4, 4), "layers/0", **layout)
    assert_array_equal(read_all(zip_of(tmp_path / "s", tmp_path / "s.zip"), "layers/0"), values)


def test_a_zip_on_the_web_is_read_in_place(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    zip_of(write_store(tmp_path / "s", 4000, 256, shard_rows=1024), tmp_path / "my acts.zip")
    with WebServer(tmp_path) as web:
        url, row = f"{web.url}/my%20acts.zip", rows_for([2000], 256)
        assert_array_equal(open_reader(url, "x").read_rows(2000, 2001), row)
        web.requests.clear()
        assert_array_equal(open_reader(url, "x").read_rows(2000, 2001), row)
    asked = [request.headers["Range"].removeprefix("bytes=").split("-") for request in web.requests]
    assert sum(int(last) - int(first) for first, last in asked) < 32 << 10


def test_a_store_is_not_written_to_a_bucket_under_a_zips_name():
    with pytest.raises(InvalidArgumentError, match=r"does not end in \.zip"):
        writable("s3://stores/acts.ZIP/")
    assert writable("s3://stores.zip/acts") == "s3://stores.zip/acts"


def test_a_folder_may_have_a_zips_name(folder, tmp_path):
    assert open_store(shutil.copytree(folder, tmp_path / "s.zip")).rows == 1000


def test_a_replaced_zip_gives_no_row_of_the_new_one(folder, tmp_path):
    path = zip_of(folder, tmp_path / "s.zip")
    reader = open_reader(path, "x")
    longer = zip_of(write_store(tmp_path / "new", 1200, 32), tmp_path / "new.zip")
    path.write_bytes(longer.read_bytes())
    with pytest.raises(StorageError, match=r"s\.zip"):
        reader.read_rows(0, 1000)
    assert_array_equal(read_all(path, "x"), rows_for(range(1200), 32))


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_damage_is_named(folder, tmp_path, method):
    path = zip_of(folder, tmp_path / "s.zip", "", method)
    with zipfile.ZipFile(path) as archive:
        at = archive.getinfo("x/c/1/0").header_offset + 200
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)
    with pytest.raises(CorruptDataError, match=r"s\.zip"):
        read_all(path, "x")
    assert run_cli("verify", path).code
    for size in (len(data) // 2, 0):
        os.truncate(path, size)
        with pytest.raises(CorruptDataError, match="damaged, or not a zip"):
            open_store(path)
    with pytest.raises(NotFoundError, match=r"no store at .*absent\.zip"):
        open_store(tmp_path / "absent.zip")


def test_a_large_compressed_zip_is_refused_before_it_is_unpacked(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(zip_files, "MOST_UNPACKED_BYTES", 10_000)
    assert open_store(zip_of(folder, tmp_path / "stored.zip")).rows == 1000
    with pytest.raises(LimitError, match="zip -0"):
        open_store(zip_of(folder, tmp_path / "s.zip", "", zipfile.ZIP_DEFLATED))
