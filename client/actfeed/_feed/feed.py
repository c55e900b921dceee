"""`actfeed.Feed`."""

import logging
import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import torch

from actfeed._feed import arguments
from actfeed._feed.delivery import Delivery, Finish, checked_device, checked_dtype
from actfeed._feed.normalize import Factors, Normalize, activation_arrays, resolve_factors
from actfeed._feed.ranks import ranks_on_this_host, resolve_ranks
from actfeed._feed.request import Arrays, Outputs, Request, open_request, store_location
from actfeed._feed.state import State, repinned
from actfeed._feed.steps import Steps
from actfeed._feed.stream import BatchStream, Stats, require_usable_grpc
from actfeed._remote.credentials import TLS, Credentials
from actfeed._remote.prefetch import StreamOptions
from actfeed._remote.private import PrivateDaemon
from actfeed._remote.replicas import Replicas
from actfeed._remote.source import Source
from actfeed._tensors import to_numpy
from actfeed_proto.errors import InvalidArgumentError, NotFoundError
from actfeed_storage.moments import Moments
from actfeed_storage.order.rows import Position, Share
from actfeed_storage.order.shuffle import Shuffle, checked_shuffle, whole_number
from actfeed_storage.selection import checked_ids
from actfeed_storage.sizes import parse_size
from actfeed_storage.store import ROW_ID, listing

logger = logging.getLogger("actfeed")


class Feed(Steps):
    """A prefetched stream of shuffled batches from a store.

    The rows of a step depend only on the store, the selection, `seed`, `shuffle`, `batch_size`
    and the step's number. Everything else changes only the speed. A batch belongs to the caller,
    who may keep it or change it in place. One thread at a time may use a feed.

    Args:
        source: The store's name on `server`; without one, its path or URL.
        server: A daemon's address, or a list of replicas. None starts a private daemon.
        memory: The private daemon's budget, in bytes or as text such as "2GiB".
        arrays: A name gives a tensor, a list gives a dict of tensors, and `{"x": [names]}` stacks
            arrays as `[B, L, d]`. None is the store's only activation array. "row_id" is always
            there.
        batch_size: Rows in a step, over all ranks.
        seed: Picks the order.
        shuffle: True, False, "global" or a `Window`.
        subset: A boolean mask, integer ids, or the name of a stored subset.
        where: A filter over the store's columns, such as "position > 0 and norm < 500".
        store_rows: Use only this prefix of the store.
        drop_last: Leave the partial batch out of `for x in feed`.
        rank: This process's place among those that share each batch.
        world_size: How many share it. Both come from torch.distributed by default.
        group: The process group to take them from, such as the data-parallel one.
        prefetch: Batches to keep ready. 0 fetches each on demand.
        device: Where to put batches, ahead of time.
        dtype: The type to cast activations to.
        normalize: "unit_mean_squared_norm", "mean_norm_sqrt_d", "standardize", or another
            feed's `factors`.
        transport: "shm" for shared memory, "grpc" for messages, or "auto".
        timeout: Seconds without progress, retries included, before an error. By default a daemon
            that is not there is an error at once, and one that goes away gets two minutes.
        unit: "items" shuffles whole sequences or voxel grids, and counts them in `batch_size`.
        neighbor_maps: For voxel grids, arguments of `sparse.neighbor_map` to run ahead of time.
        name: The run's label in the daemon's metrics.
        token: A bearer token for the daemon. By default, the variable ACTFEED_TOKEN.
        tls: True, or an `actfeed.TLS`, to connect over TLS.
    """

    def __init__(
        self,
        source: str | os.PathLike[str],
        *,
        server: str | Sequence[str] | None = None,
        memory: int | str | None = None,
        arrays: Arrays = None,
        batch_size: int = 4096,
        seed: int = 0,
        shuffle: Shuffle = True,
        subset: Any = None,
        where: str | None = None,
        store_rows: int | None = None,
        drop_last: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
        group: Any = None,
        prefetch: int = 4,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | str | None = None,
        normalize: Normalize = None,
        transport: Literal["auto", "shm", "grpc"] = "auto",
        timeout: float | None = None,
        unit: Literal["rows", "items"] = "rows",
        neighbor_maps: Sequence[Mapping[str, Any]] = (),
        name: str | None = None,
        token: str | None = None,
        tls: bool | TLS | None = None,
    ) -> None:
        if not isinstance(source, str | os.PathLike):
            raise InvalidArgumentError(
                f"source is a {type(source).__name__}; give a store's name, path or URL, "
                "or use actfeed.TensorBuffer for a tensor"
            )
        addresses = arguments.addresses(server, memory)
        super().__init__(
            whole_number("batch_size", batch_size, 1),
            bool(drop_last),
            arguments.choice("unit", unit, ("rows", "items")),
            *resolve_ranks(rank, world_size, group),
        )
        require_usable_grpc()
        self._request = request = Request(
            store=arguments.text(
                "source", os.fspath(source) if addresses else store_location(source)
            ),
            outputs=Outputs.of(arrays),
            batch_size=self._batch_size,
            seed=whole_number("seed", seed, -(1 << 63), (1 << 64) - 1) % (1 << 64),
            shuffle=checked_shuffle(shuffle),
            where=arguments.text("where", where),
            by_item=unit == "items",
            store_rows=None if store_rows is None else whole_number("store_rows", store_rows, 1),
        )
        self._finish = Finish(
            request.outputs.keys,
            checked_device(device),
            checked_dtype(dtype),
            arguments.neighbor_maps(neighbor_maps),
        )
        options = StreamOptions(
            Share(self.rank, self.rank + 1, self.world_size),
            whole_number("prefetch", prefetch, 0, 1 << 30),
            arguments.choice("transport", transport, ("auto", "shm", "grpc")),
            arguments.text("name", name),
        )
        timeout, credentials = arguments.seconds("timeout", timeout), Credentials(token, tls)
        self._normalize = "given" if isinstance(normalize, Mapping) else normalize or "none"
        if seed and shuffle is False and not isinstance(seed, arguments.DerivedSeed):
            arguments.no_effect("seed", "the rows are not shuffled")
        for unused, value in {"name": name, "token": token, "tls": tls}.items():
            if value and not addresses:
                arguments.no_effect(unused, "it is for the daemon at server=, and there is none")
                credentials = Credentials()

        budget = None if memory is None else parse_size(memory)
        daemon = None if addresses else PrivateDaemon(budget, ranks_on_this_host(self.world_size))
        self._stream = BatchStream(options, daemon)
        weakref.finalize(self, self._stream.close_soon).atexit = False
        try:
            replicas = Replicas(
                daemon.addresses if daemon else addresses.copy, credentials, timeout
            )
            self._opened = opened = open_request(replicas, request, subset, self.world_size)
            if neighbor_maps and not opened.has_coords:
                raise InvalidArgumentError('neighbor_maps needs unit="items" and a `coords` array')
            self._use(opened.source, resolve_factors(normalize, opened.source, opened.store))
            for advice in opened.source.info.advice:
                arguments.warn(advice)
            if dtype is not None and not activation_arrays(opened.source.info):
                arguments.no_effect("dtype", "no floating-point activation array is read")
        except BaseException:
            self.close()
            raise
        logger.info(
            "feed of %r: rank %d of %d, %d rows selected, local batch size %d",
            *(request.store, self.rank, self.world_size, self.num_rows),
            len(options.share.of(self._batch_size)),
        )

    @property
    def num_rows(self) -> int:
        """The selected rows: those in one epoch, over all ranks."""
        return self._source.info.rows

    @property
    def shuffle(self) -> Shuffle:
        """The shuffle in use: False, "global", or a `Window` with every field set."""
        return self._state(self._position).shuffle

    @property
    def fingerprint(self) -> str:
        """A hash of all that fixes which rows, of which arrays, each step holds."""
        return self._source.spec.fingerprint

    @property
    def factors(self) -> dict[str, Factors]:
        """What `normalize` does to each array, to fold into an SAE or give to another feed."""
        return dict(self._factors)

    @torch.inference_mode(False)
    def row_ids(self, step: int) -> torch.Tensor:
        """The row ids of a step, over all ranks. Nothing is read, and the feed does not move."""
        self._stream.check_open()
        return torch.from_numpy(self._source.row_ids(*self._position_of(step)))

    @torch.inference_mode(False)
    def gather(self, row_ids: Any) -> Any:
        """These rows of the store, in this order, in the form of a batch of rows."""
        self._stream.check_open()
        ids = to_numpy(row_ids, "row_ids")
        if ids.ndim != 1:
            raise InvalidArgumentError(f"row_ids has shape {list(ids.shape)}; give a flat list")
        arrays = self._source.gather(checked_ids(ids, self._source.spec.store_rows, "row_ids"))
        return self._delivery.hand_over(self._delivery(arrays, None))

    def moments(self, array: str | None = None, *, sample: int | None = None) -> Moments:
        """The mean, variance and norms of an array's selected rows, as stored.

        Unless they are cached, this reads all those rows, or a fixed `sample` of that many.
        """
        self._stream.check_open()
        if array is None:
            names = activation_arrays(self._source.info)
            if len(names) != 1:
                raise InvalidArgumentError(f"name the array; the feed reads {listing(names)}")
            (array,) = names
        rows = 0 if sample is None else whole_number("sample", sample, 1)
        if array == ROW_ID:
            raise InvalidArgumentError(
                f"{ROW_ID!r} numbers the rows and is not stored, so it has no moments; "
                "name an array or a column"
            )
        try:
            moments = self._source.of_rows().moments(arguments.text("array", array), rows)
        except NotFoundError:
            outputs = self._request.outputs
            if output := dict(zip(outputs.keys or (), outputs.specs, strict=False)).get(array):
                raise NotFoundError(
                    f"{array!r} is a key of the batch, not a stored array; "
                    f"name what it holds: {listing(output.arrays)}"
                ) from None
            raise
        assert moments is not None
        return moments

    def stats(self) -> Stats:
        """What this rank has received, and how long it waited for it."""
        return self._stream.stats()

    def close(self) -> None:
        """Stop prefetching. Batches already received stay valid."""
        self._stream.close()

    @property
    def _count(self) -> int:
        return self._source.info.count

    def _batch_at(self, position: Position) -> Any:
        step = self._step_at(position)
        return self._stream.batch_at(self._source, self._delivery, position, step)

    def _saved_at(self, position: Position) -> dict[str, Any]:
        return self._state(position).to_dict()

    def _restorer(self, state_dict: Mapping[str, Any]) -> Callable[[], None]:
        self._stream.check_open()
        saved = State.from_dict(state_dict)
        source = repinned(saved, self._state(self._position), self._request, self._opened)

        def restore() -> None:
            self._use(source, {name: saved.factors[name] for name in self._factors})
            self._position = saved.position

        return restore

    def _check_lendable(self) -> None:
        self._stream.check_open()
        if self._finish.device is not None:
            raise InvalidArgumentError(
                f"a DataLoader's workers cannot pass on batches on {self._finish.device}; "
                "use num_workers=0, or leave device out and give the DataLoader pin_memory=True"
            )

    def _use(self, source: Source, factors: Mapping[str, Factors]) -> None:
        delivery = Delivery(self._finish, source.info, factors, self._opened.has_coords)
        self._stream.reset()
        self._source, self._factors, self._delivery = source, factors, delivery

    def _state(self, position: Position) -> State:
        return State.of(self._source.info, position, self._normalize, self._factors)
