"""`actfeed.Writer`."""

from __future__ import annotations

import dataclasses
import numbers
import os
import threading
import warnings
import weakref
from collections.abc import Mapping, Sequence
from types import TracebackType
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np

from actfeed._core.arrays import to_numpy
from actfeed._torch.pieces import as_pieces, boxes
from actfeed._torch.team import current_team
from actfeed_proto.errors import InvalidArgumentError, StorageError
from actfeed_storage.base.dtypes import Array
from actfeed_storage.write.appender import Appender, Given
from actfeed_storage.write.pieces import LocalPieces, Outline
from actfeed_storage.write.rows import WriteOptions
from actfeed_storage.write.team import ALONE
from actfeed_storage.write.threads import THREAD_PREFIX

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

DEFAULT_ARRAY = "activations"


class Writer:
    """Writes aligned rows to a store.

    Rows become durable, and visible to new feeds, at a commit: on `commit()`, on `close()`, and
    between appends about once a minute. After a crash the store holds exactly its committed rows.
    A writer that is dropped, or still open at exit, commits too, but leaves the store unfinished.

    Args:
        path: The store's folder, or its s3://, gs:// or az:// URL.
        mode: "x" creates a store, "a" appends to one or creates it, and "w" overwrites one.
        dtype: Cast activation arrays to this floating-point type.
        allow_nonfinite: Accept the NaN and infinity in the rows given. A cast may make none.
        compression: "zstd" or "blosc", for a new store. Activations barely compress.
        chunk_rows: Rows in a chunk of a new store's widest array, and in its default block.
        shard_rows: Rows in a file of a new store.
        provenance: JSON-safe facts to keep with the store, such as the model's name.
        group: A `torch.distributed` group whose ranks all make the same calls, each with its own
            `Pieces`. Without one, this process writes alone, under `torchrun` too.
        keep: The most disk that the activations may take, in bytes or as text such as "200GiB".
            Rows that all followers have passed are dropped, and `append` waits for the slowest.
        names: All the names of a column's values, such as `{"role": ["user", "assistant"]}`. Its
            rows are then those names or their places in the list. A column of text that is not
            declared here takes its names from the rows.
        quantize: Store a new store's activation arrays in 8, 6 or 4 bits a value. Feeds give them
            back in their own type.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        mode: Literal["x", "a", "w"] = "x",
        *,
        dtype: object = None,
        allow_nonfinite: bool = False,
        compression: Literal["zstd", "blosc"] | None = None,
        chunk_rows: int | None = None,
        shard_rows: int | None = None,
        provenance: Mapping[str, Any] | None = None,
        group: ProcessGroup | None = None,
        keep: int | str | None = None,
        names: Mapping[str, Sequence[str]] | None = None,
        quantize: Literal[8, 6, 4] | None = None,
    ) -> None:
        options = WriteOptions.of(
            dtype, allow_nonfinite, compression, chunk_rows, shard_rows, provenance, keep, quantize
        )
        options = dataclasses.replace(options, names={} if names is None else names)
        self._path = os.fspath(path)
        team = ALONE if group is None else current_team(group)
        self._appender = Appender(self._path, mode, options, team)
        self._pid = os.getpid()
        self._mutex = threading.Lock()
        weakref.finalize(self, _commit_unclosed, self._appender, self._mutex, self._path, self._pid)

    def __repr__(self) -> str:
        state = "closed" if self._appender.closed else "open"
        return f"<Writer of {self._path!r}: {self.num_rows:,} rows, {state}>"

    @property
    def num_rows(self) -> int:
        """Rows in the store, committed or not. With `mode="a"` it says where to carry on."""
        return self._appender.rows

    def append(self, rows: Any, *, lengths: Any = None) -> None:
        """Add a dict of row-aligned tensors, arrays or `Pieces`. A bare one is "activations".

        `lengths` divides the rows into items, such as sequences. A refused append adds nothing.
        The caller may change its tensors as soon as this returns.
        """

        def take() -> Given:
            named = rows if isinstance(rows, Mapping) else {DEFAULT_ARRAY: rows}
            arrays = {name: _converted(values, f"array {name!r}") for name, values in named.items()}
            return arrays, None if lengths is None else to_numpy(lengths, "lengths")

        with self._turn():
            self._appender.append(take)

    def commit(self) -> None:
        """Make the rows appended so far durable."""
        with self._turn():
            self._appender.commit()

    def close(self) -> None:
        """Commit, mark the store finished, and let another writer open it."""
        if os.getpid() == self._pid:
            with self._mutex:
                self._appender.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error is None:
            self.close()
        elif os.getpid() == self._pid:
            # Every append that returned is whole, so an exception need not cost its rows. Other
            # ranks are not waited for: they may be blocked in a collective of the caller's.
            with self._mutex:
                self._appender.leave()

    def _turn(self) -> threading.Lock:
        if os.getpid() != self._pid:
            raise StorageError(
                f"the writer of {self._path} belongs to process {self._pid}, not to this forked "
                "child; send the rows to that process, or write a store for each"
            )
        return self._mutex


def exact_array(values: Any, what: str) -> Array:
    """`to_numpy`, which may not round an integer, as NumPy does in a list of mixed numbers."""
    if isinstance(values, list | tuple) and values and isinstance(values[0], str):
        return np.array(values, object)  # NumPy would pad each to the longest, and spell out a NaN.
    array = to_numpy(values, what)
    if isinstance(values, list | tuple) and array.dtype.kind == "U":
        return np.array(values, object)
    mixed = isinstance(values, list | tuple) and array.dtype == np.float64
    if mixed and (large := np.abs(array) >= 2**53).any():
        for value in np.array(values, object)[large]:
            if isinstance(value, numbers.Integral) and int(value) != float(value):
                raise InvalidArgumentError(
                    f"{what} mixes numbers that only float64 can hold together, and that would "
                    f"round {value}; give an array of the type to store"
                )
    return array


def _converted(values: Any, what: str) -> Array | LocalPieces:
    pieces = as_pieces(values)
    if pieces is None:
        return exact_array(values, what)
    local = to_numpy(pieces.local, what)
    outline = Outline(tuple(pieces.global_shape), local.dtype.name, boxes(pieces, "global"))
    return LocalPieces(outline, tuple(local[box.slices] for box in boxes(pieces, "local")))


def _commit_unclosed(appender: Appender, mutex: threading.Lock, path: str, pid: int) -> None:
    if os.getpid() != pid or appender.closed:
        return
    if threading.current_thread().name.startswith(THREAD_PREFIX):
        # The garbage collector is running on a thread that the commit may have to wait for.
        arguments = (appender, mutex, path, pid)
        threading.Thread(target=_commit_unclosed, args=arguments, daemon=False).start()
        return
    with mutex:
        appender.leave()
    warnings.warn(
        f"the writer of {path} was never closed; its rows are committed, but the store is not "
        "marked finished. Use it in a `with` block",
        ResourceWarning,
        stacklevel=1,
    )
