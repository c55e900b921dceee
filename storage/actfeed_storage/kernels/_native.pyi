from collections.abc import Sequence

from actfeed_storage.base.dtypes import Bytes, Ids
from actfeed_storage.kernels.reference.gather import Rows

def gather(
    layers: Sequence[Rows], out: Bytes, places: Ids | None = None, streaming: bool = False, /
) -> None: ...
