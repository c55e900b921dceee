"""Points out chunk layouts that make shuffled reading slow."""

import shlex
from collections.abc import Mapping
from typing import NamedTuple

from actfeed_proto.spelling import option
from actfeed_storage.base.sizes import format_size
from actfeed_storage.format.arrays import BLOCK_BYTES, ArrayInfo

_LARGE_CHUNK = 8 << 20
_SMALL_PIECE = 8 << 10
_MANY_PIECES = 10_000
_LARGE_ARRAY = 64 << 20  # A smaller one stays in the cache, however it is chunked.


class Chunking(NamedTuple):
    """What reading one chunk of an array or a view takes."""

    touched_bytes: int
    """Decoded, with whatever is then thrown away."""
    piece_bytes: int = BLOCK_BYTES
    """The decoded size of each of the stored chunks that it draws on."""


def idle_fill(location: str) -> str:
    """The note for a command that was told to fill the absent chunks of a store of actfeed's."""
    return (
        f"{option('missing_chunks=')} has no effect on {location}: actfeed writes "
        "every chunk, so an absent one is always an error"
    )


def rewrite_command(source: str, layer: str | None, arrays: Mapping[str, ArrayInfo]) -> str:
    """For one `layer`, the command leaves the other activations behind."""
    # A store in a bucket is converted into the working directory.
    target = source.rpartition("/")[2] if "://" in source else source
    target = target.removesuffix(".zip").removesuffix(".zarr")
    command = ["actfeed", "convert", source, f"{target}-rechunked.zarr"]
    if layer:
        columns = [name for name, array in arrays.items() if not array.is_activation]
        command += [f"--array={name}" for name in dict.fromkeys([layer, *columns])]
    return shlex.join(command)


def layout_problem(info: ArrayInfo, chunking: Chunking, count: int, block_rows: int) -> str | None:
    """Why shuffled reads of `count` such rows are slow, worded to follow the array's name."""
    size = count * info.row_bytes
    touched = -(-count // info.chunk_rows) * chunking.touched_bytes
    rows = f"{info.chunk_rows:,} rows ({format_size(info.chunk_bytes)})"
    shared = info.chunk_rows >= 2 * block_rows and info.chunk_bytes > 2 * BLOCK_BYTES
    if shared and size > _LARGE_ARRAY:
        return f"is decoded {rows} at a time, again for every block"
    if not info.is_activation:
        return None
    if min(size, info.chunk_bytes) > _LARGE_CHUNK and info.chunk_rows > 1:
        return f"can only be read {rows} at a time, so a shuffle is slow or mixes poorly"
    if chunking.touched_bytes >= 2 * info.chunk_bytes and touched > _LARGE_ARRAY:
        waste = chunking.touched_bytes / info.chunk_bytes
        return f"fills little of its chunks, so {waste:,.0f} bytes are read for each byte served"
    if chunking.piece_bytes < _SMALL_PIECE and touched > _MANY_PIECES * chunking.piece_bytes:
        return f"has chunks of only {format_size(chunking.piece_bytes)}, so it takes many reads"
    return None
