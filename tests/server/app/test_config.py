import os
from pathlib import Path

import pytest

from actfeed_proto.errors import InvalidArgumentError
from actfeed_server.app.config import load_options, read_options_from, settings_from
from actfeed_server.app.settings import usable_cores
from actfeed_storage.base.host_memory import available_memory
from actfeed_storage.read.opening import ReadOptions


def settings(*stores, environ=None, **flags):
    return settings_from(load_options({"stores": list(stores) or None, **flags}, environ or {}))


def config(folder, text):
    (folder / "actfeed.toml").write_text(text)
    return str(folder / "actfeed.toml")


def test_the_defaults_are_loopback_and_a_quarter_of_memory():
    found = settings("acts.zarr")
    assert (found.listen, found.metrics, found.health) == ("127.0.0.1:7440", "127.0.0.1:7441", None)
    assert found.memory == pytest.approx(available_memory() / 4, rel=0.5)
    assert found.threads == usable_cores()
    assert found.read.direct_io
    assert not found.insecure


def test_a_store_is_named_after_its_folder_unless_it_is_given_a_name(tmp_path):
    found = settings("/d/a.zarr/", "b=/d/c.zarr", "/d/lr=1.zarr", "s3://bucket/e.zarr", "~/f")
    assert found.stores == {
        "a": "/d/a.zarr",
        "b": "/d/c.zarr",
        "lr=1": "/d/lr=1.zarr",
        "e": "s3://bucket/e.zarr",
        "f": os.path.expanduser("~/f"),
    }
    assert settings(str(tmp_path), f"lab={tmp_path}").folders == (
        ("", tmp_path),
        ("lab/", tmp_path),
    )
    with pytest.raises(InvalidArgumentError, match="two stores are named 'a'"):
        settings("/d/a.zarr", "/e/a.zarr")
    with pytest.raises(InvalidArgumentError, match="nothing to serve"):
        settings()


def test_a_path_with_an_equals_sign_is_a_path_if_it_exists(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "lr=1e-3/a.zarr").mkdir(parents=True)
    assert settings("lr=1e-3/a.zarr").stores == {"a": str(tmp_path / "lr=1e-3/a.zarr")}
    assert settings("b=lr=1e-3/a.zarr").stores == {"b": str(tmp_path / "lr=1e-3/a.zarr")}
    assert settings("lr=1e-3").folders == (("", tmp_path / "lr=1e-3"),)
    assert settings("lr=later.zarr").stores == {"lr": str(tmp_path / "later.zarr")}
    (tmp_path / "1e-3/a.zarr").mkdir(parents=True)
    with pytest.raises(InvalidArgumentError, match=r"both that path and '1e-3/a\.zarr' exist"):
        settings("lr=1e-3/a.zarr")
    assert settings("./lr=1e-3/a.zarr").stores == {"a": str(tmp_path / "lr=1e-3/a.zarr")}


def test_flags_beat_variables_which_beat_the_file(tmp_path):
    path = config(tmp_path, 'stores = ["a.zarr"]\nthreads = 1\nmemory = "1GiB"\ndrain_seconds = 1')
    environ = {"ACTFEED_CONFIG": path, "ACTFEED_THREADS": "2", "ACTFEED_MEMORY": "2GiB"}
    found = settings(threads="3", environ={**environ, "ACTFEED_DRAIN_SECONDS": ""})
    assert (found.threads, found.memory, found.drain_seconds) == (3, 2 << 30, 1)
    found = settings(environ={**environ, "ACTFEED_STORES": "b=/b.zarr '/my runs/c.zarr'"})
    assert found.stores == {"b": "/b.zarr", "c": "/my runs/c.zarr"}


@pytest.mark.parametrize("stores", ['["a=x.zarr"]', '"a=x.zarr"', '{a = "x.zarr"}'])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_paths_in_the_file_start_from_its_folder(tmp_path, stores, encoding):
    path = tmp_path / "actfeed.toml"
    path.write_bytes(f'stores = {stores}\r\ntokens = "t.toml"\r\nmetrics = "off"'.encode(encoding))
    found = settings(config=str(path))
    assert found.stores == {"a": str(tmp_path / "x.zarr")}
    assert (found.tokens, found.metrics) == (tmp_path / "t.toml", None)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('memroy = "1GiB"', "unknown key 'memroy' in .*actfeed.toml; did you mean memory"),
        ("[server]", "unknown key 'server'"),
        ('memory = "lots"', r"memory in .*actfeed.toml \('lots'\) is not a positive size"),
        ("memory = [1]", "memory in .* must be a size"),
        ("threads = 0", "threads in .* must be a whole number from 1"),
        ("threads = 1.5", "threads in .* must be a whole number"),
        ("drain_seconds = nan", "drain_seconds in .* must be a number of seconds"),
        ('insecure = "maybe"', "must be true or false"),
        ("listen = 7440", "listen in .* must be text"),
        ('log_format = "xml"', "must be 'json' or 'text'"),
        ('disk_cache_size = "1GiB"', "needs a folder"),
        ('[[tokens]]\ntoken = "s3cret"', "in a file of their own$"),
        ("memory = 8GiB", "is not valid TOML: .*line 2"),
    ],
)
def test_a_fault_in_the_file_is_named(tmp_path, line, message):
    with pytest.raises(InvalidArgumentError, match=message):
        settings(config=config(tmp_path, f'stores = ["a.zarr"]\n{line}'))


def test_an_unknown_variable_is_refused_unless_it_is_someone_elses():
    others = {
        "ACTFEED_TOKEN": "s3cret",
        "ACTFEED_TEST_SAMPLES": "/samples",
        "ACTFEED_SERVICE_HOST": "10.0.0.1",
        "ACTFEED_SERVICE_PORT_GRPC": "7440",
        "ACTFEED_PORT": "tcp://10.0.0.1:7440",
        "ACTFEED_PORT_7440_TCP_ADDR": "10.0.0.1",
        "ACTFEED_METRICS_PORT": "tcp://10.0.0.2:7441",
        "ACTFEED_METRICS_SERVICE_PORT": "7441",
    }
    assert settings("a.zarr", environ=others).listen == "127.0.0.1:7440"
    for name in ("ACTFEED_MEMROY", "ACTFEED_PORT"):
        with pytest.raises(InvalidArgumentError, match=f"unknown variable '{name}'"):
            settings("a.zarr", environ={**others, name: "7440"})


def test_both_kinds_of_daemon_read_by_the_same_variables():
    environ = {
        "ACTFEED_MISSING_CHUNKS": "fill",
        "ACTFEED_DIRECT_IO": "0",
        "ACTFEED_DISK_CACHE": "/scratch",
        "ACTFEED_DISK_CACHE_SIZE": "2GiB",
    }
    expected = ReadOptions("fill", False, Path("/scratch"), 2 << 30)
    assert settings("a.zarr", environ=environ).read == expected
    assert read_options_from({**environ, "ACTFEED_MEMORY": "not the private daemon's"}) == expected


def test_the_bulk_port_is_a_number_or_off(tmp_path):
    assert settings("s").bulk_port == 0
    assert settings("s", bulk_port="7443").bulk_port == 7443
    assert settings("s", environ={"ACTFEED_BULK_PORT": "off"}).bulk_port is None
    for text, port in [("0", 0), ("7443", 7443), ("false", None)]:
        assert settings("s", config=config(tmp_path, f"bulk_port = {text}")).bulk_port == port
    for wrong in ("65536", "host:7443"):
        with pytest.raises(InvalidArgumentError, match=r"--bulk-port .* 'off', or a port"):
            settings("s", bulk_port=wrong)


def test_a_kubernetes_service_named_like_a_setting_sets_nothing():
    assert load_options({}, {"ACTFEED_BULK_PORT": "tcp://127.0.0.1:7443"}) == {}
