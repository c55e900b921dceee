"""Chooses the sink for a path or a URL."""

from pathlib import Path

from actfeed_storage.io.locations import Location, is_url, writable
from actfeed_storage.write.bucket import BucketSink
from actfeed_storage.write.folder import FolderSink
from actfeed_storage.write.sink import Sink


def open_sink(location: Location) -> Sink:
    """It makes no request and touches no file."""
    where = writable(location)
    return BucketSink(where) if is_url(where) else FolderSink(Path(where))
