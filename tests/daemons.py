"""Real daemons for tests: in this process where that is enough, or in one of their own."""

import re
import subprocess
import sys
import time
import urllib.request

from prometheus_client.parser import text_string_to_metric_families

from actfeed_server.app.daemon import Daemon
from actfeed_server.app.settings import Settings
from actfeed_storage.base.sizes import parse_size


def serve(stores, memory="256MiB", **settings):
    """A daemon on threads of this process, to use in a `with`."""
    locations = {name: str(path) for name, path in stores.items()}
    settings = {"listen": "127.0.0.1:0", "metrics": "127.0.0.1:0", **settings}
    return Daemon(Settings(locations, memory=parse_size(memory), **settings))


class DaemonProcess:
    """`actfeed serve ARGUMENTS` on free ports, which it keeps when it is started again."""

    def __init__(self, *arguments, listen="127.0.0.1:0", prefix=()):
        self._command = [
            *prefix,
            sys.executable,
            "-m",
            "actfeed_cli",
            "serve",
            *map(str, arguments),
        ]
        self.address, self.metrics_address = listen, "127.0.0.1:0"
        self.start()

    def start(self):
        addresses = ["--listen", self.address, "--metrics", self.metrics_address]
        self.process = subprocess.Popen(
            self._command + addresses, stdout=subprocess.PIPE, text=True
        )
        line = self.process.stdout.readline()
        found = re.search(r"listening on (\S+), metrics on (\S+)", line)
        assert found, f"the daemon did not start: {line!r}"
        self.address, self.metrics_address = found.groups()

    def kill(self):
        self.process.kill()
        self.process.wait()
        self.process.stdout.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()


def metric(daemon, name, **labels):
    """The sum of the daemon's samples that have this name and these labels."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://{daemon.metrics_address}/metrics") as response:
        families = text_string_to_metric_families(response.read().decode())
    samples = (sample for family in families for sample in family.samples)
    return sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())


def eventually(condition, seconds=20, pause=0.02):
    """Wait for something that another thread or process does in its own time, and return it."""
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(pause)
    return found
