from collections.abc import Sequence

from actfeed_storage.base.dtypes import Bytes, Ids
from actfeed_storage.kernels.reference.gather import Rows
from actfeed_storage.kernels.reference.read import Chunks

def gather(
    layers: Sequence[Rows], out: Bytes, places: Ids | None = None, streaming: bool = False, /
) -> None: ...
def new_queue() -> int: ...
def read_chunks(
    files: Sequence[tuple[int, int, Chunks]], tail_bytes: int, queue: int, /
) -> tuple[bytes, float]: ...
