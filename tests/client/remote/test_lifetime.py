"""However a feed ends, it leaves no thread, stream, process, file or shared memory behind."""

import gc
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import psutil
import pytest

import actfeed
from actfeed._remote import private, transports
from actfeed._remote.ring import Ring
from tests.daemons import eventually, metric, serve
from tests.support import ids_of


def client_threads():
    names = ("actfeed-prefetch", "actfeed-watchdog")
    return [thread for thread in threading.enumerate() if thread.name in names]


def rings(pid="self"):
    return Path(f"/proc/{pid}/maps").read_text().count("actfeed-ring")


def interrupt(feed):
    timer = threading.Timer(0.02, os.kill, (os.getpid(), signal.SIGINT))
    try:
        try:
            timer.start()
            for _ in feed.iter_steps(500_000):
                pass
        finally:  # If the feed fails first, the signal must not reach a later test.
            timer.cancel()
            if timer.is_alive():
                timer.join()
    except KeyboardInterrupt:
        return
    pytest.fail("the interrupt was swallowed")


@pytest.mark.parametrize("ending", ["close", "exception", "garbage", "cycle"])
def test_a_feed_stops_cleanly(store, ending):
    gc.collect()
    threads, mapped = len(client_threads()), rings()
    with serve({"acts": store}) as daemon:
        feed = actfeed.Feed("acts", server=daemon.address, batch_size=10)
        for _ in feed.iter_steps():
            break
        del _
        assert (len(client_threads()), rings()) == (threads + 2, mapped + 2)
        if ending == "close":
            feed.close()
            with pytest.raises(actfeed.Error, match="closed"):
                next(iter(feed))
        elif ending == "exception":
            with pytest.raises(ZeroDivisionError), feed:
                _ = 1 / 0
        else:
            feed.cycle = feed if ending == "cycle" else None
            del feed
            gc.collect()
        eventually(lambda: not metric(daemon, "actfeed_open_streams"))
        eventually(lambda: (len(client_threads()), rings()) == (threads, mapped))
        eventually(lambda: daemon.engine.budget.usage()[1:3] == (0, 0))


@pytest.mark.parametrize("mixed", [False, True])
def test_ctrl_c_loses_no_step(open_feed, daemon, request, mixed):
    feed = open_feed()
    if mixed:
        options = {"server": daemon.address, "arrays": ["x", "row_id"], "batch_size": 96}
        feed = actfeed.Mixture(["acts"] * 2, weights=[1, 2], **options)
        request.addfinalizer(feed.close)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        for _ in range(8):
            next(iter(feed))
            interrupt(feed)
            step = feed.step
            expected = [feed.row_ids(step + n) for n in (0, 1)]
            assert ids_of(feed.iter_steps(2)) == [(e[1] if mixed else e).tolist() for e in expected]
    finally:
        signal.signal(signal.SIGINT, previous)


@pytest.mark.slow
def test_keeping_a_batch_from_each_of_many_streams_keeps_few_descriptors(open_feed):
    feed, kept = open_feed(), []
    before = psutil.Process().num_fds()
    for step in range(0, 450, 3):
        feed.seek(step)
        kept += feed.iter_steps(1)
    assert psutil.Process().num_fds() < before + 70
    assert ids_of(kept) == ids_of(open_feed().iter_steps(450))[::3]


TRAINER = """
import os, signal, sys, time, actfeed
signal.signal(signal.SIGINT, lambda *_: None)
feeds = [actfeed.Feed(sys.argv[1], batch_size=10, seed=seed) for seed in range(2)]
if sys.argv[2] == "kill" and os.fork() == 0:  # A worker that outlives its parent.
    time.sleep(60)
    os._exit(0)
while True:
    print(sum(len(batch) for feed in feeds for batch in feed), flush=True)
    if not sys.stdin.readline():
        break
"""


@pytest.mark.parametrize("ending", ["exit", "kill"])
@pytest.mark.slow
def test_the_private_daemon_is_shared_survives_interrupts_and_ends_with_its_parent(store, ending):
    with subprocess.Popen(
        [sys.executable, "-c", TRAINER, store, ending],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        bufsize=0,
        start_new_session=True,
    ) as trainer:

        def private_daemon():
            children = psutil.Process(trainer.pid).children()
            (child,) = [c for c in children if "actfeed_server.app.private" in c.cmdline()]
            return child

        assert trainer.stdout.readline() == b"2000\n"
        daemon = private_daemon()
        folder = Path(daemon.cmdline()[-1])
        assert folder.stat().st_mode & 0o077 == 0
        assert "torch" not in Path(f"/proc/{daemon.pid}/maps").read_text()
        os.killpg(trainer.pid, signal.SIGINT)
        if ending == "kill":
            trainer.stdin.write(b"\n")
            assert trainer.stdout.readline() == b"2000\n"
            assert private_daemon() == daemon
            trainer.kill()
        else:
            daemon.kill()  # It is started again.
            trainer.stdin.write(b"\n" * 20)
            assert [trainer.stdout.readline() for _ in range(20)] == [b"2000\n"] * 20
            assert not folder.exists()
            daemon = private_daemon()
            folder = Path(daemon.cmdline()[-1])
            trainer.stdin.close()
            assert trainer.wait() == 0
        eventually(lambda: not daemon.is_running() or daemon.status() == psutil.STATUS_ZOMBIE)
        assert not folder.exists()
        if ending == "kill":
            os.killpg(trainer.pid, signal.SIGKILL)  # The worker.


@pytest.mark.parametrize("then", ["close", "open", "read", "exit"])
def test_a_frozen_private_daemon_is_not_waited_for(store, open_feed, monkeypatch, then):
    monkeypatch.setattr(private, "_ANSWER_SECONDS", 0.4)
    monkeypatch.setattr(private, "_PARTING_SECONDS", 0.4)
    monkeypatch.setattr(private, "_process", private._Process())
    try:
        feed = open_feed(store, server=None, timeout=3, memory="8MiB")
        first = ids_of(feed.iter_steps(1))
        frozen = private._process.tether.daemon
        frozen.suspend()
        if then == "open":
            with open_feed(store, server=None, memory="16MiB") as other:
                assert ids_of(other.iter_steps(1)) == first
        elif then == "read":
            assert len(ids_of(feed.iter_steps(30))) == 30
        elif then == "exit":
            private._process.leave()
        feed.close()
        eventually(lambda: not frozen.is_running() or frozen.status() == psutil.STATUS_ZOMBIE)
    finally:
        private._process.leave()


def test_the_private_budget_is_the_largest_that_an_open_feed_names(store, open_feed):
    with open_feed(store, server=None, memory="2KiB") as small:
        with pytest.raises(actfeed.errors.LimitError, match=r"2\.0 KiB"):
            next(iter(small))
        with open_feed(store, server=None, memory="8MiB"):
            assert len(ids_of(small)) == 11


def test_a_small_budget_does_not_shrink_that_of_a_feed_opened_before(store, open_feed):
    default = open_feed(store, server=None)
    open_feed(store, server=None, memory="2KiB")
    assert len(ids_of(default)) == 11


LEFT_OPEN = """
import sys, threading, actfeed
from actfeed._remote.tether import Tether
feed = actfeed.Feed(sys.argv[1], batch_size=10)
next(iter(feed))
kill = Tether.kill
def report(tether):
    print("streams:", sum(thread.name == "actfeed-prefetch" for thread in threading.enumerate()))
    kill(tether)
Tether.kill = report
"""


@pytest.mark.slow
def test_at_exit_the_streams_stop_before_the_private_daemon_and_so_start_no_other(store):
    command = [sys.executable, "-c", LEFT_OPEN, str(store)]
    assert subprocess.check_output(command, text=True) == "streams: 0\n"


def test_a_missing_store_is_named(tmp_path):
    with pytest.raises(actfeed.errors.NotFoundError, match=r"nothing\.zarr"):
        actfeed.Feed(tmp_path / "nothing.zarr")


def test_importing_actfeed_and_asking_for_help_do_not_load_torch():
    script = (
        "import sys, actfeed, actfeed_server.app.daemon, actfeed_cli.main as cli; "
        "cli.build_app(); actfeed.Writer; actfeed.Window; sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("transport", ["shm", "auto"])
def test_a_ring_that_is_gone_before_it_is_collected_is_asked_for_again(
    open_feed, monkeypatch, caplog, transport
):
    """As when a trainer is stopped between hearing of its ring and collecting it."""
    offers = []

    def late(offer, *rest):
        if not offers:
            offer.ticket = bytes(len(offer.ticket))
        offers.append(offer)
        return Ring(offer, *rest)

    monkeypatch.setattr(transports, "Ring", late)
    feed = open_feed(transport=transport)
    assert len(ids_of(feed)) == 11
    assert (len(offers), feed.stats()["transport"]) == (2, "shm")
    assert "the daemon withdrew its shared memory" in caplog.text
