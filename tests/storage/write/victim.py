"""Forks a writer for each line of its input. The writer sends itself SIGKILL at the nth call that
changes a file or asks a bucket, so the point is seeded, and may lie in the middle of a write.
"""

import itertools
import json
import os
import signal
import sys
import threading

import numpy as np

from actfeed import Writer
from actfeed_storage.io.buckets import Bucket
from actfeed_storage.write.bulk import Job, write_job
from actfeed_storage.write.rows import WriteOptions
from tests.storage.write.helpers import SMALL, batch

JOB_ROWS = 300


def job():
    def pieces(start, stop):
        for first in range(start, stop, 21):
            yield batch(np.arange(first, min(stop, first + 21)))

    return Job(JOB_ROWS, {}, pieces, np.arange(0, JOB_ROWS + 1, 50))


def die_at(fatal, names):
    calls = itertools.count()

    def arm(name):
        real = getattr(os, name)

        def call(*arguments, **keywords):
            if next(calls) == fatal:
                if name == "writev":
                    os.write(arguments[0], bytes(arguments[1][0])[:-1])
                os.kill(os.getpid(), signal.SIGKILL)
            return real(*arguments, **keywords)

        setattr(os, name, call)

    for name in names:
        arm(name)


def die_at_request(fatal):
    """Before it is sent, or before its answer is seen. Other threads' uploads are under way."""
    moments, real = itertools.count(), Bucket.request

    def moment():
        if threading.current_thread().name != "actfeed-lock" and next(moments) == fatal:
            os.kill(os.getpid(), signal.SIGKILL)

    def request(*arguments):
        moment()
        try:
            return real(*arguments)
        finally:
            moment()

    Bucket.request = request


def say(word, number):
    """In one system call, which a kill from another thread cannot cut in two."""
    os.write(1, f"{word} {number}\n".encode())


def append_for_ever(path, run):
    """Says how many rows each commit is to hold, and again when it has returned."""
    random = np.random.default_rng(run)
    writer = Writer(path, "a", **SMALL)
    while True:
        count = int(random.integers(1, 50))
        ids = np.arange(writer.num_rows, writer.num_rows + count)
        writer.append({**batch(ids), "run": np.full(count, run)}, lengths=[count])
        if random.random() < 0.6:
            say("begun", writer.num_rows)
            writer.commit()
            say("done", writer.num_rows)


if __name__ == "__main__":
    for line in sys.stdin:
        kind, path, run, fatal, env = json.loads(line)
        if os.fork() == 0:
            if kind == "commit":
                die_at(fatal, ("replace", "unlink"))
                with Writer(path, "a") as writer:
                    writer.append(batch(np.array([writer.num_rows])), lengths=[1])
                os._exit(0)
            if "://" in path:
                os.environ.update(env)
                die_at_request(fatal)
            else:
                die_at(fatal, ("writev", "fsync", "replace", "unlink", "mkdir", "rmdir"))
            if kind == "job":
                write_job(path, job(), WriteOptions(**SMALL))
                os._exit(0)
            append_for_ever(path, run)
        say("exit", os.waitstatus_to_exitcode(os.wait()[1]))
