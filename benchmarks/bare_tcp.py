"""The baseline for the tcp transport: one TCP stream of bytes, received into one buffer.

`python -m benchmarks.bare_tcp HOST` is the server. It prints its port.
"""

import contextlib
import socket
import struct
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence

import numpy as np

STORE_BYTES = 1 << 30
_ORDER = struct.Struct("<2Q")  # The bytes to send from, round and round, and those in each call.


@contextlib.contextmanager
def bare_server(host: str, prefix: Sequence[str] = ()) -> Iterator[int]:
    command = [*prefix, sys.executable, "-m", "benchmarks.bare_tcp", host]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        yield int(server.stdout.readline())


def bare_rate(host: str, port: int, source_bytes: int, call_bytes: int, seconds: float) -> float:
    """GB/s, once the connection has had half as long again to open its window."""
    buffer = np.ones(call_bytes, np.uint8).data
    with socket.create_connection((host, port)) as connection:
        connection.sendall(_ORDER.pack(source_bytes, call_bytes))
        for span in (seconds / 2, seconds):
            started, total = time.perf_counter(), 0
            while time.perf_counter() - started < span:
                total += connection.recv_into(buffer, 0, socket.MSG_WAITALL)
        return total / (time.perf_counter() - started) / 1e9


def _send(listener: socket.socket, data: memoryview) -> None:
    while True:
        with listener.accept()[0] as connection, contextlib.suppress(ConnectionError):
            source, call = _ORDER.unpack(connection.recv(_ORDER.size, socket.MSG_WAITALL))
            while True:
                for start in range(0, source, call):
                    connection.sendall(data[start : start + call])


if __name__ == "__main__":
    listening = socket.create_server((sys.argv[1], 0))
    stored = np.ones(STORE_BYTES, np.uint8).data
    threading.Thread(target=_send, args=(listening, stored), daemon=True).start()
    print(listening.getsockname()[1], flush=True)
    sys.stdin.read()
