"""`actfeed.suggest_batch_size`."""

import math
import numbers
import os
import socket
from collections import Counter
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from actfeed._batch_size.footprint import Footprint, free_gpu_memory, open_probe
from actfeed._core.steps import source_of
from actfeed._torch.team import current_team
from actfeed_proto.errors import InvalidArgumentError, LimitError
from actfeed_storage.base.arguments import whole_number
from actfeed_storage.base.host_memory import available_memory
from actfeed_storage.base.sizes import format_size
from actfeed_storage.write.team import ALONE


class _Claim(NamedTuple):
    """One rank's need of one memory, which other ranks may be using too."""

    memory: str
    available: int
    row_bytes: float
    fixed: int = 0


def suggest_batch_size(
    source: str | os.PathLike[str],
    *,
    min_size: int = 1,
    max_size: int = 65_536,
    fraction: float = 0.25,
    step_bytes_per_row: int = 0,
    **options: Any,
) -> int:
    """The largest `batch_size` within bounds whose batches fit a share of the memory free now.

    Prefetched batches and cgroup limits count. In a torch.distributed job every rank must call it,
    unless with `world_size=1`, and all get the same answer.

    Args:
        source: As for `Feed`.
        min_size: The least that is acceptable, over all ranks. If it does not fit, `LimitError`.
        max_size: The most that is wanted. The answer never exceeds the selected rows.
        fraction: The share of the available memory to use, on the host and on a CUDA `device`.
        step_bytes_per_row: What the training step takes for each row, beside the batch.
        options: The other arguments that the `Feed` will have.
    """
    if (
        isinstance(fraction, bool)
        or not isinstance(fraction, numbers.Real)
        or not 0 < fraction <= 1
    ):
        raise InvalidArgumentError(f"fraction ({fraction!r}) must be above 0 and at most 1")
    extra = whole_number("step_bytes_per_row", step_bytes_per_row, 0)
    with open_probe(source, min_size, max_size, options) as (probe, sizes):
        footprint, ranks = Footprint.of(probe), probe.world_size
        extra = math.ceil(extra * source_of(probe).rows_each)
    in_job = dist.is_available() and dist.is_initialized() and options.get("world_size") != 1
    if ranks > 1 and not in_job:
        raise InvalidArgumentError(
            f"the {ranks} ranks have no process group through which to agree on a batch size; "
            "call init_process_group first, or ask on one rank with world_size=1"
        )

    host, gpu = socket.gethostname(), footprint.device
    own = [_Claim(f"host {host}", available_memory(), footprint.host + (0 if gpu else extra))]
    if gpu:
        name = f"GPU {torch.cuda.get_device_properties(gpu).uuid}"
        own.append(_Claim(name, free_gpu_memory(gpu), footprint.gpu + extra, footprint.gpu_fixed))
    # The whole job agrees, not only `group`: tensor-parallel ranks need equal batches too.
    claims = [claim for mine in (current_team() if in_job else ALONE).share(own) for claim in mine]
    sharers = Counter(claim.memory for claim in claims)

    def fitting_rows(claim: _Claim) -> int:
        share = fraction * claim.available / sharers[claim.memory]
        return int((share - claim.fixed) / claim.row_bytes)

    tightest = min(claims, key=fitting_rows)
    size = min(sizes[-1], fitting_rows(tightest) * ranks)
    if size < sizes[0]:
        needed = -(-sizes[0] // ranks) * tightest.row_bytes + tightest.fixed
        needed *= sharers[tightest.memory]
        raise LimitError(
            f"batches of min_size ({sizes[0]:,}) take {format_size(needed)} on {tightest.memory}, "
            f"more than {fraction:g} of the {format_size(tightest.available)} available; "
            "lower min_size or prefetch, or raise fraction"
        )
    return size
