"""Reads the lines of a text file, however it was saved."""

import bz2
import codecs
import gzip
import io
import lzma
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from actfeed_proto.errors import InvalidArgumentError
from actfeed_proto.spelling import option
from actfeed_storage.base.extras import import_extra


def _open_zstd(path: Path, _: str) -> Any:
    return io.BufferedReader(import_extra("pyarrow", "datasets").input_stream(path, "zstd"))


DECOMPRESSORS: dict[str, Callable[..., Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstd,
    ".zstd": _open_zstd,
}

# UTF-32 comes first because its little-endian mark starts with that of UTF-16.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
    (codecs.BOM_UTF8, "utf-8"),
)

# A strict decoder fails a whole buffer ahead of the line being read. Marking the fault with a lone
# surrogate, which no valid text holds, lets the error name the right line.
_FAULT = "\udcff"
_MARK_FAULT = "actfeed.mark_fault"
codecs.register_error(_MARK_FAULT, lambda error: (_FAULT, getattr(error, "end", 0)))


@contextmanager
def open_bytes(path: Path, given: str | None, used: set[str]) -> Iterator[tuple[Any, str]]:
    """The decompressed file, and its encoding. "encoding" is added to `used` if that is `given`."""
    try:
        with DECOMPRESSORS.get(path.suffix.lower(), open)(path, "rb") as binary:
            encoding = _detect(binary.peek(4096)[:4096], given)
            if encoding == given:
                used.add("encoding")
            yield binary, encoding
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise InvalidArgumentError(f"cannot read {path} ({error}); check the file") from error


def read_lines(path: Path, given: str | None, used: set[str]) -> Iterator[tuple[int, str]]:
    """`(number, line)` for each line that is not blank, without its ending or a byte-order mark."""
    with (
        open_bytes(path, given, used) as (binary, encoding),
        io.TextIOWrapper(binary, encoding, _MARK_FAULT) as text,
    ):
        for number, raw in enumerate(text, 1):
            if _FAULT in raw or "\0" in raw:
                fault = "has invalid bytes" if _FAULT in raw else "has a NUL character"
                raise InvalidArgumentError(
                    f"{path}, line {number} is not {encoding} text: it {fault}; mend the line, "
                    f"name the file's encoding with {option('encoding=')}, such as cp1252, or "
                    "convert the file if it is not text"
                )
            # Files joined with `cat` have marks in the middle too.
            line = raw.removesuffix("\n").lstrip("\ufeff")
            if line.strip().strip("\x1a"):  # DOS tools end a file with Ctrl-Z.
                yield number, line


def _detect(head: bytes, given: str | None) -> str:
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    if given is not None:
        try:
            "a".encode(given)
        except LookupError:
            raise InvalidArgumentError(
                f"unknown encoding {given!r}; use a name such as utf-8 or cp1252"
            ) from None
        return given
    # Text holds no NUL, but in UTF-16 the high byte of every ASCII character is one.
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) // 16:
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8"
