"""The parts of Google's and Azure's object stores that a writer uses, in memory on loopback.

Their conditions differ from S3's: Google goes by an object's generation, and Azure answers 409
where the others answer 412.
"""

import email.utils
import http.server
import itertools
import json
import re
import threading
import time
import urllib.parse
from datetime import UTC, datetime
from typing import NamedTuple
from xml.sax.saxutils import escape

from tests.web import Loopback


class Object(NamedTuple):
    data: bytes
    generation: str
    time: float

    @property
    def tag(self):
        return f'"tag{self.generation}"'


def cloud_env(port):
    """Test keys, and both providers at this port."""
    endpoint = f"http://127.0.0.1:{port}"
    key = dict.fromkeys(["client_email", "private_key", "private_key_id"], "")
    return {
        "GOOGLE_SERVICE_ACCOUNT_KEY": json.dumps(
            {"gcs_base_url": endpoint, "disable_oauth": True, **key}
        ),
        "GOOGLE_ALLOW_HTTP": "true",
        "AZURE_STORAGE_ACCOUNT_NAME": "test",
        "AZURE_STORAGE_SAS_KEY": "sv=1&sig=test",
        "AZURE_STORAGE_ENDPOINT": endpoint,
        "AZURE_ALLOW_HTTP": "true",
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }


class Cloud(Loopback):
    """With `env`, `gs://stores/` and `az://stores/` lead here."""

    def __init__(self):
        super().__init__(_Handler)
        self.objects, self.generations, self.lock = {}, itertools.count(1), threading.Lock()
        self.env = cloud_env(self.server_port)


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        url = urllib.parse.urlsplit(self.path)
        self.query = dict(urllib.parse.parse_qsl(url.query))
        self.is_azure = "sig" in self.query
        key = urllib.parse.unquote(url.path).removeprefix("/stores").lstrip("/")
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with self.server.lock:
            status, body, headers = getattr(self, self.command.lower())(key, body)
        self.send_response_only(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body * (self.command != "HEAD"))

    do_HEAD = do_PUT = do_DELETE = do_POST = do_GET

    def get(self, key, _):
        if not key:
            return 200, self.listing(**self.query).encode(), {}
        if not (found := self.server.objects.get(key)):
            return 404, b"", {}
        if not (asked := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))):
            return 200, found.data, _described(found)
        start, last = map(int, asked.groups())
        if not (part := found.data[start : last + 1]):
            return 416, b"", {}
        held = f"bytes {start}-{start + len(part) - 1}/{len(found.data)}"
        return 206, part, {**_described(found), "Content-Range": held}

    head = get

    def put(self, key, body):
        found, asked = self.server.objects.get(key), self.headers
        if self.is_azure and found and asked["If-None-Match"] == "*":
            return 409, b"<Error><Code>BlobAlreadyExists</Code></Error>", {}
        if self.is_azure:
            is_met = asked["If-Match"] in (None, found and found.tag)
        else:
            is_met = asked["x-goog-if-generation-match"] in (
                None,
                found.generation if found else "0",
            )
        if not is_met:
            return 412, b"", {}
        new = Object(body, str(next(self.server.generations)), time.time())
        self.server.objects[key] = new
        return 201 if self.is_azure else 200, b"", _described(new)

    def delete(self, key, _):
        return 204 if self.server.objects.pop(key, None) else 404, b"", {}

    def post(self, _, body):
        """obstore deletes from Azure in batches, here of one."""
        key = urllib.parse.unquote(re.search(r"DELETE /stores/([^?]+)", body.decode())[1])
        status = "202 Accepted" if self.server.objects.pop(key, None) else "404 Not Found"
        part = f"Content-Type: application/http\r\nContent-ID: 0\r\n\r\nHTTP/1.1 {status}\r\n"
        answer = f"--batch\r\n{part}\r\n\r\n--batch--\r\n"
        return 202, answer.encode(), {"Content-Type": "multipart/mixed; boundary=batch"}

    def listing(self, prefix="", delimiter="", **_):
        keys = sorted(key for key in self.server.objects if key.startswith(prefix))
        inner = [key for key in keys if delimiter and "/" in key[len(prefix) :]]
        folders = sorted({escape(key[: key.index("/", len(prefix)) + 1]) for key in inner})
        files = [(escape(key), self.server.objects[key]) for key in keys if key not in inner]
        return (_azure_listing if self.is_azure else _google_listing)(folders, files)


def _described(found):
    modified = email.utils.formatdate(found.time, usegmt=True)
    return {"ETag": found.tag, "x-goog-generation": found.generation, "Last-Modified": modified}


def _google_listing(folders, files):
    entries = [f"<CommonPrefixes><Prefix>{name}</Prefix></CommonPrefixes>" for name in folders]
    entries += [
        f"<Contents><Key>{key}</Key><Size>{len(each.data)}</Size><ETag>{each.tag}</ETag>"
        f"<LastModified>{datetime.fromtimestamp(each.time, UTC).isoformat()}</LastModified>"
        "</Contents>"
        for key, each in files
    ]
    return f"<ListBucketResult>{''.join(entries)}</ListBucketResult>"


def _azure_listing(folders, files):
    entries = [f"<BlobPrefix><Name>{name}</Name></BlobPrefix>" for name in folders]
    entries += [
        f"<Blob><Name>{key}</Name><Properties><Content-Length>{len(each.data)}</Content-Length>"
        f"<Last-Modified>{_described(each)['Last-Modified']}</Last-Modified><Etag>{each.tag}</Etag>"
        "<Content-Type>application/octet-stream</Content-Type></Properties></Blob>"
        for key, each in files
    ]
    return f"<EnumerationResults><Blobs>{''.join(entries)}</Blobs></EnumerationResults>"
