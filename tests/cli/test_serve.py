import base64
import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import actfeed
from actfeed_proto.errors import AccessDeniedError, CorruptDataError, NotFoundError
from actfeed_proto.v1 import actfeed_pb2 as pb
from actfeed_server.app.listening import reachable
from tests.daemons import eventually
from tests.s3 import S3Server
from tests.server.calls import Caller, credit, finish, start, token_of, wait_for, write_tokens
from tests.storage.zarrs import write_array
from tests.support import ids_of, rows_for, run_cli

FREE_PORTS = ("--listen", "127.0.0.1:0", "--metrics", "off")


@contextlib.contextmanager
def serving(folder, *arguments, wait=True):
    """`actfeed serve` in its own process, with the `address` that it wrote and its `events`."""
    address, log = folder / "address", folder / "log"
    address.unlink(missing_ok=True)
    command = [sys.executable, "-m", "actfeed_cli", "serve", *FREE_PORTS, "--address-file", address]
    with log.open("w") as file, subprocess.Popen([*command, *arguments], stderr=file) as process:

        def events(event):
            lines = log.read_text().split("\n")[:-1]
            return [line for line in map(json.loads, lines) if line["event"] == event]

        try:
            process.events = events
            if wait:
                eventually(lambda: address.exists() or process.poll() is not None)
                assert process.poll() is None, log.read_text()
                process.address = address.read_text().strip()
            yield process
        finally:
            process.kill()


def reload(daemon):
    done = len(daemon.events("reloaded"))
    daemon.send_signal(signal.SIGHUP)
    eventually(lambda: len(daemon.events("reloaded")) > done)


def test_it_serves_without_torch_and_drains_on_sigterm(store, tmp_path, open_feed):
    with serving(tmp_path, tmp_path / "typo.zarr", store) as daemon:
        eventually(lambda: daemon.events("cannot open a store"))
        with open_feed(server=daemon.address, name="run\n\x1b[2J") as feed:
            assert len(ids_of(feed)) == 11
            if sys.platform == "linux":
                assert "libtorch" not in Path(f"/proc/{daemon.pid}/maps").read_text()
                # The kernel gives a signal sent to a thread's id to that thread.
                os.kill(max(map(int, os.listdir(f"/proc/{daemon.pid}/task"))), signal.SIGTERM)
            else:
                daemon.terminate()
            assert daemon.wait() == 0
        assert [line["store"] for line in daemon.events("cannot open a store")] == ["typo"]
        assert daemon.events("stream opened")[0]["run"] == "run\n\x1b[2J"
        assert daemon.events("stopped")[0]["calls_cut_short"] == 0
        assert not (tmp_path / "address").exists()


def test_sighup_reloads_tokens_and_stores_and_ends_what_they_no_longer_allow(store, tmp_path):
    tokens, config = write_tokens(tmp_path / "t.toml", kept=None, gone=None), tmp_path / "c.toml"
    config.write_text(f'stores = ["acts={store}", "old={store}"]\ntokens = "t.toml"')
    with (
        serving(tmp_path, "--config", config) as daemon,
        Caller(daemon.address, token_of("kept")) as kept,
        Caller(daemon.address, token_of("gone")) as gone,
        Caller(daemon.address, token_of("new")) as new,
    ):
        streams = [
            caller.open("Stream", start(name), credit(parcels=1))
            for caller, name in [(kept, "acts"), (kept, "old"), (gone, "acts")]
        ]
        for stream in streams:
            wait_for(stream, "parcel")
        write_tokens(tokens, kept=None, new=["added"])
        # Leaving `tokens` out must not open the daemon to everyone.
        config.write_text(f'stores = ["acts={store}", "added={store}"]')
        reload(daemon)
        assert (kept.stores(), new.stores()) == (["acts", "added"], ["added"])
        with pytest.raises(NotFoundError, match="no store named 'old'"):
            finish(streams[1])
        with pytest.raises(AccessDeniedError, match="revoked"):
            finish(streams[2])
        assert daemon.events("settings need a restart")[0]["keys"] == "tokens"

        tokens.write_text(tokens.read_text() + "[")
        config.write_text("stores = 3")
        reload(daemon)
        assert [line["part"] for line in daemon.events("kept the old settings")] == [
            "tokens",
            "stores",
        ]
        assert new.stores() == ["added"]
        streams[0].send(credit(parcels=1))
        assert wait_for(streams[0], "parcel").batch == 1

        # An upload keeps the drain waiting, until a second signal.
        upload = kept.open("PutSubset", pb.SubsetPiece(store="acts", form="bits", size=9))
        assert kept.stores()
        daemon.terminate()
        eventually(lambda: daemon.events("draining"))
        daemon.send_signal(signal.SIGINT)
        assert daemon.wait() == 0
        assert upload.code().name == "UNAVAILABLE"
    assert "s3cret" not in (tmp_path / "log").read_text()


def test_a_token_is_revoked_while_the_first_store_is_still_opening(tmp_path, monkeypatch):
    pytest.importorskip("obstore")
    tokens = write_tokens(tmp_path / "t.toml", kept=None, gone=None)
    with socket.create_server(("127.0.0.1", 0)) as free:
        listen = f"127.0.0.1:{free.getsockname()[1]}"
    store, never_started = "s3://stores/slow.zarr", S3Server(tmp_path)
    for name, value in never_started.env.items():
        monkeypatch.setenv(name, value)
    with socket.create_server(("127.0.0.1", never_started.port)) as silent:
        silent.settimeout(60)
        with (
            serving(tmp_path, store, "--tokens", tokens, "--listen", listen, wait=False) as daemon,
            silent.accept()[0],
            Caller(listen, token_of("gone")) as gone,
        ):
            assert gone.stores() == ["slow"]
            write_tokens(tokens, kept=None)
            reload(daemon)
            with pytest.raises(AccessDeniedError, match="revoked"):
                gone.stores()
            assert not daemon.events("serving")


@pytest.mark.slow
def test_kill_leaves_nothing_that_blocks_a_restart(store, tmp_path, open_feed):
    listen = f"unix:{tmp_path}/s"
    if len(listen) > 100:
        pytest.skip("the temporary folder's path is too long for a socket")
    for _ in range(2):
        with serving(tmp_path, store, "--listen", listen) as daemon:
            refused = run_cli("serve", store, *FREE_PORTS, "--listen", listen)
            assert (refused.code, "already in use" in refused.err) == (1, True)
            assert open_feed(server=daemon.address).num_rows == 1000
        assert (tmp_path / "s").is_socket()


@pytest.mark.slow
def test_missing_chunks_are_filled_only_when_asked(tmp_path):
    values = np.repeat([1.0, 0.0, 1.0], 8).astype("f4").reshape(12, 2)
    write_array(tmp_path / "sparse.zarr", values, (4, 2), "x")
    flags = ["--missing-chunks", "fill", "--no-direct-io", "--disk-cache", tmp_path / "cache"]
    with (
        serving(tmp_path, tmp_path, *flags, "--disk-cache-size", "1GiB") as daemon,
        actfeed.Feed("sparse", server=daemon.address, shuffle=False) as feed,
    ):
        np.testing.assert_array_equal(next(iter(feed)), values)
    with actfeed.Feed(tmp_path / "sparse.zarr") as feed, pytest.raises(CorruptDataError):
        next(iter(feed))


@pytest.mark.parametrize("flag", ["--listen", "--metrics", "--health"])
def test_a_port_in_use_is_an_error_that_names_its_flag(store, daemon, flag):
    outcome = run_cli("serve", store, *FREE_PORTS, flag, daemon.address)
    assert outcome.code == 1
    assert f"cannot listen on {daemon.address}: Address already in use" in outcome.err
    assert flag in outcome.err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.zarr"], "there is no store at"),
        (["{store}", "--listen", "7440"], "must be HOST:PORT"),
        (["{store}", "--memory", "lots"], "--memory ('lots') is not a positive size"),
        (["{store}", "--tls-cert", "{store}"], "go together"),
        (["{store}", "--address-file", "{store}/zarr.json/a"], "cannot write --address-file"),
        # An address for documentation, which no host has, so it could not be bound.
        (["{store}", "--listen", "192.0.2.1:0"], "or --insecure if you trust the network"),
    ],
)
def test_a_bad_start_is_a_message_and_a_failure(store, arguments, message):
    outcome = run_cli("serve", *FREE_PORTS, *(text.format(store=store) for text in arguments))
    assert (outcome.code, outcome.out) == (1, "")
    assert message in outcome.err


def test_the_address_file_names_this_host_in_place_of_a_wildcard():
    assert reachable("0.0.0.0:5") == reachable("[::]:5") == f"{socket.gethostname()}:5"
    assert reachable("127.0.0.1:5") == "127.0.0.1:5"


@pytest.mark.skipif(not shutil.which("grpcurl"), reason="needs grpcurl")
def test_grpcurl_lists_stores_and_streams_a_batch(daemon):
    def grpcurl(method, *requests):
        command = ["grpcurl", "-plaintext", "-d", "@", daemon.address, method]
        text = subprocess.check_output(command, input="".join(map(json.dumps, requests)), text=True)
        return json.loads("[" + text.replace("}\n{", "},{") + "]")

    assert grpcurl("grpc.health.v1.Health/Check", {}) == [{"status": "SERVING"}]
    assert grpcurl("actfeed.v1.Actfeed/ListStores", {}) == [{"stores": ["acts"]}]
    feed = {"store": "acts", "batch_size": 4, "shuffle": {"mode": "NONE"}}
    requests = {"start": {"feed": feed}}, {"credit": {"parcels": 1}}
    [reply] = [r for r in grpcurl("actfeed.v1.Actfeed/Stream", *requests) if "parcel" in r]
    assert base64.b64decode(reply["data"]) == rows_for(range(4)).tobytes()
