import contextlib
import os
import sys
import uuid
from pathlib import Path

import pytest
import torch
from hypothesis import settings

import actfeed
import actfeed._torch.workers  # Turns off gRPC's fork handlers before a daemon starts here.
from actfeed._remote import private
from tests.daemons import serve
from tests.s3 import BUCKET, S3Server
from tests.support import write_store

torch.set_num_threads(1)  # Tests run side by side, and their tensors are tiny.
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("cuda") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(scope="session", autouse=True)
def _private_cache_folder(tmp_path_factory):
    """Keep cached moments out of the user's home, and downloaded models in it."""
    with pytest.MonkeyPatch.context() as patch:
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        patch.setenv("HF_HOME", os.environ.get("HF_HOME", str(cache / "huggingface")))
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def _in_a_run_of_its_own(monkeypatch):
    """pytest's workers are siblings with one script, and so would pass for the ranks of a run."""
    monkeypatch.setattr(sys, "argv", [f"pytest-{os.getpid()}"])
    yield
    if private._process._run and not private._process.claims:
        private._process.leave()
        private._process._run = None


@pytest.fixture(autouse=True)
def _without_waiting_for_the_disk(request, monkeypatch):
    """Syncing shows only after a power cut, and took half the time of tests that write stores.

    The tests of writing itself, and of reading past the page cache, still sync.
    """
    folder = request.path.parent.relative_to(Path(__file__).parent).as_posix()
    if folder in ("cli", "client/core", "client/harvest", "client/torch", "storage/tools"):
        monkeypatch.setattr(os, "fsync", os.fstat)


@pytest.fixture(scope="session")
def store(tmp_path_factory):
    """1,000 rows of `write_store`, which no test changes."""
    return write_store(tmp_path_factory.mktemp("stores") / "acts.zarr")


@pytest.fixture(scope="session")
def daemon(store):
    with serve({"acts": store}) as running:
        yield running


@pytest.fixture(scope="session")
def _minio(tmp_path_factory):
    with S3Server(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def s3(_minio, monkeypatch):
    """The MinIO that `s3://` URLs lead to. Tests share it, so each needs a prefix of its own."""
    for name, value in _minio.env.items():
        monkeypatch.setenv(name, value)
    return _minio


@pytest.fixture
def bucket_url(s3):
    return f"s3://{BUCKET}/{uuid.uuid4().hex}"


@pytest.fixture
def open_feed(daemon):
    """Opens feeds of `store`, with its row ids, and closes them after the test."""
    with contextlib.ExitStack() as stack:

        def opener(source="acts", **options):
            defaults = {"server": daemon.address, "arrays": ["x", "row_id"], "batch_size": 96}
            return stack.enter_context(actfeed.Feed(source, **{**defaults, **options}))

        yield opener
