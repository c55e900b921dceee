import contextlib
import json
import os
import pty
import signal
import socket
import subprocess
import sys
import threading

import pytest

import actfeed
from actfeed_cli.activity import Shares
from actfeed_cli.scrape import Scrape
from tests.daemons import eventually, serve
from tests.support import run_cli


def sample(daemon):
    outcome = run_cli("top", daemon.metrics_address, "--json", "--interval", 0.3)
    assert outcome.code == 0, outcome.err
    return json.loads(outcome.out)


def run_in(daemon, name):
    return next((run for run in sample(daemon)["runs"] if run["run"] == name), {})


@contextlib.contextmanager
def training(feed, step_seconds):
    stop = threading.Event()

    def train():
        for _ in feed.iter_steps():
            if stop.wait(step_seconds):
                return

    thread = threading.Thread(target=train)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def test_a_run_is_followed_from_training_through_a_pause_to_its_end(daemon, open_feed):
    feed = open_feed(name="followed", transport="grpc")
    with training(feed, 0.03):
        eventually(lambda: run_in(daemon, "followed").get("limit") == "trainer")
    eventually(lambda: run_in(daemon, "followed")["limit"] == "idle")
    run = run_in(daemon, "followed")
    assert (run["store"], run["streams"], run["transports"]) == ("acts", 1, ["grpc"])
    assert 0 < run["step"] <= feed.step
    feed.close()
    eventually(lambda: run_in(daemon, "followed")["limit"] == "ended")


def test_a_trainer_that_a_busy_daemon_starves_is_seen_while_it_says_nothing(store, monkeypatch):
    monkeypatch.setattr("actfeed_server.rpc.transports._SMALL_BYTES", 0)  # Use the gatherers.
    release = threading.Event()
    with (
        serve({"acts": store}, threads=1) as daemon,
        actfeed.Feed("acts", server=daemon.address, batch_size=96, name="starved") as feed,
    ):
        daemon.engine.gatherers.submit(release.wait)
        with training(feed, 0):
            try:
                eventually(lambda: run_in(daemon, "starved").get("waiting_share", 0) > 0.9)
                run = run_in(daemon, "starved")
            finally:
                release.set()
    assert (run["limit"], run["rows_per_second"]) == ("daemon", 0)


@pytest.mark.parametrize(
    ("shares", "moving", "limit"),
    [
        (Shares(0.01, load=0.9, gather=0, send=0, read=5, decode=0), True, "trainer"),
        (Shares(0.6, load=0.9, gather=0.05, send=0.05, read=5, decode=0.2), True, "disk"),
        (Shares(1.0, load=1, gather=0, send=0, read=0, decode=0), False, "disk"),
        (Shares(0.6, load=0.9, gather=0.05, send=0.05, read=0.2, decode=2), True, "daemon"),
        (Shares(0.6, load=0.9, gather=0, send=0, read=0.01, decode=0), True, "daemon"),
        (Shares(0.6, load=0, gather=0.9, send=0.1, read=0, decode=0), True, "daemon"),
        (Shares(0.6, load=0.1, gather=0.1, send=0.8, read=1, decode=0), True, "network"),
        (Shares(0.9, load=0.05, gather=0.05, send=0.01, read=1, decode=0), True, "network"),
    ],
)
def test_the_limit_is_where_the_time_went(shares, moving, limit):
    assert shares.limit(moving=moving) == limit


def test_a_restarted_daemon_gives_no_negative_rate():
    series = ("actfeed_served_rows_total", frozenset())
    assert Scrape(12, {series: 10}).since(Scrape(10, {series: 900})).values == {series: 5}


def test_a_store_that_nobody_has_read_is_listed_and_proxies_are_ignored(store, monkeypatch):
    with serve({"unread": store}) as daemon, socket.socket() as proxy:
        proxy.bind(("127.0.0.1", 0))
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{proxy.getsockname()[1]}")
        monkeypatch.delenv("no_proxy", raising=False)
        monkeypatch.delenv("NO_PROXY", raising=False)
        found = sample(daemon)
    assert [(s["store"], s["streams"]) for s in found["stores"]] == [("unread", 0)]
    assert (found["runs"], found["memory_budget_bytes"]) == ([], 256 << 20)


def test_names_stay_text(daemon, open_feed):
    next(iter(open_feed(name="[red]a[/red]\x1b[2J\n:smile:")))
    shown = run_cli("top", f"http://{daemon.metrics_address}/metrics", "--interval", 0.1).out
    assert r"[red]a[/red]\x1b[2J\n:smile:" in shown
    assert "\x1b" not in shown


def test_a_wrong_address_or_interval_gets_the_remedy(daemon):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        hints = {
            f"127.0.0.1:{unused.getsockname()[1]}": "start a daemon",
            daemon.address: "--listen address",
            "127.0.0.1:port": "nonnumeric port",
        }
        for address, hint in hints.items():
            outcome = run_cli("top", address)
            assert (outcome.code, outcome.out) == (1, "")
            assert address in outcome.err
            assert "--metrics" in outcome.err
            assert hint in outcome.err
    assert "--interval (0)" in run_cli("top", daemon.metrics_address, "--interval", 0).err


def test_the_live_view_outlasts_the_daemon_and_ends_on_ctrl_c_without_torch(store):
    ours, theirs = pty.openpty()
    script = "import sys; sys.modules['torch'] = None; from actfeed_cli.main import main; main();"
    shown = bytearray()

    def read_until(text):
        while text not in shown:
            shown.extend(os.read(ours, 1 << 16))

    with contextlib.ExitStack() as stack:
        stack.callback(os.close, ours)
        with serve({"watched": store}) as daemon:
            top = subprocess.Popen(
                [sys.executable, "-c", script, "top", daemon.metrics_address, "--interval", "0.1"],
                stdout=theirs,
                env={**os.environ, "TERM": "xterm", "COLUMNS": "300"},
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )
            stack.callback(top.kill)
            os.close(theirs)
            read_until(b"watched")
        read_until(b"Trying again")
        top.send_signal(signal.SIGINT)
        read_until(b"\x1b[?1049l")  # The terminal is given back.
        assert top.wait() == 0
