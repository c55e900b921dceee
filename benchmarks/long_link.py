"""A link with a long round trip: two new network namespaces, and a delay line between them.

Each namespace has a TUN device, and `python -m benchmarks.long_link SECONDS RATE` holds every
packet for that long on its way to the other, and passes RATE bytes a second. So TCP itself sees the
delay, which it would not through a proxy.
It needs Linux, root and `ip`, and changes nothing in the host's own namespace.
"""

import contextlib
import fcntl
import math
import os
import select
import shutil
import struct
import subprocess
import sys
import time
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

_MTU = 65_535  # With few, large packets the delay line takes little of the processor.
_TUNSETIFF, _IFF_TUN_NO_PI = 0x400454CA, 0x1001
_DEVICES = _NEAR, _FAR = "near", "far"
_HOSTS = {_NEAR: "192.0.2.1", _FAR: "192.0.2.2"}


class Link(NamedTuple):
    """`near` and `far` go before a command that is to run at that end."""

    near: list[str]
    far: list[str]
    far_host: str


class NoLinkError(Exception):
    """This host cannot make the link."""


@contextlib.contextmanager
def long_link(round_trip_seconds: float, bytes_per_second: float = math.inf) -> Iterator[Link]:
    if os.geteuid() or not (shutil.which("ip") and os.path.exists("/dev/net/tun")):
        raise NoLinkError("it needs root, /dev/net/tun and iproute2's `ip`")
    spaces = {device: f"actfeed-{os.getpid()}-{device}" for device in _DEVICES}
    near, far = (["ip", "netns", "exec", space] for space in spaces.values())
    with contextlib.ExitStack() as stack:
        for space in spaces.values():
            _ip(f"netns add {space}")
            stack.callback(_ip, f"netns delete {space}")
        command = [
            *near,
            sys.executable,
            "-m",
            __name__,
            str(round_trip_seconds / 2),
            str(bytes_per_second),
        ]
        line = stack.enter_context(
            subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        )
        if not line.stdout.readline():
            raise NoLinkError("its TUN devices could not be made")
        _ip(f"-n {spaces[_NEAR]} link set {_FAR} netns {spaces[_FAR]}")
        for device, space in spaces.items():
            _ip(f"-n {space} address add {_HOSTS[device]}/24 dev {device}")
            _ip(f"-n {space} link set {device} mtu {_MTU} txqueuelen 10000 up")
            _ip(f"-n {space} link set lo up")
        yield Link(near, far, _HOSTS[_FAR])


def _ip(arguments: str) -> None:
    done = subprocess.run(["ip", *arguments.split()], capture_output=True, text=True, check=False)
    if done.returncode:
        raise NoLinkError(f"`ip {arguments}` failed: {done.stderr.strip()}")


def _tun(name: str) -> int:
    descriptor = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    fcntl.ioctl(descriptor, _TUNSETIFF, struct.pack("16sH22x", name.encode(), _IFF_TUN_NO_PI))
    return descriptor


def _delay(seconds: float, bytes_per_second: float) -> None:
    """Until standard input closes."""
    near, far = map(_tun, _DEVICES)
    other_end = {near: far, far: near}
    held: deque[tuple[float, int, bytes]] = deque()
    free_at = 0.0
    print("ready", flush=True)
    while True:
        wait = max(0, held[0][0] - time.monotonic()) if held else None
        for ready in select.select([near, far, sys.stdin], [], [], wait)[0]:
            if ready is sys.stdin:
                return
            packet = os.read(ready, _MTU)
            free_at = max(free_at, time.monotonic()) + len(packet) / bytes_per_second
            held.append((free_at + seconds, other_end[ready], packet))
        while held and held[0][0] <= time.monotonic():
            _, device, packet = held.popleft()
            with contextlib.suppress(OSError):  # That end is not up yet.
                os.write(device, packet)


if __name__ == "__main__":
    _delay(*map(float, sys.argv[1:]))
