"""The baseline for the gRPC transport: a grpcio stream of an array's bytes, in stored order.

`python -m benchmarks.bare_grpc` is the server. It prints its port.
"""

import itertools
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import numpy as np

from actfeed._remote.link import CHANNEL_OPTIONS
from actfeed_server.app.process import tune_process

MESSAGE_BYTES = 2 << 20
_DATA_BYTES = 1_000_000 * 768 * 2


@contextmanager
def bare_server() -> Iterator[str]:
    command = [sys.executable, "-m", "benchmarks.bare_grpc"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        yield f"127.0.0.1:{int(server.stdout.readline())}"


def bare_rate(address: str, seconds: float, *, tuned: bool = False) -> float:
    """GB/s with grpcio's defaults, or `tuned` with the HTTP/2 settings of actfeed's client."""
    options = CHANNEL_OPTIONS if tuned else [("grpc.enable_http_proxy", 0)]
    with grpc.insecure_channel(address, options) as channel:
        messages = channel.unary_stream("/bare/Stream")(b"")
        for _ in itertools.islice(messages, 200):  # Let the flow-control window open.
            pass
        started, total = time.perf_counter(), 0
        while time.perf_counter() - started < seconds:
            total += len(next(messages))
        return total / (time.perf_counter() - started) / 1e9


def _serve() -> None:
    tune_process()  # The daemon's allocator settings.
    rng = np.random.default_rng(0)
    first = np.frombuffer(rng.bytes(MESSAGE_BYTES), np.uint8)
    # The messages are made beforehand, so the server does nothing but send.
    messages = [(first + index % 256).tobytes() for index in range(_DATA_BYTES // MESSAGE_BYTES)]
    stream = grpc.unary_stream_rpc_method_handler(lambda *_: itertools.cycle(messages))
    handler = grpc.method_handlers_generic_handler("bare", {"Stream": stream})
    server = grpc.server(ThreadPoolExecutor(4), [handler])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    print(port, flush=True)
    sys.stdin.read()
    server.stop(None)


if __name__ == "__main__":
    _serve()
