import os
import re
import shutil
import sys
import traceback

import pytest
import zarr
from numpy.testing import assert_array_equal

from actfeed_proto.errors import (
    AccessDeniedError,
    CorruptDataError,
    InvalidArgumentError,
    MissingExtraError,
    NotFoundError,
    StorageError,
    StorageUnavailableError,
)
from actfeed_storage.read.opening import open_store
from actfeed_storage.tools.verify import verify
from tests.server.certificates import Authority
from tests.storage.zarrs import numbered, open_reader, read_all, write_array
from tests.support import rows_for, write_store
from tests.web import WebServer

ROWS = rows_for(range(1000))
TOKEN = "hf_test_token"


@pytest.fixture(autouse=True)
def _direct(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture
def web(tmp_path):
    write_store(tmp_path / "s.zarr", shard_rows=256)
    with WebServer(tmp_path) as server:
        server.store = f"{server.url}/s.zarr"
        yield server


@pytest.fixture
def cache(tmp_path):
    return {"disk_cache": tmp_path / "cache", "disk_cache_bytes": 8 << 20}


@pytest.mark.parametrize("compression", [None, "zstd"])
@pytest.mark.parametrize("absent", [404, 403])
def test_a_store_is_read_with_no_listing(web, cache, compression, absent):
    path = write_store(web.folder / "100% é#.zarr", shard_rows=256, compression=compression)
    url, web.absent = f"{web.url}/100%25 é%23.zarr/", absent
    assert open_store(url).identity(1000) == open_store(path).identity(1000)
    for options in ({}, cache, cache):
        assert_array_equal(read_all(url, "x", **options), ROWS)
    assert list(verify(open_store(url))) == []
    assert not [request for request in web.requests if re.search(r"/$|\?", request.path)]


def test_the_disk_cache_spares_the_server_and_sees_a_new_store(web, cache):
    read_all(web.store, "x", **cache)
    web.requests.clear()
    assert_array_equal(read_all(web.store, "x", **cache), ROWS)
    assert {request.headers.get("Range") for request in web.requests} == {None, "bytes=0-0"}
    for web.has_tags in (True, False, False):
        shutil.rmtree(web.folder / "s.zarr")
        write_store(web.folder / "s.zarr", shard_rows=256)  # The same sizes, and other checksums.
        assert_array_equal(read_all(web.store, "x", **cache), ROWS)


def test_another_programs_group_needs_consolidated_metadata(web):
    values = numbered((10, 4))
    write_array(web.folder / "other", values, (2, 4), "layers/0", shards=(8, 4))
    with pytest.raises(InvalidArgumentError, match=r"no listing.*consolidate_metadata"):
        open_store(f"{web.url}/other")
    assert_array_equal(read_all(f"{web.url}/other/layers/0"), values)
    with pytest.warns(UserWarning, match="Consolidated"):
        zarr.consolidate_metadata(str(web.folder / "other"))
    assert_array_equal(read_all(f"{web.url}/other", "layers/0"), values)


def test_damage_is_named(web):
    os.truncate(web.folder / "s.zarr/x/c/1/0", 100)
    (web.folder / "s.zarr/x/c/2/0").unlink()
    for row, fault in ((500, "x/c/1/0: the chunk of rows 496 to 511"), (600, "x/c/2/0.*missing")):
        with pytest.raises(CorruptDataError, match=f"{web.store}/{fault}"):
            open_reader(web.store, "x").read_rows(row, row + 1)


def test_a_server_without_ranged_reads_is_refused(web):
    web.has_ranges = False
    with pytest.raises(StorageError, match=r"does not answer ranged reads.*nginx"):
        open_reader(web.store, "x").read_rows(500, 501)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (lambda handler: handler.answer(503), "503"),
        (lambda handler: handler.answer(429), "429"),
        (lambda handler: handler.send_file(handler.key, cut=True), "broke off"),
    ],
)
def test_faults_that_can_pass_are_retried_and_then_named(web, fault, cause):
    patient, hasty = open_reader(web.store, "x"), open_reader(web.store, "x", retry_seconds=0)
    faults = [fault] * 2
    web.meddle = lambda handler: faults and faults.pop()(handler)
    assert_array_equal(patient.read_rows(0, 1000), ROWS)
    assert not faults
    web.meddle = fault
    with pytest.raises(StorageUnavailableError, match=cause):
        hasty.read_rows(0, 1000)


def test_refusals_are_typed(web):
    with pytest.raises(NotFoundError, match=f"no store at {web.url}/nothing;"):
        open_store(f"{web.url}/nothing")
    web.meddle = lambda handler: handler.answer(403)
    with pytest.raises(AccessDeniedError, match="anyone may read it"):
        open_store(web.store)
    web.meddle = lambda handler: handler.answer(302, Location=handler.path)
    with pytest.raises(StorageError, match="redirects without end"):
        open_store(web.store)
    web.meddle = lambda handler: handler.answer(200, b"<html>Sign in</html>")
    with pytest.raises(CorruptDataError, match=f"{web.store}/zarr.json"):
        open_store(web.store)


def test_https_needs_a_trusted_certificate_and_is_never_left(web, tmp_path, monkeypatch):
    authority = Authority(tmp_path, "authority")
    with WebServer(tmp_path, tls=authority.issue("web")) as secure:
        with pytest.raises(StorageError, match=r"not trusted.*SSL_CERT_FILE"):
            open_store(f"{secure.url}/s.zarr")
        monkeypatch.setenv("SSL_CERT_FILE", str(authority.cert))
        assert_array_equal(read_all(f"{secure.url}/s.zarr", "x"), ROWS)
        secure.meddle = lambda handler: handler.answer(302, Location=web.url + handler.path)
        with pytest.raises(StorageError, match="not https://"):
            open_store(f"{secure.url}/s.zarr")
    assert not web.requests


def test_a_proxy_is_used(web, monkeypatch):
    with WebServer(web.folder) as proxy:
        monkeypatch.setenv("no_proxy", "")
        monkeypatch.setenv("http_proxy", proxy.url.replace("//", "//user:password@"))
        assert_array_equal(read_all(web.store, "x"), ROWS)
    assert proxy.requests[0].headers["proxy-authorization"] == "Basic dXNlcjpwYXNzd29yZA=="
    assert not web.requests


@pytest.fixture
def hub(web, monkeypatch):
    """Has the private dataset lab/acts, whose shards it redirects to signed addresses at `web`."""
    pytest.importorskip("huggingface_hub")

    def resolve(handler):
        if handler.headers["Authorization"] != f"Bearer {TOKEN}":
            return handler.answer(401)
        found = re.fullmatch(r"/datasets/lab/acts/resolve/([^/]+)/(.*)", handler.path)
        if not found or found[1] not in ("main", "refs%2Fpr%2F1"):
            return handler.answer(404)
        if "/c/" not in found[2]:
            return handler.send_file(found[2])
        return handler.answer(302, Location=f"{web.url}/{found[2]}?signature={web.signature}")

    web.signature = "hunter1"
    web.meddle = lambda handler: not handler.path.endswith(web.signature) and handler.answer(403)
    with WebServer(web.folder) as server:
        server.meddle = resolve
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        yield server


@pytest.mark.parametrize("revision", ["", "@main", "@refs%2Fpr%2F1", "@refs/pr/1"])
def test_a_dataset_on_the_hub_is_read(hub, web, revision):
    assert_array_equal(read_all(f"hf://datasets/lab/acts{revision}/s.zarr", "x"), ROWS)
    assert web.requests
    assert not any("Authorization" in request.headers for request in web.requests)


def test_the_hub_is_asked_once_for_each_shard_until_its_address_expires(hub, web):
    for web.signature in ("hunter1", "hunter2"):
        hub.requests.clear()
        for row in range(0, 1000, 50):
            reader = open_reader("hf://datasets/lab/acts/s.zarr", "x")
            assert_array_equal(reader.read_rows(row, row + 1), ROWS[row : row + 1])
        assert sum("/c/" in request.path for request in hub.requests) == 4


def test_the_hubs_refusals_say_what_to_do_and_show_no_secret(hub, web, monkeypatch):
    with pytest.raises(NotFoundError, match="no store at hf://datasets/lab/acts@v9"):
        open_store("hf://datasets/lab/acts@v9")
    with pytest.raises(InvalidArgumentError, match="must be hf://datasets/OWNER/NAME"):
        open_store("hf://lab/acts")
    web.meddle = lambda handler: handler.send_file(handler.key, cut=True)
    with pytest.raises(StorageUnavailableError) as failure:
        read_all("hf://datasets/lab/acts/s.zarr", "x", retry_seconds=0)
    assert not re.search(f"hunter|{TOKEN}", "".join(traceback.format_exception(failure.value)))
    monkeypatch.setenv("HF_TOKEN", "hf_another")
    with pytest.raises(AccessDeniedError, match="set HF_TOKEN"):
        open_store("hf://datasets/lab/acts/s.zarr")
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(MissingExtraError, match=r"actfeed\[cloud\]"):
        open_store("hf://datasets/lab/acts")
