"""Chooses the sink for a path or a URL."""

from actfeed_storage.io.locations import Location, writable
from actfeed_storage.write.folder import FolderSink
from actfeed_storage.write.sink import Sink


def open_sink(location: Location) -> Sink:
    """It makes no request and touches no file."""
    return FolderSink(writable(location))
