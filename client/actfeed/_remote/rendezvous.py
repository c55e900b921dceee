"""The name under which the ranks of one run on one host find their private daemon.

It is an abstract socket address. Only one process can bind it, which decides who starts the daemon,
and it goes with the last socket that holds it, so nothing stale is ever left.
"""

import errno
import hashlib
import os
import re
import socket
import sys
from pathlib import Path
from typing import NamedTuple

from actfeed_proto import local
from actfeed_storage.io.buckets import SCHEMES

SUPPORTED = local.SUPPORTED

# The variables that decide what a daemon reads, from where, and as whom.
_PREFIXES = ("ACTFEED_", "SSL_CERT_", "GCE_", "HF_", *(prefix for _, prefix in SCHEMES.values()))
_NAMES = re.compile(r"HOME|XDG_CACHE_HOME|BOTO_CONFIG|SERVICE_ACCOUNT|IDENTITY_\w+|(?i:\w+_proxy)")
_PATHS = ("_FILE", "_PATH", "_DIR", "_CACHE", "_BUNDLE", "_CREDENTIALS", "SERVICE_ACCOUNT")


class Run(NamedTuple):
    """Several processes that train together."""

    name: str
    """What all of its processes on this host know, and no other run does."""
    size: int
    """Its processes, on all hosts."""


def address(run: Run, settings: str) -> str:
    """Daemons whose addresses differ only after the last dash divide one budget."""
    whose = _digest(os.geteuid(), os.environ.get("SLURM_JOB_ID"), run.name)
    return local.socket_address(f"private-{whose}-{settings}")


def settings() -> str:
    """A digest of all that would make a daemon started here differ from one started elsewhere."""
    variables = {
        name: os.path.abspath(value) if name.endswith(_PATHS) else value
        for name, value in sorted(os.environ.items())
        if value and (name.startswith(_PREFIXES) or _NAMES.fullmatch(name))
    }
    code = sys.prefix, sys.version, __file__, _INSTALLED_AT
    return _digest(variables, code, os.getegid(), sorted(os.getgroups()), _place())


def take(name: str) -> socket.socket | None:
    """A socket bound to `name`, or None if another process has it."""
    bound = socket.socket(socket.AF_UNIX)
    try:
        bound.bind(name)
    except OSError as error:
        bound.close()
        if error.errno != errno.EADDRINUSE:
            raise
        return None
    return bound


def _place() -> object:
    """What paths, addresses and process ids mean here, and whose memory limit applies."""
    if not SUPPORTED:
        return None
    root = os.stat("/")
    # A kernel or a sandbox may lack some of these.
    links = [Path("/proc/self/ns", kind) for kind in ("mnt", "net", "pid", "user")]
    spaces = [os.readlink(link) for link in links if link.is_symlink()]
    cgroups = Path("/proc/self/cgroup")
    groups = cgroups.read_bytes() if cgroups.exists() else b""
    # Slurm gives each task a cgroup of its own, under the step's, which holds the limit.
    return root.st_dev, root.st_ino, spaces, re.sub(rb"/task_\d+", b"", groups)


def _digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]


_INSTALLED_AT = os.stat(__file__).st_mtime_ns  # Tells two versions apart that had the same path.
