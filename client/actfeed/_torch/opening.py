"""Opens the stores of a feed, a mixture or aligned stores as sources of tensors."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

from actfeed._core import arguments
from actfeed._core.ranks import resolve_ranks
from actfeed._core.run import this_run
from actfeed._core.source import Ranks, closed_on_error
from actfeed._core.store import StoreSource, open_source, require_known
from actfeed._torch.delivery import Delivery, Finish
from actfeed._torch.device import checked_device
from actfeed._torch.pinning import CudaPinner
from actfeed_proto.errors import InvalidArgumentError
from actfeed_storage.order.rows import Share


class TensorOpener:
    """Takes out of a feed's arguments those that hold for all of its stores.

    `shared` is the rest. With `defer_maps`, the stores build no neighbour maps, and
    `deferred_maps` lists them for whoever joins their grids.
    """

    def __init__(self, options: Mapping[str, Any], *, defer_maps: bool = False) -> None:
        self.shared = dict(options)
        given = (self.shared.pop(name, None) for name in ("rank", "world_size", "group"))
        rank, world_size = resolve_ranks(*given)
        self.ranks = Ranks(rank, world_size, this_run(world_size))
        self.device = device = checked_device(self.shared.pop("device", None))
        self._pinner = CudaPinner(device) if device and device.type == "cuda" else None
        self.drop_last = bool(self.shared.pop("drop_last", False))
        self.restart = bool(self.shared.pop("restart", False))
        self.deferred_maps: list[Mapping[str, Any]] = []
        self._defer_maps = defer_maps

    def __call__(self, given: Mapping[str, Any], share: Share) -> StoreSource:
        own = dict(given)
        maps = arguments.neighbor_maps(own.pop("neighbor_maps", ()))
        require_known("Feed", own)
        with closed_on_error() as stack:
            source = open_source(self.ranks, share, **own)
            stack.callback(source.close)
            if maps and not source.opened.has_coords:
                raise InvalidArgumentError('neighbor_maps needs unit="items" and a `coords` array')
        if self._defer_maps:
            self.deferred_maps += [each for each in maps if each not in self.deferred_maps]
            maps = ()
        options = dataclasses.replace(source.options, pinner=self._pinner)
        source = dataclasses.replace(source, options=options)
        return source.map(functools.partial(Delivery, Finish(self.device, maps)))
