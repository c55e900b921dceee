"""The ranks of a `torch.distributed` job, as a team that writes one store."""

import functools
import os
import pickle
import sys
import weakref
from datetime import timedelta
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from actfeed_proto.errors import InvalidArgumentError, UnavailableError
from actfeed_storage.base.dtypes import Array
from actfeed_storage.write.team import ALONE, Team

if TYPE_CHECKING:
    from torch._C._distributed_c10d import Store
    from torch.distributed import ProcessGroup

T = TypeVar("T")

# A rank may spend hours on its part. One that dies closes its sockets, which is noticed at once.
_PATIENCE = timedelta(days=7)


class _GlooTeam:
    """Talks over gloo, which needs no GPU and has no watchdog to end a long wait.

    torch.distributed is not told of the connection. Its `new_group` needs a default group, and
    names a group by how many the process has made, so ranks that differ in that never meet.
    """

    def __init__(self, store: "Store", rank: int, size: int) -> None:
        import torch.distributed as dist

        self.rank = rank
        self.size = size
        # Kept alive, because on rank 0 this store may be the server that the other ranks use.
        self._store = store
        own = dist.PrefixStore("actfeed", store)  # type: ignore[attr-defined]
        try:
            gloo = dist.ProcessGroupGloo(own, rank, size, _PATIENCE)
        except RuntimeError as error:
            raise UnavailableError(
                f"rank {rank} cannot connect to the other ranks ({error}); "
                "set GLOO_SOCKET_IFNAME to a network interface that joins their hosts"
            ) from error
        # Gloo's threads can abort the process if they outlive the interpreter.
        self._open: list[Any] = [gloo]
        weakref.finalize(self, self._open.clear)

    def share(self, value: T) -> list[T]:
        data = np.frombuffer(pickle.dumps(value), np.uint8)
        sizes = self._gather(np.array([len(data)]))[:, 0]
        padded = self._gather(np.pad(data, (0, sizes.max() - len(data))))
        return [pickle.loads(row[:size]) for row, size in zip(padded, sizes, strict=True)]

    def _gather(self, own: Array) -> Array:
        """Every rank's `own` as a row. Tensors made from NumPy ignore torch's default device."""
        import torch

        rows = np.empty((self.size, len(own)), own.dtype)
        outputs = [torch.from_numpy(row) for row in rows]
        try:
            self._open[0].allgather([outputs], [torch.from_numpy(own)]).wait()
        except RuntimeError as error:
            raise UnavailableError(
                f"rank {self.rank} lost touch with another rank ({error}); "
                "the committed rows are safe, so run the job again to carry on"
            ) from error
        return rows


def current_team(group: "ProcessGroup | None" = None) -> Team:
    """The ranks of `group`, or of the whole job. Every one of them must make this call."""
    loaded = sys.modules.get("torch.distributed")
    if loaded is None or not (loaded.is_available() and loaded.is_initialized()):
        return _launched_team() if int(os.environ.get("WORLD_SIZE") or 1) > 1 else ALONE
    import torch.distributed as dist

    parent = dist.group.WORLD if group is None else group
    assert parent is not None
    rank, size = dist.get_rank(parent), dist.get_world_size(parent)
    if rank < 0:
        raise InvalidArgumentError("this rank is not in the group given; call only from its ranks")
    if size == 1:
        return ALONE
    if parent not in _teams:
        store = dist.distributed_c10d._get_process_group_store(parent)
        _teams[parent] = _GlooTeam(store, rank, size)
    return _teams[parent]


@functools.cache
def _launched_team() -> Team:
    """The ranks that a launcher started, when the program has made no group of them."""
    from torch.distributed.rendezvous import rendezvous

    if missing := [name for name in ("RANK", "MASTER_ADDR", "MASTER_PORT") if not os.getenv(name)]:
        raise InvalidArgumentError(
            f"WORLD_SIZE is {os.environ['WORLD_SIZE']}, but the environment lacks "
            f"{', '.join(missing)}; start the job with torchrun, or unset WORLD_SIZE"
        )
    return _GlooTeam(*next(rendezvous("env://", timeout=_PATIENCE)))


_teams: "weakref.WeakKeyDictionary[ProcessGroup, Team]" = weakref.WeakKeyDictionary()
