"""Stands between a writer and MinIO on loopback, so that a test can delay or spoil a request."""

import http.client
import http.server

from tests.s3 import BUCKET, loopback_env
from tests.web import Loopback


class Relay(Loopback):
    """Each request is given to `meddle`, which must answer it."""

    def __init__(self, s3, folder):
        super().__init__(Request)
        self.s3, self.env, self.meddle = s3, loopback_env(self.server_port, folder), Request.pass_on
        self.direct = s3.client()  # Made now, since an endpoint in the environment would win.


class Request(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        self.key = self.path.partition("?")[0].removeprefix(f"/{BUCKET}/")
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.meddle(self)

    do_HEAD = do_PUT = do_POST = do_DELETE = do_GET

    def deliver(self):
        """MinIO's answer. The Host header stays, since it is signed."""
        connection = http.client.HTTPConnection("127.0.0.1", self.server.s3.port)
        try:
            connection.request(self.command, self.path, self.body, dict(self.headers))
            response = connection.getresponse()
            return response.status, response.read(), dict(response.headers)
        finally:
            connection.close()

    def pass_on(self):
        self.answer(*self.deliver())

    def answer(self, status, body=b"", headers=()):
        self.send_response_only(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            if name != "Transfer-Encoding":
                self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)
