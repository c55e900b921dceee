"""actfeed with its defaults: a daemon in a process of its own, and shared memory."""

import contextlib
from collections.abc import Iterator

from actfeed import Feed, Window
from benchmarks.peers.job import Job, Stream
from tests.daemons import DaemonProcess

_DEFAULT_WINDOW_BYTES = 1 << 30


@contextlib.contextmanager
def stream(job: Job) -> Iterator[Stream]:
    epoch = job.rows // job.batch
    # Two default windows need 2.5 GiB. With less, the window shrinks as a peer's buffer does.
    room = job.memory * 2 // 5
    shuffle = room >= _DEFAULT_WINDOW_BYTES or not job.cold or Window(rows=room // (2 * job.width))
    options = {"arrays": "x", "batch_size": job.batch, "seed": job.seed, "shuffle": shuffle}
    with (
        DaemonProcess(f"s={job.path}", "--memory", job.memory) as daemon,
        Feed("s", server=daemon.address, **options) as feed,
    ):
        steps = feed.iter_steps()  # Warm, its first epoch makes the store resident.
        yield Stream(steps, *_cold_span(job, feed)) if job.cold else Stream(steps, lead=epoch)


def _cold_span(job: Job, feed: Feed) -> tuple[int, int]:
    """The batches that are timed, and those before them: whole windows, as with a peer's buffer.

    The first three fault the daemon's memory in. The last two are left out, because the next epoch
    is then being read ahead, and may find chunks in the cache.
    """
    window = feed.shuffle.rows if isinstance(feed.shuffle, Window) else job.rows
    windows = -(-len(feed) // max(1, window // job.batch))
    if windows < 8:  # A second such span would fit in the epoch, and be timed too.
        return job.rows // job.batch, 0
    lead, end = (count * len(feed) // windows for count in (3, windows - 2))
    return end - lead, lead
