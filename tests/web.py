"""A folder served over HTTP on loopback, with ranged reads and no listing."""

import http.server
import os
import re
import ssl
import threading
import urllib.parse
from pathlib import Path
from typing import NamedTuple


class Request(NamedTuple):
    method: str
    path: str
    headers: dict


class Loopback(http.server.ThreadingHTTPServer):
    """Serves on a free port while it is in a `with` block."""

    request_queue_size = 256

    def __init__(self, handler):
        super().__init__(("127.0.0.1", 0), handler)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class WebServer(Loopback):
    """`meddle(handler)` may answer a request, and then returns True."""

    def __init__(self, folder, *, tls=None):
        super().__init__(_Handler)
        self.folder, self.requests, self.meddle = Path(folder), [], lambda handler: False
        self.has_ranges = self.has_tags = True
        self.absent = 404
        self.url = f"http{'s' * bool(tls)}://127.0.0.1:{self.server_port}"
        if tls:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(*tls)
            self.socket = context.wrap_socket(self.socket, server_side=True)

    def handle_error(self, *_):
        """A client hangs up on an answer that it does not want."""


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        self.key = urllib.parse.unquote(urllib.parse.urlsplit(self.path).path).lstrip("/")
        self.server.requests.append(Request(self.command, self.path, dict(self.headers)))
        if not self.server.meddle(self):
            self.send_file(self.key)

    do_HEAD = do_GET

    def send_file(self, key, *, cut=False):
        if not (path := self.server.folder / key).is_file():
            return self.answer(self.server.absent)
        with path.open("rb") as file:
            status, headers = os.fstat(file.fileno()), {}
            asked = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
            start, stop = 0, status.st_size
            if asked := self.server.has_ranges and asked:
                start, stop = int(asked[1]), min(stop, int(asked[2]) + 1)
                if start >= stop:
                    return self.answer(416)
                headers["Content-Range"] = f"bytes {start}-{stop - 1}/{status.st_size}"
            if self.server.has_tags:
                headers["ETag"] = f'"{status.st_ino}-{status.st_mtime_ns}"'
            body = os.pread(file.fileno(), stop - start, start)
        return self.answer(206 if asked else 200, body, cut=cut, **headers)

    def answer(self, status, body=b"", *, cut=False, **headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2] if cut else body)
        self.close_connection = cut
        return True

    def log_message(self, *_):
        pass
