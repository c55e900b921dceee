"""The kernels: in C where that was compiled, and otherwise their twins in `reference`."""

import importlib.util

from actfeed_storage.kernels.reference.bits import Bits
from actfeed_storage.kernels.reference.chunks import MAX_SPAN, Places, sorted_places
from actfeed_storage.kernels.reference.gather import Rows
from actfeed_storage.kernels.reference.permutations import TABLE_SIZE
from actfeed_storage.kernels.reference.quantized import (
    BITS,
    GROUP,
    LEAST,
    SCALE_BYTES,
    VALUE_TYPES,
    Coding,
    stored_bytes,
)
from actfeed_storage.kernels.reference.read import Chunks

# An extension that is there and fails to load is an error, and not a reason to run slowly.
COMPILED = importlib.util.find_spec("actfeed_storage.kernels._native") is not None
UNCOMPILED_NOTE = (
    "actfeed was installed without its C kernels, so it reads and gathers rows more slowly; "
    "install a C compiler and Python's headers, and then install actfeed again"
)

if COMPILED:
    from actfeed_storage.kernels._native import (
        deal_runs,
        gather,
        list_runs,
        new_queue,
        permute_all,
        permute_some,
        place_rows,
        quantize,
        rank_bits,
        read_chunks,
        select_bits,
        send,
        sum_rows,
    )
else:
    from actfeed_storage.kernels.reference.bits import rank_bits, select_bits
    from actfeed_storage.kernels.reference.chunks import place_rows
    from actfeed_storage.kernels.reference.gather import gather
    from actfeed_storage.kernels.reference.permutations import permute_all, permute_some
    from actfeed_storage.kernels.reference.quantized import quantize
    from actfeed_storage.kernels.reference.read import new_queue, read_chunks
    from actfeed_storage.kernels.reference.runs import deal_runs, list_runs
    from actfeed_storage.kernels.reference.send import send
    from actfeed_storage.kernels.reference.sums import sum_rows

__all__ = [
    "BITS",
    "COMPILED",
    "GROUP",
    "LEAST",
    "MAX_SPAN",
    "SCALE_BYTES",
    "TABLE_SIZE",
    "UNCOMPILED_NOTE",
    "VALUE_TYPES",
    "Bits",
    "Chunks",
    "Coding",
    "Places",
    "Rows",
    "deal_runs",
    "gather",
    "list_runs",
    "new_queue",
    "permute_all",
    "permute_some",
    "place_rows",
    "quantize",
    "rank_bits",
    "read_chunks",
    "select_bits",
    "send",
    "sorted_places",
    "stored_bytes",
    "sum_rows",
]
