"""The ranks of one run on one host share one private daemon."""

import contextlib
import multiprocessing
import os
import re
import select
import shutil
from multiprocessing.connection import Connection
from pathlib import Path

import psutil
import pytest

import actfeed
from actfeed._remote import private, rendezvous
from actfeed.errors import CorruptDataError, LimitError
from tests.daemons import eventually
from tests.ranks import forkserver
from tests.support import ids_of, write_store

pytestmark = pytest.mark.skipif(not rendezvous.SUPPORTED, reason="needs Linux's abstract sockets")

OPTIONS = {"arrays": ["x", "row_id"], "batch_size": 96}
feeds = []  # Of the rank that runs the functions below.


def open_one(store, **options):
    feeds.append(actfeed.Feed(store, **{**OPTIONS, **options}))
    return daemon_pid()


def daemon_pid():
    return private._process.tether.daemon.pid


def read(steps):
    return ids_of(feeds[-1].iter_steps(steps))


def close_last():
    feeds.pop().close()


def started_daemons():
    return [child.pid for child in psutil.Process().children() if not is_over(child)]


def be_impatient():
    private._ANSWER_SECONDS = private._PARTING_SECONDS = 1.0


def bind_to(core):
    os.sched_setaffinity(0, {core})


def obey(orders: Connection, stderr: Connection, variables):
    os.environ.update(variables)
    os.dup2(stderr.fileno(), 2)
    stderr.close()
    while order := orders.recv():
        function, arguments, options = order
        try:
            orders.send(function(*arguments, **options))
        except Exception as error:
            orders.send(error)
    private.leave_at_exit()  # A child of multiprocessing runs no exit handlers.


class Rank:
    """A process that calls the functions that it is sent."""

    def __init__(self, variables):
        context = multiprocessing.get_context(forkserver())
        self.orders, theirs = context.Pipe()
        self.stderr, written = context.Pipe(duplex=False)
        self.process = context.Process(target=obey, args=(theirs, written, variables))
        with theirs, written:
            self.process.start()

    def begin(self, function, *arguments, **options):
        self.orders.send((function, arguments, options))

    def result(self):
        assert self.orders.poll(60)
        if isinstance(result := self.orders.recv(), Exception):
            raise result
        return result

    def __call__(self, function, *arguments, **options):
        self.begin(function, *arguments, **options)
        return self.result()

    def end(self):
        self.orders.send(None)
        self.process.join(60)
        assert self.process.exitcode == 0

    def stderr_has_ended(self):
        ready = select.select([self.stderr], [], [], 0)[0]
        return ready and not os.read(self.stderr.fileno(), 1 << 16)


@pytest.fixture
def new_rank(tmp_path):
    """Starts a rank as torchrun would."""
    common = {"TORCHELASTIC_RUN_ID": str(tmp_path), "WORLD_SIZE": "3"}
    common["XDG_CACHE_HOME"] = str(tmp_path / "cache")
    with contextlib.ExitStack() as stack:

        def start(**variables):
            rank = Rank(common | variables)
            for undo in (rank.orders.close, rank.stderr.close, rank.process.kill):
                stack.callback(undo)
            return rank

        yield start


def together(ranks, function, *arguments):
    for rank in ranks:
        rank.begin(function, *arguments)
    return [rank.result() for rank in ranks]


def is_over(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def only_daemon(ranks):
    (pid,) = [pid for pids in together(ranks, started_daemons) for pid in pids]
    assert together(ranks, daemon_pid) == [pid] * len(ranks)
    return psutil.Process(pid)


def joined(slices):
    return [[row for part in parts for row in part] for parts in zip(*slices, strict=True)]


@pytest.mark.slow
def test_ranks_have_one_daemon_through_its_death_its_freezing_and_their_own_ends(
    new_rank, store, open_feed
):
    expected = ids_of(open_feed().iter_steps(9))
    ranks = [new_rank() for _ in range(3)]
    for number, rank in enumerate(ranks):
        rank.begin(open_one, store, rank=number, world_size=3, prefetch=0, timeout=3)
    assert len({rank.result() for rank in ranks}) == 1
    assert joined(together(ranks, read, 3)) == expected[:3]

    killed = only_daemon(ranks)
    folders = [Path(killed.cmdline()[-1])]
    killed.kill()
    assert joined(together(ranks, read, 3)) == expected[3:6]

    frozen = only_daemon(ranks)
    folders.append(Path(frozen.cmdline()[-1]))
    together(ranks, be_impatient)
    frozen.suspend()
    assert joined(together(ranks, read, 2)) == expected[6:8]
    assert is_over(frozen)

    daemon = only_daemon(ranks)
    folders.append(Path(daemon.cmdline()[-1]))
    (starter,) = [rank for rank in ranks if rank.process.pid == daemon.ppid()]
    early, last = (rank for rank in ranks if rank is not starter)
    starter.process.kill()
    early.end()
    eventually(starter.stderr_has_ended)
    eventually(early.stderr_has_ended)
    assert last(read, 1) == [expected[8][32 * ranks.index(last) :][:32]]
    assert last(daemon_pid) == daemon.pid

    last.process.kill()
    eventually(lambda: is_over(daemon))
    assert not any(folder.exists() for folder in folders)


@pytest.mark.slow
def test_one_rank_evaluates_a_filter_for_all(new_rank, tmp_path):
    store = write_store(tmp_path / "acts.zarr")
    written = set(store.rglob("*"))
    first, second, stranger = new_rank(), new_rank(), new_rank(TORCHELASTIC_RUN_ID=str(store))
    options = {"where": "token >= 805", "world_size": 2}
    first(open_one, store, rank=0, **options)

    # Now the filter cannot be evaluated again, and no result of it is kept on disk.
    shutil.rmtree(tmp_path / "cache", ignore_errors=True)
    for path in filter(Path.is_file, list(store.rglob("*"))):
        if path not in written:
            path.unlink()
        elif "token" in path.relative_to(store).parts and path.name != "zarr.json":
            path.write_bytes(bytes(path.stat().st_size))

    second(open_one, store, rank=1, **options)
    batches = joined(together([first, second], read, 2))
    assert sorted(row for batch in batches for row in batch) == list(range(805, 997))
    with pytest.raises(CorruptDataError):
        stranger(open_one, store, rank=0, **options)


def budget_of(store):
    """As the daemon's refusal of a batch states it."""
    feed = actfeed.Feed(store, world_size=1, memory=1, batch_size=1000)
    with feed, pytest.raises(LimitError) as refusal:
        next(iter(feed))
    return re.search(r"budget is ([\d.]+ \w+)", str(refusal.value))[1]


@pytest.mark.slow
def test_the_budget_and_the_cores_are_the_hosts_even_for_ranks_that_cannot_share(new_rank, store):
    first, second, apart = new_rank(), new_rank(), new_rank(ACTFEED_DIRECT_IO="false")
    cores = sorted(os.sched_getaffinity(0))
    first(bind_to, cores[0])
    second(bind_to, cores[-1])
    pid = first(open_one, store, world_size=1, memory="8KiB")
    assert second(budget_of, store) == "8.0 KiB"
    assert os.sched_getaffinity(pid) == {cores[0], cores[-1]}
    second(open_one, store, world_size=1, memory="16KiB")
    assert first(budget_of, store) == "16.0 KiB"

    assert apart(open_one, store, world_size=1, memory="16KiB") != pid
    # The first daemon counts the run's daemons once a second.
    eventually(lambda: together([first, apart], budget_of, store) == ["8.0 KiB"] * 2)
    apart.end()
    second(close_last)
    assert first(budget_of, store) == "8.0 KiB"

    daemon = psutil.Process(pid)
    second.process.kill()
    first(be_impatient)
    daemon.suspend()
    first(close_last)
    first.end()
    eventually(lambda: is_over(daemon))


def test_processes_that_turn_out_to_be_ranks_move_to_one_daemon(new_rank, store, open_feed):
    ranks = [new_rank(WORLD_SIZE="1") for _ in range(2)]
    own = together(ranks, open_one, store)
    assert own[0] != own[1]
    left = psutil.Process(own[1])
    for number, rank in enumerate(ranks):
        assert rank(open_one, store, rank=number, world_size=2) == own[0]
    assert is_over(left)
    together(ranks, close_last)
    assert together(ranks, read, 2) == [ids_of(open_feed().iter_steps(2))] * 2
