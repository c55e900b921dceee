"""A real S3 server on loopback that a test can kill and restart.

It is MinIO, from conda-forge's `minio-server`, and must be on PATH.
"""

import os
import shutil
import socket
import subprocess
import time
from pathlib import Path

import pytest

ACCESS_KEY = "test-access-key"
SECRET_KEY = "test-secret-key"
BUCKET = "stores"


def loopback_env(port, folder):
    """Test keys, and every AWS service at this port, so that no client looks anywhere else."""
    endpoint = f"http://127.0.0.1:{port}"
    return {
        "AWS_ACCESS_KEY_ID": ACCESS_KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
        "AWS_ENDPOINT": endpoint,
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ENDPOINT_URL_S3": endpoint,
        "AWS_ENDPOINT_URL_STS": endpoint,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_SHARED_CREDENTIALS_FILE": str(folder / "credentials"),
        "AWS_CONFIG_FILE": str(folder / "config"),
        "AWS_REGION": "us-east-1",
        "AWS_ALLOW_HTTP": "true",
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }


class S3Server:
    """Use it in a `with` block, which skips the test if MinIO is absent.

    A process with `env` in its environment reaches the server through `s3://` URLs.
    """

    def __init__(self, folder):
        self._folder = Path(folder)
        self._process = None
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.port = probe.getsockname()[1]
        self.env = loopback_env(self.port, self._folder)

    def __enter__(self):
        if not shutil.which("minio"):
            pytest.skip("needs minio on PATH (conda-forge's minio-server)")
        pytest.importorskip("obstore")
        (self._folder / "data" / BUCKET).mkdir(parents=True, exist_ok=True)
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()

    def start(self):
        """Start, or start again on the same port with the same objects, and wait until ready."""
        settings = {
            "PATH": os.environ["PATH"],
            "HOME": str(self._folder),
            "MINIO_ROOT_USER": ACCESS_KEY,
            "MINIO_ROOT_PASSWORD": SECRET_KEY,
            "MINIO_BROWSER": "off",
            "MINIO_UPDATE": "off",
            "MINIO_CALLHOME_ENABLE": "off",
        }
        address = f"127.0.0.1:{self.port}"
        log = self._folder / "minio.log"
        with log.open("ab") as output:
            self._process = subprocess.Popen(
                ["minio", "server", "--quiet", "--address", address, self._folder / "data"],
                env=settings,
                stdout=output,
                stderr=output,
            )
        deadline = time.monotonic() + 60
        while not self._answers():
            if self._process.poll() is not None or time.monotonic() > deadline:
                self.kill()
                pytest.fail(f"minio did not start:\n{log.read_text()}")
            time.sleep(0.05)  # It gives no signal when it is ready.

    def kill(self):
        """As `kill -9`."""
        if self._process:
            self._process.kill()
            self._process.wait()
            self._process = None

    def client(self, **options):
        from obstore.store import S3Store

        return S3Store(
            BUCKET,
            endpoint=self.env["AWS_ENDPOINT"],
            access_key_id=ACCESS_KEY,
            secret_access_key=SECRET_KEY,
            region="us-east-1",
            client_options={"allow_http": True},
            **options,
        )

    def upload(self, folder, prefix):
        """Copy a folder's files under `prefix`, over any that are there. Returns its URL."""
        client = self.client()
        for path in Path(folder).rglob("*"):
            if path.is_file():
                client.put(f"{prefix}/{path.relative_to(folder)}", path.read_bytes())
        return f"s3://{BUCKET}/{prefix}"

    def sizes(self, prefix):
        return {each["path"]: each["size"] for each in self.client().list(prefix).collect()}

    def _answers(self):
        from obstore.exceptions import BaseError

        try:
            self.client(retry_config={"max_retries": 0}).list_with_delimiter()
        except (BaseError, OSError):
            return False
        return True
