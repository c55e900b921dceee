"""Files with no header, as `numpy.memmap` and `tofile` write them."""

import math
import re
from collections.abc import Sequence
from pathlib import Path

from actfeed_proto.errors import InvalidArgumentError
from actfeed_proto.spelling import option
from actfeed_storage.base.dtypes import DTYPES
from actfeed_storage.tools.importers.companions import SHARED
from actfeed_storage.tools.importers.files import UNNAMED, Entries, map_raw, reading
from actfeed_storage.tools.importers.inputs import Settings

SUFFIXES = (".bin", ".dat", ".raw", ".memmap", ".mmap")

_OF_ANOTHER_TYPE = re.compile(f"({'|'.join(SHARED)}|labels?|index)[-_.0-9]*")
_HEADERS = (b"\x93NUMPY", b"PK\x03\x04", b"\x89HDF\r\n")


def among(entries: Sequence[Path]) -> dict[Path, None]:
    """The raw files of activations, as an ordered set. A lone file may have any name."""
    return dict.fromkeys(
        path
        for path in entries
        if not path.is_dir()
        and (
            len(entries) == 1
            or (path.suffix.lower() in SUFFIXES and not _OF_ANOTHER_TYPE.fullmatch(path.stem))
        )
    )


def map_rows(path: Path, settings: Settings) -> Entries:
    dtype, shape = settings.view_as, settings.raw_shape
    assert dtype
    entry_bytes = math.prod(shape) * DTYPES[dtype].itemsize
    with reading(path), path.open("rb") as file:
        size, has_header = path.stat().st_size, file.read(8).startswith(_HEADERS)
    if has_header:
        raise InvalidArgumentError(
            f"{path} has a header of its own; leave out {option('raw_shape=')}, and give the file "
            "its format's suffix"
        )
    if size % entry_bytes:
        raise InvalidArgumentError(
            f"{path} has {size:,} bytes, which is not a multiple of the {entry_bytes:,} that "
            f"{dtype} values of shape {list(shape)} take; check {option('raw_shape=')} and "
            f"{option('view_as=')}, and that the file is whole"
        )
    return {UNNAMED: map_raw(path, dtype, (size // entry_bytes, *shape))}
