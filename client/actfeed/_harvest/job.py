"""Turns a batcher's batches into the rows that the writer asks for."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from actfeed._core.arguments import warn
from actfeed._core.arrays import to_numpy
from actfeed._harvest.batchers import Batch, Batcher
from actfeed._harvest.hooks import Hook, norm_columns
from actfeed._harvest.settings import Settings
from actfeed_proto.errors import InvalidArgumentError
from actfeed_proto.spelling import option
from actfeed_storage.base.dtypes import Array
from actfeed_storage.write.bulk import Job

_Pending = Callable[[], dict[str, Array]]


def make_job(
    batcher: Batcher,
    hooks: Sequence[Hook],
    settings: Settings,
    key: Mapping[str, Any],
    *,
    allow_nonfinite: bool,
) -> Job:
    """Batch `n` always holds the same items, so no value depends on who asks for which rows."""
    ends, size, norms = batcher.ends, settings.batch_size, norm_columns(hooks)

    def read(start: int, stop: int) -> Iterator[Mapping[str, Array]]:
        if start >= stop:
            return
        first, last = np.searchsorted(ends, [start, stop - 1], side="right").tolist()
        first -= first % size
        row = int(ends[first - 1]) if first else 0
        batches = (batcher.run(i, min(i + size, len(ends))) for i in range(first, last + 1, size))
        for arrays in _on_host(batches, norms):
            piece = {name: rows[max(0, start - row) : stop - row] for name, rows in arrays.items()}
            for name, norm in norms.items():
                piece[norm] = _mended_norms(name, piece[name], piece[norm], allow_nonfinite)
            yield piece
            row += len(arrays["doc"])

    item_ends = ends
    if settings.max_rows is not None and settings.max_rows < ends[-1]:
        item_ends = np.minimum(ends, settings.max_rows)
    return Job(rows=int(item_ends[-1]), key=key, read=read, item_ends=item_ends)


def _mended_norms(name: str, rows: Array, norms: Array, allow_nonfinite: bool) -> Array:
    """Squares overflow float32 long before a norm does, so those rows are measured again."""
    if not (again := np.flatnonzero(np.isinf(norms))).size:
        return norms
    wide, norms = rows[again].reshape(len(again), -1).astype(np.float64), norms.copy()
    with np.errstate(over="ignore"):
        norms[again] = np.linalg.norm(wide, axis=1)
    if (np.isinf(norms[again]) & np.isfinite(wide).all(axis=1)).any():
        fault = f"a row of {name!r} is finite, but its norm overflows the float32 norm column"
        if not allow_nonfinite:
            raise InvalidArgumentError(
                f"{fault}; pass {option('allow_nonfinite=True')} to store that norm as infinity"
            )
        warn(f"{fault}, and is stored as infinity")
    return norms


def _on_host(batches: Iterator[Batch], norms: Mapping[str, str]) -> Iterator[dict[str, Array]]:
    """Each batch as NumPy arrays. It is awaited only once the GPU has the next one to work on."""
    previous: _Pending | None = None
    for batch in batches:
        current = _start_copy(batch, norms)
        if previous is not None:
            yield previous()
        previous = current
    if previous is not None:
        yield previous()


def _start_copy(batch: Batch, norms: Mapping[str, str]) -> _Pending:
    tensors = dict(batch.activations)
    for name, rows in batch.activations.items():
        tensors[norms[name]] = torch.linalg.vector_norm(rows.flatten(1).float(), dim=1)
    copies = []
    for name, tensor in tensors.items():
        if tensor.is_cuda:
            stream = _copy_stream(tensor.device)
            stream.wait_stream(torch.cuda.current_stream(tensor.device))
            with torch.cuda.device(tensor.device), torch.cuda.stream(stream):
                tensors[name] = tensor.to("cpu", non_blocking=True)
            tensor.record_stream(stream)  # Its memory must not be reused before the copy ends.
            copies.append(stream.record_event())

    def finish() -> dict[str, Array]:
        for copy in copies:
            copy.synchronize()
        arrays = {name: to_numpy(tensor, f"array {name!r}") for name, tensor in tensors.items()}
        return {**arrays, **batch.columns}

    return finish


@functools.cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
