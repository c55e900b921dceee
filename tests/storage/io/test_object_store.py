import functools
import http.server
import json
import os
import re
import subprocess
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import numpy as np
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
from actfeed_storage.io import buckets
from actfeed_storage.io.disk_cache import FILE_NAME
from actfeed_storage.read.opening import open_store
from tests.clouds import cloud_env
from tests.s3 import ACCESS_KEY, BUCKET, SECRET_KEY, loopback_env
from tests.storage.zarrs import numbered, open_reader, read_all, write_array, zip_of
from tests.support import rows_for, run_cli, write_store

NOISE = np.random.default_rng(0).random((3000, 256), "f4")


@pytest.fixture
def cache(tmp_path):
    return {"disk_cache": tmp_path / "cache", "disk_cache_bytes": 64 << 20}


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_actfeeds_stores_are_read_from_a_bucket(s3, tmp_path, cache, compression):
    path = write_store(tmp_path / "s", 1000, 256, compression=compression, shard_rows=256)
    url = s3.upload(path, f"my runs/100% é[{compression}].zarr")
    assert open_store(url + "/").identity(1000) == open_store(path).identity(1000)
    for options in ({}, cache, cache):
        assert_array_equal(read_all(url, "x", **options), rows_for(range(1000), 256))
    os.truncate(path / "x/c/1/0", 100)
    s3.upload(path, url.split("/", 3)[3])
    for options in ({}, cache):
        with pytest.raises(CorruptDataError, match=r"s3://.*x/c/1/0: the chunk of rows 496 to 511"):
            open_reader(url, "x", **options).read_rows(500, 501)


@pytest.mark.parametrize("layout", [{"zarr_format": 2}, {"compressors": None}, {"shards": (8, 4)}])
def test_other_programs_groups_are_listed_and_read(s3, tmp_path, cache, layout):
    values = numbered((10, 4))
    values[4:8] = 0
    write_array(tmp_path / "s", values, (4, 4), "layers/0", fill_value=0, **layout)
    url = s3.upload(tmp_path / "s", tmp_path.name)
    for options in ({}, cache):
        assert_array_equal(read_all(url, "layers/0", missing_chunks="fill", **options), values)
        with pytest.raises(CorruptDataError, match=r"rows 4 to 7 is missing"):
            read_all(url, "layers/0", **options)


def test_a_zip_is_read_from_a_bucket(s3, store, tmp_path, cache):
    s3.client().put("zipped/s.zip", zip_of(store, tmp_path / "s.zip"))
    for options in ({}, cache, cache):
        assert_array_equal(
            read_all("s3://stores/zipped/s.zip", "x", **options), rows_for(range(1000))
        )


def test_a_replaced_shard_is_not_read_through_its_old_index(s3, tmp_path, cache):
    path = tmp_path / "s"
    write_array(path, NOISE, (100, 256), shards=(3000, 256))
    url = s3.upload(path, "replaced")
    readers = [open_reader(url), open_reader(url, **cache)]
    for reader in readers:
        assert_array_equal(reader.read_rows(0, 100), NOISE[:100])
    zarr.open_array(str(path))[:1000] = 1
    s3.upload(path, "replaced")
    for reader in (open_reader(url, **cache), *readers):
        assert_array_equal(reader.read_rows(2900, 3000), NOISE[2900:])
        assert (reader.read_rows(0, 100) == 1).all()


def test_reads_outlast_a_restart_and_give_up_without_one(s3, tmp_path, cache):
    write_array(tmp_path / "s", NOISE, (100, 256), shards=(1000, 256))
    url = s3.upload(tmp_path / "s", "restart")
    patient, hasty = open_reader(url), open_reader(url, retry_seconds=0.3)
    cached = open_reader(url, retry_seconds=0.3, **cache)
    cached.read_rows(0, 3000)
    reading, restarted = threading.Event(), threading.Event()

    def keep_reading():
        while not restarted.is_set():
            assert_array_equal(patient.read_rows(0, 3000), NOISE)
            reading.set()

    with ThreadPoolExecutor(3) as pool:
        passes = [pool.submit(keep_reading) for _ in range(3)]
        assert reading.wait(60)
        s3.kill()
        try:
            with pytest.raises(StorageError, match=r"cannot read s3://stores/restart/c/0/0"):
                hasty.read_rows(0, 1)
            assert_array_equal(cached.read_rows(0, 3000), NOISE)
        finally:
            s3.start()
            restarted.set()
        for result in passes:
            result.result()


def test_the_disk_cache_keeps_its_limit_and_ignores_torn_pages(s3, tmp_path, cache):
    write_array(tmp_path / "s", NOISE, (100, 256), compressors=None)
    url, file = s3.upload(tmp_path / "s", "torn"), tmp_path / "cache" / FILE_NAME
    read_all(url, **cache)
    small = {**cache, "disk_cache_bytes": 2 << 20}
    assert_array_equal(read_all(url, **small), NOISE)
    assert 1 << 20 < file.stat().st_size <= 2 << 20
    pages = np.fromfile(file, np.uint8)
    pages[5000::9001] ^= 1
    pages.tofile(file)
    assert_array_equal(read_all(url, **small), NOISE)


def test_processes_share_a_disk_cache_and_survive_each_others_death(s3, tmp_path, cache):
    url = s3.upload(write_store(tmp_path / "s", 3000, 256, chunk_rows=64), "shared")
    script = (
        "import sys\n"
        "from actfeed_storage.read.opening import ReadOptions, open_store\n"
        "options = ReadOptions(disk_cache=sys.argv[2], disk_cache_bytes=2 << 20)\n"
        "reader = open_store(sys.argv[1], options).reader('x')\n"
        "while True: print(len(reader.read_rows(0, 3000)), flush=True)"
    )
    command = [sys.executable, "-c", script, url, cache["disk_cache"]]
    reader = open_reader(url, "x", **{**cache, "disk_cache_bytes": 2 << 20})
    with subprocess.Popen(command, stdout=subprocess.PIPE) as other:
        try:
            for _ in range(4):
                assert other.stdout.readline() == b"3000\n"
                assert_array_equal(reader.read_rows(0, 3000), rows_for(range(3000), 256))
        finally:
            other.kill()
    assert_array_equal(reader.read_rows(0, 3000), rows_for(range(3000), 256))


def test_a_forked_child_is_refused_and_does_not_hang(s3, tmp_path):
    script = (
        "import os, signal, sys\n"
        "from actfeed_storage.read.opening import open_store\n"
        "open_store(sys.argv[1])\n"
        "if not os.fork(): signal.alarm(60), open_store(sys.argv[1])\n"
        "os.wait()"
    )
    url = s3.upload(write_store(tmp_path / "s", 10), "forked")
    ended = subprocess.run([sys.executable, "-c", script, url], capture_output=True, text=True)
    assert 'start it with "spawn"' in ended.stderr


def test_refusals_are_typed_and_show_no_credentials(s3, monkeypatch):
    with pytest.raises(NotFoundError, match=r"no store at s3://stores/nothing;"):
        open_store("s3://stores/nothing")
    with pytest.raises(NotFoundError, match=r"bucket .* does not exist"):
        open_store("s3://no-such-bucket/x")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong-secret")
    with pytest.raises(AccessDeniedError) as refusal:
        open_store("s3://stores/nothing")
    assert not re.search(f"{ACCESS_KEY}|wrong", "".join(traceback.format_exception(refusal.value)))


@pytest.fixture
def lab(s3, tmp_path, monkeypatch):
    """The URL of a store, for the profile `lab` in `tmp_path`. No keys are in the environment."""
    url = s3.upload(write_store(tmp_path / "s", 100), tmp_path.name)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_PROFILE", "lab")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    return url


def keys(profile, secret=SECRET_KEY):
    return f"[{profile}]\naws_access_key_id = {ACCESS_KEY}\naws_secret_access_key = {secret}\n"


def test_keys_rewritten_in_the_credentials_file_are_picked_up(lab, tmp_path):
    (tmp_path / "credentials").write_text(keys("lab", "out-of-date"))
    with pytest.raises(AccessDeniedError, match="SignatureDoesNotMatch"):
        open_store(lab)
    (tmp_path / "credentials").write_text(keys("lab"))
    assert open_store(lab).rows == 100


def test_good_keys_outlast_a_half_written_credentials_file(lab, tmp_path, monkeypatch):
    monkeypatch.setattr(buckets, "_KEYS_TRUSTED_SECONDS", 0)
    (tmp_path / "credentials").write_text(keys("lab"))
    reader = open_reader(lab, "x")
    (tmp_path / "credentials").write_text("[la")
    assert_array_equal(reader.read_rows(0, 100), rows_for(range(100)))


def test_a_role_is_assumed(lab, tmp_path):
    (tmp_path / "credentials").write_text(keys("base"))
    (tmp_path / "config").write_text(
        "[profile lab]\nsource_profile = base\nrole_arn = arn:aws:iam::123456789012:role/reader\n"
    )
    assert open_store(lab).rows == 100
    assert buckets.shared_bucket("s3", BUCKET)._settings["access_key_id"] != ACCESS_KEY


def test_keys_that_are_about_to_expire_are_renewed(lab, tmp_path, monkeypatch):
    monkeypatch.setattr(buckets, "_KEYS_TRUSTED_SECONDS", 0)
    (tmp_path / "config").write_text(f"[profile lab]\ncredential_process = cat {tmp_path}/keys\n")

    def issue(secret):
        end = (datetime.now(UTC) + timedelta(minutes=5)).isoformat()
        issued = {"AccessKeyId": ACCESS_KEY, "SecretAccessKey": secret, "Expiration": end}
        (tmp_path / "keys").write_text(json.dumps({"Version": 1, **issued}))

    issue(SECRET_KEY)
    reader = open_reader(lab, "x")
    issue("next-secret")  # The server would still take the first, so only a renewal fails.
    with pytest.raises(AccessDeniedError, match="SignatureDoesNotMatch"):
        reader.read_rows(0, 100)
    issue(SECRET_KEY)
    assert_array_equal(reader.read_rows(0, 100), rows_for(range(100)))


@pytest.mark.parametrize(
    ("config", "kind", "message"),
    [
        ("[profile lap]", InvalidArgumentError, r"profile \(lab\) could not be found"),
        ("[profile lab", InvalidArgumentError, "Unable to parse"),
        ("[profile lab]", AccessDeniedError, "no AWS credentials.*AWS_SKIP_SIGNATURE"),
        ("[profile lab]\ncredential_process = false", AccessDeniedError, "custom-process"),
        (
            "[profile lab]\nsso_start_url = http://127.0.0.1/start\nsso_region = us-east-1\n"
            "sso_account_id = 123456789012\nsso_role_name = reader",
            AccessDeniedError,
            "SSO Token.*aws sso login",
        ),
    ],
)
def test_a_profile_that_gives_no_keys_says_why(lab, tmp_path, config, kind, message):
    (tmp_path / "config").write_text(config)
    with pytest.raises(kind, match=message):
        open_store(lab)


def test_a_public_bucket_is_read_without_keys(s3, lab, tmp_path, monkeypatch):
    import boto3

    (tmp_path / "credentials").write_text(keys("lab"))
    owner = boto3.Session().client("s3", endpoint_url=s3.env["AWS_ENDPOINT"])
    (tmp_path / "credentials").unlink()
    monkeypatch.setenv("AWS_SKIP_SIGNATURE", "true")
    with pytest.raises(AccessDeniedError, match="AccessDenied"):
        open_store(lab)
    rule = {"Effect": "Allow", "Principal": "*", "Action": "s3:GetObject"}
    rule["Resource"] = f"arn:aws:s3:::{BUCKET}/{tmp_path.name}/*"
    policy = {"Version": "2012-10-17", "Statement": [rule]}
    owner.put_bucket_policy(Bucket=BUCKET, Policy=json.dumps(policy))
    assert_array_equal(read_all(lab, "x"), rows_for(range(100)))
    address = lab.replace("s3:/", s3.env["AWS_ENDPOINT"])
    assert_array_equal(read_all(address, "x"), rows_for(range(100)))
    assert run_cli("verify", address).code == 0


@pytest.mark.parametrize(
    "url",
    [
        "s3://key:hunter2@127.0.0.1/x",
        "s3://key:hun/ter2@127.0.0.1/x",
        "s3://stores/x?signature=hunter2",
        "https://user:hunter2@127.0.0.1/x",
    ],
)
def test_a_url_with_credentials_is_refused_without_showing_them(url, monkeypatch):
    monkeypatch.setitem(sys.modules, "obstore.store", None)  # So no client can be made.
    with pytest.raises(InvalidArgumentError) as refusal:
        open_store(url)
    assert "hun" not in str(refusal.value)


def test_a_url_without_obstore_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "obstore.store", None)
    with pytest.raises(MissingExtraError, match=r"actfeed\[cloud\]"):
        open_store("s3://never-opened/x")


class RangeHandler(http.server.SimpleHTTPRequestHandler):
    """The ranged GET that Google's and Azure's object stores have in common."""

    def do_GET(self):
        path = self.translate_path(self.path)
        if not os.path.isfile(path):
            self.send_error(400 if "refused" in path else 404, explain="")
            return
        data = np.fromfile(path, np.uint8)
        asked = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        start, last = map(int, asked.groups()) if asked else (0, len(data))
        body = data[start : last + 1]
        self.send_response(206 if asked else 200)
        if asked:
            self.send_header("Content-Range", f"bytes {start}-{start + len(body) - 1}/{len(data)}")
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", '"1"')
        self.send_header("Last-Modified", self.date_time_string(0))
        self.end_headers()
        self.send_body(body)

    def send_body(self, body):
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.mark.parametrize("scheme", ["gs", "az"])
def test_google_and_azure_urls_use_their_own_settings(tmp_path, monkeypatch, scheme):
    pytest.importorskip("obstore")
    write_store(tmp_path / "stores/s", 100)

    def handler(*arguments):
        return RangeHandler(*arguments, directory=tmp_path)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as web:
        for name, value in cloud_env(web.server_port).items():
            monkeypatch.setenv(name, value)
        threading.Thread(target=web.serve_forever, args=[0.01]).start()
        try:
            assert_array_equal(read_all(f"{scheme}://stores/s", "x"), rows_for(range(100)))
            with pytest.raises(StorageError, match=r"400") as failure:
                open_store(f"{scheme}://stores/refused")
            assert "hunter2" not in "".join(traceback.format_exception(failure.value))
        finally:
            web.shutdown()


class FaultyHandler(RangeHandler):
    """Meets each request with the next of its server's `faults`, while there are any."""

    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.server.ports.add(self.client_address[1])
        self.fault = self.server.faults.pop() if self.server.faults else None
        self.close_connection = self.fault in ("drop", "cut")
        if isinstance(self.fault, tuple):
            body = f'<?xml version="1.0"?>\n<Error><Code>{self.fault[1]}</Code></Error>'.encode()
            self.send_response(self.fault[0])
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)
        elif self.fault != "drop":
            super().do_GET()

    def send_body(self, body):
        if self.fault == "slow":
            for piece in np.array_split(body, 30):
                time.sleep(0.05)
                self.wfile.write(piece)
        else:
            self.wfile.write(body[:10] if self.fault in ("cut", "stall") else body)


@pytest.fixture
def faulty(tmp_path, monkeypatch):
    """A server that holds `s3://stores/s`."""
    pytest.importorskip("obstore")
    write_store(tmp_path / "stores/s", 100)
    handler = functools.partial(FaultyHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as web:
        web.faults, web.ports = [], set()
        for name, value in loopback_env(web.server_port, tmp_path).items():
            monkeypatch.setenv(name, value)
        threading.Thread(target=web.serve_forever, args=[0.01]).start()
        yield web
        web.shutdown()


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ((400, "RequestTimeout"), "400 Bad Request RequestTimeout"),
        ((503, "SlowDown"), "503 Service Unavailable SlowDown"),
        ((500, "InternalError"), "InternalError"),
        ((429, "TooManyRequests"), "429"),
        ("drop", "error sending request"),
        ("cut", "broke off"),
    ],
)
def test_faults_that_can_pass_are_retried_and_then_named(faulty, fault, cause):
    patient = open_reader("s3://stores/s", "x")
    hasty = open_reader("s3://stores/s", "x", retry_seconds=0)
    faulty.faults += [fault] * 2
    assert_array_equal(patient.read_rows(0, 100), rows_for(range(100)))
    assert not faulty.faults
    faulty.faults += [fault] * 2
    with pytest.raises(StorageUnavailableError, match=cause):
        hasty.read_rows(0, 100)


@pytest.mark.parametrize(
    ("fault", "kind"),
    [
        ((400, "ExpiredToken"), AccessDeniedError),
        ((403, "InvalidObjectState"), AccessDeniedError),
        ((400, "AuthorizationHeaderMalformed"), StorageError),
    ],
)
def test_other_faults_are_named_at_once(faulty, fault, kind):
    faulty.faults.append(fault)
    with pytest.raises(kind, match=fault[1]):
        open_store("s3://stores/s")


def test_a_download_is_given_up_when_it_stalls_and_not_when_it_is_slow(faulty, monkeypatch):
    monkeypatch.setitem(buckets._TIMEOUTS, "read_timeout", "1s")
    reader = open_reader("s3://stores/s", "x", retry_seconds=0)
    faulty.faults.append("slow")
    assert_array_equal(reader.read_rows(0, 100), rows_for(range(100)))
    faulty.faults.append("stall")
    with pytest.raises(StorageUnavailableError, match="stalled"):
        reader.read_rows(0, 100)


def test_a_store_that_is_opened_again_keeps_its_connection(faulty):
    for _ in range(20):
        open_store("s3://stores/s")
    assert len(faulty.ports) < 10
