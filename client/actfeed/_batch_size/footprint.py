"""The memory that a feed's batches take on one rank."""

import contextlib
import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from actfeed._core.steps import source_of
from actfeed._core.store import COPIED_PARCEL_BYTES
from actfeed._torch.delivery import Delivery
from actfeed._torch.feed import Feed
from actfeed.sparse._neighbors import odd_kernel
from actfeed_proto.errors import InvalidArgumentError
from actfeed_proto.spelling import option
from actfeed_proto.wire import SPARE_SLOTS
from actfeed_storage.base.arguments import whole_number
from actfeed_storage.base.dtypes import DTYPES

_IN_HAND = 2  # A loop still holds its last batch while it takes the next.
_UNRELEASED = 2  # A dropped batch is not reused until the GPU has finished the steps that read it.
_POOL_BYTES = 22 << 20  # A stream's own pool grows in segments of 2 and 20 MiB.
_EXPANSION_BYTES = 10  # For a value: its code, twice, then in float32 and in its own type.
_VOXEL_BYTES = 16  # Four int32 coordinates.
_VOXEL_WORK_BYTES = 160  # Coordinates and sort keys as int64, while they are checked and searched.


@dataclass(frozen=True)
class Footprint:
    """Bytes for each row, or item, of a rank's batch, with all the batches that are in flight."""

    host: float
    gpu: float
    device: torch.device | None
    """The CUDA device that batches go to, if any."""
    gpu_fixed: int = 0
    """What the GPU takes whatever the batch size."""

    @classmethod
    def of(cls, probe: Feed) -> "Footprint":
        source = source_of(probe)
        finish, prefetch = delivery_of(probe).finish, source.options.prefetch
        rows = source.rows_each
        stored = source.remote.row_bytes
        host = stored * (prefetch + SPARE_SLOTS)
        finished = values = working = 0
        outputs = source.remote.info.outputs
        plans, codings = source.scaling_plans(), source.remote.quantized.codings
        for output, plan, quantized in zip(outputs, plans, codings, strict=False):
            count = math.prod(output.row_shape)
            values += count
            finished += count * DTYPES[plan.dtype if plan else output.dtype].itemsize
            if quantized:
                working += count * _EXPANSION_BYTES
            if plan and plan.copies:
                # A close look for overflow takes three more copies, and a few masks.
                working += count * DTYPES[plan.work].itemsize * (5 if plan.checks else 1)
        if not (finish.device and finish.device.type == "cuda"):
            if finish.device or source.dtype or probe.factors:
                # One more batch is being made, and may pass through float32 on the way.
                host += finished * (prefetch + _IN_HAND) + 4 * values
            return cls(rows * host, 0, None)
        if source.opened.has_coords:
            kernels = (odd_kernel(each.get("kernel_size", 3)) for each in finish.neighbor_maps)
            maps = sum(16 * math.prod(kernel) for kernel in kernels)  # A table, and its pairs.
            finished += _VOXEL_BYTES + maps
            working += _VOXEL_WORK_BYTES + maps
        gpu = finished * (prefetch + _IN_HAND + _UNRELEASED) + stored + working
        # Small batches come several to a parcel: those in the queue, and the one being used up.
        parcels = (prefetch + 1) * COPIED_PARCEL_BYTES * finished // stored if prefetch else 0
        pinned = 2 * stored  # torch rounds a pinned buffer up to a power of two.
        fixed = parcels + _POOL_BYTES * len(outputs)
        return cls(rows * (host + pinned), rows * gpu, finish.device, fixed)

    def nbytes(self, rows: int) -> int:
        """What batches of `rows` take on the device that they go to."""
        return math.ceil(rows * (self.gpu if self.device else self.host)) + self.gpu_fixed


def delivery_of(feed: Feed) -> Delivery:
    delivery = source_of(feed).convert
    assert isinstance(delivery, Delivery)
    return delivery


def free_gpu_memory(device: torch.device) -> int:
    """Blocks that torch has cached but is not using count as free, unless they share a segment.

    Only a whole segment can pass from the training stream's pool to the feed's.
    """
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    cached -= torch.cuda.memory_stats(device).get("inactive_split_bytes.all.current", 0)
    return torch.cuda.mem_get_info(device)[0] + int(cached)


@contextlib.contextmanager
def open_probe(
    source: str | os.PathLike[str], min_size: int, max_size: int, options: Mapping[str, Any]
) -> Iterator[tuple[Feed, range]]:
    """A feed to ask about the rows, and the batch sizes that the bounds and the selection allow."""
    if "batch_size" in options:
        raise InvalidArgumentError("batch_size is what this chooses; give min_size and max_size")
    min_size = whole_number("min_size", min_size, 1)
    max_size = whole_number("max_size", max_size, min_size)
    with Feed(source, batch_size=1, **options) as probe:
        epoch = source_of(probe).epoch
        if min_size > epoch.count:
            raise InvalidArgumentError(
                f"{option('min_size')} ({min_size:,}) is larger than the {epoch.count:,} "
                f"{epoch.unit} that are selected; lower it or widen the subset"
            )
        yield probe, range(min_size, min(max_size, epoch.count) + 1)
