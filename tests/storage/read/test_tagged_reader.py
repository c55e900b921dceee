import os

import numpy as np
import pytest

from actfeed_proto.errors import CorruptDataError
from actfeed_storage.read.opening import ReadOptions, open_store
from tests.support import rows_for, write_store

WIDTH = 8192  # One row is a chunk large enough to lie on sectors.


@pytest.mark.parametrize("width", [4, WIDTH])
@pytest.mark.parametrize("misalign", [0, 1])
def test_runs_and_scattered_chunks_arrive_in_any_buffers(tmp_path, width, misalign):
    path = write_store(tmp_path / "s", 330, width, chunk_rows=1, shard_rows=300)
    for shard in path.glob("x/c/*/0") if hasattr(os, "posix_fadvise") else ():
        with shard.open("rb") as file:  # Reads bypass the page cache only if it lacks the store.
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    reader = open_store(path, ReadOptions(direct_io=True)).reader("x")
    chunks = [0, 2, 3, *range(10, 310), 320, 329]
    memory = np.empty(len(chunks) * width * 4 + 1024, np.uint8)
    data = memory[-memory.ctypes.data % 512 + misalign :][: len(memory) - 1024]
    count = reader.read(chunks, list(data.reshape(len(chunks), -1)))
    assert data.tobytes() == rows_for(chunks, width).tobytes()
    assert count == len(chunks) * reader.read_bytes


def test_a_chunk_cut_short_is_not_taken_from_what_an_earlier_read_left(tmp_path):
    path = write_store(tmp_path / "s", 4, WIDTH, chunk_rows=1, shard_rows=4)
    reader = open_store(path).reader("x")
    buffers = list(np.empty((4, WIDTH * 4), np.uint8))
    reader.read(range(4), buffers)
    os.truncate(path / "x/c/0/0", 3 * reader.read_bytes + 100)
    reader.read(range(3), buffers[:3])
    with pytest.raises(CorruptDataError, match="x/c/0/0"):
        reader.read(range(4), buffers)
