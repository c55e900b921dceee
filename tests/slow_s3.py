"""A folder served as an S3 bucket on loopback, which delays and counts its requests."""

import contextlib
import email.utils
import math
import os
import re
import socketserver
import threading
import time
import urllib.parse
from datetime import UTC, datetime
from pathlib import Path
from xml.sax.saxutils import escape

from tests.s3 import BUCKET, loopback_env

PAGE_KEYS = 1000


class SlowS3(socketserver.ThreadingTCPServer):
    """Counts the reads of keys that match `watched`.

    Those also wait until `together` of them are in flight, so that a test needs no clock.
    All reads together get `bytes_per_second`.
    """

    daemon_threads = True
    request_queue_size = 1024

    def __init__(self, folder, seconds=0.0, bytes_per_second=math.inf):
        super().__init__(("127.0.0.1", 0), _Connection)
        self.folder, self.seconds = Path(folder), seconds
        self.env = loopback_env(self.server_address[1], self.folder)
        self.changed = threading.Condition()
        self.listings = {}
        self.bytes_per_second, self._free_at = bytes_per_second, 0.0
        self.watch("")

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def url(self, path):
        return f"s3://{BUCKET}/{Path(path).relative_to(self.folder)}"

    def watch(self, pattern, together=0):
        self.watched, self.together = re.compile(pattern), together
        self.requests = self.bytes = self.in_flight = self.peak = 0

    def delay(self, key, nbytes):
        watched = bool(self.watched.search(key))
        with self.changed:
            self.requests += watched
            self.bytes += watched * nbytes
            self.in_flight += watched
            self.peak = max(self.peak, self.in_flight)
            self.changed.notify_all()
            if watched and not self.changed.wait_for(lambda: self.peak >= self.together, 10):
                self.together = 0
            now = time.monotonic()
            due = self._free_at = max(now, self._free_at) + nbytes / self.bytes_per_second
        time.sleep(self.seconds + due - now)
        with self.changed:
            self.in_flight -= watched

    def listing(self, prefix="", delimiter="", **query):
        folder, start = self.folder / prefix, int(query.get("continuation-token", 0))
        if delimiter:
            names = [escape(prefix + path.name) for path in folder.glob("*") if path.is_dir()]
            return "".join(f"<CommonPrefixes><Prefix>{n}/</Prefix></CommonPrefixes>" for n in names)
        if not start:
            found = (f"{root}/{name}" for root, _, names in os.walk(folder) for name in names)
            self.listings[prefix] = sorted(found)
        paths, stop, entries = self.listings[prefix], start + PAGE_KEYS, []
        for path in paths[start:stop]:
            status, key = os.stat(path), escape(path.removeprefix(f"{self.folder}/"))
            entries.append(
                f"<Contents><Key>{key}</Key><Size>{status.st_size}</Size><LastModified>"
                f"{datetime.fromtimestamp(int(status.st_mtime), UTC).isoformat()}</LastModified>"
                f"<ETag>{_tag(status)}</ETag></Contents>"
            )
        more = f"<NextContinuationToken>{stop}</NextContinuationToken>" * (stop < len(paths))
        return "".join(entries) + more


def _tag(status):
    return f'"{status.st_ino}-{status.st_mtime_ns}"'


class _Connection(socketserver.StreamRequestHandler):
    """`http.server` would spend more on each request than the daemon being measured does."""

    disable_nagle_algorithm = True

    def handle(self):
        with contextlib.suppress(ConnectionError):
            while line := self.rfile.readline():
                method, target, _ = line.decode().split()
                headers = b"".join(iter(lambda: self.rfile.readline().strip(b"\r\n"), b""))
                self.answer(method, target, re.search(rb"range: bytes=(\d+)-(\d+)", headers))

    def answer(self, method, target, asked):
        path, _, query = target.partition("?")
        key = urllib.parse.unquote(path).removeprefix(f"/{BUCKET}").lstrip("/")
        file = f"{self.server.folder}/{key}"
        if query or not os.path.isfile(file):
            self.server.delay("", 0)
            found = self.server.listing(**dict(urllib.parse.parse_qsl(query))) if query else ""
            body = f"<ListBucketResult>{found}</ListBucketResult>".encode() if query else b""
            self.start(200 if query else 404, len(body))
            self.wfile.write(body)
            return
        with open(file, "rb", buffering=0) as data:
            status = os.fstat(data.fileno())
            first, last = map(int, asked.groups()) if asked else (0, status.st_size)
            size = min(last + 1, status.st_size) - first
            self.server.delay(key, size * (method == "GET"))
            self.start(
                206 if asked else 200,
                size,
                f"ETag: {_tag(status)}",
                f"Last-Modified: {email.utils.formatdate(status.st_mtime, usegmt=True)}",
                f"Content-Range: bytes {first}-{first + size - 1}/{status.st_size}",
            )
            while method == "GET" and size:
                sent = os.sendfile(self.connection.fileno(), data.fileno(), first, size)
                first, size = first + sent, size - sent if sent else 0

    def start(self, code, size, *headers):
        lines = [f"HTTP/1.1 {code} -", f"Content-Length: {size}", *headers, "", ""]
        self.wfile.write("\r\n".join(lines).encode())
