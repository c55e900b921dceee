"""A writer and followers of one small store, whose rows encode their ids."""

import contextlib
import os
import threading
from concurrent.futures import Future
from pathlib import Path

import numpy as np

from tests.support import rows_for

LAYOUT = {"chunk_rows": 8, "shard_rows": 32}


def append(writer, rows, *, items=False, token=lambda ids: ids % 997):
    """With `items`, one begins at each multiple of 7 or 10, and at each append."""
    ids = np.arange(writer.num_rows, writer.num_rows + rows)
    starts = ids[(ids % 7 == 0) | (ids % 10 == 0) | (ids == ids[0])]
    lengths = np.diff(starts, append=ids[-1] + 1) if items else None
    writer.append({"x": rows_for(ids), "token": token(ids).astype(np.int32)}, lengths=lengths)


def in_background(work, *arguments):
    """On a thread that a failed test need not wait for."""
    future = Future()

    def run():
        try:
            future.set_result(work(*arguments))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def bytes_on_disk(path, array="x"):
    """Of the array's shards, unfinished ones included, while a writer changes them."""
    folder, sizes = Path(path, array), {}
    with contextlib.suppress(FileNotFoundError):
        # The newest first, so that a shard is not counted beside the one that made room for it.
        files = [folder / name for name in os.listdir(folder) if name.endswith(".partial")]
        files += [folder / f"c/{n}/0" for n in sorted(map(int, os.listdir(folder / "c")))[::-1]]
        for file in files:
            with contextlib.suppress(FileNotFoundError):
                status = file.stat()
                sizes[status.st_ino] = status.st_size
    return sum(sizes.values())
