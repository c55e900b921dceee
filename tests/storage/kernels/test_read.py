"""The reader in C passes the chunks that NumPy's does: the intact ones, and only those."""

import contextlib
import mmap
import os
import signal

import google_crc32c
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from actfeed_storage.kernels.reference import read as reference
from actfeed_storage.kernels.reference.read import Chunks
from tests.storage.kernels.twins import native, noise

QUEUE = native.new_queue()
NO_SUCH_QUEUE = 1
WAYS = [(reference, 0), (native, 0), (native, QUEUE), (native, NO_SUCH_QUEUE)]
EACH_WAY = pytest.mark.parametrize(
    ("kernels", "queue"), WAYS, ids=["NumPy", "C", "C with a queue", "C with a refused queue"]
)
TAG_BYTES = {0: 0, 4: 0, 24: 20, 512: 20}
BOTH = pytest.mark.parametrize("kernels", [native, reference], ids=["C", "NumPy"])


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("read") / "chunks"


def stored(seed, count, size, tail):
    """Chunks, each with its checksum, tag and padding."""
    rows = noise(seed, count, size + tail).copy()
    for row in rows if tail else ():
        row[size : size + 4] = list(google_crc32c.value(row[:size]).to_bytes(4, "little"))
    return rows, rows[:, size + 4 :][:, : TAG_BYTES[tail]].copy()


@contextlib.contextmanager
def descriptors(path, direct=True):
    with contextlib.ExitStack() as stack:
        numbers = [os.open(path, os.O_RDONLY), -1]
        with contextlib.suppress(OSError, AttributeError):
            numbers[1] = os.open(path, os.O_RDONLY | os.O_DIRECT) if direct else -1
        for number in {*numbers} - {-1}:
            stack.callback(os.close, number)
        yield numbers


def buffers_for(count, size, offset):
    if offset is None:  # On sectors, if the size allows.
        return list(np.frombuffer(mmap.mmap(-1, count * size), np.uint8).reshape(count, size))
    return [noise(0, 1, size, offset=offset)[0] for _ in range(count)]


@settings(deadline=None, max_examples=150)
@given(
    size=st.sampled_from([512, 4096, 12288, 28672]) | st.integers(1, 30_000),
    tail=st.sampled_from([*TAG_BYTES, 512]),
    wanted=st.lists(st.integers(0, 11), max_size=20) | st.just(list(range(12))),
    offset=st.none() | st.integers(0, 9),
    direct=st.booleans(),
    flips=st.dictionaries(st.integers(0, 11), st.integers(0, 1 << 20), max_size=3),
    cut=st.just(0) | st.integers(0, 40_000),
    seed=st.integers(0, 1 << 32),
)
def test_just_the_intact_chunks_pass(path, size, tail, wanted, offset, direct, flips, cut, seed):
    rows, tags = stored(seed, 12, size, tail)
    for chunk, at in flips.items():  # Alternately in the values, and in the checksum or the tag.
        in_tail = at % 2 and tail
        rows[chunk, size + at // 2 % (4 + TAG_BYTES[tail]) if in_tail else at % size] ^= 1 << at % 7
    path.write_bytes(data := rows.tobytes()[: max(0, rows.size - cut)])
    whole = len(data) // (size + tail)
    expected = bytes(chunk < whole and not (tail and chunk in flips) for chunk in wanted)
    numbers = np.array(wanted, np.int64)
    with descriptors(path, direct) as pair:
        for kernels, queue in WAYS:
            buffers = buffers_for(len(wanted) + 1, size, offset)[:-1]
            files = [
                (*pair, Chunks(numbers[part] * (size + tail), buffers[part], tags[numbers[part]]))
                for part in (slice(3), slice(3, None))
            ]
            good, seconds = kernels.read_chunks(files, tail, queue)
            assert good == expected
            assert seconds >= 0
            for chunk, buffer, passed in zip(wanted, buffers, good, strict=True):
                assert not passed or np.array_equal(buffer, rows[chunk, :size])


@EACH_WAY
@pytest.mark.parametrize("step", [1, 2])
def test_more_chunks_than_one_system_call_takes_between_signals(path, kernels, queue, step):
    rows, tags = stored(0, 1500, 512, 512)
    path.write_bytes(rows.tobytes())
    numbers, buffers = np.arange(0, 1500, step), buffers_for(1500 // step, 512, None)
    with descriptors(path) as pair, contextlib.ExitStack() as stack:
        stack.callback(signal.signal, signal.SIGPROF, signal.signal(signal.SIGPROF, lambda *_: 0))
        stack.callback(signal.setitimer, signal.ITIMER_PROF, 0)
        signal.setitimer(signal.ITIMER_PROF, 1e-4, 1e-4)
        chunks = Chunks(numbers * 1024, buffers, tags[numbers])
        assert kernels.read_chunks([(*pair, chunks)], 512, queue)[0] == b"\1" * len(numbers)
    assert np.array_equal(buffers, rows[numbers, :512])


@EACH_WAY
def test_a_file_that_fails_costs_only_its_own_chunks(path, kernels, queue):
    rows, tags = stored(0, 4, 512, 512)
    path.write_bytes(rows.tobytes())
    with descriptors(path) as pair:
        for _ in range(2):  # The second finds no event left in the queue.
            files = [
                (*each, Chunks(np.array([0, 2048]), buffers_for(2, 512, None), tags[::2]))
                for each in (pair, (1 << 20, 1 << 20), pair)
            ]
            assert list(kernels.read_chunks(files, 512, queue)[0]) == [1, 1, 0, 0, 1, 1]


@BOTH
@pytest.mark.parametrize(
    ("offsets", "buffers", "tags", "tail"),
    [
        ([0, 8], 1, (2, 0), 0),
        ([0], 1, (2, 0), 0),
        ([0], 1, (1, 1), 0),
        ([0], 1, (1, 0), 3),
        ([0], 1, (1, 21), 24),
        ([0], 1, (1, 29), 512),
        ([0], 1, (1, 0), -1),
        ([0], 1, (1, 0), 1 << 40),
        ([-1], 1, (1, 0), 0),
    ],
)
def test_lengths_that_do_not_fit_are_refused(path, kernels, offsets, buffers, tags, tail):
    path.write_bytes(b"\1" * 1024)
    out = np.zeros((buffers, 8), np.uint8)
    chunks = Chunks(np.array(offsets), list(out), np.zeros(tags, np.uint8))
    with descriptors(path) as pair, pytest.raises((ValueError, IndexError)):
        kernels.read_chunks([(*pair, chunks)], tail, 0)
    assert not out.any()
