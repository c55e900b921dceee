"""The send in C writes what NumPy's does, and nothing at all if an argument is wrong."""

import contextlib
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from actfeed_storage.kernels.reference import send as reference
from actfeed_storage.kernels.reference.gather import Rows
from tests.storage.kernels.twins import native, noise

BOTH = pytest.mark.parametrize("send", [native.send, reference.send], ids=["C", "NumPy"])
WIDTHS = st.lists(st.sampled_from([1, 8, 64, 1536]) | st.integers(1, 700), min_size=1, max_size=3)
ONE_ROW = [Rows(noise(0, 4, 8), np.arange(1))]


@contextlib.contextmanager
def connected():
    """The near end does not block, and holds only a few kilobytes."""
    near, far = socket.socketpair()
    with near, far:
        near.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        near.setblocking(False)
        far.setblocking(False)
        yield near, far


def drained(connection):
    data = b""
    with contextlib.suppress(BlockingIOError):
        while True:
            data += connection.recv(1 << 20)
    return data


@settings(deadline=None, max_examples=200)
@given(
    shapes=st.lists(st.tuples(WIDTHS, st.integers(0, 40)), max_size=4),
    skipped=st.floats(0, 1),
    spare=st.sampled_from([0, 1, 100_000]) | st.integers(0, 9000),
    offset=st.integers(0, 63),
    gap=st.sampled_from([0, 3]),
    seed=st.integers(0, 1 << 32),
)
def test_both_send_the_rows_asked_for_however_often_the_socket_fills(
    shapes, skipped, spare, offset, gap, seed
):
    random = np.random.default_rng(seed)
    parts = [
        [
            Rows(noise(seed + n, 9, width, offset=offset, gap=gap), random.integers(0, 9, count))
            for n, width in enumerate(widths)
        ]
        for widths, count in shapes
    ]
    expected = b"".join(np.hstack([t[s] for t, s, _ in layers]).tobytes() for layers in parts)
    skip = int(skipped * len(expected))
    widest = max((sum(widths) for widths, _ in shapes), default=0)
    scratch = noise(seed, 1, widest + spare, offset=offset)[0]
    for send in native.send, reference.send:
        with connected() as (near, far):
            received = b""
            while True:
                sent, _ = send(near.fileno(), parts, skip + len(received), scratch, 0.0)
                received += (more := drained(far))
                assert sent == len(more)
                if not sent:
                    break
        assert received == expected[skip:]


@BOTH
def test_a_socket_that_stays_full_ends_the_call_with_the_count_so_far(send):
    table = noise(0, 1000, 1000)
    with connected() as (near, far):
        parts = [[Rows(table, np.arange(1000))]]
        sent, gathering = send(near.fileno(), parts, 0, np.empty(3000, np.uint8), 0.05)
        assert 0 < sent < table.size
        assert gathering > 0
        assert drained(far) == table.tobytes()[:sent]


@BOTH
def test_one_call_sends_everything_to_a_reader_that_keeps_up(send):
    table = noise(0, 1000, 1000)
    with connected() as (near, far), ThreadPoolExecutor(1) as reader:
        far.settimeout(60)
        received = reader.submit(lambda: far.makefile("rb").read(table.size))
        parts = [[Rows(table, np.arange(1000)[::-1])]]
        assert send(near.fileno(), parts, 0, np.empty(30_000, np.uint8), 60.0)[0] == table.size
        assert received.result() == table[::-1].tobytes()


@pytest.mark.skipif(not hasattr(socket, "MSG_NOSIGNAL"), reason="needs MSG_NOSIGNAL")
def test_a_closed_socket_is_an_error_and_no_signal():
    signals = []
    before = signal.signal(signal.SIGPIPE, lambda *_: signals.append(True))
    try:
        with connected() as (near, far):
            far.close()
            with pytest.raises(BrokenPipeError):
                native.send(near.fileno(), [ONE_ROW], 0, np.empty(8, np.uint8), 1.0)
    finally:
        signal.signal(signal.SIGPIPE, before)
    assert not signals


@BOTH
@pytest.mark.parametrize(
    ("last", "skip", "scratch", "seconds", "fault"),
    [
        ([Rows(noise(0, 4, 8), np.array([4]))], 0, 8, 1, "outside range"),
        ([Rows(noise(0, 4, 8), np.array([-1]))], 0, 8, 1, "outside range"),
        ([*ONE_ROW, Rows(noise(0, 4, 8), np.arange(2))], 0, 16, 1, "differ in length"),
        ([], 0, 8, 1, "needs a layer"),
        (ONE_ROW * 2, 0, 15, 1, "must hold any row"),
        (ONE_ROW, -1, 8, 1, "out of range"),
        (ONE_ROW, 17, 8, 1, "out of range"),
        (ONE_ROW, 0, 8, float("nan"), "out of range"),
        (ONE_ROW, 0, 8, 1e12, "out of range"),
    ],
)
def test_a_wrong_argument_is_refused_before_any_byte_is_sent(
    send, last, skip, scratch, seconds, fault
):
    with connected() as (near, far):
        with pytest.raises((IndexError, ValueError), match=fault):
            send(near.fileno(), [ONE_ROW, last], skip, np.empty(scratch, np.uint8), seconds)
        assert not drained(far)
